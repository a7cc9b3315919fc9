"""Resolve table cells to image paths."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote

from jaxcnn.data.labels import normalize_label
from jaxcnn.data.names import IMAGE_SUFFIXES, find_split_in_name, get_stem, normalize_nfc
from jaxcnn.data.readers.tree import FileTree

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # added by Label Studio


class ImageLocator:
    """A cell may be a path, a URL, a file name or a stem, with forward slashes or backslashes."""

    def __init__(self, tree: FileTree, list_images: Callable[[], Collection[str]]) -> None:
        self.tree, self._list_images = tree, list_images  # called only if a cell is not an existing path
        root = str(tree.root)
        self._get_directory_split = cache(
            lambda directory: (
                find_split_in_name(directory[len(root) :]) if directory.startswith(root) else None
            )
        )

    def find_matches(self, cell: str, table_path: Path, split: str | None = None) -> list[str]:
        """Find the images whose paths share the longest suffix with `cell`, preferring those in `split`."""
        name = normalize_label(cell).replace("\\", "/")
        if name.lower().endswith(IMAGE_SUFFIXES):
            path = os.path.normpath(os.path.join(table_path.parent, name))  # noqa: PTH118 (runs per row)
            if os.path.isfile(path):  # noqa: PTH113
                return [path]
        if not (matches := self._match_suffix(name)):
            url_path = unquote(name.partition("?")[0])
            file_name = _UPLOAD_PREFIX.sub("", url_path.rpartition("/")[2])
            matches = self._match_suffix(url_path) or self._match_suffix(file_name)
        if len(matches) > 1:
            table_directory = os.path.join(table_path.parent, "")  # noqa: PTH118
            matches = [path for path in matches if path.startswith(table_directory)] or matches
            matches = [path for path in matches if self.get_split(path) == (split or "train")] or matches
        return matches

    def get_split(self, path: str) -> str | None:
        """Return the split that the directory names in `path` mention."""
        return self._get_directory_split(path.rpartition(os.sep)[0])

    def _match_suffix(self, name: str) -> list[str]:
        *parents, file_name = name.split("/")
        key = "/".join([*parents[-1:], file_name]).lower()
        paths = self._index.get(key) or self._index.get(file_name.lower(), [])
        if len(paths) > 1:
            paths = [
                path for path in paths if normalize_nfc(path.rpartition(os.sep)[2]).startswith(file_name)
            ] or paths
            for depth in range(2, len(parents) + 1):
                suffix = os.sep + os.sep.join(parents[-depth:])  # noqa: PTH118
                paths = [
                    path for path in paths if normalize_nfc(path.rpartition(os.sep)[0]).endswith(suffix)
                ] or paths
        return paths

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        """Paths by lowercase file name and stem, each with and without the parent directory."""
        index = defaultdict(list)
        for path in self._list_images():
            *_, parent, name = normalize_nfc(path).lower().rsplit(os.sep, 2)
            for key in {name, get_stem(name)}:
                index[key].append(path)
                index[f"{parent}/{key}"].append(path)
        return index
