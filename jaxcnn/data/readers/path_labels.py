"""Infer labels from image paths: from directory names, file names or `label_pattern`."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from jaxcnn.config.data_options import Options
from jaxcnn.data.contents import Problem
from jaxcnn.data.limits import MAX_CLASSES, require_within_limit
from jaxcnn.data.names import (
    SPLITS,
    find_split_in_name,
    format_truncated_list,
    get_stem,
    is_subject_id,
    normalize_nfc,
    parse_split_name,
    sort_naturally,
    split_words,
)
from jaxcnn.data.readers import path_splits
from jaxcnn.data.readers.path_splits import ClassPaths, build_depth_pattern, is_generic_name
from jaxcnn.data.readers.tree import Directory, FileTree, ImagesByDirectory, count_images
from jaxcnn.errors import InputError

_UNLABELED_NAMES = {"unknown", "unlabeled", "unlabelled"}
_SUBJECT_WORDS = {"patient", "case", "slide", "scan", "study", "session"}
_SHARD_WORDS = {"fold", "part", "batch", "shard", "chunk", "split", "site", "images"}
_CAMERA_WORDS = {"img", "image", "dsc", "dscn", "dscf", "pxl", "pic", "photo", "frame", "screenshot", "scan"}
_FILE_NAME_PATTERNS = (
    re.compile(r"(?i:label|class)(?:[ _=-]|(?=\d))([^\W_]+)"),  # id_7_label_3
    re.compile(r"^([^\W\d_]\D+?)(?<![ ._(-])[ ._(-]*\d[\d ._()-]*$"),  # cat.7, golden_retriever (7)
    re.compile(r"^\d[\d ._-]*([^\W\d_]\D+)$"),  # 007_cat
)


@dataclass
class InferredLayout:
    """The splits and labels that image paths imply. Every dict is keyed by path."""

    splits: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    unlabeled_reasons: dict[str, str] = field(default_factory=dict)
    label_source: str | None = None  # "directories", "file names" or "pattern"; None if under two classes
    description: str = ""
    problems: list[Problem] = field(default_factory=list)
    ambiguity: InputError | None = None  # if set, the paths have two interpretations and the rest is empty

    @cached_property
    def has_classes(self) -> bool:
        """Whether the labels are authoritative, not only a fallback for a missing table."""
        if self.label_source == "directories":
            return not _are_partitions(set(self.labels.values()))
        return self.label_source == "pattern"


def infer_layout(
    tree: FileTree, paths: Sequence[str], options: Options, known_classes: set[str]
) -> InferredLayout:
    """Infer splits and labels for `paths`. `known_classes`, from a trained run, resolve ambiguities."""
    images, layout, pattern = tree.group_by_directory(paths), InferredLayout(), options.label_pattern
    try:
        depth, names = path_splits.find_split_level(
            images, known_classes, ignore_ambiguity=pattern is not None
        )
        splits = path_splits.group_by_split(images, depth, names)
        for split, directories in splits.items():
            layout.splits |= {path: split for directory in directories for path in images[directory]}
        outside = (path for path in paths if path not in layout.splits)
        layout.unlabeled_reasons = dict.fromkeys(outside, "outside the split directories")
        if pattern is None:
            _label_by_directory(layout, images, splits, known_classes, options)
    except InputError as error:
        return InferredLayout(ambiguity=error)

    if pattern is not None:
        _label_by_pattern(layout, tree, pattern)
    elif layout.label_source is None and known_classes.isdisjoint(layout.labels.values()):
        _label_by_file_name(layout, known_classes)
    require_within_limit(MAX_CLASSES, len(set(layout.labels.values())), "classes", tree.root)
    if names:
        parts = (f"{split} ({name}/)" for split in SPLITS for name in names if names[name] == split)
        layout.description = f"directories for {', '.join(parts)}, with {layout.description}"
    return layout


def _are_partitions(names: Collection[str], keywords: set[str] = _SHARD_WORDS | _SUBJECT_WORDS) -> bool:
    """Whether directories such as "fold_1" and "fold_2" only partition the images, and are not classes."""
    return any(
        all(word in split_words(name) and len(split_words(name)) <= 2 for name in names) for word in keywords
    )


def _label_by_directory(
    layout: InferredLayout,
    images: ImagesByDirectory,
    splits: dict[str, ClassPaths],
    known_classes: set[str],
    options: Options,
) -> None:
    classes, level = set(known_classes), 0
    for index, (split, class_paths) in enumerate(splits.items()):
        class_paths = _strip_wrapper_directories(layout, images, class_paths, classes)
        if index == 0:
            level = _find_class_level(layout, images, class_paths, known_classes, options)
        labels = {directory: _select_class(parts, level, classes) for directory, parts in class_paths.items()}
        found = {label for label in labels.values() if label is not None}
        if len(found) == 1 and not found <= classes and _is_placeholder(*found, has_classes=bool(classes)):
            labels, found = dict.fromkeys(labels), set()
        reason = "in no class directory" if found else f"of the {split} split, which has no class directories"
        for directory, label in labels.items():
            if label is None:
                layout.unlabeled_reasons |= dict.fromkeys(images[directory], reason)
            else:
                layout.labels |= dict.fromkeys(images[directory], label)
        if index == 0:
            classes |= found
            layout.label_source = "directories" if len(found) > 1 else None
    layout.description = "an image directory for each class"


def _is_placeholder(name: str, *, has_classes: bool) -> bool:
    is_unlabeled = has_classes and name.lower() in _UNLABELED_NAMES
    return is_unlabeled or is_generic_name(name) or bool(find_split_in_name(name))


def _strip_wrapper_directories(
    layout: InferredLayout, images: ImagesByDirectory, class_paths: ClassPaths, classes: set[str]
) -> ClassPaths:
    """Descend into directories that only wrap the classes, and mark the images outside them as unlabeled."""
    while True:
        children: dict[str, set[str]] = {}  # of each top-level directory
        for parts in filter(None, class_paths.values()):
            children.setdefault(parts[0], set()).update(parts[1:2])
        copies = [top for top in children if len(children) > 2 and children[top] >= children.keys() - {top}]
        wrappers = [top for top in children if len(children[top]) > 1 and is_generic_name(top)]
        if len(children) == 1:
            nested_count = count_images(images, [key for key, parts in class_paths.items() if len(parts) > 1])
            wrappers = list(children) if 2 * nested_count > count_images(images, class_paths) else []
        if len(wrappers) == 1 and (wrappers[0] not in classes or children[wrappers[0]] <= classes):
            kept = {key: parts[1:] for key, parts in class_paths.items() if parts[:1] == (wrappers[0],)}
            reason = f"outside {wrappers[0]}/, which has the classes"
        elif len(copies) == 1:
            kept = {key: parts for key, parts in class_paths.items() if parts[:1] != (copies[0],)}
            reason = f"in {copies[0]}/, which repeats its sibling class directories"
        else:
            return class_paths
        for directory in class_paths.keys() - kept.keys():
            layout.unlabeled_reasons |= dict.fromkeys(images[directory], reason)
        class_paths = kept


def _find_class_level(
    layout: InferredLayout,
    images: ImagesByDirectory,
    class_paths: ClassPaths,
    known_classes: set[str],
    options: Options,
) -> int:
    """Return the index of the class component in `class_paths`: 0, unless deeper names recur."""
    names: dict[int, set[str]] = {}  # by level
    for level in range(max(map(len, class_paths.values()), default=0)):
        directories = [directory for directory, parts in class_paths.items() if len(parts) > level]
        if not level or count_images(images, directories) >= 0.9 * count_images(images, class_paths):
            names[level] = {class_paths[directory][level] for directory in directories}
    if not names or known_classes:
        return next((level for level in names if names[level] <= known_classes), 0)

    def build_pattern(level: int) -> str:
        directory, parts = next(item for item in class_paths.items() if len(item[1]) > level)
        return build_depth_pattern(directory.index(parts[level]))

    def describe_level(level: int) -> str:
        examples = format_truncated_list(sort_naturally(names[level]), max_items=3)
        return f"{examples}: `label_pattern={build_pattern(level)!r}`"

    def count_parents_per_name(level: int) -> float:
        pairs = {(parts[0], parts[level]) for parts in class_paths.values() if len(parts) > level}
        return len(pairs) / len(names[level])

    deeper = [
        level for level in names if level and len(names[level]) > 1 and not _are_partitions(names[level])
    ]
    if _are_partitions(names[0]):
        candidates = [level for level in deeper if count_parents_per_name(level) >= 1.5] or [0]
    else:
        candidates, min_parents = [0], max(2, 0.6 * len(names[0]))
        for level in (level for level in deeper if count_parents_per_name(level) >= min_parents):
            if _are_numbered(names[level]) and not _are_numbered(names[0]):
                message = "The class directories have the same subdirectories. If those are the classes, "
                layout.problems.append(Problem("ambiguous", message + describe_level(level)))
            else:
                candidates.append(level)
    if len(candidates) > 1:
        raise InputError(
            "Every directory has the same subdirectories, so the classes could be\n  "
            + "\n  ".join(map(describe_level, candidates))
            + "\nIf some are only versions of the same images, omit those with `exclude`."
        )
    for level in names if options.group is None else ():
        if level != candidates[0] and len(names[level]) > 1 and _are_partitions(names[level], _SUBJECT_WORDS):
            example, pattern = min(names[level]), build_pattern(level)
            message = f"To keep each directory such as {example}/ in one split, pass `group={pattern!r}`."
            group = pattern if is_subject_id(example, len(names[level])) else None
            layout.problems.append(Problem("possible-group", message, group=group))
    return candidates[0]


def _are_numbered(names: set[str]) -> bool:
    """Whether the names look like dates or sequence numbers. "0" and "1" alone are more likely classes."""
    return all(re.search(r"\d", name) for name in names) and names != {"0", "1"}


def _select_class(parts: Directory, level: int, classes: Collection[str]) -> str | None:
    """Prefer a name in `classes` up to `level`: a test split may lack the training split's fold level."""
    default = parts[level] if level < len(parts) else None
    return next((name for name in (default, *parts[:level]) if name in classes), default)


