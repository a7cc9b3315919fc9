"""Bit-identical Threefry random bits in one pass over memory.

On a CPU, JAX runs Threefry's rounds as a loop over whole arrays, which makes dropout a tenth of a step.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxcnn.backend.jaxprs import get_operands

_MIN_SIZE = 1 << 14  # below this, compiling the unrolled rounds costs more than it saves

# Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def random_bits_rule(equation: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    (key,), shape = get_operands(equation), equation.params["shape"]
    is_default_stream = str(key.dtype) == "key<fry>" and jax.config.values.get("jax_threefry_partitionable")
    if not is_default_stream or key.shape or equation.params["bit_width"] != 32:
        return None
    return partial(_generate_bits, shape=shape) if _MIN_SIZE <= math.prod(shape) < 1 << 32 else None


def _generate_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    first, second = jax.random.key_data(key)
    keys = (first, second, first ^ second ^ _KEY_PARITY)
    counter = lax.iota(jnp.uint32, math.prod(shape))
    x, y = first, counter + second
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = x ^ (y << distance | y >> (32 - distance))
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return lax.optimization_barrier(x ^ y).reshape(shape)
