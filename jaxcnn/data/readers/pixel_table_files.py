"""Assign pixel table files to splits, and pair each with its label file."""

import re
from dataclasses import replace
from pathlib import Path

from jaxcnn.config.data_options import Options
from jaxcnn.data.contents import Examples, Problem, SourceContents, UnlabeledDataError
from jaxcnn.data.names import SPLITS, find_split_in_name, format_truncated_list
from jaxcnn.data.readers.arrays import infer_role
from jaxcnn.data.readers.pixel_table import read_pixel_table, read_single_table
from jaxcnn.data.readers.table import Table
from jaxcnn.errors import InputError

# The Arabic Handwritten Characters and Digits are published with every image transposed.
_COLUMN_MAJOR_FILE = re.compile(r"csv(Train|Test)Images[ _]\d+k?x(1024|784)\b")


def read_pixel_tables(
    paths: list[Path], siblings: list[Path], options: Options, parsed: Table | None = None
) -> SourceContents:
    """Read `paths`, searching `siblings` for label files. `parsed` is one of `paths`, already parsed."""
    if len(paths) > 1:
        paths = [path for path in paths if not _is_label_file(path) and path != options.labels] or paths
    by_split = _assign_splits(paths)
    if options.labels and len(by_split) > 1:
        raise InputError(
            f"`labels` applies to one pixel table, but there are {format_truncated_list(paths)}. Pass one."
        )
    if options.column_major is None and all(_COLUMN_MAJOR_FILE.match(p.name) for p in by_split.values()):
        options = replace(options, column_major=True)

    splits: dict[str, Examples] = {}
    layouts, problems, files = [], [], list[Path]()
    for split, path in by_split.items():
        label_file = Path(options.labels) if options.labels else _find_label_file(path, siblings)
        table = parsed if parsed and parsed.path == path else read_single_table(path)
        try:
            contents = read_pixel_table(table, label_file, split, options)
        except UnlabeledDataError:
            if not splits:
                raise
            problems.append(Problem("left-out", f"Left out {path}, which has no labels.", ((str(path),),)))
            continue
        for name, examples in contents.splits.items():
            if splits.setdefault(name, examples) is not examples:
                raise InputError(
                    f"Both {splits[name].location} and {examples.location} have a {name} split. Pass one."
                )
        layouts.append(contents.layout)
        problems += contents.problems
        files += contents.files
    layout = "pixel table " + ", ".join(layouts)
    return SourceContents(splits, layout, None, options.column_major, tuple(problems), tuple(files))


def _assign_splits(paths: list[Path]) -> dict[str, Path]:
    """Map each split to its file. A file with no split in its name is the default training split."""
    groups = {split: [path for path in paths if find_split_in_name(path.name) == split] for split in SPLITS}
    groups["train"] = groups["train"] or [path for path in paths if find_split_in_name(path.name) is None]
    for split, candidates in groups.items():
        if len(candidates) > 1:
            raise InputError(
                f"Any of {format_truncated_list([path.name for path in candidates])} in "
                f"{candidates[0].parent} could be the {split} split. Pass the file to train on, and another "
                "as `test`."
            )
    return {split: candidates[0] for split, candidates in groups.items() if candidates}


def _is_label_file(path: Path) -> bool:
    return infer_role(path.name) == "labels"


def _find_label_file(path: Path, siblings: list[Path]) -> Path | None:
    label_files = [file for file in siblings if file != path and _is_label_file(file)]
    matches = [file for file in label_files if find_split_in_name(file.name) == find_split_in_name(path.name)]
    return matches[0] if len(matches) == 1 else None
