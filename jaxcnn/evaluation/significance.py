"""Statistical significance of the difference between two runs' validation metrics."""

import math

import numpy as np

from jaxcnn.data.splitting.holdout import merge_groups
from jaxcnn.evaluation.results import describe_out_of_fold_coverage, read_split_metrics
from jaxcnn.evaluation.splits import list_scored_splits
from jaxcnn.runs import Run, held_out
from jaxcnn.tasks import MultiLabelScores, Scores, intervals


def select_ranking_split(run: Run) -> str:
    """Return "validation", or "out_of_fold" for a run that has only that. The test split never ranks."""
    return next((name for name in list_scored_splits(run) if name != "test"), "validation")


def get_fingerprint(run: Run) -> dict[str, object] | None:
    """Return the manifest's entry for the images of the ranking split, or None if there is no such split."""
    return run.manifest.splits.get("validation" if select_ranking_split(run) == "validation" else "train")


def find_incomparability(first: Run, second: Run) -> str | None:
    """Return why the validation metrics of two runs of one task cannot be compared, or None if they can."""
    if sorted(first.manifest.classes) != sorted(second.manifest.classes):
        return "their classes differ"
    if pair := _align_predictions(first, second):
        left, right = pair
        has_same_split = all(
            np.array_equal(left.get_target_mask(label), right.get_target_mask(right.classes.index(name)))
            for label, name in enumerate(left.classes)
        )
        if has_same_split and not np.array_equal(left.seen, right.seen):  # type: ignore[arg-type]
            return "they trained on different parts of the validation split"
    else:
        has_same_split = get_fingerprint(first) == get_fingerprint(second)
        is_partial = (describe_out_of_fold_coverage(x, select_ranking_split(x)) for x in (first, second))
        if has_same_split and any(is_partial):
            return "their out-of-fold predictions cover different parts of the training split"
    return None if has_same_split else "their validation splits differ in images or labels"


def compute_gap_interval(first: Run, second: Run) -> intervals.Interval | None:
    """Return the 95% interval of the metric of `first` minus that of `second`, paired where possible."""
    if pair := _align_predictions(first, second):
        return compute_paired_interval(*pair)
    if first.task.primary_metric != "accuracy":
        return None
    left, right = (read_split_metrics(run, select_ranking_split(run)) for run in (first, second))
    return intervals.compute_unpaired_interval(
        left["accuracy"], left["accuracy_interval"], right["accuracy"], right["accuracy_interval"]
    )


def compute_paired_interval(first: Scores, second: Scores) -> intervals.Interval:
    """Like `compute_gap_interval`, for scores whose rows are the same examples."""
    groups = merge_groups(first.group_ids, second.group_ids)
    inflation = max(first.variance_inflation, second.variance_inflation)
    if not (isinstance(first, MultiLabelScores) and isinstance(second, MultiLabelScores)):
        return intervals.compute_difference_interval(first.is_correct, second.is_correct, groups, inflation)
    margin = math.sqrt(inflation) * intervals.compute_bootstrap_margin(
        lambda rows: first.take(rows).pr_auc - second.take(rows).pr_auc,
        groups,
        min(first.effective_positive_count, second.effective_positive_count),
    )
    difference = first.pr_auc - second.pr_auc
    return max(difference - margin, -1.0), min(difference + margin, 1.0)


def _align_predictions(first: Run, second: Run) -> tuple[Scores, Scores] | None:
    """Return both runs' saved scores in one row order, or None unless they are of the same images."""
    left, right = _read_ranking_predictions(first), _read_ranking_predictions(second)
    if not (left and right and np.array_equal(np.sort(left.identities), np.sort(right.identities))):
        return None
    left_rows, right_rows = (np.argsort(saved.identities, kind="stable") for saved in (left, right))
    return left.scores.take(left_rows), right.scores.take(right_rows)


def _read_ranking_predictions(run: Run) -> held_out.HeldOut | None:
    task = run.manifest.build_task(run.metrics)  # without the thresholds that were set after training
    return held_out.read(run.directory, task, run.classes).get(select_ranking_split(run))
