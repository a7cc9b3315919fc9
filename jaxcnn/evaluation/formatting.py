"""Tables and sentences that present `Scores`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcnn import terminal
from jaxcnn.tasks import MultiLabelScores, Scores, SingleLabelScores

_MAX_MATRIX_CLASSES = 30
_MAX_MATRIX_HEADING_WIDTH = 60


def print_scores(scores: Scores) -> None:
    """Implement `Scores.show`."""
    if isinstance(scores, SingleLabelScores) and len(scores.classes) <= _MAX_MATRIX_CLASSES:
        terminal.print_table(_format_confusion_table(scores))
    terminal.print_table(_format_class_table(scores))
    context = [*describe_thresholds(scores), describe_accuracy(scores.collect_metrics()), *scores.remarks]
    for line in filter(None, [*context, scores.overlap_warning, repr(scores)]):
        terminal.stdout.print(terminal.escape_control_characters(line))


def describe_accuracy(metrics: dict[str, Any]) -> str | None:
    """Return the interval, baseline and related metrics of a split's accuracy, if `metrics` has them."""
    if "baseline_accuracy" not in metrics:
        return None
    text = (
        f"{_format_interval(metrics['accuracy_interval'])}. Majority-class baseline "
        f"{metrics['baseline_accuracy']:.1%}. Balanced accuracy {metrics['balanced_accuracy']:.1%}."
    )
    if metrics.get("roc_auc") is not None:
        text += f" ROC AUC {metrics['roc_auc']:.3f}, PR AUC {metrics['pr_auc']:.3f}."
    return text


def describe_thresholds(scores: Scores) -> list[str]:
    """Return a sentence with the recall and precision at each of `scores.operating_thresholds`."""
    return [
        f"At its threshold of {threshold:.4g}, {scores.classes[label]} has recall "
        f"{_format_rate(scores.recall[label], scores.compute_recall_interval(label))} and precision "
        f"{_format_rate(scores.precision[label], scores.compute_precision_interval(label))} "
        f"on the {scores.split} images."
        for label, threshold in scores.operating_thresholds.items()
    ]


def _format_interval(interval: Sequence[float]) -> str:
    return f"95% interval {interval[0]:.1%} to {interval[1]:.1%}"


def _format_rate(rate: float, interval: tuple[float, float]) -> str:
    return "undefined" if interval == (0, 1) else f"{rate:.1%} ({_format_interval(interval)})"


def _format_confusion_table(scores: SingleLabelScores) -> str:
    headings = row_names = list(scores.classes)
    if max(map(len, headings)) * len(headings) > _MAX_MATRIX_HEADING_WIDTH:
        headings = [str(index + 1) for index in range(len(headings))]
        row_names = [f"{number:>2} {name}" for number, name in zip(headings, row_names, strict=True)]
    rows = [(name, *counts) for name, counts in zip(row_names, scores.confusion, strict=True)]
    return terminal.format_table(["true \\ predicted", *headings], rows)


def _format_class_table(scores: Scores) -> str:
    columns = {"precision": scores.precision, "recall": scores.recall, "F1": scores.f1}
    columns |= {"specificity": scores.specificity}
    columns |= {"ROC AUC": scores.class_roc_auc, "PR AUC": scores.average_precision}
    if isinstance(scores, MultiLabelScores):
        columns["threshold"] = scores.thresholds
    rows = [
        (name, *("-" if np.isnan(value) else f"{value:.3f}" for value in values), f"{count:,}")
        for name, *values, count in zip(scores.classes, *columns.values(), scores.support, strict=True)
    ]
    return terminal.format_table(["class", *columns, "images"], rows)
