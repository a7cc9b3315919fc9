"""Winograd's 3x3 and 5x5 convolutions, with at most a quarter of the multiplications (Lavin and Gray, 2015).

Image tiles and kernels are evaluated as polynomials at a few points. The convolution is then one matrix
product per point, followed by interpolation. Its rounding error is about ten times a direct convolution's.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcnn.backend.cpu.products import (
    BATCHED_GRAM_AXES,
    BATCHED_MATMUL_AXES,
    MATMUL_AXES,
    materialize,
    multiply,
)
from jaxcnn.backend.precision import has_cpu_feature

_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)  # and infinity; -0.5 is more accurate than the standard -2
# Below these sizes the transforms cost more than the products save.
_MIN_CHANNELS = 16
_MIN_PIXELS = 500
_MIN_BFLOAT16_PAIRS = 128 * 128


class _Axis(NamedTuple):
    """One spatial axis: `tiles` tiles of `step` outputs, and each operand's transform to the points."""

    tiles: int
    step: int
    inputs: np.ndarray
    taps: np.ndarray
    outputs: np.ndarray


def is_faster(image_shape: Sequence[int], kernel_shape: Sequence[int], dtype: Any) -> bool:
    (count, height, width, _), (*taps, inputs, outputs) = image_shape, kernel_shape
    if count * (height - 2) * (width - 2) < _MIN_PIXELS:
        return False
    if dtype == jnp.bfloat16 and (inputs * outputs < _MIN_BFLOAT16_PAIRS or has_cpu_feature("amx_bf16")):
        return False  # with AMX, multiplications are not the bottleneck
    windows = [[3, 3]] if dtype == jnp.bfloat16 else [[3, 3], [5, 5]]
    return taps in windows and min(inputs, outputs) >= _MIN_CHANNELS


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolve NHWC by HWIO, without padding."""
    size = np.subtract(x.shape[1:3], kernel.shape[:2]) + 1
    rows, columns = map(_plan_axis, size, kernel.shape[:2])
    y = _apply_kernel(_to_points(x, rows, columns, "inputs"), kernel, rows, columns)
    return _from_points(y, rows, columns, _join_adjacent)[:, : size[0], : size[1]]


def convolve_full(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolve with full padding, as an input gradient requires.

    This is the transpose of `convolve`. It needs no tiles for the padding, and XLA shares its first transform
    with `compute_kernel_gradient`.
    """
    size = np.add(x.shape[1:3], kernel.shape[:2]) - 1
    rows, columns = map(_plan_axis, x.shape[1:3], kernel.shape[:2])
    y = _apply_kernel(_to_points(x, rows, columns, "outputs"), kernel[::-1, ::-1], rows, columns)
    return _from_points(y, rows, columns, _join_overlapping)[:, : size[0], : size[1]]


def compute_kernel_gradient(x: jax.Array, gradient: jax.Array) -> jax.Array:
    """Return the HWIO gradient of `convolve`'s kernel, from its input and the gradient of its output."""
    window = [x.shape[axis] - gradient.shape[axis] + 1 for axis in (1, 2)]
    rows, columns = map(_plan_axis, gradient.shape[1:3], window)
    inputs = _to_points(x, rows, columns, "inputs")
    outputs = _to_points(gradient, rows, columns, "outputs")
    at_points = multiply(inputs, outputs, BATCHED_GRAM_AXES).astype(jnp.float32)
    taps = multiply(_build_tap_matrix(rows, columns).T, at_points.reshape(len(at_points), -1), MATMUL_AXES)
    return taps.reshape(*window, *at_points.shape[1:])


