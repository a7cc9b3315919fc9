"""Read image files as a dataset, reconciling the labels and splits from their paths and from listings."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jaxcnn.config.data_options import Options
from jaxcnn.data.contents import (
    EncodedImages,
    Examples,
    Label,
    Problem,
    SourceContents,
    UnlabeledDataError,
    report_ignored_files,
)
from jaxcnn.data.labels import is_one_to_one, match_zero_padding
from jaxcnn.data.names import SPLITS, find_split_in_name, format_truncated_list, parse_split_name, split_words
from jaxcnn.data.readers import columns
from jaxcnn.data.readers.listing import LABEL_FILE_WORDS, Entry, Listing, collect_entries
from jaxcnn.data.readers.locator import ImageLocator
from jaxcnn.data.readers.masks import find_masks
from jaxcnn.data.readers.path_labels import InferredLayout, infer_layout
from jaxcnn.data.readers.table import Table, is_text_file, read_tables
from jaxcnn.data.readers.tree import FileTree
from jaxcnn.errors import InputError


def read_listed_images(table: Table, options: Options, known_classes: set[str]) -> SourceContents | None:
    """Read the images that `table` names. Returns None if it names none."""
    tree = FileTree(table.path.parent, options.exclude)
    locator = ImageLocator(tree, lambda: _exclude_paths(tree.images, find_masks(tree)))
    if (listing := Listing.from_table(table, locator)) is None:
        return None
    if options.label_pattern is None and listing.find_label_candidates(options):
        listing, layout = listing.attach_labels(options, known_classes), InferredLayout()
    elif not (layout := infer_layout(tree, listing.paths, options, known_classes)).labels:
        raise layout.ambiguity or UnlabeledDataError(f"{table} has no column of labels.")
    entries = collect_entries([listing], layout.splits, locator, options)
    return _build_contents(tree, _fill_from_paths(entries, [listing], [], layout), [listing], layout, options)


def read_directory(
    tree: FileTree, tables: list[Path], options: Options, known_classes: set[str]
) -> SourceContents:
    """Read the images in `tree`, using those of `tables` that list them."""
    images = _exclude_paths(tree.images, find_masks(tree)) or tree.images
    layout, locator = infer_layout(tree, images, options, known_classes), ImageLocator(tree, lambda: images)
    selector = _ListingSelector(locator, layout, options)
    candidates = selector.read_listings(tables, known_classes)
    listings, errors = selector.select_listings(candidates), selector.errors
    has_table_labels = any(listing.labels for listing in listings)
    if not (layout.has_classes or has_table_labels or layout.ambiguity):
        for path, error in errors.items():  # the table is a more likely label source than the file names
            if not is_text_file(path):
                raise error

    entries = collect_entries(listings, layout.splits, locator, options)
    entries = _fill_from_paths(entries, listings, images, layout)
    unlabeled = _exclude_paths(images, {entry.path for entry in entries if entry.label is not None})
    labeled_splits = {entry.split for entry in entries if entry.label is not None}
    needs_train = not known_classes and (layout.ambiguity or "train" in layout.splits.values())
    first_error = next(iter(errors.values()), None)
    if not labeled_splits or (needs_train and "train" not in labeled_splits and unlabeled):
        raise layout.ambiguity or first_error or _build_unlabeled_error(tree, unlabeled[0])

    contents = _build_contents(tree, entries, listings, layout, options)
    problems = [*contents.problems, *_report_unused_images(tree, images, entries, listings, layout)]
    prefix = "" if has_table_labels else f"The classes come from the {layout.label_source}. "
    problems += report_ignored_files(list(errors), "table", "not followed", f"{prefix}{first_error}")
    unused = set(listings) - {entry.listing for entry in entries}
    files = [listing.table.path for listing in candidates if listing not in unused or listing.labels]
    files += [listing.splits_file for listing in candidates if listing.splits_file]
    return replace(contents, problems=tuple(problems), files=tuple(files))


def _exclude_paths(paths: Sequence[str], excluded: Collection[str]) -> list[str]:
    return [path for path in paths if path not in excluded]


@dataclass
class _ListingSelector:
    """Selects the tables to use. `errors` collects the reason for each table that it rejects."""

    locator: ImageLocator
    layout: InferredLayout
    options: Options
    errors: dict[Path, InputError] = field(default_factory=dict)

    def read_listings(self, files: Sequence[Path], known_classes: set[str]) -> list[Listing]:
        """Read the tables that assign labels or splits to images."""
        listings, other_tables, layout, label_file = [], [], self.layout, self.options.labels
        classes = known_classes.union(layout.labels.values() if layout.has_classes else ())
        for file in dict.fromkeys([Path(label_file), *files] if label_file else files):
            is_text, is_requested = is_text_file(file), file == label_file
            if label_file and not (is_requested or is_text):
                continue
            try:
                for table in read_tables(file):
                    if (listing := Listing.from_table(table, self.locator, classes)) is None:
                        other_tables.append(table)
                    elif any(map(os.path.exists, listing.paths)):
                        listings.append(listing)
                    else:
                        raise InputError(f"{table} names missing images, such as {listing.paths[0]}.")
            except InputError as error:
                is_split_file = parse_split_name(file.stem) and file.stat().st_size
                if is_requested or (is_split_file and (is_text or not layout.has_classes)):
                    raise
                if (
                    not is_text
                    or find_split_in_name(file.name)
                    or LABEL_FILE_WORDS & set(split_words(file.name))
                ):
                    self.errors[file] = error
        if label_file and not any(listing.table.path == label_file for listing in listings):
            raise InputError(f"No column of {label_file} names the images in {self.locator.tree.root}.")

        usable = []
        for listing in listings:
            listing = self._try_attach_labels(listing.attach_splits_file(other_tables), classes)
            if listing.labels or listing.has_splits:
                usable.append(listing)
            else:
                reason = f"{listing.table} names images, but neither their labels nor their split."
                self.errors.setdefault(listing.table.path, InputError(reason))
        return usable

    def _try_attach_labels(self, listing: Listing, classes: set[str]) -> Listing:
        """If the paths define the classes, a table with unreadable labels may still define the splits."""
        options, layout = self.options, self.layout
        is_requested = listing.table.path == options.labels
        has_other_source = options.label_pattern or options.labels
        if not is_requested and (has_other_source or not listing.find_label_candidates(options)):
            return listing
        try:
            return listing.attach_labels(options, classes)
        except InputError as error:
            has_fallback = layout.has_classes or (layout.label_source and listing.is_text)
            is_requested |= options.label_column is not None and listing.is_top_level
            if is_requested or (listing.has_splits and not has_fallback):
                raise
            if not listing.is_text and all(map(str.isdecimal, listing.table.get_column(listing.file_column))):
                listing = replace(listing, split=None, row_splits=None)  # may be the epochs of a training log
            if not listing.has_splits:
                self.errors[listing.table.path] = error
            return listing

    def select_listings(self, listings: list[Listing]) -> list[Listing]:
        """If the paths define the classes, drop redundant listings, and raise InputError on a conflict."""
        options, layout, tree = self.options, self.layout, self.locator.tree
        if not layout.has_classes or options.labels or options.label_column is not None:
            return listings
        classes, selected, adds_information = set(layout.labels.values()), [], False
        leaves = {
            parts[-1] for parts in tree.images_by_directory if parts and not parse_split_name(parts[-1])
        }
        for listing in listings:
            table, pairs = listing.table, _collect_label_pairs([listing], layout)
            is_renaming = is_one_to_one(pairs)
            hint = (
                f"To use the table, pass `labels={str(table.path)!r}`; to use the directories, "
                f"`exclude={tree.to_relative(str(table.path))!r}`."
            )
            for (name, label), image in pairs.items():
                if label != name and label in classes and not (listing.is_text and is_renaming):
                    raise InputError(
                        f"{table} labels {image} {label!r}, but its directory is {name!r}. {hint}"
                    )
            is_constant = len({label for _, label in pairs}) == 1 < len(pairs)
            if is_constant or not (is_renaming or listing.has_unambiguous_labels(classes)):
                error = InputError(f"The classes could be the directories, or in {listing.layout}. {hint}")
                if listing.is_top_level and not is_constant:
                    raise error
                listing = replace(listing, labels=None)
                if not listing.has_splits:
                    self.errors[table.path] = error
                    continue
            selected.append(listing)
            adds_information |= bool(listing.labels) and not is_renaming
            adds_information |= listing.has_splits and (listing.is_text or not listing.labels)
            adds_information |= listing.is_top_level and len(leaves) <= 1  # the classes are not the leaves
            adds_information |= columns.find_group_column(table, options) is not None
        entries = collect_entries(selected, layout.splits, self.locator, options)
        top_level_splits = {entry.split for entry in entries if entry.listing and entry.listing.is_top_level}
        adds_information |= len(top_level_splits) > 1 or any(
            entry.path in layout.unlabeled_reasons
            or entry.split != layout.splits.get(entry.path, entry.split)
            for entry in entries
        )
        return selected if adds_information else []


def _collect_label_pairs(listings: Sequence[Listing], layout: InferredLayout) -> dict[tuple[str, Label], str]:
    """Map each (label from the path, label from a table) that occurs to an example image."""
    return {
        (layout.labels[path], label): path
        for listing in listings
        for path, label in zip(listing.paths, listing.labels.values if listing.labels else (), strict=False)
        if path in layout.labels
    }


def _fill_from_paths(
    entries: list[Entry], listings: list[Listing], images: Sequence[str], layout: InferredLayout
) -> list[Entry]:
    """Add the labels and the splits that `layout` has and `listings` lack."""
    labeled = [listing for listing in listings if listing.labels]
    pairs, classes = _collect_label_pairs(labeled, layout), set(layout.labels.values())
    all_text = all(listing.is_text for listing in labeled)
    is_consistent = is_one_to_one(pairs) or classes.issuperset(label for _, label in pairs)
    if labeled and not (is_consistent and (layout.has_classes or (all_text and layout.label_source))):
        return entries

    listed, listed_splits = {entry.path for entry in entries}, {entry.split for entry in entries}
    unlisted = [
        Entry(path, layout.splits[path], layout.labels[path])
        for path in images
        if path in layout.labels and path not in listed and layout.splits[path] not in listed_splits
    ]
    is_mixed = unlisted or any(entry.label is None and entry.path in layout.labels for entry in entries)
    renames: dict[Label | None, str] = {}
    if is_mixed or not all(listing.is_top_level and not listing.is_text for listing in labeled):
        table_labels = {entry.label for entry in entries if isinstance(entry.label, str)}
        renames.update(match_zero_padding(table_labels, classes).items())
        renames.update((label, name) for name, label in (pairs if is_one_to_one(pairs) else ()))

    def resolve_label(entry: Entry) -> Label | None:
        return layout.labels.get(entry.path) if entry.label is None else renames.get(entry.label, entry.label)

    return [entry._replace(label=resolve_label(entry)) for entry in entries] + unlisted


def _build_contents(
    tree: FileTree, entries: list[Entry], listings: list[Listing], layout: InferredLayout, options: Options
) -> SourceContents:
    labeled = next((listing for listing in listings if listing.labels), None)
    splits = {}
    for split in SPLITS:
        if members := [entry for entry in entries if entry.split == split and entry.label is not None]:
            paths, listing = [entry.path for entry in members], members[0].listing
            labels = [entry.label for entry in members if entry.label is not None]
            source = str(listing.table if listing else tree.root) + (
                "" if split == "train" else f" ({split})"
            )
            images = EncodedImages.from_files(paths, source)
            splits[split] = Examples(images, labels, paths, source, _resolve_groups(members, tree, options))
            if listing and labeled and labeled.labels:
                splits[split] = splits[split].mark_as_tabular(labeled.labels)

    descriptions, problems = [], []
    if labeled is None or any(entry.listing is None for entry in entries):
        descriptions.append(layout.description)
        problems += layout.problems
    if listings:
        descriptions.append(
            f"images listed in {format_truncated_list([listing.layout for listing in listings], max_items=3)}"
        )
    if labeled:
        used_columns = [labeled.file_column, *labeled.label_columns]
        problems += columns.suggest_group_columns(labeled.table, used_columns, options)
    return SourceContents(splits, "; ".join(descriptions), problems=tuple(problems))


def _resolve_groups(entries: list[Entry], tree: FileTree, options: Options) -> list[str] | None:
    """Return each entry's group ID. `options.group` is a column name or a regular expression for paths."""
    if options.group is None:
        return None
    if any(entry.group for entry in entries):
        return [entry.group or entry.path for entry in entries]
    groups = tree.match_pattern([entry.path for entry in entries], options.group, "group")
    if None not in groups:
        return list(map(str, groups))
    if entries[0].split != "train" and not any(groups):  # a test table often lacks the column
        return [entry.path for entry in entries]
    path = tree.to_relative(entries[groups.index(None)].path)
    raise InputError(f"`group={options.group!r}` is not a column, and matches nothing in the path {path}.")


