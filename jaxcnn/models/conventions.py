"""Conventions for interpreting any Linen module's attributes and logits."""

import flax.linen as nn
import jax
import jax.numpy as jnp


def get_upsampled_side(model: nn.Module) -> int:
    """Return the side length to which `model` upsamples small images, or 0."""
    return getattr(model, "enlarge_to", 0)


def expand_binary_logits(logits: jax.Array) -> jax.Array:
    """Expand `logits` z of shape (N,) or (N, 1) to (0, z), whose softmax is sigmoid(z). Others are kept."""
    logits = logits[:, None] if logits.ndim == 1 else logits
    return jnp.concatenate([jnp.zeros_like(logits), logits], axis=-1) if logits.shape[-1] == 1 else logits
