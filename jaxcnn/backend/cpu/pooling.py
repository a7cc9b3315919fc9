"""Pooling over small windows as elementwise operations.

XLA's max-pool gradient builds index arrays of the input's size, which is the largest cost of a plain step.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxcnn.backend.cpu.direct import slice_shifted_views
from jaxcnn.backend.cpu.products import materialize
from jaxcnn.backend.jaxprs import get_operands

_MAX_WINDOW_SIZE = 16  # the rewrites are unrolled over a window's elements


class _Pool(NamedTuple):
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]


def max_pool_rule(equation: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    pool = _match_small_pool(equation)
    return None if pool is None else partial(_max_pool, pool=pool)


def sum_pool_rule(equation: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    """Rewrite the windowed sum in average pooling and in its gradient."""
    pool = _match_small_pool(equation)
    is_float32 = get_operands(equation)[0].dtype == jnp.float32  # narrower types would round at each addition
    return partial(_sum_pool, pool=pool) if pool and is_float32 else None


def max_pool_gradient_rule(equation: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    pool = _match_small_pool(equation)
    if pool is None or equation.params["select_prim"] is not lax.ge_p:
        return None
    return partial(_compute_max_pool_gradient, pool=pool)


def _match_small_pool(equation: core.JaxprEqn) -> _Pool | None:
    params, x = equation.params, get_operands(equation)[-1]
    pool = _Pool(*(tuple(params[name]) for name in ("window_dimensions", "window_strides", "padding")))
    dilations = (*params.get("base_dilation", ()), *params.get("window_dilation", ()))
    is_small = (
        1 < np.prod(pool.window) <= _MAX_WINDOW_SIZE
        and jnp.issubdtype(x.dtype, jnp.floating)
        and all(dilation == 1 for dilation in dilations)
        and np.min(pool.padding) >= 0
        and all(np.sum(pool.padding, axis=1) + x.shape >= pool.window)
    )
    return pool if is_small else None


def _slice_windows(x: jax.Array, pool: _Pool, fill: float = -np.inf) -> list[jax.Array]:
    if np.any(pool.padding):
        x = materialize(jnp.pad(lax.optimization_barrier(x), pool.padding, constant_values=fill))
    return slice_shifted_views(x, pool.window, pool.strides)


def _max_pool(x: jax.Array, pool: _Pool) -> jax.Array:
    return lax.optimization_barrier(reduce(lax.max, _slice_windows(x, pool)))  # or it is recomputed per use


def _sum_pool(x: jax.Array, pool: _Pool) -> jax.Array:
    return lax.optimization_barrier(reduce(lax.add, _slice_windows(lax.optimization_barrier(x), pool, 0)))


def _compute_max_pool_gradient(gradient: jax.Array, x: jax.Array, pool: _Pool) -> jax.Array:
    # The same comparisons in the same order as lax, so that ties and NaNs select the same element.
    maximum, *others = _slice_windows(x, pool)
    argmax = jnp.zeros(maximum.shape, jnp.int8)
    for position, element in enumerate(others, 1):
        keep = maximum >= element
        maximum, argmax = jnp.where(keep, maximum, element), jnp.where(keep, argmax, position)

    # Divide the input into cells of one stride. A window overlaps this many cells after its first.
    overlap = (np.array(pool.window) - 1) // pool.strides
    cells = overlap + gradient.shape
    positions = np.full((overlap + 1) * pool.strides, _MAX_WINDOW_SIZE, np.int8)
    positions[*map(slice, pool.window)] = np.arange(len(others) + 1).reshape(pool.window)
    # Without a barrier, XLA recomputes each argmax for every element of its window.
    argmax, gradient = lax.optimization_barrier((argmax, gradient))
    if overlap.any():
        argmax, gradient = (materialize(jnp.pad(a, np.c_[overlap, overlap])) for a in (argmax, gradient))

    def route_gradient(offset: np.ndarray) -> jax.Array:
        """Return each cell's gradient from the window `offset` cells before it, as (cell, position) axes."""
        cell_axes, inner_axes = tuple(range(0, 2 * x.ndim, 2)), range(1, 2 * x.ndim, 2)
        region = tuple(map(slice, overlap - offset, overlap - offset + cells))
        cell_argmax, cell_gradient = (jnp.expand_dims(a[region], inner_axes) for a in (argmax, gradient))
        indices = positions[*map(slice, offset * pool.strides, (offset + 1) * pool.strides)]
        return _select_where_equal(cell_argmax, np.expand_dims(indices, cell_axes), cell_gradient)

    contributions = map(route_gradient, np.array(list(np.ndindex(*overlap + 1))))
    result = materialize(reduce(jnp.add, contributions)).reshape(cells * pool.strides)
    axes = zip(pool.padding, x.shape, result.shape, strict=True)
    return lax.pad(result, x.dtype.type(0), [(-low, size + low - end, 0) for (low, _), size, end in axes])


def _select_where_equal(argmax: jax.Array, position: np.ndarray, x: jax.Array) -> jax.Array:
    """A branchless `jnp.where(argmax == position, x, 0)`. With few channels, a branch is mispredicted."""
    bits = x.view(f"int{8 * x.itemsize}")
    shift = lax.optimization_barrier(jnp.array(7, bits.dtype))  # opaque, or LLVM restores the branch
    difference = (argmax ^ position).astype(bits.dtype)  # non-negative, so only 0 - 1 is negative
    return (bits & ((difference - 1) >> shift)).view(x.dtype)
