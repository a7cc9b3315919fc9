"""The metrics that a finished run recorded for its held-out splits."""

from statistics import stdev
from typing import Any

from jaxcnn import terminal
from jaxcnn.evaluation.formatting import describe_accuracy
from jaxcnn.evaluation.splits import list_scored_splits
from jaxcnn.runs import Run
from jaxcnn.runs.held_out import OUT_OF_FOLD, TUNING_SPLITS, format_split_name, select_tuning_scores
from jaxcnn.tasks.scores import describe_overlap, format_metrics, select_split_metrics


def show_result(run: Run) -> None:
    """Print the metrics of each held-out split, with the interval, baseline and warnings of the last.

    Args:
        run: a finished run.
    """
    for kind in ("seed", "fold"):
        for name, summary in sorted(run.metrics.get(f"{kind}s", {}).items(), reverse=True):
            values = ", ".join(f"{value:.2%}" for value in summary["each"])
            low, high = summary["interval"]
            terminal.stdout.print(
                f"{name.replace('_', ' ')} by {kind} {values}: mean {summary['mean']:.2%}, "
                f"95% interval {low:.2%} to {high:.2%}, standard deviation {stdev(summary['each']):.2%}"
            )
    splits = list_scored_splits(run)
    for split in reversed(splits):
        metrics = read_split_metrics(run, split)
        suffix = f", with {' and '.join(run.averaging)}" if run.averaging and split != OUT_OF_FOLD else ""
        terminal.stdout.print(f"{format_split_name(split)} {format_metrics(metrics)}{suffix}")
        lines = [describe_out_of_fold_coverage(run, split), describe_recorded_overlap(metrics)]
        if split == splits[0]:
            lines += [describe_accuracy(metrics), *metrics.get("remarks", [])]
        for line in filter(None, [*lines, describe_threshold_tuning(run, split)]):
            terminal.stdout.print(f"  {terminal.escape_control_characters(line)}")


def read_split_metrics(run: Run, split: str) -> dict[str, Any]:
    """Return the entries of `run.metrics` for `split`. "examples" defaults to the size in the manifest."""
    fingerprint = run.manifest.splits.get(split, run.manifest.splits["train"])
    return {"examples": fingerprint["examples"]} | select_split_metrics(run.metrics, split)


def describe_recorded_overlap(metrics: dict[str, Any]) -> str | None:
    """Return the data leakage warning for the `metrics` of one split, or None."""
    overlap = metrics.get("overlap", 0)
    return describe_overlap(overlap, metrics["examples"], metrics.get("accuracy_without_overlap"))


def describe_out_of_fold_coverage(run: Run, split: str | None) -> str | None:
    """Return a warning if `split` is out-of-fold and covers only part of the training split, else None."""
    train_count = run.manifest.splits["train"]["examples"]
    if split != OUT_OF_FOLD or (count := read_split_metrics(run, split)["examples"]) == train_count:
        return None
    return (
        f"Only {count:,} of the {train_count:,} training images have an out-of-fold prediction. The others "
        "are not scored, because the initial weights trained on them or on their groups."
    )


def describe_threshold_tuning(run: Run, split: str | None) -> str | None:
    """Return a warning if a multi-label run's thresholds were tuned on `split` or not at all, else None."""
    if run.task.has_exclusive_classes or not run.metrics:
        return None
    if not set(TUNING_SPLITS) & set(list_scored_splits(run)):
        return "There was no validation split to tune the thresholds on, so each is 0.5."
    if split not in TUNING_SPLITS:
        return None
    name, tuning_scores = format_split_name(split), select_tuning_scores(run.held_out)
    if tuning_scores and tuning_scores.split != name:
        return None
    return f"The thresholds were tuned on the {name} split, so its F1 and accuracy are slightly optimistic."
