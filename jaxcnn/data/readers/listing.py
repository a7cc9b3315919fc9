"""Listings: tables that name image files, optionally with their labels, splits and groups."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from jaxcnn.config.data_options import Options
from jaxcnn.data.contents import Label, Labels
from jaxcnn.data.names import (
    IMAGE_SUFFIXES,
    find_split_in_name,
    format_truncated_list,
    parse_split_name,
    split_words,
)
from jaxcnn.data.readers import columns
from jaxcnn.data.readers.locator import ImageLocator
from jaxcnn.data.readers.masks import MASK_WORDS
from jaxcnn.data.readers.table import MIN_PIXEL_COUNT, Table, is_number, is_text_file
from jaxcnn.errors import InputError

LABEL_FILE_WORDS = {"label", "labels", "class", "classes", "train", "truth", "gt"}


@dataclass(frozen=True, eq=False)
class Listing:
    """A table whose `file_column` resolves to `paths`."""

    table: Table
    file_column: int
    paths: list[str]
    split: str | None  # from the name of the table's file or directory
    row_splits: list[str] | None  # from a column, or from `splits_file`
    is_top_level: bool  # whether the table is directly in the root or in a split directory
    splits_file: Path | None = None
    labels: Labels | None = None
    label_columns: tuple[int, ...] = ()

    @classmethod
    def from_table(cls, table: Table, locator: ImageLocator, classes: Collection[str] = ()) -> Self | None:
        """Return None if `table` names no images. A directory named in `classes` is not a split."""
        if (found := _find_file_column(table, locator)) is None:
            return None
        table, file_column = found
        parent, root = table.path.parent, locator.tree.root
        may_be_split = parent != root and parent.name not in classes
        split = find_split_in_name(table.name) or (parse_split_name(parent.name) if may_be_split else None)
        row_splits, paths = columns.read_row_splits(table), []
        for row, cell in enumerate(table.get_column(file_column)):
            matches = locator.find_matches(cell, table.path, row_splits[row] if row_splits else split)
            if len(matches) > 1 or not cell:
                reason = (
                    f"{cell} could be any of {format_truncated_list(matches)}"
                    if cell
                    else "the file name is empty"
                )
                raise InputError(f"{table.format_location(row)}: {reason}. Use a path relative to {parent}.")
            paths.append(matches[0] if matches else str(parent / cell))  # decoding reports a missing file
        is_top_level = root in (parent, parent.parent if parse_split_name(parent.name) else None)
        return cls(table, file_column, paths, split, row_splits, is_top_level)

    @property
    def has_splits(self) -> bool:
        return bool(self.split or self.row_splits)

    @property
    def is_trainval(self) -> bool:
        return self.row_splits is None and "trainval" in "".join(split_words(self.table.name)).replace(
            "and", ""
        )

    @property
    def is_text(self) -> bool:
        return is_text_file(self.table.path)

    @property
    def layout(self) -> str:
        sources = f"files from {columns.describe_column(self.table, self.file_column)}"
        if self.labels:
            sources += f", labels from {columns.describe_label_columns(self.table, self.label_columns)}"
        return f"{self.table.name} ({sources})"

    def attach_labels(self, options: Options, classes: Collection[str] = ()) -> Self:
        """Read the labels. Of several candidate columns, one with only names in `classes` is preferred."""
        table, candidates = self.table, self.find_label_candidates(options)
        if not (indices := columns.find_label_columns(table, options)):
            if (
                len(candidates) == 2
                and not table.header
                and columns.has_unique_integers(table, candidates[0])
            ):
                del candidates[0]
            names = {name for name in classes if not is_number(name)}
            matching = [i for i in candidates if names and names.issuperset(table.get_column(i))]
            candidates = matching or candidates
            if len(candidates) == 1 and len(set(table.get_column(candidates[0]))) == len(table) > 2:
                columns.read_labels(table, candidates, options)  # continuous values get a more specific error
                if self.split in (None, "train") and not matching:
                    raise InputError(
                        f"In {table}, {columns.describe_column(table, candidates[0])} differs in every row. "
                        "If it does contain the labels, select it with `label_column`."
                    )
            indices = columns.infer_label_columns(table, candidates, options)
        labels = columns.read_labels(table, indices, options)
        first_rows: dict[str, int] = {}
        for row, (path, label) in enumerate(zip(self.paths, labels.values, strict=True)):
            if labels.values[first_row := first_rows.setdefault(path, row)] != label:
                raise InputError(
                    f"{table.format_location(row)}: {table.get_row(row)[self.file_column]} is {label!r}, but "
                    f"{labels.values[first_row]!r} on line {table.line_numbers[first_row]}. Give each image "
                    "one row, with all its labels."
                )
        return replace(self, labels=labels, label_columns=tuple(indices))

    def has_unambiguous_labels(self, directory_names: Collection[str]) -> bool:
        """Whether the label columns are certainly classes, not other metadata such as the author."""
        header, indices = self.table.header, self.label_columns
        if len(indices) > 1 or (header and columns.is_label_header(header[indices[0]])):
            return True
        if self.is_top_level and not self.is_text:
            is_numbered = all(any(map(str.isdigit, name)) for name in directory_names)
            return is_numbered or not header or not LABEL_FILE_WORDS.isdisjoint(split_words(self.table.name))
        return False

    def attach_splits_file(self, tables: Sequence[Table]) -> Self:
        """Join with train_test_split.txt, if in `tables`, on the image ID in the first column (CUB-200)."""
        for other in tables:
            is_match = other.path == self.table.path.with_name("train_test_split.txt") and other.width == 2
            if is_match and other.get_column(0) == self.table.get_column(0):
                splits = ["train" if cell == "1" else "test" for cell in other.get_column(1)]
                return replace(self, row_splits=splits, splits_file=other.path)
        return self

    def find_label_candidates(self, options: Options) -> list[int]:
        last_row = self.table.get_row(-1)
        unassigned = columns.find_unassigned_columns(self.table, options, self.file_column)
        return [column for column in unassigned if not _has_image_suffix([last_row[column]])]


class Entry(NamedTuple):
    """An image, and the listing that names it, if any."""

    path: str
    split: str
    label: Label | None
    group: str | None = None
    listing: Listing | None = None


def collect_entries(
    listings: Sequence[Listing], path_splits: Mapping[str, str], locator: ImageLocator, options: Options
) -> list[Entry]:
    """Merge the rows of `listings`. One without splits supplies missing labels and unlisted images."""

    def build_entries(listing: Listing) -> list[Entry]:
        paths, row_count = listing.paths, len(listing.paths)
        splits: Sequence[str | None] | None = listing.row_splits
        if splits is None:
            splits = list(map(locator.get_split, paths))
            spans_splits = len(listings) == 1 and None not in splits and len(set(splits)) > 1
            if listing.split and not spans_splits:
                splits = [listing.split] * row_count
            elif None in splits:
                splits = [path_splits.get(path, "train") for path in paths]
        labels = listing.labels.values if listing.labels else [None] * row_count
        groups: Sequence[str | None] | None = columns.read_groups(listing.table, options)
        rows = zip(paths, map(str, splits), labels, groups or [None] * row_count, strict=True)
        return [Entry(*row, listing) for row in rows if not locator.tree.is_excluded(row[0])]

    entries = _merge_entries([build_entries(x) for x in listings if x.has_splits and not x.is_trainval])
    if not any(entry.split == "train" for entry in entries):
        listed = {entry.path for entry in entries}
        trainval = _merge_entries([build_entries(listing) for listing in listings if listing.is_trainval])
        entries += [entry for entry in trainval if entry.path not in listed]
    has_train = any(entry.split == "train" for entry in entries)
    unsplit = [listing for listing in listings if not listing.has_splits]
    if not unsplit or (has_train and all(entry.label is not None for entry in entries)):
        return entries
    fallbacks = _merge_entries(list(map(build_entries, unsplit)))
    by_path, listed = {entry.path: entry for entry in fallbacks}, {entry.path for entry in entries}
    for index, entry in enumerate(entries):
        if entry.label is None and entry.path in by_path:
            entries[index] = by_path[entry.path]._replace(split=entry.split, listing=entry.listing)
    unlisted = (entry for entry in fallbacks if entry.path not in listed)
    return entries + [entry for entry in unlisted if not (has_train and entry.split == "train")]


def _merge_entries(tables: list[list[Entry]]) -> list[Entry]:
    """Concatenate the tables. Two for the same split must be disjoint or equivalent."""
    entries: list[Entry] = []
    seen: dict[tuple[str, str], Entry] = {}  # by path and split
    row_counts: dict[Listing | None, int] = {}
    for rows in sorted(filter(None, tables), key=lambda rows: rows[0].label is None):
        duplicates = [(entry, seen[entry[:2]]) for entry in rows if entry[:2] in seen]
        if not duplicates:
            entries += rows
            seen |= {entry[:2]: entry for entry in rows}
            row_counts[rows[0].listing] = len(rows)
            continue
        current, previous = duplicates[0]
        is_copy = len(duplicates) == len(rows) == row_counts[previous.listing]
        if not (is_copy and all(entry.label in (None, other.label) for entry, other in duplicates)):
            names = [entry.listing.table.path.name for entry in (previous, current) if entry.listing]
            raise InputError(
                f"Either of {' and '.join(names)} could define the {current.split} split. Pass "
                f"`exclude={names[1]!r}` or `exclude={names[0]!r}`, or pass one of them as the data source."
            )
    return entries


def _find_file_column(table: Table, locator: ImageLocator) -> tuple[Table, int] | None:
    """Return `table`, with its header promoted if it has one, and the index of its column of file names."""
    first_row = table.get_row(0)
    sample = [table.get_row(row) for row in range(len(table) - 1, -1, -max(1, len(table) // 20))]
    is_wide = sum(map(is_number, sample[0])) >= MIN_PIXEL_COUNT

    def score_column(column: int) -> tuple[bool, bool, int, int]:
        cells = {row[column] for row in sample} - {""}
        is_pixel = is_wide and is_number(sample[0][column])
        match_count = 0 if is_pixel else sum(bool(locator.find_matches(cell, table.path)) for cell in cells)
        has_suffix = _has_image_suffix(cells)
        text = f"{(table.header or first_row)[column]} {sample[0][column]}"
        is_mask = has_suffix and not MASK_WORDS.isdisjoint(split_words(text))
        return has_suffix, not is_mask, match_count, column  # the later wins a tie: a row index comes first

    has_suffix, _, match_count, column = max(map(score_column, range(table.width)))
    if not has_suffix and 2 * match_count < len(sample):
        if len(table) == 1 and table.width > 1 and not any(map(is_number, first_row)):
            table.promote_header()  # raises InputError: a header but no rows
        return None
    if has_suffix:
        starts_with_data = _has_image_suffix(first_row)
    else:  # only its digits distinguish the stem of a missing file from a header
        cell = first_row[column]
        starts_with_data = bool(locator.find_matches(cell, table.path) or re.search(r"\d", cell))
    return table if starts_with_data else table.promote_header(), column


def _has_image_suffix(cells: Collection[str]) -> bool:
    return any(cell.partition("?")[0].lower().endswith(IMAGE_SUFFIXES) for cell in cells)
