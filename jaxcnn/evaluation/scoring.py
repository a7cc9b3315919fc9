"""Evaluation of a run on a dataset."""

from typing import Any

import numpy as np

from jaxcnn import data, terminal
from jaxcnn.data.labels import list_label_pairs
from jaxcnn.data.splitting.holdout import merge_groups
from jaxcnn.errors import InputError
from jaxcnn.evaluation.results import describe_out_of_fold_coverage
from jaxcnn.evaluation.splits import match_out_of_fold_rows, select_evaluation_split
from jaxcnn.runs import Run
from jaxcnn.runs.held_out import OUT_OF_FOLD, format_split_name
from jaxcnn.tasks import Scores


def evaluate(run: Run, source: Any, **options: Any) -> Scores:
    """Score the test split of `source`, else its (or the run's) validation split, else all of it.

    On the run's own training data, its saved out-of-fold predictions replace the final model's, and training
    images without one are excluded.

    Args:
        run: a finished or unfinished run.
        source: a `Dataset`, or any source of `data.load`. Its labels are matched to the run's by name.
        **options: for `data.load`. The preprocessing is always the run's.

    Returns:
        The predictions on the selected split, and their metrics.
    """
    dataset = source if isinstance(source, data.Dataset) else run.load_data(source, **options)
    if dataset.preprocessing.reading != run.preprocessing.reading:
        raise InputError(
            f"These images were read as {dataset.preprocessing.reading}, and the run's as "
            f"{run.preprocessing.reading}. Pass their path, or load them with the run's `preprocessing`."
        )
    name, split = select_evaluation_split(run, dataset)
    scores = score_split(run, dataset, name, split)
    for warning in filter(None, [describe_out_of_fold_coverage(run, name), scores.overlap_warning]):
        terminal.log_warning(warning)
    return scores


def score_split(run: Run, dataset: data.Dataset, name: str, split: data.Split) -> Scores:
    """Score the `name` and `split` that `select_evaluation_split` returned for `dataset`."""
    labels, groups = _convert_labels(run, dataset, split), dataset.find_groups(split)
    if name == OUT_OF_FOLD:
        log_probabilities, seen, saved_groups = _predict_out_of_fold(run, split)
        groups = merge_groups(groups, saved_groups)  # so that `group` need not be passed again
    else:
        log_probabilities, seen = _predict_split(run, split)
    return run.task.compute_scores(
        format_split_name(name), run.classes, labels, log_probabilities, seen, groups, split.names
    )


def _predict_split(run: Run, split: data.Split) -> tuple[np.ndarray, np.ndarray]:
    seen = run.training_digests.find_overlap(split, run.preprocessing)
    return run.log_probabilities(split.images), seen


def _predict_out_of_fold(run: Run, split: data.Split) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `_predict_split`, with group IDs. The final model predicts the images added since training."""
    rows = match_out_of_fold_rows(run, split)
    saved, is_added = run.held_out[OUT_OF_FOLD].scores.take(rows), rows < 0
    assert saved.seen is not None
    if is_added.any():
        saved.log_probabilities[is_added], saved.seen[is_added] = _predict_split(run, split.take(is_added))
    return saved.log_probabilities, saved.seen, np.where(is_added, split.identities, saved.group_ids)


def _convert_labels(run: Run, dataset: data.Dataset, split: data.Split) -> np.ndarray:
    """Return the labels of `split`, indexed by the run's classes and encoded for its task."""
    index_by_name = {name: index for index, name in enumerate(run.classes)}
    if unknown_names := [name for name in dataset.classes if name not in index_by_name]:
        raise InputError(f"The data has the class {unknown_names[0]!r}, which the run does not have.")
    rows, labels = list_label_pairs(split.labels)
    labels = np.array([index_by_name[name] for name in dataset.classes])[labels]
    return run.task.build_labels(rows, labels, (len(split), len(run.classes)))
