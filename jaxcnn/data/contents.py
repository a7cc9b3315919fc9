"""What every reader returns: the source's examples as stored, with labels as names."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jaxcnn import storage
from jaxcnn.data.decoding.decoder import ImageSource
from jaxcnn.data.names import SPLITS, format_count, format_truncated_list
from jaxcnn.errors import InputError

Label = str | tuple[str, ...]
"""An image's raw label: a string, which may later be split into several names, or a tuple of names."""


class Labels(NamedTuple):
    """The labels of a table or an array. `columns` names its 0/1 columns, if it has those."""

    values: Sequence[Label]
    columns: tuple[str, ...] | None = None


class UnlabeledDataError(InputError):
    """The source has images but no labels."""


@dataclass(frozen=True)
class Problem:
    """A defect of a dataset that does not prevent loading it."""

    kind: str
    message: str
    examples: tuple[tuple[str, ...], ...] = ()  # per case: a file and its error, or duplicate images
    group: str | None = None  # a value of `Options.group` that solves the problem, and applies by default


def report_ignored_files(files: Sequence[object], noun: str, reason: str, hint: str = "") -> list[Problem]:
    """Return a problem that lists the ignored `files`, if there are any."""
    listing = format_truncated_list(files, max_items=3)
    message = f"Left out {format_count(len(files), noun)} {reason}: {listing}. {hint}".strip()
    return [Problem("left-out", message, tuple((str(file),) for file in files))] if files else []


@dataclass(frozen=True)
class EncodedImages:
    """Images that are not decoded yet. `state` changes whenever one of them does."""

    sources: Sequence[ImageSource]
    location: str
    state: str

    @classmethod
    def from_files(cls, paths: Sequence[str], location: str) -> Self:
        return cls(paths, location, compute_file_state(paths))


def compute_file_state(paths: Sequence[str]) -> str:
    """Return "local:portable": hashes of the files' machine-specific metadata, and of the rest."""
    parts = zip(*map(_format_file_stats, paths), strict=True)
    return ":".join(
        hashlib.sha256("".join(part).encode(errors="backslashreplace")).hexdigest() for part in parts
    )


def _format_file_stats(path: str) -> tuple[str, str]:
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time of a cached load)
    except OSError:
        return "", path  # a broken link, which decoding will report
    # A copy can keep the mtime, and renaming a directory changes none of its files' times.
    return f"{status.st_ctime_ns} {status.st_ino}\0", f"{path}\0{status.st_size} {status.st_mtime_ns}\0"


@dataclass(frozen=True)
class Examples:
    """One split. `images` is NHWC if it is an array; `location` names the split in messages."""

    images: np.ndarray | EncodedImages
    labels: Sequence[Label]
    names: Sequence[str]
    location: str
    groups: Sequence[str] | None = None
    has_integer_labels: bool = False  # the labels are an array's integers, rather than names
    is_tabular: bool = False  # they are from a table or an array, where a cell may hold several
    columns: tuple[str, ...] | None = None  # as in `Labels`

    def __post_init__(self) -> None:
        if len(self.labels) != len(self.names):
            raise InputError(
                f"{self.location} has {len(self.names):,} images but {len(self.labels):,} labels."
            )
        if not self.labels:
            raise InputError(f"{self.location} has no images.")

    @classmethod
    def from_array(
        cls, images: np.ndarray, labels: Sequence[Label], location: str, *, has_integer_labels: bool = False
    ) -> Self:
        names = [f"{location}[{row}]" for row in range(len(images))]
        return cls(images, labels, names, location, has_integer_labels=has_integer_labels)

    def mark_as_tabular(self, labels: Labels) -> Self:
        """Return these examples, marked as labeled by the table or array `labels`."""
        return replace(self, is_tabular=True, columns=labels.columns)

    def take(self, rows: Sequence[int], location: str) -> Self:
        images = self.images
        if isinstance(images, EncodedImages):
            state = storage.compute_key(images.state, list(rows))
            images = EncodedImages([images.sources[row] for row in rows], location, state)
        else:
            images = images[list(rows)]
        return replace(
            self,
            images=images,
            labels=[self.labels[row] for row in rows],
            names=[self.names[row] for row in rows],
            groups=self.groups and [self.groups[row] for row in rows],
            location=location,
        )

    def partition_by_split(self, splits: Sequence[str | None]) -> dict[str, Self]:
        """Partition the examples by `splits`, which has the split name of each."""
        rows = {name: [row for row, split in enumerate(splits) if split == name] for name in SPLITS}
        return {name: self.take(rows[name], f"{self.location} ({name})") for name in SPLITS if rows[name]}

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`, whose images are arrays."""
        return cls(
            np.concatenate([np.asarray(part.images) for part in parts]),
            [label for part in parts for label in part.labels],
            [name for part in parts for name in part.names],
            parts[0].location,
        )


@dataclass(frozen=True)
class SourceContents:
    """A source's splits (only "train" if it defines none), and the non-image `files` that were read."""

    splits: dict[str, Examples]
    layout: str
    classes: tuple[str, ...] | None = None  # if the source defines their order
    column_major: bool | None = None
    problems: tuple[Problem, ...] = ()
    files: tuple[Path, ...] = ()
