"""The operations of a convolutional layer in NumPy. An `image` is (H, W), (H, W, 1) or (H, W, 3)."""

import re
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxcnn.errors import InputError

KERNELS = {
    "sobel-vertical": np.outer([1, 2, 1], [-1, 0, 1]),  # detects vertical edges
    "sobel-horizontal": np.outer([-1, 0, 1], [1, 2, 1]),
    "blur": np.full((3, 3), 1 / 9),
    "sharpen": np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]]),
}
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow


def planes(image: Any) -> np.ndarray:
    """Return the red, green and blue planes (3, H, W), from 0 to 1, of a uint8 or floating-point `image`."""
    pixels = np.atleast_3d(image)
    if np.ndim(image) not in (2, 3) or pixels.shape[2] not in (1, 3):
        raise InputError(f"`image` must have shape (H, W), (H, W, 1) or (H, W, 3), not {np.shape(image)}.")
    values = pixels / (255 if pixels.dtype == np.uint8 else 1)
    return np.broadcast_to(np.moveaxis(values, 2, 0), (3, *pixels.shape[:2]))


def grey(image: Any) -> np.ndarray:
    """Return the luma (H, W) of `image`, from 0 to 1."""
    return np.tensordot(_LUMA_WEIGHTS, planes(image), axes=1)


def binary(image: Any, threshold: float = 0.5) -> np.ndarray:
    """Return a uint8 mask (H, W) that is 1 where the luma of `image` exceeds `threshold`."""
    if not 0 <= threshold <= 1:
        raise InputError(f"`threshold={threshold!r}` must be a brightness from 0 to 1.")
    return (grey(image) > threshold).astype(np.uint8)


def parse_kernel(kernel: Any) -> np.ndarray:
    """Return `kernel`, in any form that `convolve` accepts, as a two-dimensional array."""
    rows = kernel
    if isinstance(kernel, str):
        rows = KERNELS.get(kernel, [re.findall(r"[^,\s]+", row) for row in kernel.strip("; ").split(";")])
    try:
        weights = np.array(rows, float)
    except ValueError:
        weights = np.empty(0)
    if weights.ndim != 2 or weights.size == 0 or not np.isfinite(weights).all():
        raise InputError(
            f"`kernel={kernel!r}` must be one of {', '.join(KERNELS)}, "
            "or equally long rows of finite numbers, such as '1,0,-1; 2,0,-2; 1,0,-1'."
        )
    return weights


def output_size(size: int, window: int, stride: int = 1, padding: int = 0) -> float:
    """Return (`size` - `window` + 2 * `padding`) / `stride` + 1. An output's side is this, rounded down."""
    if window < 1 or stride < 1 or padding < 0:
        raise InputError(
            f"Window ({window}) and stride ({stride}) must be at least 1; `padding={padding}` at least 0."
        )
    if window > size + 2 * padding:
        raise InputError(
            f"A window of {window} does not fit in {size} pixels with `padding={padding}`. "
            "Use a larger image, a smaller window or stride, or more padding."
        )
    return (size - window + 2 * padding) / stride + 1


def convolve(plane: Any, kernel: Any, stride: int = 1, padding: int = 0) -> np.ndarray:
    """Return the two-dimensional cross-correlation: as in a CNN, the kernel is not flipped.

    Args:
        plane: (H, W).
        kernel: a name in `KERNELS`, rows of numbers such as "1,0,-1; 2,0,-2; 1,0,-1", or an array.
        stride: the step between windows, in pixels.
        padding: the number of zeros added on each side.
    """
    weights = parse_kernel(kernel)
    return np.einsum("yxij,ij->yx", _extract_windows(plane, weights.shape, stride, padding), weights)


def relu(plane: Any) -> np.ndarray:
    """Return `plane` with its negative values set to zero."""
    return np.maximum(plane, 0)


def pool(
    plane: Any, size: int = 2, stride: int | None = None, kind: Literal["max", "average"] = "max"
) -> np.ndarray:
    """Return a two-dimensional array with one value for each window.

    Args:
        plane: (H, W).
        size: the side of a window, in pixels.
        stride: the step between windows. By default, `size`.
        kind: the reduction over a window.
    """
    if kind not in ("max", "average"):
        raise InputError(f"`kind={kind!r}` must be 'max' or 'average'.")
    windows = _extract_windows(plane, (size, size), size if stride is None else stride, 0)
    return windows.max(axis=(2, 3)) if kind == "max" else windows.mean(axis=(2, 3))


def _extract_windows(plane: Any, shape: tuple[int, ...], stride: int, padding: int) -> np.ndarray:
    if np.ndim(plane) != 2:
        raise InputError(f"`plane` must have shape (H, W), as grey(image) does, not {np.shape(plane)}.")
    for size, window in zip(np.shape(plane), shape, strict=True):
        output_size(size, window, stride, padding)  # validates the arguments
    return sliding_window_view(np.pad(plane, padding), shape)[::stride, ::stride]
