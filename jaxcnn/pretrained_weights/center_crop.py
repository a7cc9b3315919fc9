"""The preprocessing with which timm evaluates its ImageNet weights."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from jaxcnn import data
from jaxcnn.data.decoding import decoder, pixels
from jaxcnn.data.decoding.resizing import resize_to_shape

_MAX_ASPECT_RATIO = 32  # otherwise an image of one row would be upsampled to gigabytes


@dataclass(frozen=True)
class CenterCrop(data.Preprocessing):
    """Resize an image with Pillow to `shape` / `crop_fraction`, then crop or pad its center to `shape`.

    Attributes:
        crop_mode: "center" resizes to cover that size, "border" to fit inside it, and "squash" to equal it.
    """

    crop_fraction: float = 0.875
    interpolation: str = "bicubic"
    crop_mode: str = "center"

    def decode(self, source: decoder.ImageSource, /, *, with_fingerprint: bool = False) -> decoder.Decoded:
        with decoder.open_view(source, self.intensity) as view:
            return decoder.Decoded(self._resize_and_crop(view.image), view.metadata, None)

    def read_array(self, images: np.ndarray, location: str) -> np.ndarray:
        """Arrays that have the network's input shape are assumed to be cropped already."""
        images = pixels.as_nhwc(images, location, allow_alpha=True)
        images = pixels.as_uint8(images, self.intensity, location)
        if images.shape[1:] == self.shape:
            return images
        crops = [self._resize_and_crop(_to_pil_image(array)) for array in images]
        return np.array(crops, np.uint8).reshape(-1, *self.shape)

    def _resize_and_crop(self, image: Image.Image) -> np.ndarray:
        height, width, channels = self.shape
        opaque = _to_pil_image(resize_to_shape(image, (image.height, image.width, channels), "stretch"))
        if self.crop_mode == "center":
            max_side = _MAX_ASPECT_RATIO * min(image.size)
            opaque = _crop_or_pad(opaque, min(image.width, max_side), min(image.height, max_side))
        resampling = Image.Resampling[self.interpolation.upper()]
        resized = opaque.resize(self._get_resized_size(*opaque.size), resampling)
        mean = np.broadcast_to(self.mean if self.crop_mode == "border" else 0, channels)
        return np.atleast_3d(_crop_or_pad(resized, width, height, tuple(round(255 * x) for x in mean)))

    def _get_resized_size(self, width: int, height: int) -> tuple[int, int]:
        target_height, target_width = (math.floor(side / self.crop_fraction) for side in self.shape[:2])
        if self.crop_mode == "squash":
            return target_width, target_height
        if self.crop_mode == "center" and target_width == target_height:  # timm truncates in this case only
            return width * target_width // min(width, height), height * target_height // min(width, height)
        ratio = (max if self.crop_mode == "border" else min)(width / target_width, height / target_height)
        return max(1, round(width / ratio)), max(1, round(height / ratio))


def _crop_or_pad(image: Image.Image, width: int, height: int, fill: int | tuple[int, ...] = 0) -> Image.Image:
    margins = width - image.width, height - image.height
    left, top = (margin // 2 if margin > 0 else round(margin / 2) for margin in margins)
    output = Image.new(image.mode, (width, height), fill)
    output.paste(image, (left, top))
    return output


def _to_pil_image(array: np.ndarray) -> Image.Image:
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
