"""Rotations, shifts, shears, zooms, flips and crops, as one resampling of each image."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxcnn.augment import Augment
from jaxcnn.augment.boxes import Boxes


class Transform(NamedTuple):
    """One affine transform per image; each field is (N,). Angles are in degrees and shifts in pixels."""

    rotation: jax.Array
    shift_rows: jax.Array
    shift_columns: jax.Array
    shear: jax.Array
    zoom_rows: jax.Array
    zoom_columns: jax.Array
    flip_rows: jax.Array
    flip_columns: jax.Array


def sample_transforms(augment: Augment, key: jax.Array, shape: tuple[int, ...]) -> Transform:
    """Sample transforms for a batch of `shape`, with the ranges of Keras's `ImageDataGenerator`."""
    count, height, width, _ = shape
    unit = Transform(*jax.random.uniform(key, (count, len(Transform._fields)), minval=-1, maxval=1).T)
    return Transform(
        rotation=unit.rotation * augment.rotation,
        shift_rows=unit.shift_rows * augment.height_shift * (height if augment.height_shift < 1 else 1),
        shift_columns=unit.shift_columns * augment.width_shift * (width if augment.width_shift < 1 else 1),
        shear=unit.shear * augment.shear,
        zoom_rows=1 + unit.zoom_rows * augment.zoom,
        zoom_columns=1 + unit.zoom_columns * augment.zoom,
        flip_rows=(unit.flip_rows < 0) & bool(augment.vertical_flip),
        flip_columns=(unit.flip_columns < 0) & bool(augment.horizontal_flip),
    )


def rescale_images(images: jax.Array, scale: float) -> jax.Array:
    """Resize `images` (N, H, W, C) bilinearly by the factor `scale`."""
    count, height, width, channels = images.shape
    shape = (count, max(round(height * scale), 1), max(round(width * scale), 1), channels)
    return jax.image.resize(images, shape, "linear", antialias=False)


def warp_images(
    images: jax.Array, transform: Transform, crop: Boxes | None, *, nearest: bool, is_separable: bool
) -> jax.Array:
    """Resample float `images` (N, H, W, C), or a `crop` of each, replicating the edge pixels.

    Without rotation or shear, `is_separable` gathers whole rows and columns, which is much faster on a TPU.
    """
    chex.assert_rank(images, 4)

    def warp_image(image: jax.Array, transform: Transform, crop: Boxes | None) -> jax.Array:
        y, x = _map_coordinates(image, transform, crop)
        if is_separable:
            return _sample_axis(0, _sample_axis(1, image, x[0], nearest), y[:, 0], nearest)
        return _sample_pixels(image, y, x, nearest)

    return jax.vmap(warp_image)(images, transform, crop)


def _map_coordinates(image: jax.Array, transform: Transform, crop: Boxes | None) -> tuple[jax.Array, ...]:
    height, width, _ = image.shape
    center_y, center_x = (height - 1) / 2, (width - 1) / 2
    y = (jnp.arange(height)[:, None] - center_y) * jnp.where(transform.flip_rows, -1, 1)
    x = (jnp.arange(width)[None, :] - center_x) * jnp.where(transform.flip_columns, -1, 1)

    # Map each output pixel to its source: zoom, shear, shift, rotate. This avoids a matrix
    # product, because accelerators multiply matrices at a precision too low for coordinates.
    shear, rotation = jnp.deg2rad(transform.shear), jnp.deg2rad(transform.rotation)
    x, y = x * transform.zoom_columns, y * transform.zoom_rows
    x, y = x - jnp.sin(shear) * y, jnp.cos(shear) * y
    x, y = x + transform.shift_columns, y + transform.shift_rows
    x, y = jnp.cos(rotation) * x - jnp.sin(rotation) * y, jnp.sin(rotation) * x + jnp.cos(rotation) * y
    if crop is not None:
        x, y = x * crop.width + (crop.column - 0.5) * width, y * crop.height + (crop.row - 0.5) * height
    return y + center_y, x + center_x


def _sample_pixels(image: jax.Array, y: jax.Array, x: jax.Array, nearest: bool) -> jax.Array:
    height, width, channels = image.shape
    y, x = jnp.clip(y, 0, height - 1), jnp.clip(x, 0, width - 1)

    def take_pixels(row: jax.Array, column: jax.Array) -> jax.Array:
        index = row.astype(jnp.int32) * width + column.astype(jnp.int32)
        return jnp.take(image.reshape(-1, channels), index, axis=0, mode="clip")

    if nearest:
        return take_pixels(y + 0.5, x + 0.5)
    dy, dx = (y % 1)[..., None], (x % 1)[..., None]
    top = take_pixels(y, x) * (1 - dx) + take_pixels(y, jnp.ceil(x)) * dx
    bottom = take_pixels(jnp.ceil(y), x) * (1 - dx) + take_pixels(jnp.ceil(y), jnp.ceil(x)) * dx
    return top * (1 - dy) + bottom * dy


def _sample_axis(axis: int, image: jax.Array, coordinates: jax.Array, nearest: bool) -> jax.Array:
    coordinates = jnp.clip(coordinates, 0, image.shape[axis] - 1)

    def take_lines(indices: jax.Array) -> jax.Array:
        return jnp.take(image, indices.astype(jnp.int32), axis=axis, mode="clip")

    if nearest:
        return take_lines(coordinates + 0.5)
    weight = (coordinates % 1).reshape(-1, *[1] * (2 - axis))
    return take_lines(coordinates) * (1 - weight) + take_lines(jnp.ceil(coordinates)) * weight
