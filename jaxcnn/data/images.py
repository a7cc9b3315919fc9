"""Random access to images that are not in memory."""

import hashlib
import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcnn.data.decoding.decoder import ImageSource
from jaxcnn.data.decoding.preprocessing import Preprocessing

_BLOCK_BYTES = 1 << 24


@dataclass(frozen=True, eq=False)
class Decoder:
    """An array-like that decodes its images on every access."""

    sources: Sequence[ImageSource]
    preprocessing: Preprocessing

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.sources), *self.preprocessing.shape

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = self.preprocessing.read([self.sources[row] for row in rows.flat])
        return images.reshape(*rows.shape, *self.preprocessing.shape)


@dataclass(frozen=True, eq=False)
class LazyImages:
    """A selection of rows of a memory map or a `Decoder`. Indexing reads them."""

    source: np.ndarray | Decoder
    rows: np.ndarray

    dtype = np.dtype(np.uint8)
    ndim = 4

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.source.shape[1:]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self.source[np.asarray(self.rows[index])])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


Images = np.ndarray | LazyImages


def select_images(images: Images, indices: np.ndarray) -> Images:
    """Return `images[indices]`, lazily if `images` is not in memory."""
    if isinstance(images, LazyImages):
        return LazyImages(images.source, images.rows[indices])
    return LazyImages(images, indices) if isinstance(images, np.memmap) else images[indices]


def is_streamed(images: Images) -> bool:
    """Return whether every access to `images` decodes files."""
    return isinstance(images, LazyImages) and isinstance(images.source, Decoder)


def iterate_blocks(images: Images) -> Generator[np.ndarray, None, None]:
    """Yield `images` in consecutive blocks of at most 16 MiB, or of one image."""
    step = max(1, _BLOCK_BYTES // math.prod(images.shape[1:]))
    return (images[start : start + step] for start in range(0, len(images), step))


def compute_digests(images: Images) -> np.ndarray:
    """Return a uint64 hash (N,) of the pixels of each of `images`."""
    hashes = (
        hashlib.sha1(image, usedforsecurity=False).digest()[:8]
        for block in iterate_blocks(images)
        for image in np.ascontiguousarray(block)
    )
    return np.frombuffer(b"".join(hashes), "<u8")
