"""Find and parse a table's metadata columns: labels, split, group and row index."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from jaxcnn.config.data_options import Options
from jaxcnn.data.contents import Examples, Labels, Problem
from jaxcnn.data.labels import REGRESSION_HINT, is_continuous, is_one_to_one, normalize_label, parse_multi_hot
from jaxcnn.data.names import (
    find_split_in_name,
    format_truncated_list,
    is_subject_id,
    normalize_nfc,
    split_words,
)
from jaxcnn.data.readers.table import Table, is_number
from jaxcnn.errors import InputError

_LABEL_HEADERS = (
    *("label", "labels", "class", "classname", "category"),
    *("target", "y", "digit", "classid", "choice"),
)
_SPLIT_HEADERS = ("split", "set", "subset", "usage", "partition", "dataset")
_BOOLEAN_SPLIT_HEADERS = {  # header -> (split if false, split if true)
    **dict.fromkeys(["isvalid", "isval", "isvalidation"], ("train", "validation")),
    **dict.fromkeys(["istrain", "istraining", "istrainingimage"], ("test", "train")),
    "istest": ("train", "test"),
}
_INDEX_HEADERS = ("", "unnamed:0", "index", "id", "row", "no")
_GROUP_WORDS = {
    *("patient", "lesion", "subject", "person", "participant", "case", "slide", "study", "series"),
    *("specimen", "video", "clip", "sequence", "session", "writer", "driver", "tile", "plant", "animal"),
    *("group", "scan"),
}
_BOOLEAN_PAIRS = ({"0", "1"}, {"-1", "1"}, {"false", "true"})
_LABEL_SEPARATOR = re.compile(r"[|;,\s]")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+|[1-9]\d{0,2}(\.\d{3})+")
_MISSING = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "#N/A", "#DIV/0!", "#REF!", "#VALUE!", "#NAME?")


def _find_column(table: Table, names: Sequence[str]) -> int | None:
    """Return the index of the first of `names` in the header, ignoring case and spacing."""
    header = [_normalize_header(name) for name in table.header or ()]
    for name in map(_normalize_header, names):
        if name and header.count(name) > 1:
            raise InputError(f"{table.path} has more than one column called {name!r}. Rename all but one.")
        if name in header:
            return header.index(name)
    return None


def _normalize_header(name: str) -> str:
    return "".join(normalize_nfc(name).casefold().replace("_", " ").split())


def find_group_column(table: Table, options: Options) -> int | None:
    return None if options.group is None else _find_column(table, [options.group])


def read_groups(table: Table, options: Options) -> list[str] | None:
    column = find_group_column(table, options)
    return None if column is None else _read_categorical(table, column)


def _find_split_column(table: Table) -> int | None:
    column = _find_column(table, _SPLIT_HEADERS)
    if column is not None and any(map(find_split_in_name, set(table.get_column(column)))):
        return column
    column = _find_column(table, list(_BOOLEAN_SPLIT_HEADERS))
    return column if column is not None and not _find_non_boolean_rows(table, column) else None


def suggest_group_columns(table: Table, used: Sequence[int], options: Options) -> Iterator[Problem]:
    """Warn about each column not in `used` that looks like a group ID, such as a patient's."""
    for column, name in enumerate(table.header or () if options.group is None else ()):
        tokens = set(split_words(name))
        names_group = tokens & _GROUP_WORDS and tokens <= {*_GROUP_WORDS, "id", "uid", "no", "number", "name"}
        if column in used or not (names_group or ("id" in tokens and len(tokens) > 1)):
            continue
        cells = table.get_column(column)
        is_alias = any(is_one_to_one(set(zip(cells, table.get_column(i), strict=True))) for i in used)
        if 2 < len(set(cells)) < len(cells) and not is_alias:
            yield Problem(
                "possible-group",
                f"The {len(cells):,} images of {table.name} share {len(set(cells)):,} values of {name!r}. "
                f"If images with one value belong together, keep them in one split with `group={name!r}`.",
                group=name if names_group and is_subject_id(name, len(set(cells))) else None,
            )


def find_index_columns(table: Table) -> list[int]:
    """Find the columns with a row index's header, as pandas and R write it."""
    return [i for i, name in enumerate(table.header or ()) if _normalize_header(name) in _INDEX_HEADERS]


