"""Panels that show each step of a convolutional layer, captioned with its name and output shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcnn.analysis import filters
from jaxcnn.analysis.pictures import Panel, format_shape, to_pixels


def build_plane_panels(image: Any, threshold: float = 0.5) -> dict[str, list[Panel]]:
    """Return {heading: panels} of `image`, its color planes, its luma, and its mask above `threshold`."""
    planes = filters.planes(image)
    panels = [_create_panel("colour", np.moveaxis(planes, 0, 2))]
    for name, plane, color in zip(("red", "green", "blue"), planes, np.eye(3), strict=True):
        panels.append(Panel(to_pixels(plane[..., None] * color, 0, 1), (name, format_shape(plane.shape))))
    panels.append(_create_panel("grey", filters.grey(image)))
    panels.append(_create_panel(f"binary, above {threshold:g}", filters.binary(image, threshold)))
    return {"The image as arrays": panels}


def build_kernel_panels(
    image: Any,
    kernels: Sequence[Any] = tuple(filters.KERNELS),
    *,
    stride: int = 1,
    padding: int = 0,
    pool: int = 2,
    pool_stride: int | None = None,
) -> dict[str, list[Panel]]:
    """Return {heading: panels} for each of `kernels`: input, kernel, convolution, ReLU and both poolings."""
    gray, steps = filters.grey(image), {}
    for number, kernel in enumerate(kernels, 1):
        weights = filters.parse_kernel(kernel)
        convolved = filters.convolve(gray, weights, stride, padding)
        rectified = filters.relu(convolved)
        # An edge detector's output is centered on zero, drawn as mid-gray. Others keep the image's scale.
        is_signed = weights.sum() < 1e-6
        white = float(np.quantile(np.abs(convolved), 0.99) if is_signed else weights.sum())
        white = white or float(np.abs(convolved).max()) or 1
        max_weight = float(np.abs(weights).max()) or 1
        name = kernel if isinstance(kernel, str) and kernel in filters.KERNELS else f"kernel {number}"
        steps[f"{name}: {_format_output_size(gray.shape, weights.shape, stride, padding)}"] = [
            _create_panel("grey", gray),
            _create_panel("kernel", weights, -max_weight, max_weight)._replace(numbers=weights),
            _create_panel("convolution", convolved, -white if is_signed else 0, white),
            _create_panel("ReLU", rectified, 0, white),
            _create_panel("max pool", filters.pool(rectified, pool, pool_stride, "max"), 0, white),
            _create_panel("average pool", filters.pool(rectified, pool, pool_stride, "average"), 0, white),
        ]
    return steps


def _create_panel(name: str, values: np.ndarray, black: float = 0, white: float = 1) -> Panel:
    return Panel(to_pixels(values, black, white), (name, format_shape(values.shape)))


def _format_output_size(shape: tuple[int, ...], windows: tuple[int, ...], stride: int, padding: int) -> str:
    formulas = []
    for side, size, window in zip(("high", "wide"), shape, windows, strict=True):
        result = filters.output_size(size, window, stride, padding)
        text = f"{result:.0f}" if result.is_integer() else f"{result:.2f}, not whole, so {int(result)}"
        formulas.append(f"({size} - {window} + 2*{padding}) / {stride} + 1 = {text} {side}")
    return "; ".join(formulas)