@cache
def _plan_axis(size: int, taps: int) -> _Axis:
    # With a smaller step, a tile would overlap two others.
    step = min(range(taps - 1, 5), key=lambda step: -(-size // step) * (step + taps - 1))
    points = step + taps - 1

    def build_vandermonde(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1]])

    inverse = np.linalg.inv(build_vandermonde(points)).T.round(12)
    matrices = inverse, build_vandermonde(taps), build_vandermonde(step)
    return _Axis(-(-size // step), step, *(matrix.astype(np.float32) for matrix in matrices))


def _build_tap_matrix(rows: _Axis, columns: _Axis) -> jax.Array:
    """Return the matrix that maps a kernel's taps to its values at the points."""
    transform = np.einsum("ri,cj->rcij", rows.taps, columns.taps)
    return jnp.asarray(transform.reshape(len(columns.taps) * len(rows.taps), -1))


def _to_points(x: jax.Array, rows: _Axis, columns: _Axis, operand: str) -> jax.Array:
    """Transform NHWC to (points, tiles, channels), with the matrices named by `operand`."""
    row_matrix, column_matrix = getattr(rows, operand), getattr(columns, operand)

    def slice_tiles(x: jax.Array, position: int, axis: _Axis, length: int) -> list[jax.Array]:
        span = (axis.tiles - 1) * axis.step + 1
        return [lax.slice_in_dim(x, i, i + span, axis.step, position) for i in range(length)]

    height = (rows.tiles - 1) * rows.step + len(row_matrix.T)
    width = (columns.tiles - 1) * columns.step + len(column_matrix.T)
    x = materialize(jnp.pad(x, [(0, 0), (0, height - x.shape[1]), (0, width - x.shape[2]), (0, 0)]))
    # A tile's points stay adjacent in the first pass, so that its rows are read from the CPU cache.
    parts = slice_tiles(x.reshape(len(x), height, 1, -1), 1, rows, len(row_matrix.T))
    y = materialize(_weighted_sum(row_matrix.T[..., None], parts).astype(x.dtype))
    y = y.reshape(-1, len(row_matrix), width, x.shape[3]).swapaxes(0, 1)[:, None]
    parts = slice_tiles(y, 3, columns, len(column_matrix.T))
    y = _weighted_sum(column_matrix.T[..., None, None, None], parts)
    return materialize(y.astype(x.dtype)).reshape(len(column_matrix) * len(row_matrix), -1, x.shape[3])


def _apply_kernel(x: jax.Array, kernel: jax.Array, rows: _Axis, columns: _Axis) -> jax.Array:
    """Apply the transformed kernel: one matrix product per point."""
    taps = kernel.astype(jnp.float32).reshape(-1, kernel.shape[2] * kernel.shape[3])
    filters = multiply(_build_tap_matrix(rows, columns), taps, MATMUL_AXES).reshape(-1, *kernel.shape[2:])
    return multiply(x, filters.astype(x.dtype), BATCHED_MATMUL_AXES)


def _from_points(y: jax.Array, rows: _Axis, columns: _Axis, join: Callable[..., jax.Array]) -> jax.Array:
    """Transform (points, tiles, channels) to NHWC."""
    count, channels = y.shape[1] // (rows.tiles * columns.tiles), y.shape[2]
    y = y.reshape(len(rows.inputs), len(columns.inputs), count, rows.tiles, columns.tiles, 1, channels)
    y = materialize(join(columns, jnp.unstack(y, axis=1)).astype(y.dtype))
    y = materialize(join(rows, jnp.unstack(y.reshape(len(y), count, rows.tiles, 1, -1))))
    return y.reshape(count, -1, y.shape[-1] // channels, channels)


def _join_adjacent(axis: _Axis, y: Sequence[jax.Array]) -> jax.Array:
    """Map each point's (..., tiles, 1, rest) to (..., tiles, step, rest)."""
    return _weighted_sum(axis.outputs[..., None], y)


def _join_overlapping(axis: _Axis, y: Sequence[jax.Array]) -> jax.Array:
    """Like `_join_adjacent`, for tiles that overlap the next one. The result has one more tile."""
    weights = np.pad(axis.inputs, [(0, 0), (0, 2 * axis.step - len(axis.inputs))])[..., None]
    head, tail = np.split(weights, 2, axis=1)

    def sum_tiles(tiles: slice, matrix: np.ndarray) -> jax.Array:
        return _weighted_sum(matrix, [point[..., tiles, :, :] for point in y])

    inner = sum_tiles(np.s_[1:], head) + sum_tiles(np.s_[:-1], tail)
    return jnp.concatenate([sum_tiles(np.s_[:1], head), inner, sum_tiles(np.s_[-1:], tail)], axis=-3)


def _weighted_sum(weights: np.ndarray, parts: Sequence[jax.Array]) -> jax.Array:
    return reduce(jnp.add, (part * weight for part, weight in zip(parts, weights, strict=True)))
