"""Checks for dataset problems that bias a score: leakage, duplicates, imbalance and heavy downsampling."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from jaxcnn import storage
from jaxcnn.data.cache import scan_cache
from jaxcnn.data.contents import Problem
from jaxcnn.data.dataset import Dataset, Split
from jaxcnn.data.images import is_streamed
from jaxcnn.data.names import format_count, format_truncated_list
from jaxcnn.data.splitting import near_duplicates

_MIN_IMBALANCE_RATIO = 5  # largest class over smallest
_MIN_DOWNSAMPLING_FACTOR = 4  # per side


def check_labels_and_overlap(dataset: Dataset, *, for_training: bool) -> Iterator[Problem]:
    """Run the checks of every load, which need labels and digests but no pixels."""
    for (first, earlier), (second, later) in combinations(dataset.splits.items(), 2):
        yield from _check_shared_images(first, earlier, second, later)
        yield from _check_shared_groups(first, earlier, second, later)
    if for_training:
        yield from _check_class_balance(dataset)
        yield from _check_similar_classes(dataset.classes)


def check_near_duplicates(splits: dict[str, Split]) -> Iterator[Problem]:
    """Report images that have a near-duplicate in an earlier split. Exact copies are reported as overlap."""
    for (first, earlier), (second, later) in combinations(splits.items(), 2):
        matches = _get_or_find_matches(earlier, later)
        rows = np.flatnonzero((matches >= 0) & ~np.isin(later.digests, earlier.digests))
        if pairs := tuple((earlier.names[int(matches[row])], later.names[row]) for row in rows.tolist()):
            message = (
                f"The {second} split has {format_count(len(pairs), 'image')} of {len(later):,} with a "
                f"near-duplicate in the {first} split, which may inflate its score"
            )
            yield Problem("near-duplicates", f"{message}: {_format_cases(pairs, ' ~ ')}.", pairs)


def check_duplicates(dataset: Dataset) -> Iterator[Problem]:
    """Report images that occur more than once in a split, and those whose copies have different labels."""
    for name, split in dataset.splits.items():
        copies = defaultdict(list)
        for row, digest in enumerate(split.digests.tolist()):
            copies[digest].append(row)
        repeated = [rows for rows in copies.values() if len(rows) > 1]
        conflicting = [rows for rows in repeated if (split.labels[rows] != split.labels[rows[0]]).any()]
        for kind, cases, description in [
            ("duplicates", repeated, "more than once"),
            ("conflicting-labels", conflicting, "under more than one class"),
        ]:
            if cases:
                examples = tuple(tuple(split.names[row] for row in rows) for rows in cases)
                message = f"The {name} split has {format_count(len(cases), 'image')} {description}"
                yield Problem(kind, f"{message}: {_format_cases(examples)}.", examples)


def check_downsampling(sizes: np.ndarray, height: int, width: int) -> Iterator[Problem]:
    """`sizes` (N, 2) holds the original height and width of each image."""
    typical_height, typical_width = np.median(sizes, axis=0)
    factor = np.sqrt(typical_height * typical_width / (height * width))
    if factor >= _MIN_DOWNSAMPLING_FACTOR:
        yield Problem(
            "shrinking",
            f"Images of about {typical_height:.0f} x {typical_width:.0f} px are downsampled {factor:.0f} "
            f"times, to {height} x {width}. If the classes differ in fine detail, pass a larger `size`.",
        )


def _get_or_find_matches(references: Split, queries: Split) -> np.ndarray:
    """A run saves the result for a streamed dataset, which another machine would otherwise decode again."""
    arrays = references.digests, references.labels, queries.digests
    key = storage.compute_key("matches", *(hashlib.sha256(array.tobytes()).hexdigest() for array in arrays))
    result = scan_cache.get_result(key) or {
        "matches": near_duplicates.find_matches(queries.source_images, references.signatures)
    }
    if is_streamed(references.images):
        scan_cache.record_result(key, result)
    return result["matches"]


def _check_shared_images(first: str, earlier: Split, second: str, later: Split) -> Iterator[Problem]:
    rows = np.flatnonzero(np.isin(later.digests, earlier.digests)).tolist()
    if rows:
        names = dict(zip(earlier.digests.tolist(), earlier.names, strict=True))
        pairs = tuple((names[int(later.digests[row])], later.names[row]) for row in rows)
        message = f"The {second} split shares {format_count(len(pairs), 'image')} with the {first} split"
        yield Problem("overlap", f"{message}, which inflates its score: {_format_cases(pairs)}.", pairs)


def _check_shared_groups(first: str, earlier: Split, second: str, later: Split) -> Iterator[Problem]:
    if earlier.groups is None or later.groups is None:
        return
    if shared := np.intersect1d(earlier.groups, later.groups).tolist():
        message = f"The {second} split shares {format_count(len(shared), 'group')} with the {first} split"
        cases = tuple((group,) for group in shared)
        yield Problem("shared-groups", f"{message}: {format_truncated_list(shared)}.", cases)


def _check_class_balance(dataset: Dataset) -> Iterator[Problem]:
    counts = dict(zip(dataset.classes, dataset.count_classes(dataset.train).tolist(), strict=True))
    if scarce := [name for name, count in counts.items() if count < 2]:
        message = f"Too few training images (one or none) to learn: {format_truncated_list(scarce)}."
        yield Problem("scarce-classes", message)
    present = sorted((count, name) for name, count in counts.items() if count)
    (min_count, smallest), (max_count, largest) = present[0], present[-1]
    # Multi-label metrics are macro-averaged, so imbalance does not bias them.
    if max_count >= _MIN_IMBALANCE_RATIO * min_count and not dataset.multi_label:
        yield Problem(
            "imbalance",
            f"The classes are imbalanced: {largest} has {max_count:,} training images and {smallest} has "
            f"{min_count:,}. Accuracy will favor the large classes; `class_weights=True` balances the loss.",
        )


def _check_similar_classes(classes: tuple[str, ...]) -> Iterator[Problem]:
    spellings = defaultdict(list)
    for name in classes:
        key = " ".join(unicodedata.normalize("NFKC", name).strip(" .\0").split())
        spellings[key.casefold() if len(key) > 1 else key].append(name)  # "a" and "A" can differ
    if cases := tuple(tuple(names) for names in spellings.values() if len(names) > 1):
        message = f"Some classes may be the same class, spelled differently: {_format_cases(cases)}."
        yield Problem("similar-classes", message, cases)


def _format_cases(cases: tuple[tuple[str, ...], ...], separator: str = " = ") -> str:
    formatted = [format_truncated_list(names, max_items=3, separator=separator) for names in cases]
    return format_truncated_list(formatted, max_items=3, separator="; ")
