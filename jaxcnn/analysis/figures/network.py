"""The architecture diagram."""

import math
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Polygon
from matplotlib.textpath import text_to_path

from jaxcnn.analysis.figures.canvas import GRAY, create_figure, get_text_properties, truncate_name
from jaxcnn.analysis.layer_trace import Layer
from jaxcnn.analysis.pictures import format_shape
from jaxcnn.analysis.summary import Summary

_MAX_ROWS = 24
_MIN_WIDTH, _ROW_HEIGHT, _CENTER_X, _TEXT_X, _GAP = 4.2, 0.46, 0.8, 1.7, 0.25  # inches
_BLUES, _GRAYS = ("#6d9bd6", "#a9c4e8", "#4a7dbf"), ("#cfd4db", "#e6e9ed", "#b2b9c3")


class _Label(NamedTuple):
    left: str
    right: str
    y: float
    size: float
    color: str


def architecture(summary: Summary) -> Figure:
    """Draw a box for each layer of `summary`, scaled by the width and the channel count of its output.

    Layers with weights are blue. A deep network is drawn with one box for each feature map size.
    """
    layers = summary.layers if len(summary.layers) <= _MAX_ROWS else summary.group_stages()
    layers = [summary.input_layer, *layers]
    rows = [(layer, (index + 0.5) * _ROW_HEIGHT) for index, layer in enumerate(layers)]
    labels = [label for layer, y in rows for label in _build_labels(layer, y)]
    text_width = max(_measure_text(label.left + label.right, label.size) for label in labels)
    width, height = max(_MIN_WIDTH, _TEXT_X + text_width + _GAP), _ROW_HEIGHT * len(layers)
    figure = create_figure(width, height, layout="none")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[])
    axes.set_axis_off()
    axes.plot([_CENTER_X] * 2, [rows[0][1], rows[-1][1]], color=GRAY, linewidth=0.8, zorder=0)
    for layer, y in rows:
        _draw_box(axes, layer, y, summary.input_shape[1])
    for left, right, y, size, color in labels:
        axes.text(_TEXT_X, y, left, fontsize=size, color=color, **get_text_properties())
        axes.text(width - 0.03, y, right, fontsize=size, color=color, ha="right")
    return figure


def _build_labels(layer: Layer, y: float) -> list[_Label]:
    count = f"{layer.parameters:,} parameters" if layer.parameters else ""
    return [
        _Label(truncate_name(layer.kind, 20), format_shape(layer.shape or ()), y - 0.02, 9.5, "black"),
        _Label(truncate_name(layer.name, 19), count, y + 0.14, 8.5, GRAY),
    ]


def _measure_text(text: str, size: float) -> float:
    """Return the width in inches. A non-ASCII character may be missing from the font, so it counts as W."""
    drawable = "".join(char if char.isascii() else "W" for char in text)
    return text_to_path.get_text_width_height_descent(drawable, FontProperties(size=size), False)[0] / 72


def _draw_box(axes: Axes, layer: Layer, y: float, input_width: int) -> None:
    shape = layer.shape or (1,)
    if len(shape) == 3:
        scale = math.sqrt(min(shape[1] / input_width, 1))
        width, thickness, depth = 1.2 * scale, min(0.02 * math.log2(2 * shape[2]), 0.22), 0.15 * scale
    else:
        width, thickness, depth = min(0.1 * math.log2(2 * math.prod(shape)), 1.4), 0.07, 0.0
    left, top = _CENTER_X - width / 2 - depth, y + (depth - thickness) / 2
    right, bottom, back = left + width, top + thickness, 2 * depth
    faces = (
        [(left, top), (right, top), (right, bottom), (left, bottom)],
        [(left, top), (right, top), (right + back, top - depth), (left + back, top - depth)],
        [(right, top), (right + back, top - depth), (right + back, bottom - depth), (right, bottom)],
    )
    for corners, color in zip(faces, _BLUES if layer.parameters else _GRAYS, strict=True):
        axes.add_artist(Polygon(corners, facecolor=color, linewidth=0))
