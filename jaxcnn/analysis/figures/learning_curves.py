"""Learning curves: the loss and a metric at each epoch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxcnn.analysis.figures.canvas import BLUE, GRAY, ORANGE, add_legend, create_figure, style_axes
from jaxcnn.runs import Run

History = Sequence[Mapping[str, float]]

_PREFIXES = {"training": "", "validation": "validation_", "test": "test_"}
_LINE_STYLES = {"training": ":", "validation": "-", "test": "--"}
_MARKERS = "os^D"  # the color cycle has ten entries, so the marker changes every ten runs


def curves(run: Run, measures: Sequence[str] | None = None) -> Figure:
    """Plot each of `measures` per epoch for `run`; by default, the loss and the task's primary metric."""
    figure, subplots = _create_axes(measures or ("loss", run.task.primary_metric))
    for measure, axes in subplots.items():
        for split, epochs, values in _iterate_series(run.history, measure):
            color = BLUE if split == "training" else ORANGE
            axes.plot(epochs, values, "o-", color=color, markersize=_get_marker_size(epochs), label=split)
        if isinstance(best_epoch := run.metrics.get("best_epoch"), int):  # an ensemble has one for each seed
            axes.axvline(best_epoch, color=GRAY, linestyle=":", label="weights kept")
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False)
    return figure


def overlaid_curves(histories: Mapping[str, History], measure: str = "accuracy") -> Figure:
    """Plot the loss and `measure` of `histories`, {name: run.history}, with a color for each run."""
    figure, subplots = _create_axes(("loss", measure), width=6, height=3.8 + 0.1 * len(histories))
    handles, splits = [], {}
    for index, history in enumerate(histories.values()):
        style: dict[str, Any] = {"color": f"C{index % 10}", "marker": _MARKERS[index // 10 % len(_MARKERS)]}
        for metric, axes in subplots.items():
            for split, epochs, values in _iterate_series(history, metric):
                size = 0 if split == "training" and len(epochs) > 1 else _get_marker_size(epochs)
                axes.plot(epochs, values, _LINE_STYLES[split], markersize=size, **style)
                splits[split] = _LINE_STYLES[split]
        handles += axes.plot([], [], markersize=4, **style)
    handles += [axes.plot([], [], line_style, color="black")[0] for line_style in splits.values()]
    add_legend(figure, handles, [*histories, *splits], max_length=36)
    return figure


def _create_axes(
    measures: Sequence[str], width: float = 4.2, height: float = 3
) -> tuple[Figure, dict[str, Axes]]:
    figure = create_figure(width * len(measures), height)
    subplots = dict(zip(measures, figure.subplots(1, len(measures), squeeze=False)[0], strict=True))
    for measure, axes in subplots.items():
        style_axes(axes, xlabel="epoch", ylabel=measure.replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        if measure != "loss":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure, subplots


def _iterate_series(history: History, measure: str) -> Iterator[tuple[str, list[float], list[float]]]:
    for split, prefix in _PREFIXES.items():
        if records := [row for row in history if prefix + measure in row]:
            yield split, [row["epoch"] for row in records], [row[prefix + measure] for row in records]


def _get_marker_size(epochs: Sequence[float]) -> float:
    """Markers make a single epoch visible, but would clutter a long run."""
    return 3 if len(epochs) <= 40 else 0