def find_unassigned_columns(table: Table, options: Options, *used: int) -> list[int]:
    """Find the columns that are not in `used` and are not the split, the group or a row index."""
    assigned = {*used, find_group_column(table, options), _find_split_column(table)}
    return sorted(set(range(table.width)).difference(assigned, find_index_columns(table)))


def has_unique_integers(table: Table, column: int) -> bool:
    cells = list(map(normalize_label, table.get_column(column)))
    return len(set(cells)) == len(cells) and all(cell.isdigit() for cell in cells)


def describe_column(table: Table, column: int) -> str:
    if table.header and table.header[column]:
        return f"the column {table.header[column]!r}"
    return {0: "the first column", table.width - 1: "the last column"}.get(column, f"column {column + 1}")


def describe_cell(table: Table, row: int, column: int) -> str:
    return f"{table.format_location(row)}: {describe_column(table, column)}"


def read_required(table: Table, column: int, *, allow_empty: bool = False) -> list[str]:
    """Return a column's cells, or raise InputError at the first missing value."""
    cells = table.get_column(column)
    for row, cell in enumerate(cells):
        if cell in _MISSING and (cell or not allow_empty):
            raise InputError(f"{describe_cell(table, row, column)} is {repr(cell) if cell else 'empty'}.")
    return cells


def _read_categorical(table: Table, column: int) -> list[str]:
    cells = read_required(table, column)
    names = {cell: normalize_label(cell) for cell in set(cells)}
    if _has_thousands_separators(set(cells)):
        names = {cell: re.sub("[.,]", "", cell) for cell in names}
    return [names[cell] for cell in cells]


def _has_thousands_separators(cells: set[str]) -> bool:
    """Whether "1,000" is a thousand. If it were 1, the other integers would have decimals too."""
    grouped = set(filter(_THOUSANDS.fullmatch, cells))
    excludes_decimals = bool(cells - grouped) or not all(map(is_number, grouped))
    is_round = all(cell[-4] == "," or cell.endswith("00") for cell in grouped)
    return bool(grouped) and excludes_decimals and is_round and all(map(str.isdecimal, cells - grouped))


def read_row_splits(table: Table) -> list[str] | None:
    """Return each row's split, or None if the table has no split column."""
    if (column := _find_split_column(table)) is None:
        return None
    cells = table.get_column(column)
    if split_pair := _BOOLEAN_SPLIT_HEADERS.get(_normalize_header((table.header or [])[column])):
        return [split_pair[value] for value in _parse_booleans(cells)]
    splits = {cell: find_split_in_name(cell) for cell in dict.fromkeys(cells)}
    if {"publictest", "privatetest"} <= set(map(_normalize_header, splits)):  # as in FER-2013
        splits |= {cell: "validation" for cell in splits if _normalize_header(cell) == "publictest"}
    for cell, split in splits.items():
        if split is None:
            location = table.format_location(cells.index(cell))
            raise InputError(f"{location}: the split is {cell!r}, not train, validation or test.")
    return [str(splits[cell]) for cell in cells]


def split_examples(table: Table, examples: Examples, default_split: str) -> dict[str, Examples]:
    splits = read_row_splits(table)
    return {default_split: examples} if splits is None else examples.partition_by_split(splits)


def is_label_header(cell: str) -> bool:
    return _normalize_header(cell) in _LABEL_HEADERS


def find_label_columns(table: Table, options: Options) -> list[int]:
    """Resolve `options.label_column`, or by default find the column with a label's header, if any."""
    if (requested := options.label_column) is None:
        return [] if (column := _find_column(table, _LABEL_HEADERS)) is None else [column]
    if isinstance(requested, str | int):
        name = str(requested)
        requested = [name] if _find_column(table, [name]) is not None else name.split(",")
    return [_resolve_column(table, str(name).strip()) for name in requested]


