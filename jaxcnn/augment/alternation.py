"""Alternating flips (Jordan, 2024): any two consecutive epochs show an image in both orientations."""

import jax
import jax.numpy as jnp


def flip_in_alternate_epochs(key: jax.Array, images: jax.Array, epoch: jax.Array) -> jax.Array:
    """Flip uint8 `images` (N, H, W, C) by a pixel hash and the parity of `epoch`. `key` is fixed per run."""
    weights = jax.random.bits(key, (1, *images.shape[1:]), jnp.uint32)
    hashes = jnp.sum(images.astype(jnp.uint32) * weights, axis=(1, 2, 3))
    is_flipped = (hashes >> 31).astype(bool) ^ (epoch % 2 == 1)
    return jnp.where(is_flipped[:, None, None, None], images[:, :, ::-1], images)
