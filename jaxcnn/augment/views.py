"""Test-time augmentation: deterministic copies of an image, over which predictions are averaged."""

import jax
import jax.numpy as jnp

from jaxcnn.config.recipe import Views


def generate_views(images: jax.Array, views: Views) -> list[jax.Array]:
    """Return `images` (N, H, W, C), followed by the flipped or shifted copies that `views` selects."""
    _, height, width, _ = images.shape
    shift = max(1, min(height, width) // 32)
    padded = jnp.pad(images, [(0, 0), (shift, shift), (shift, shift), (0, 0)], "edge")
    down_right, up_left = padded[:, :height, :width], padded[:, -height:, -width:]
    copies = {
        "none": [],
        "mirror": [images[:, :, ::-1]],
        "shifts": [down_right, up_left],
        "both": [images[:, :, ::-1], down_right, up_left[:, :, ::-1]],  # all six would score no better
    }
    return [images, *copies[views]]
