"""Brightness, contrast and saturation, as Pillow's `ImageEnhance` and torchvision define them."""

import jax
import jax.numpy as jnp

_LUMA = (0.299, 0.587, 0.114)


def jitter_colors(key: jax.Array, images: jax.Array, strengths: tuple[float, float, float]) -> jax.Array:
    """Apply `adjust_colors` with factors that are uniform in 1 ± `strengths`."""
    uniforms = jax.random.uniform(key, (3, len(images), 1, 1, 1), minval=-1, maxval=1)
    factors = (1 + x * limit if limit else None for x, limit in zip(uniforms, strengths, strict=True))
    return adjust_colors(images, *factors)


def adjust_colors(
    images: jax.Array, brightness: jax.Array | None, contrast: jax.Array | None, saturation: jax.Array | None
) -> jax.Array:
    """Scale the distance from black, then from the image's mean gray, then from each pixel's gray.

    `images` (N, H, W, C) are uint8, or floats in [0, 1]. Normalized images are clipped to their own range.
    """
    x = images.astype(jnp.float32)
    if images.dtype == jnp.uint8:
        low, high = jnp.float32(0), jnp.float32(255)
    else:
        low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 1)

    def scale_distance(gray: jax.Array | float, factor: jax.Array) -> jax.Array:
        return (gray + factor * (x - gray)).clip(low, high)

    if brightness is not None:
        x = scale_distance(0, brightness)
    if contrast is not None:
        x = scale_distance(_to_grayscale(x).mean(axis=(1, 2), keepdims=True), contrast)
    if saturation is not None:
        x = scale_distance(_to_grayscale(x), saturation)
    return (jnp.rint(x) if images.dtype == jnp.uint8 else x).astype(images.dtype)


def _to_grayscale(images: jax.Array) -> jax.Array:
    if images.shape[-1] != len(_LUMA):
        return images.mean(axis=-1, keepdims=True)
    red, green, blue = (weight * images[..., channel, None] for channel, weight in enumerate(_LUMA))
    return red + green + blue
