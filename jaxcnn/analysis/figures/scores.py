"""Figures of the `Scores` of one split."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jaxcnn.analysis.figures.canvas import (
    BLUE,
    GRAY,
    ORANGE,
    add_legend,
    create_figure,
    set_tick_labels,
    style_axes,
)
from jaxcnn.analysis.matrix import ConfusionMatrix
from jaxcnn.errors import InputError
from jaxcnn.tasks import Scores, SingleLabelScores

_MAX_ANNOTATED_CLASSES = 40
_MAX_CURVES = 8


def confusion(scores: Scores, *, rates: bool = False) -> Figure:
    """Draw the confusion matrix of single-label `scores`: counts or, if `rates`, row percentages."""
    matrix = ConfusionMatrix.from_scores(_require_single_label(scores), rates=rates)
    class_count = len(matrix.classes)
    is_annotated = class_count <= _MAX_ANNOTATED_CLASSES
    side = 2.6 + class_count * (0.36 if is_annotated else 0.12)
    figure = create_figure(side, side)
    axes = figure.subplots()
    axes.imshow(matrix.shades, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xlabel="predicted", ylabel="true", title=matrix.title)
    set_tick_labels(axes.xaxis, matrix.classes, fontsize=9 if is_annotated else 7, rotation=90)
    set_tick_labels(axes.yaxis, matrix.classes, fontsize=9 if is_annotated else 7)
    for row, column in np.argwhere(matrix.shades).tolist() if is_annotated else ():
        color = "white" if matrix.shades[row, column] > 0.6 else "black"
        text = matrix.texts[row][column]
        axes.text(column, row, text, color=color, fontsize=8, ha="center", va="center", in_layout=False)
    return figure


def per_class(scores: Scores) -> Figure:
    """Plot the precision, recall and F1 of each class in `scores`."""
    figure = create_figure(6, 1.2 + 0.22 * len(scores.classes))
    axes, rows = figure.subplots(), range(len(scores.classes))
    axes.plot(scores.precision, rows, "o", color=BLUE, label="precision", clip_on=False)
    axes.plot(scores.recall, rows, "s", color=ORANGE, label="recall", fillstyle="none", clip_on=False)
    axes.plot(scores.f1, rows, "|", color="black", label="F1", markersize=11, clip_on=False)
    style_axes(axes, xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    set_tick_labels(axes.yaxis, scores.classes, fontsize=9)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def calibration(scores: Scores, bins: int = 10) -> Figure:
    """Plot the reliability diagram of single-label `scores`, over a confidence histogram with `bins` bins."""
    binned = _require_single_label(scores).calibration(bins)
    figure = create_figure(4.2, 3.6)
    axes = figure.subplots()
    heights = binned.examples / scores.examples
    axes.bar(binned.start, heights, 1 / bins, align="edge", fc="#c9d8ec", ec="white", label="share of images")
    axes.plot([0, 1], [0, 1], ":", color=GRAY, label="perfect")
    axes.plot(binned.confidence, binned.accuracy, "o-", color=ORANGE, ms=4, label="accuracy", clip_on=False)
    style_axes(axes, xlim=(0, 1), ylim=(0, 1), xlabel="confidence")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    figure.legend(frameon=False, loc="outside upper center", ncols=3, fontsize=9, columnspacing=1)
    return figure


def precision_recall(scores: Scores) -> Figure:
    """Plot curves and operating points for the 8 classes of `scores` with the lowest average precision."""

    def plot_curve(axes: Axes, label: int) -> tuple[Any, ...]:
        _, precision, recall, _ = scores.compute_curve(label)
        (line,) = axes.step(np.r_[0, recall], np.r_[precision[0], precision], where="pre", clip_on=False)
        return line, scores.recall[label], scores.precision[label]

    return _plot_class_curves(scores, plot_curve, xlabel="recall", ylabel="precision")


def roc(scores: Scores) -> Figure:
    """Plot one-vs-rest ROC curves and operating points, for the same classes as `precision_recall`."""

    def plot_curve(axes: Axes, label: int) -> tuple[Any, ...]:
        _, _, recall, false_positive_rate = scores.compute_curve(label)
        (line,) = axes.plot(np.r_[0, false_positive_rate], np.r_[0, recall], clip_on=False)
        return line, 1 - scores.specificity[label], scores.recall[label]

    figure = _plot_class_curves(scores, plot_curve, xlabel="false positive rate", ylabel="recall")
    figure.axes[0].plot([0, 1], [0, 1], ":", color=GRAY)
    return figure


def _plot_class_curves(
    scores: Scores, plot_curve: Callable[[Axes, int], tuple], **axis_labels: str
) -> Figure:
    order = np.argsort(scores.average_precision, kind="stable").tolist()
    weakest = [label for label in order if scores.support[label]]
    figure, handles = create_figure(4.2, 4), []
    axes = figure.subplots()
    for label in weakest[:_MAX_CURVES]:
        line, x, y = plot_curve(axes, label)
        axes.plot(x, y, "o", color=line.get_color(), clip_on=False)
        handles.append(line)
    title = f"The {_MAX_CURVES} weakest" * (len(weakest) > _MAX_CURVES)
    style_axes(axes, xlim=(0, 1), ylim=(0, 1), title=title, **axis_labels)
    add_legend(figure, handles, [scores.classes[label] for label in weakest[:_MAX_CURVES]], max_length=14)
    return figure


def _require_single_label(scores: Scores) -> SingleLabelScores:
    if not isinstance(scores, SingleLabelScores):
        raise InputError("This figure needs single-label `scores`. Use per_class or precision_recall.")
    return scores
