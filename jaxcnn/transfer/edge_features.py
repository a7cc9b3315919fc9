"""Handcrafted features: histograms of oriented gradients (Dalal and Triggs, 2005), and mean colors."""

import math

import numpy as np

_MAX_SIDE = 64
_ORIENTATION_COUNT = 12  # over 360 degrees, so that the sign of a gradient counts
_GRID_SIZE = 4
_BATCH_SIZE = 64  # fits the CPU cache


def compute_edge_features(images: np.ndarray) -> np.ndarray:
    """Return features (N, D) of uint8 `images` (N, height, width, channels)."""
    batches = np.array_split(images, math.ceil(len(images) / _BATCH_SIZE))
    return np.concatenate([_compute_batch_features(batch.astype(np.float32)) for batch in batches])


def _compute_batch_features(images: np.ndarray) -> np.ndarray:
    if (scale := _MAX_SIDE / max(images.shape[1:3])) < 1:
        images = _resize_area(images, *(math.ceil(side * scale) for side in images.shape[1:3]))
    gray = np.pad(images.mean(axis=3), [(0, 0), (1, 1), (1, 1)], "edge")
    dy, dx = gray[:, 2:, 1:-1] - gray[:, :-2, 1:-1], gray[:, 1:-1, 2:] - gray[:, 1:-1, :-2]
    magnitudes = np.hypot(dy, dx)[..., None]
    angles = np.arange(_ORIENTATION_COUNT, dtype=np.float32) * np.float32(2 * np.pi / _ORIENTATION_COUNT)
    projections = np.stack([dy, dx], axis=-1) @ np.stack([np.sin(angles), np.cos(angles)])
    votes = np.maximum(projections - np.float32(np.cos(2 * np.pi / _ORIENTATION_COUNT)) * magnitudes, 0)

    cells = _resize_area(votes, 2 * _GRID_SIZE, 2 * _GRID_SIZE)
    cells = np.sqrt(cells / (cells.mean(axis=(1, 2, 3), keepdims=True) + 1e-6))
    # Co-occurrences of orientations, within a cell and between neighbors, are translation invariant.
    flat_shape = len(cells), -1, _ORIENTATION_COUNT
    flat, left, right = (part.reshape(flat_shape) for part in (cells, cells[:, :, :-1], cells[:, :, 1:]))
    cooccurrences = [np.sqrt(a.swapaxes(1, 2) @ b) for a, b in [(flat, flat), (left, right)]]
    histograms, colors = (_resize_area(x, _GRID_SIZE, _GRID_SIZE) for x in (cells, images))
    parts = [histograms, flat.max(axis=1), *cooccurrences, colors]
    return np.hstack([part.reshape(len(images), -1) for part in parts])


def _resize_area(x: np.ndarray, height: int, width: int) -> np.ndarray:
    def compute_weights(output_size: int, input_size: int) -> np.ndarray:
        coverage = np.clip(np.linspace(0, input_size, output_size + 1)[:, None] - np.arange(input_size), 0, 1)
        return (np.diff(coverage, axis=0) * output_size / input_size).astype(np.float32)

    count, input_height, input_width, channels = x.shape
    x = compute_weights(height, input_height) @ x.reshape(count, input_height, -1)
    return compute_weights(width, input_width) @ x.reshape(count, height, input_width, channels)
