"""High-bit-depth images: their samples, which Pillow would clip, and their intensity range."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from jaxcnn.config.data_options import Range
from jaxcnn.data.decoding.pixels import rescale

_NO_DATA = (-99999, -32768, -9999, 32767, 65535)  # sentinel values, as are those beyond _MAX_MAGNITUDE
_MAX_MAGNITUDE = 1e30
_MAX_HOT_PIXEL_FRACTION = 0.01  # of an image's pixels
_OUTLIER_GAP = 3  # an outlier lies this many times the range of the other values beyond them

# Pillow keeps the high bytes of a 16-bit PNG with several channels, which is too little of 12-bit data.
# For each packing: the raw mode that unpacks the low bytes, and the channels in which they land.
_LOW_BYTES: dict[str, tuple[str, slice | int]] = {
    "RGB;16B": ("RGB;16L", slice(3)),
    "RGBA;16B": ("RGBA;16L", slice(3)),
    "LA;16B": ("RGBA", 1),
}


def read_samples(image: Image.Image, reopen: Callable[[], Any] | None) -> np.ndarray | None:
    """Return the full-depth samples without alpha, or None for an image of at most 8 bits per sample."""
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)
    if (packing := _get_raw_mode(image)) not in _LOW_BYTES or reopen is None:
        return None
    raw_mode, channels = _LOW_BYTES[packing]
    with reopen() as low_bytes:
        low_bytes.tile = [tile._replace(args=raw_mode) for tile in low_bytes.tile]
        samples = np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)
    return samples[..., channels]


@contextmanager
def open_tiff_page(file: str | os.PathLike[str] | bytes) -> Iterator[Any]:
    """Yield the single grayscale or RGB page of a TIFF that Pillow cannot read completely."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(file) if isinstance(file, bytes) else file) as tiff:
        page = tiff.pages.first
        require_one_page(len(tiff.pages))
        has_alpha = page.samplesperpixel == 4 and any(page.extrasamples)
        is_rgb = page.samplesperpixel == 3 or has_alpha
        if not (is_rgb or page.samplesperpixel == 1):
            raise ValueError(
                f"a many-channel TIFF, of {page.samplesperpixel} channels; save one or three as an image"
            )
        if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB):
            raise ValueError("a TIFF in a color space that cannot be read at this depth; save it as RGB")
        if page.dtype is None or page.dtype.kind not in "uif" or page.imagedepth > 1:
            raise ValueError("a TIFF whose samples are not those of one image")
        yield page


def read_tiff_samples(page: Any) -> tuple[np.ndarray, Image.Image | None, int]:
    """Return a page's samples, alpha channel and EXIF orientation."""
    samples = page.asarray(maxworkers=1)
    samples = np.moveaxis(samples, 0, -1) if page.axes == "SYX" else samples
    orientation = int(page.tags.valueof(ExifTags.Base.Orientation, 1))
    if page.samplesperpixel < 4:
        return samples, None, orientation
    opaque = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
    alpha = np.ceil(np.nan_to_num(samples[..., 3]) / opaque * 255).clip(0, 255).astype(np.uint8)
    return samples[..., :3], Image.fromarray(alpha), orientation


def require_one_page(pages: int) -> None:
    if pages > 1:
        raise ValueError(f"a TIFF of {pages} pages; save each page as an image of its own")


def scale_to_8_bits(samples: np.ndarray, intensity: Range | None, sample_range: Range) -> Image.Image:
    """Scale to 8 bits by the dataset's `intensity` or, without one, as an image viewer does."""
    if intensity is None:
        white = 1 if samples.dtype.kind == "f" else 255 if samples.itemsize == 1 else 65535
        intensity = min(sample_range[0], 0), max(sample_range[1], white)
    return Image.fromarray(rescale(samples, intensity))


def measure_range(samples: np.ndarray) -> Range:
    """Return the minimum and maximum sample, ignoring hot pixels and no-data values."""
    values = samples.ravel()
    extremes = float(values.min()), float(values.max())
    if not all(abs(value) < _MAX_MAGNITUDE and value not in _NO_DATA for value in extremes):
        values = values[np.abs(values, dtype=np.float64) < _MAX_MAGNITUDE]
        if not values.size:
            raise ValueError("all its pixels are NaN, infinite or marked as no data")
        data = values[~np.isin(values, _NO_DATA)]
        values = data if data.size and data.min() < data.max() else values
    return measure_inlier_range(values, _MAX_HOT_PIXEL_FRACTION)


def measure_inlier_range(values: np.ndarray, max_fraction: float) -> Range:
    """Return the range of `values`, without up to `max_fraction` at each end that lie beyond a wide gap."""
    if len(values) < 16:
        return float(values.min()), float(values.max())
    tail_size = max(1, int(max_fraction * len(values)))
    ordered = np.partition(values, (tail_size, len(values) - 1 - tail_size))
    lows = np.sort(ordered[: tail_size + 1])[::-1].astype(float)
    highs = np.sort(ordered[-1 - tail_size :]).astype(float)

    def find_last_inlier(tail: np.ndarray, other_end: float) -> float:
        spans = np.abs(tail[:-1] - other_end)
        gaps = np.flatnonzero((np.abs(np.diff(tail)) > _OUTLIER_GAP * spans) & (spans > 0))
        return float(tail[gaps[0] if gaps.size else -1])

    return find_last_inlier(lows, highs[0]), find_last_inlier(highs, lows[0])


def _get_raw_mode(image: Image.Image) -> Any:
    """Return a PNG's raw mode, which is only available until the image is loaded."""
    is_unread_png = isinstance(image, ImageFile.ImageFile) and image.format == "PNG" and image.tile
    return image.tile[0].args if is_unread_png else image.mode  # type: ignore[attr-defined]