def _report_unused_images(
    tree: FileTree, images: list[str], entries: list[Entry], listings: list[Listing], layout: InferredLayout
) -> Iterator[Problem]:
    used, existing = {entry.path for entry in entries if entry.label is not None}, set(images)
    yield from report_ignored_files(_exclude_paths(tree.images, existing | used), "mask", "beside the images")
    by_reason = defaultdict(list)
    for path in _exclude_paths(images, used):
        if not listings:
            by_reason[layout.unlabeled_reasons[path]].append(path)
        else:
            is_unlisted = path in layout.labels and not any(listing.labels for listing in listings)
            by_reason["that no split lists" if is_unlisted else "with no label"].append(path)
    unlabeled = [entry.path for entry in entries if entry.label is None]
    by_reason["listed but not found"] = _exclude_paths(unlabeled, existing)
    for reason, paths in by_reason.items():
        yield from report_ignored_files(paths, "image", reason)


def _build_unlabeled_error(tree: FileTree, example: str) -> UnlabeledDataError:
    return UnlabeledDataError(
        f"The images in {tree.root}, such as {tree.to_relative(example)}, have no labels. Put them in a "
        "directory for each class, add a table of file names and labels, or pass `label_pattern` if the "
        f"label is in the path.{tree.describe_other_files()}"
    )
