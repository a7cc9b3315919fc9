"""Infer the train, validation and test splits from directory names."""

from collections.abc import Collection, Sequence

from jaxcnn.data.names import (
    SPLITS,
    find_split_in_name,
    format_truncated_list,
    parse_split_name,
    sort_naturally,
    split_words,
)
from jaxcnn.data.readers.tree import Directory, ImagesByDirectory, count_images
from jaxcnn.errors import InputError

GENERIC_NAMES = {"images", "image", "imgs", "img", "jpegimages", "jpg", "data", "dataset"}

ClassPaths = dict[Directory, Directory]  # directory -> those of its components that may be the class


def is_generic_name(name: str) -> bool:
    return name.lower() in GENERIC_NAMES


def build_depth_pattern(depth: int) -> str:
    """Build the regular expression that captures the directory name at `depth` of a relative path."""
    return "^" + "[^/]+/" * depth + "([^/]+)/"


def find_split_level(
    images: ImagesByDirectory, known_classes: Collection[str], *, ignore_ambiguity: bool
) -> tuple[int, dict[str, str]]:
    """Return the depth of the split directories, and the split of each directory name at that depth."""
    for depth in range(max(map(len, images))):
        directories = [parts for parts in images if len(parts) > depth]
        names = {parts[depth] for parts in directories}
        names -= set(known_classes) - {parts[depth] for parts in directories if len(parts) > depth + 1}
        candidates = sort_naturally(filter(find_split_in_name, names))
        splits = {name: split for name in candidates if (split := _infer_split(name, candidates))}
        in_splits = [parts for parts in directories if parts[depth] in splits]
        if not in_splits:
            continue
        parents = {parts[:depth] for parts in images if len(parts) >= depth}
        if len(parents) == 1:
            try:
                if _are_splits(splits, directories, depth):
                    return depth, splits
            except InputError:
                if not ignore_ambiguity:
                    raise
            continue
        fraction = count_images(images, in_splits) / count_images(images, images)
        in_every_parent = parents == {parts[:depth] for parts in in_splits}
        if fraction > 0.9 if set(splits.values()) == {"train"} else fraction > 0.5 or in_every_parent:
            return depth, splits
    return 0, {}


def group_by_split(images: ImagesByDirectory, depth: int, splits: dict[str, str]) -> dict[str, ClassPaths]:
    """Group the directories by split, and remove the split's component from each."""
    groups: dict[str, ClassPaths] = {split: {} for split in SPLITS}
    for parts in images:
        if len(parts) > depth and parts[depth] in splits:
            groups[splits[parts[depth]]][parts] = parts[:depth] + parts[depth + 1 :]
        elif "train" not in splits.values() and (depth or not splits or any(map(is_generic_name, parts[:1]))):
            groups["train"][parts] = parts
    return {split: class_paths for split, class_paths in groups.items() if class_paths}


def _infer_split(name: str, siblings: Sequence[str]) -> str | None:
    """A name such as "seg_train" is a split only if it has a sibling such as "seg_test"."""
    split, tokens = find_split_in_name(name), set(split_words(name))
    similar = (other for other in siblings if len(tokens ^ set(split_words(other))) == 2)
    has_counterpart = any(find_split_in_name(other) != split for other in similar)
    return parse_split_name(name) or (split if has_counterpart else None)


def _are_splits(splits: dict[str, str], directories: list[Directory], depth: int) -> bool:
    """Whether the sibling directories in `splits` are splits, not classes. Raises InputError if ambiguous."""
    for split in SPLITS:
        if len(candidates := [name for name in splits if splits[name] == split]) > 1:
            raise InputError(
                f"Both {candidates[0]}/ and {candidates[1]}/ look like the {split} split. Pass "
                f"`exclude={candidates[0]!r}` or `exclude={candidates[1]!r}`."
            )
    others = sort_naturally(parts[depth] for parts in directories if parts[depth] not in splits)
    if len(splits) > 1 or not others:
        return True
    ((name, split),) = splits.items()
    non_leaves = {parts[depth] for parts in directories if len(parts) > depth + 1}
    if name not in non_leaves and (split == "train" or (len(others) == 1 and not non_leaves)):
        return False  # "train" next to "bus" and "car", or "test" next to "control"
    if len(others) == 1 and (non_leaves == {name} or is_generic_name(others[0])):
        return True
    hint = "the data source" if split == "train" else f"`test`, with `exclude={name!r}`"
    raise InputError(
        f"Cannot determine whether {name}/ is a split, or a class like {format_truncated_list(others)}. "
        f"If it is a class, pass `label_pattern={build_depth_pattern(depth)!r}`. "
        f"If it is a split, pass it as {hint}."
    )
