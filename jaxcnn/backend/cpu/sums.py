"""Spatial sums, as in biases, normalization and global pooling, without XLA's slow strided loop.

Sequential accumulation loses each term's low bits, and a variance amplifies that error, so sums are pairwise.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxcnn.backend.cpu.products import materialize, sum_pairwise
from jaxcnn.backend.jaxprs import get_operands

_PARTS_PER_PASS = 16
_FUSED_PART_COUNTS = (4, 5, 7, 3, 2)  # small, since XLA duplicates the producer for each part


def sum_rule(equation: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    (x,), axes = get_operands(equation), equation.params["axes"]
    if x.ndim < 4 or x.dtype != jnp.float32 or not x.size or not {1, 2} <= set(axes):
        return None
    return partial(sum_pixels, axes=axes)


def sum_pixels(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Return `x.sum(axes)`, where `axes` includes the spatial axes 1 and 2."""
    x = _add_slices(x, axes)
    per_image = _sum_axis_1(x.reshape(len(x), x.shape[1] * x.shape[2], -1))
    return per_image.reshape(len(x), 1, 1, *x.shape[3:]).sum(tuple(axes))


def _add_slices(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Add a few slices of `x`. XLA fuses this into the producer, so `x` is never materialized."""
    for parts, axis in itertools.product(_FUSED_PART_COUNTS, (1, 0, 2)):
        if axis in axes and x.shape[axis] % parts == 0:
            return sum_pairwise(jnp.split(x, parts, axis))
    return x


def _sum_axis_1(x: jax.Array) -> jax.Array:
    count, length, width = x.shape
    if length == 1:
        return x[:, 0]
    # Without the barrier, XLA compiles the producer of `x` once per part.
    flat = materialize(x).reshape(count, -1)
    parts = min(length, _PARTS_PER_PASS)
    end = length // parts * parts * width
    total = _sum_axis_1(sum_pairwise(jnp.split(flat[:, :end], parts, axis=1)).reshape(count, -1, width))
    return total + _sum_axis_1(flat[:, end:].reshape(count, -1, width)) if length % parts else total