def _label_by_pattern(layout: InferredLayout, tree: FileTree, pattern: str) -> None:
    paths = list(layout.splits)
    for path, label in zip(paths, tree.match_pattern(paths, pattern, "label_pattern"), strict=True):
        if label is None:
            layout.unlabeled_reasons[path] = "that `label_pattern` does not match"
        else:
            layout.labels[path] = label
    if not layout.labels:
        raise InputError(
            f"`label_pattern={pattern!r}` matches no path, such as {tree.to_relative(paths[0])}."
        )
    layout.label_source, layout.description = "pattern", f"labels by the pattern {pattern}"


def _label_by_file_name(layout: InferredLayout, known_classes: set[str]) -> None:
    first_split = next(split for split in SPLITS if split in layout.splits.values())
    stems = {path: normalize_nfc(get_stem(path)) for path in layout.splits}
    paths = [path for path, split in layout.splits.items() if split == first_split]
    for pattern in _FILE_NAME_PATTERNS:
        labels = {path: match[1] for path, name in stems.items() if (match := pattern.search(name))}
        counts = Counter(labels[path] for path in paths if path in labels)
        is_plausible = (
            set(counts) <= known_classes if known_classes else 2 <= len(counts) <= counts.total() / 3
        )
        is_prefix = any(
            parse_split_name(name) or _CAMERA_WORDS.issuperset(split_words(name) or "-") for name in counts
        )
        if is_plausible and not is_prefix and counts.total() >= 0.9 * len(paths):
            classes = known_classes.union(counts)
            layout.labels = {path: label for path, label in labels.items() if label in classes}
            unlabeled = stems.keys() - layout.labels.keys()
            layout.unlabeled_reasons |= dict.fromkeys(unlabeled, "with no class in the name")
            layout.label_source, layout.description = "file names", "the class in each file's name"
            example = next(iter(layout.labels))
            message = (
                f"The classes are inferred from the file names, such as {labels[example]!r} from "
                f"{stems[example]}. If another part is the class, pass `label_pattern`."
            )
            layout.problems = [Problem("ambiguous", message)]
            return
