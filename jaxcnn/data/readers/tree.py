"""Walk a source directory, classify its files, and report those that no reader used."""

import fnmatch
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from jaxcnn.config.data_options import PathLike
from jaxcnn.data import outputs
from jaxcnn.data.contents import Problem, SourceContents, report_ignored_files
from jaxcnn.data.decoding.decoder import UnreadableImageError, find_unsupported_format, read_metadata
from jaxcnn.data.names import (
    IMAGE_SUFFIXES,
    find_split_in_name,
    format_truncated_list,
    get_stem,
    natural_key,
    normalize_nfc,
    split_words,
)
from jaxcnn.data.readers.table import TABLE_SUFFIXES
from jaxcnn.errors import InputError

Directory = tuple[str, ...]  # path components, relative to the root
ImagesByDirectory = dict[Directory, list[str]]

_OS_NAMES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
_DOCUMENT = re.compile(
    r"(?i)(read_?me|licen[cs]e|copying|citation|\w*sums)\b.*|.*\.(md|rst|html|py|ipynb|sh|log|md5|sha256)"
)
_NON_IMAGE_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".xml", ".yaml", ".npy", ".npz", ".bin", ".gz", "-ubyte")
_METADATA_WORDS = {"label", "labels", "class", "classes", "list", "split", "annotations"}
_CONVERSION_HINTS = {
    (".zip", ".7z", ".rar", ".tar", ".tar.gz", ".tgz"): "Unpack the archive, and pass the directory.",
    (".mat",): "Load the .mat with scipy.io.loadmat, and save it as np.savez(path, x=images, y=labels).",
    (".h5", ".hdf5"): "Load the HDF5 file with h5py, and save it as np.savez(path, x=images, y=labels).",
    (".nii", ".nii.gz"): "Save each slice of the NIfTI volume as a 16-bit PNG or TIFF.",
    (".arrow",): "Save the Arrow file as Parquet, as datasets' to_parquet does.",
    (".json",): "If the JSON contains labels, save them as CSV or JSON Lines, with a row for each image.",
    (".mp4", ".mov", ".avi", ".mkv"): "Save the video's frames as images, and pass `group`.",
}


