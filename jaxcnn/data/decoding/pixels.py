"""Convert pixel arrays of any scale and layout to uint8 NHWC."""

import math

import numpy as np

from jaxcnn.config.data_options import Range
from jaxcnn.errors import InputError

Shape = tuple[int, int, int]  # height, width, channels

_BLOCK_VALUES = 1 << 22
_MAX_ASPECT_FACTOR = 4  # a 2-D array whose aspect ratio differs more from the model's is not one image


def rescale(values: np.ndarray, intensity: Range) -> np.ndarray:
    """Map `intensity` to uint8 0-255 and NaN to 0, in blocks to avoid a float copy of all `values`."""
    low, high = intensity
    result = np.empty(values.shape, np.uint8)
    step = max(1, _BLOCK_VALUES // math.prod(values.shape[1:]))
    for start in range(0, len(values), step):
        block = (np.fmax(values[start : start + step], low, dtype=np.float64) - low) * (255 / (high - low))
        result[start : start + step] = block.round().clip(0, 255)
    return result


def as_uint8(images: np.ndarray, intensity: Range | None, location: str) -> np.ndarray:
    """Scale non-uint8 `images` by `intensity`, or else from 0-1 or 0-255. Errors name `location`."""
    if images.dtype == np.uint8 or not images.size:
        return images.astype(np.uint8, copy=False)
    low, high = float(images.min()), float(images.max())
    if not math.isfinite(low + high):
        first = np.argmin(np.isfinite(images).reshape(len(images), -1).all(axis=1))
        raise InputError(f"{location}: image {first} holds NaN or infinite pixels. Fix or remove it.")
    if intensity is None:
        overshoots_one = 1.001 < high < 8 and bool((images % 1).any())
        if low < -0.001 or high > 255.001 or overshoots_one:
            raise InputError(
                f"{location}: the pixels run from {low:g} to {high:g}, which is neither 0-1 nor 0-255. Pass "
                "the images without normalization, or their black and white values as `intensity`."
            )
        intensity = (0, 1 if high <= 1.001 else 255)
    return rescale(images, intensity)


def as_nhwc(images: np.ndarray, location: str, *, allow_alpha: bool = False) -> np.ndarray:
    """Return `images` (N, H, W), (N, H, W, C) or (N, C, H, W) as (N, H, W, C). Errors name `location`."""
    if images.dtype.kind not in "buif":
        raise InputError(f"{location}: the images must be numbers, not {images.dtype}.")
    if images.ndim in (3, 4) and all(images.shape[1:]):
        if images.ndim == 3:
            return images[..., None]
        if images.shape[3] in (1, 3) or (allow_alpha and images.shape[3] == 4):
            return images
        if images.shape[1] in (1, 3):
            return images.transpose(0, 2, 3, 1)
    raise InputError(
        f"{location}: images of shape {images.shape} are not (N, H, W) or (N, H, W, C) with 1 or 3 channels."
    )


def infer_flat_shape(count: int, size: tuple[int, int] | None) -> Shape | None:
    """Return the shape of an image with `count` values: of `size` if that fits, or else square."""
    squares = [(math.isqrt(count // channels),) * 2 for channels in (1, 3) if count >= 4 * channels]
    for height, width in [size, *squares] if size else squares:
        if count in (height * width, height * width * 3):
            return height, width, count // (height * width)
    return None


def unflatten(rows: np.ndarray, shape: Shape, column_major: bool) -> tuple[np.ndarray, str]:
    """Reshape `rows` (N, values) into images (N, *shape). Also return a description of the pixel order."""
    height, width, channels = shape
    stored = (width, height) if column_major else (height, width)
    images = rows.reshape(-1, *stored, channels)
    order = f"{height} x {width} pixels, " + ("column by column" if column_major else "row by row")
    if channels == 3:
        # Both orders are common. The wrong one has a higher total variation.
        planes = rows.reshape(-1, 3, *stored).transpose(0, 2, 3, 1)
        is_planar = _measure_total_variation(planes) < 0.9 * _measure_total_variation(images)
        images = planes if is_planar else images
        order += ", as planar RGB" if is_planar else ", as RGB triples"
    return images.swapaxes(1, 2) if column_major else images, order


def _measure_total_variation(images: np.ndarray) -> float:
    sample = images[:: max(1, len(images) // 64)].astype(np.float32)
    return float(sum(np.abs(np.diff(sample, axis=axis)).sum() for axis in (1, 2, 3)))


def as_batch(array: np.ndarray, shape: Shape, column_major: bool | None) -> np.ndarray:
    """Return `array` with a leading batch axis, for a model whose input has `shape`."""
    if array.ndim == 3:
        return array[None] if _is_one_image(array.shape, shape) else array
    if array.ndim not in (1, 2):
        return array
    rows = np.atleast_2d(array)
    flat = infer_flat_shape(rows.shape[1], shape[:2])
    if flat is None and array.ndim == 1:
        raise InputError(f"A row of {array.size:,} values is neither a square image nor one of {shape}.")
    if flat is not None and (array.ndim == 1 or _are_flat_rows(rows.shape, shape)):
        return unflatten(rows, flat, bool(column_major))[0]
    return array[None]


def _is_one_image(array_shape: tuple[int, ...], shape: Shape) -> bool:
    has_input_size, is_gray = array_shape[1:] == shape[:2], shape[2] == 1
    if array_shape[2] in (1, 3, 4) and not has_input_size:
        return True
    if array_shape[0] == 3 and not is_gray:
        return True
    if array_shape[0] == 3 and not has_input_size:
        raise InputError(
            f"An array of shape {array_shape} could be one image in CHW order, or three grayscale images. "
            "Pass [array] for one, or list(array) for three."
        )
    return False


def _are_flat_rows(array_shape: tuple[int, ...], shape: Shape) -> bool:
    """Decide between flattened images and one image, for an array whose rows have an image's length."""
    (count, width), is_exact = array_shape, array_shape[1] == math.prod(shape)
    if array_shape == shape[:2] or not count:
        return not count
    aspect_factor = count / width * shape[1] / shape[0]
    could_be_one_image = 1 / _MAX_ASPECT_FACTOR <= aspect_factor <= _MAX_ASPECT_FACTOR
    if is_exact != could_be_one_image:
        return is_exact
    raise InputError(
        f"An array of shape {array_shape} could be one grayscale image, or {count:,} flattened images. "
        "Pass [array] for one, or list(array) for one in each row."
    )
