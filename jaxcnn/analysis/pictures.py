"""Converts arrays to displayable images, and draws heat maps over them."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxcnn import data
from jaxcnn.data.decoding import decoder

_CONTOUR_COLOR = 255, 240, 0
_MIN_CONTOUR_LEVEL, _MAX_ENCLOSED_FRACTION = 0.5, 0.25
_PIXELS_PER_LINE_WIDTH = 256
_BACKGROUND_BRIGHTNESS = 0.5  # where the heat is 0
_MIN_OVERLAY_SIDE = 224


class Panel(NamedTuple):
    """One captioned image of a gallery.

    Attributes:
        pixels: uint8, (H, W, 1 or 3).
        caption: the lines of text below the image.
        numbers: values (H, W) to print on the pixels, if neither side exceeds 7.
    """

    pixels: np.ndarray
    caption: tuple[str, ...] = ()
    numbers: np.ndarray | None = None


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def to_pixels(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map `values` linearly to uint8 (H, W, channels), with `black` at 0 and `white` at 255."""
    fraction = np.nan_to_num((np.atleast_3d(values).astype(np.float32) - black) / ((white - black) or 1))
    return np.rint(255 * fraction.clip(0, 1)).astype(np.uint8)


def to_image(pixels: np.ndarray, max_side: int | None = None) -> Image.Image:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if max_side:
        image.thumbnail((max_side, max_side))
    return image


def read_display_image(
    path: str | os.PathLike[str],
    max_side: int,
    intensity: tuple[float, float] | None = None,
    drop_alpha: bool = False,
) -> np.ndarray:
    """Return an upright uint8 image (H, W, 3) in its own aspect ratio, downsampled to at most `max_side`."""
    try:
        height, width, *_ = decoder.read_metadata(path)
    except decoder.UnreadableImageError as error:
        raise decoder.build_read_error(path, error) from None
    scale = min(max_side / max(height, width), 1)
    shape = (max(round(height * scale), 1), max(round(width * scale), 1), 3)
    return data.Preprocessing(shape, intensity=intensity, drop_alpha=drop_alpha).read_one(path)


def draw_explanation(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Return the image on the left, and the image with its heat map on the right.

    Pixels with high heat are unchanged, a yellow contour surrounds them, and the rest fade to dark gray.

    Args:
        pixels: uint8, (height, width, 1 or 3). A small image is upsampled, so that the lines stay thin.
        heat: float32 from 0 to 1, (height, width).

    Returns:
        uint8, (upsampled height, twice the upsampled width plus a gap, 3).
    """
    import cv2

    zoom = -(-_MIN_OVERLAY_SIDE // max(heat.shape))
    original = np.broadcast_to(pixels, (*heat.shape, 3)).repeat(zoom, axis=0).repeat(zoom, axis=1)
    heat = cv2.resize(heat, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_LINEAR)
    level = max(_MIN_CONTOUR_LEVEL, float(np.quantile(heat, 1 - _MAX_ENCLOSED_FRACTION)))
    weight = np.minimum(heat / level, 1)[..., None]
    background = _BACKGROUND_BRIGHTNESS * original.mean(axis=-1, keepdims=True)
    overlay = to_pixels(weight * original + (1 - weight) * background, 0, 255)
    line_width = max(max(heat.shape) // _PIXELS_PER_LINE_WIDTH, 1)
    region = (heat >= level).astype(np.uint8)
    overlay[cv2.dilate(region, np.ones((2 * line_width + 1,) * 2, np.uint8)) > region] = _CONTOUR_COLOR
    gap = np.full_like(original[:, : 1 + original.shape[1] // 64], 255)
    return np.hstack([original, gap, overlay])
