"""A decoded dataset and its splits."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from jaxcnn import storage
from jaxcnn.data.cache import scan_cache
from jaxcnn.data.decoding.preprocessing import Preprocessing
from jaxcnn.data.defaults import DatasetInfo
from jaxcnn.data.images import Images, LazyImages, compute_digests, is_streamed, iterate_blocks, select_images
from jaxcnn.data.labels import list_label_pairs
from jaxcnn.data.names import SPLITS
from jaxcnn.data.source_images import SourceImages
from jaxcnn.data.splitting import holdout, near_duplicates
from jaxcnn.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """The examples of one split.

    Attributes:
        images: uint8 (N, height, width, channels); an array, or `LazyImages` that are read when indexed.
        labels: int32 class indices (N,), or uint8 multi-hot rows (N, classes).
        names: the file or array row of each example.
        groups: the group name (N,) of each example, if there are groups.
    """

    images: Images
    labels: np.ndarray
    names: Sequence[str]
    groups: np.ndarray | None = None
    known_digests: np.ndarray | None = None
    known_source_images: SourceImages | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split({len(self):,} images of shape {self.images.shape[1:]})"

    @cached_property
    def digests(self) -> np.ndarray:
        """A uint64 hash (N,) of each example's decoded pixels."""
        return compute_digests(self.images) if self.known_digests is None else self.known_digests

    @cached_property
    def source_images(self) -> SourceImages:
        """The images as stored in the source, before preprocessing."""
        return self.known_source_images or SourceImages(
            self.images, np.arange(len(self)), Preprocessing((1, 1, 1))
        )

    @property
    def identities(self) -> np.ndarray:
        return self.source_images.identities

    @cached_property
    def near_duplicate_groups(self) -> np.ndarray:
        """A uint64 group ID (N,), equal for near-duplicates and for examples that share one of `groups`."""
        # One false match would merge two of `groups`, so with those only strict matches count.
        ids = near_duplicates.find_groups([self.source_images], self.labels, strict=self.groups is not None)
        return holdout.merge_groups(ids, self.groups)

    @cached_property
    def signatures(self) -> near_duplicates.Signatures:
        """The descriptors that detect near-duplicates of these examples in other data."""
        return near_duplicates.Signatures.compute(self.source_images.compute_thumbnails(), self.labels)

    def shuffle_indices(self, seed: int = 0) -> np.ndarray:
        """Return a permutation (N,) that is the same on every machine and NumPy version."""
        return np.random.RandomState(seed).permutation(len(self))

    def sort_by_class(self, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each label's example index, class and rank within the class; shuffled within each class."""
        shuffled = self.shuffle_indices(seed)
        examples, classes = list_label_pairs(self.labels[shuffled])
        order = np.argsort(classes, kind="stable")
        examples, classes = shuffled[examples[order]], classes[order]
        return examples, classes, np.arange(len(classes)) - np.searchsorted(classes, classes)

    def sample(self, count: int, *, min_per_class: int = 0) -> "Split":
        """Return `count` examples, chosen with a fixed seed, plus any needed to reach `min_per_class`."""
        if count >= len(self):
            return self
        examples, _, ranks = self.sort_by_class()
        return self.take(np.union1d(self.shuffle_indices()[:count], examples[ranks < min_per_class]))

    def take(self, indices: Any) -> "Split":
        """Return the examples that `indices` selects: an index array, a boolean mask or a slice."""
        rows = np.arange(len(self))[indices]
        return Split(
            select_images(self.images, rows),
            self.labels[rows],
            [self.names[row] for row in rows.tolist()],
            None if self.groups is None else self.groups[rows],
            self.digests[rows],
            self.known_source_images and self.known_source_images.take(rows),
        )

    def concatenate_with(self, other: "Split") -> "Split":
        """Return these examples followed by `other`. Both must have been taken from the same split."""
        images: Images
        if isinstance(self.images, LazyImages) and isinstance(other.images, LazyImages):
            images = LazyImages(self.images.source, np.r_[self.images.rows, other.images.rows])
        else:
            images = np.concatenate([self.images, other.images])
        return Split(
            images,
            np.concatenate([self.labels, other.labels]),
            [*self.names, *other.names],
            None if self.groups is None else np.r_[self.groups, other.groups],
            np.r_[self.digests, other.digests],
            self.known_source_images
            and replace(self.source_images, rows=np.r_[self.source_images.rows, other.source_images.rows]),
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    """The splits of a source, as `load` returns them.

    Attributes:
        train: the training split.
        validation: the source's validation split, a hold-out from train, or None.
        test: the test split, or None.
        classes: the class names, which the labels index.
        preprocessing: how images are decoded and normalized.
        origin: the arguments with which `load` reproduces this dataset; None for in-memory data.
        layout: a description of the detected layout.
        held_out: the validation mask over `train_before_hold_out`, if validation is a hold-out.
        groups_near_duplicates: whether near-duplicates stay in one split and count as overlap.
        scan_results: the scan results of a streamed dataset, which its run saves.
    """

    train: Split
    validation: Split | None
    test: Split | None
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    origin: dict[str, Any] | None = field(default=None, repr=False)
    layout: str = field(default="", repr=False)
    is_centered: bool = field(default=False, repr=False)
    held_out: np.ndarray | None = field(default=None, repr=False)
    groups_near_duplicates: bool = field(default=True, repr=False)
    scan_results: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)

    @property
    def multi_label(self) -> bool:
        return self.train.labels.ndim == 2

    @property
    def info(self) -> DatasetInfo:
        return DatasetInfo(len(self.train), self.preprocessing.shape)

    @property
    def splits(self) -> dict[str, Split]:
        """The non-empty splits, by name."""
        return {name: split for name in SPLITS if (split := getattr(self, name))}

    @cached_property
    def train_before_hold_out(self) -> Split:
        """The source's training split, including the held-out examples."""
        if self.held_out is None or self.validation is None:
            return self.train
        original_order = np.argsort(np.argsort(self.held_out, kind="stable"))
        return self.train.concatenate_with(self.validation).take(original_order)

    def count_classes(self, split: Split) -> np.ndarray:
        """Return the number of examples of each class in `split`, of shape (classes,)."""
        return np.bincount(list_label_pairs(split.labels)[1], minlength=len(self.classes))

    def class_weights(self) -> np.ndarray:
        """Return float32 inverse-frequency weights (classes,) that average 1 over the training labels."""
        counts = self.count_classes(self.train)
        mean_count = counts.sum() / max(1, int(np.count_nonzero(counts)))
        return np.where(counts, mean_count / np.maximum(counts, 1), 1).astype(np.float32)

    def centered(self) -> Self:
        """Return a copy whose preprocessing subtracts the mean training image from every split."""
        if not self.train:
            raise InputError("There are no training images to take the mean of.")
        total = sum(block.sum(axis=0, dtype=np.uint64) for block in iterate_blocks(self.train.images))
        preprocessing = replace(self.preprocessing, mean=total / (255 * len(self.train)))
        origin = self._update_origin(center=True)
        return replace(self, preprocessing=preprocessing, is_centered=True, origin=origin)

    def with_validation(self, fraction: float, seed: int = 0) -> Self:
        """Return a copy that holds out `fraction` of train, chosen by `seed`, unless it has validation."""
        if self.validation is not None:
            return self
        if not (mask := self._get_or_select_hold_out(fraction, seed)).any():
            raise InputError(
                f"No image can be held out for validation (`hold_out={fraction}`): no class has two "
                "independent groups. Copies of an image, frames of a scene and images that share a group "
                "count as one. Add independent images, or train without validation (`hold_out=0`)."
            )
        return replace(self, origin=self._update_origin(hold_out=fraction, seed=seed)).with_hold_out(mask)

    def select_hold_out(self, fraction: float, seed: int, avoid: np.ndarray | None = None) -> np.ndarray:
        """Return a mask over `train_before_hold_out` that excludes every group in the mask `avoid`."""
        split = self.train_before_hold_out
        return holdout.select_hold_out(split.labels, self.find_groups(split), None, fraction, seed, avoid)

    def find_groups(self, split: Split) -> np.ndarray:
        """Return a uint64 group ID for each example of `split`, equal for those that must stay together."""
        if self.groups_near_duplicates:
            return split.near_duplicate_groups
        return holdout.merge_groups(split.source_images.identities, split.groups)

    def without_hold_out(self) -> Self:
        """Return a copy that trains on `train_before_hold_out`. The source's own validation split stays."""
        if self.held_out is None:
            return self
        result = replace(self, train=self.train_before_hold_out, validation=None, held_out=None)
        return result.centered() if self.is_centered else result

    def with_hold_out(self, mask: np.ndarray) -> Self:
        """Return a copy that validates on `mask` of `train_before_hold_out`, and trains on the rest."""
        split = self.train_before_hold_out
        result = replace(self, train=split.take(~mask), validation=split.take(mask), held_out=mask)
        return result.centered() if self.is_centered else result  # the mean excludes held-out images

    def _get_or_select_hold_out(self, fraction: float, seed: int) -> np.ndarray:
        """A run saves the mask for a streamed dataset, which another machine would otherwise decode again."""
        if not is_streamed((split := self.train_before_hold_out).images):
            return self.select_hold_out(fraction, seed)
        arrays = (x for x in (split.digests, split.labels, split.groups) if x is not None)
        hashes = (hashlib.sha256(x.tobytes()).hexdigest() for x in arrays)
        key = storage.compute_key(float(fraction), int(seed), self.groups_near_duplicates, *hashes)
        result = scan_cache.get_result(key) or {"held": self.select_hold_out(fraction, seed)}
        scan_cache.record_result(key, result)
        return result["held"]

    def _update_origin(self, **changes: Any) -> dict[str, Any] | None:
        return None if self.origin is None else self.origin | changes
