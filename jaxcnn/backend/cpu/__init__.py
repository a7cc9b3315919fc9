"""Rewrite rules for the operations that XLA runs slowly on a CPU."""

from functools import partial
from typing import Any

from jax import lax
from jax.extend.core import primitives

from jaxcnn.backend.cpu import convolution, pooling, products, random, sums
from jaxcnn.backend.rewrites import Rules

# Level 3 unrolls a loop over 32 channels or fewer before it vectorizes, and may then run 20 times slower.
OPTIONS = {"xla_backend_optimization_level": 2}


def build_rules(**convolution_options: Any) -> Rules:
    return {
        lax.conv_general_dilated_p: partial(convolution.convolution_rule, **convolution_options),
        lax.dot_general_p: products.product_rule,
        lax.reduce_sum_p: sums.sum_rule,
        lax.reduce_window_max_p: pooling.max_pool_rule,
        lax.reduce_window_sum_p: pooling.sum_pool_rule,
        lax.select_and_scatter_add_p: pooling.max_pool_gradient_rule,
        primitives.random_bits_p: random.random_bits_rule,
    }
