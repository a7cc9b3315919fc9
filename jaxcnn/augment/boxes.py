"""Random rectangles: for a resized crop (Szegedy et al., 2015) and for erasing (Zhong et al., 2017)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_MAX_CROP_RATIO = 4 / 3
_ERASED_AREA, _MAX_ERASED_RATIO = (0.02, 1 / 3), 3.3


class Boxes(NamedTuple):
    """One rectangle per image: its center and side lengths, each (N,), as fractions of the image's."""

    row: jax.Array
    column: jax.Array
    height: jax.Array
    width: jax.Array

    def build_masks(self, height: int, width: int) -> jax.Array:
        """Return masks (N, height, width, 1) of the pixels whose centers are inside."""

        def is_inside(center: jax.Array, side: jax.Array, pixels: int) -> jax.Array:
            return jnp.abs((jnp.arange(pixels) + 0.5) / pixels - center[:, None]) < side[:, None] / 2

        rows, columns = is_inside(self.row, self.height, height), is_inside(self.column, self.width, width)
        return rows[:, :, None, None] & columns[:, None, :, None]


def sample_crops(uniforms: Any, min_area: float) -> Boxes:
    """Return crops of at least `min_area`, from NumPy or JAX `uniforms` (4, N) in [0, 1)."""
    return _sample_boxes(uniforms, (min_area, 1), _MAX_CROP_RATIO)


def erase_boxes(key: jax.Array, images: jax.Array, probability: float) -> jax.Array:
    """Fill a rectangle with the image's mean color, which is equivalent under any normalization."""
    count, height, width, _ = images.shape
    box_key, choice_key = jax.random.split(key)
    boxes = _sample_boxes(jax.random.uniform(box_key, (4, count)), _ERASED_AREA, _MAX_ERASED_RATIO)
    masks = boxes.build_masks(height, width)
    is_chosen = jax.random.uniform(choice_key, (count, 1, 1, 1)) < probability
    return jnp.where(masks & is_chosen, images.mean(axis=(1, 2), keepdims=True), images)


def _sample_boxes(uniforms: Any, areas: tuple[float, float], max_ratio: float) -> Boxes:
    """Sample uniform areas, and aspect ratios within a factor of `max_ratio` of the image's."""
    area_sample, ratio_sample, top, left = uniforms
    area = areas[0] + area_sample * (areas[1] - areas[0])
    ratio = (1 / area).clip(max=max_ratio) ** (2 * ratio_sample - 1)  # log-uniform over those that fit
    height, width = (area / ratio) ** 0.5, (area * ratio) ** 0.5
    return Boxes(height / 2 + top * (1 - height), width / 2 + left * (1 - width), height, width)