def infer_label_columns(table: Table, candidates: list[int], options: Options) -> list[int]:
    """Select the only candidate, or all if they are boolean. With `multi_label`, others are ignored."""
    if not candidates:
        raise InputError(f"{table.path} has no column of labels.")
    if len(candidates) == 1:
        return candidates
    boolean = [i for i in candidates if len(_find_non_boolean_rows(table, i)) <= len(table) // 10]
    if boolean == candidates or (options.multi_label and len(boolean) > 1):
        return boolean
    choices = format_truncated_list([describe_column(table, column) for column in candidates])
    raise InputError(f"The labels in {table.path} could be in {choices}. Select one with `label_column`.")


def describe_label_columns(table: Table, indices: Sequence[int]) -> str:
    return describe_column(table, indices[0]) if len(indices) == 1 else f"{len(indices)} columns of 0 and 1"


def read_labels(table: Table, indices: list[int], options: Options, *, use_header: bool = True) -> Labels:
    """Read the columns at `indices`. Several are multi-hot, named by the header or else 0, 1, 2..."""
    if len(indices) == 1:
        return Labels(_read_label_column(table, indices[0], options))
    for column in indices:
        if rows := _find_non_boolean_rows(table, column):
            location, cell = describe_cell(table, rows[0], column), read_required(table, column)[rows[0]]
            raise InputError(f"{location} must contain only 0 and 1, not {cell!r}.")
    header = table.header if use_header else None
    names = tuple(
        normalize_nfc(header[column]) if header else str(rank) for rank, column in enumerate(indices)
    )
    if len(set(names)) < len(names):
        raise InputError(f"{table.path} has label columns with the same name. Rename all but one.")
    multi_hot = np.transpose([_parse_booleans(table.get_column(column)) for column in indices])
    return parse_multi_hot(multi_hot, names, str(table.path))


def _resolve_column(table: Table, name: str) -> int:
    """Resolve a header, a 1-based column number, "first" or "last" to a column index."""
    if (column := _find_column(table, [name])) is not None and not name.isdigit():
        return column
    indices = {"first": 0, "last": table.width - 1} | {str(index + 1): index for index in range(table.width)}
    if name not in indices:
        found = (
            f"the columns {format_truncated_list(table.header)}"
            if table.header
            else f"{table.width} columns and no header"
        )
        raise InputError(f"There is no label column {name!r}: {table.path} has {found}.")
    return indices[name]


def _find_non_boolean_rows(table: Table, column: int) -> list[int]:
    """Find the rows that violate the boolean spelling that fits the column best."""
    cells = table.get_column(column)
    values = {cell: normalize_label(cell).casefold() for cell in set(cells)}
    violations = ([i for i, cell in enumerate(cells) if values[cell] not in pair] for pair in _BOOLEAN_PAIRS)
    return min(violations, key=len)


def _parse_booleans(cells: list[str]) -> list[bool]:
    values = {cell: normalize_label(cell).casefold() in ("1", "true") for cell in set(cells)}
    return [values[cell] for cell in cells]


def _read_label_column(table: Table, column: int, options: Options) -> list[str]:
    """Cells that may contain several labels are not normalized, so that "1,0" does not become 1."""
    distinct = set(table.get_column(column)) - {""}
    is_numeric = all(map(is_number, distinct)) or _has_thousands_separators(distinct)
    has_separators = any(map(_LABEL_SEPARATOR.search, distinct))
    if options.multi_label:
        may_be_multi_label = has_separators or not is_numeric
    else:
        may_be_multi_label = options.multi_label is None and has_separators and not is_numeric
    if may_be_multi_label:
        names = list(map(normalize_nfc, read_required(table, column, allow_empty=True)))
    else:
        names = _read_categorical(table, column)

    non_integers = {name for name in set(names) if not name.lstrip("+-").isdigit()}
    if is_numeric and non_integers and not may_be_multi_label:
        row = next(row for row, name in enumerate(names) if name in non_integers)
        hint = " If the comma separates labels, pass `multi_label=True`." if "," in names[row] else ""
        raise InputError(
            f"{describe_cell(table, row, column)} contains {names[row]}, which is not a class: neither an "
            f"integer nor a name. {REGRESSION_HINT} Select the labels with `label_column`.{hint}"
        )
    if options.multi_label is None and is_continuous(names, table.header[column] if table.header else ""):
        raise InputError(
            f"In {table.path}, {describe_column(table, column)} has {len(set(names)):,} distinct numbers, "
            f"such as {names[0]}. {REGRESSION_HINT} If each is a class, pass `multi_label=False`."
        )
    return names