class FileTree:
    """The files under `root` in natural order, except ignored files and those that match `exclude`."""

    def __init__(self, root: Path, exclude: str | Sequence[str] | None = None) -> None:
        self.root = root
        self._prefix = os.path.join(root, "")  # noqa: PTH118 (ends with a separator)
        globs = [exclude] if isinstance(exclude, str) else exclude or ()
        self._exclude = [
            normalize_nfc(glob).replace("\\", "/").removeprefix("./").strip("/") for glob in globs
        ]

    @cached_property
    def _all_files(self) -> list[tuple[str, bool]]:
        return list(_walk_files(self.root))

    @cached_property
    def images(self) -> list[str]:
        return [path for path, is_image in self._all_files if is_image and not self.is_excluded(path)]

    @cached_property
    def other_files(self) -> list[Path]:
        paths = (Path(path) for path, is_image in self._all_files if not (is_image or self.is_excluded(path)))
        return [path for path in paths if not outputs.is_result(path)]

    @cached_property
    def sidecars(self) -> set[Path]:
        """The files that share a stem with an image, such as bounding boxes and captions."""
        stems = set(map(get_stem, self.images)) if self.other_files else set()
        return {path for path in self.other_files if path.stem in stems and not find_split_in_name(path.stem)}

    @cached_property
    def images_by_directory(self) -> ImagesByDirectory:
        return self.group_by_directory(self.images)

    def group_by_directory(self, paths: Iterable[str]) -> ImagesByDirectory:
        groups: ImagesByDirectory = defaultdict(list)
        for parent, children in itertools.groupby(paths, lambda path: path.rpartition(os.sep)[0]):
            groups[tuple(self.to_relative(parent + os.sep).split("/")[:-1])].extend(children)
        return dict(groups)

    def to_relative(self, path: str) -> str:
        return normalize_nfc(path.removeprefix(self._prefix).replace(os.sep, "/"))

    def is_excluded(self, path: str) -> bool:
        return bool(self._exclude) and any(self._matches_glob(path, glob) for glob in self._exclude)

    def match_pattern(self, paths: Sequence[str], pattern: str, parameter: str) -> list[str | None]:
        """Return the match of `pattern`, or of its first capture group, in each relative path."""
        try:
            regex = re.compile(normalize_nfc(pattern))
        except re.error as error:
            raise InputError(f"`{parameter}={pattern!r}` is not a regular expression: {error}.") from None
        matches = (regex.search(self.to_relative(path)) for path in paths)
        return [(match and match[min(1, regex.groups)]) or None for match in matches]

    def report_unused_files(self, contents: SourceContents) -> list[Problem]:
        """Report every file that `contents` neither uses nor already reports."""
        covered = {name for examples in contents.splits.values() for name in examples.names}
        covered |= {case[0] for problem in contents.problems for case in problem.examples}
        covered |= set(map(str, contents.files))
        problems = report_ignored_files(
            [path for path in self.images if path not in covered], "image", "beside the data"
        )
        unused = [path for path in self.other_files if str(path) not in covered]
        for hint, files in self._group_by_hint(unused).items():
            problems += report_ignored_files(files, "file", "that gave neither images nor labels", hint)
        for glob in self._exclude:
            if not any(self._matches_glob(path, glob) for path, _ in self._all_files):
                problems.append(Problem("ambiguous", f"`exclude={glob!r}` matches nothing in {self.root}."))
        return problems

    def describe_other_files(self) -> str:
        """List the non-image files and their conversion hints, for an error about missing data."""
        lines = []
        for hint, files in self._group_by_hint(self.other_files).items():
            names = format_truncated_list([self.to_relative(str(file)) for file in files], max_items=3)
            lines.append(f"\nNot used: {names}. {hint}".rstrip())
        return "".join(lines)

    def _group_by_hint(self, paths: list[Path]) -> dict[str, list[Path]]:
        """Group `paths` by conversion hint, omitting .txt files that are unlikely to be metadata."""
        groups = defaultdict(list)
        for path in paths:
            is_metadata = find_split_in_name(path.name) or _METADATA_WORDS.intersection(
                split_words(path.name)
            )
            if path.suffix.lower() != ".txt" or is_metadata or path in self.sidecars:
                groups[get_conversion_hint(path)].append(path)
        return groups

    def _matches_glob(self, path: str, glob: str) -> bool:
        """Whether `glob` matches one or more whole path components, at any depth."""
        return fnmatch.fnmatchcase(f"/{self.to_relative(path)}/", f"*/{glob}/*")


def count_images(images: ImagesByDirectory, directories: Iterable[Directory]) -> int:
    return sum(len(images[directory]) for directory in directories)


def get_conversion_hint(path: Path) -> str:
    """Return instructions for converting an unsupported file, or "" if its format is unknown."""
    name = path.name.lower()
    for suffixes, hint in _CONVERSION_HINTS.items():
        if name.endswith(suffixes):
            return hint
    kind = (
        not name.endswith(_NON_IMAGE_SUFFIXES) and os.access(path, os.R_OK) and find_unsupported_format(path)
    )
    return f"It is {kind}." if kind else ""


def _walk_files(directory: PathLike, ancestors: tuple[Path, ...] = ()) -> Iterator[tuple[str, bool]]:
    """Yield (path, is_image) for each file that is not ignored. Follows symlinks, except in cycles."""
    resolved = Path(directory).resolve()
    if any(resolved == ancestor or resolved in ancestor.parents for ancestor in ancestors):
        return
    with os.scandir(directory) as scan:
        entries = {entry.name: entry for entry in scan}
    if ancestors and outputs.is_run(entries):
        return
    for name in sorted(entries, key=natural_key):
        entry, lowercase = entries[name], name.lower()
        if name.startswith((".", "~$")) or lowercase in _OS_NAMES:
            continue
        if entry.is_dir():
            yield from _walk_files(entry.path, (*ancestors, resolved))
        elif lowercase.endswith(IMAGE_SUFFIXES):  # including corrupt files and broken symlinks
            if (entry.is_file() or not Path(entry).exists()) and not outputs.is_generated_figure(entry.path):
                yield entry.path, True
        elif entry.is_file() and not _DOCUMENT.fullmatch(name):
            yield entry.path, not lowercase.endswith(_NON_IMAGE_SUFFIXES) and _has_image_header(entry.path)


def _has_image_header(path: str) -> bool:
    try:
        read_metadata(path)
    except UnreadableImageError:
        return False
    return True
