"""`predictions.npz`: the final model's predictions for each held-out split."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxcnn.runs.run_directory import PREDICTIONS, RunDirectory
from jaxcnn.tasks import Scores, Task

OUT_OF_FOLD = "out_of_fold"
SPLITS = ("test", "validation", OUT_OF_FOLD)
TUNING_SPLITS = (OUT_OF_FOLD, "validation")  # the test split never selects anything

_MAX_VALUES = 10_000_000  # a split with more log-probabilities is not saved
_FIELDS = ("labels", "log_probabilities", "seen", "groups")


class HeldOut(NamedTuple):
    """The predictions for one split.

    Attributes:
        identities: (examples,) hashes that identify the images at any size.
        folds: (examples,) cross-validation fold indices, or None.
    """

    scores: Scores
    identities: np.ndarray
    folds: np.ndarray | None = None


def format_split_name(split: str) -> str:
    return split.replace("_", "-")


def select_tuning_scores(splits: Mapping[str, HeldOut]) -> Scores | None:
    """Return the predictions that may select a threshold: the largest unseen part of a tuning split."""
    candidates = [splits[name].scores.exclude_seen() for name in TUNING_SPLITS if name in splits]
    return max(candidates, key=lambda scores: scores.examples, default=None)


def write(directory: RunDirectory, splits: Mapping[str, HeldOut]) -> None:
    arrays: dict[str, np.ndarray] = {}
    for name, (scores, identities, folds) in splits.items():
        if scores.log_probabilities.size <= _MAX_VALUES:
            parts = {field: getattr(scores, field) for field in _FIELDS}
            parts |= {"identities": identities, "folds": folds}
            arrays |= {f"{name}/{field}": array for field, array in parts.items() if array is not None}
    directory.write_arrays(PREDICTIONS, arrays)


def read(directory: RunDirectory, task: Task, classes: tuple[str, ...]) -> dict[str, HeldOut]:
    """Return the saved predictions by split name: none for an unfinished run, or one in format 1."""
    arrays = directory.read_arrays(PREDICTIONS) if directory.has_file(PREDICTIONS) else {}
    splits = {}
    for name in SPLITS:
        if f"{name}/labels" in arrays:
            fields = (arrays.get(f"{name}/{field}") for field in _FIELDS)
            scores = task.compute_scores(format_split_name(name), classes, *fields)
            splits[name] = HeldOut(scores, arrays[f"{name}/identities"], arrays.get(f"{name}/folds"))
    return splits
