"""Descriptors of gray thumbnails, and their distance after affine alignment.

A descriptor holds the low spatial frequencies of a thumbnail, weighted towards its centre. Brightness,
contrast and compression barely change it. A flip or a right-angle rotation permutes it and changes signs.
"""

import functools
import itertools
import math

import numpy as np

from jaxcnn.data.decoding.resizing import THUMBNAIL_SHAPE

_SIDE = THUMBNAIL_SHAPE[0]
_BATCH_SIZE = 256
# Each step's low-pass bandwidth (0 only measures), and the margin within which a pair reaches the next step.
_ALIGNMENT_STEPS = [(6, 0.35), (9, 0.05), (14, 0), (0, 0)]
_DAMPING = 0.05
_MAX_DEFORMATION = np.array([[0.28, 0.6, 0.25], [0.6, 0.28, 0.25], [0, 0, 0]], np.float32)  # per matrix entry
_FREQUENCY_LIMIT, _COARSE_FREQUENCY_LIMIT = 11, 8.1  # in half cycles per side
_FREQUENCIES = np.array(
    sorted(
        (pair for pair in np.ndindex(_SIDE, _SIDE) if 0 < np.hypot(*pair) < _FREQUENCY_LIMIT),
        key=lambda pair: (pair[0] ** 2 + pair[1] ** 2, pair),
    )
)
LENGTH = len(_FREQUENCIES)
COARSE_LENGTH = int((np.hypot(*_FREQUENCIES.T) < _COARSE_FREQUENCY_LIMIT).sum())

# An orientation is an optional transposition (bit 2), then flips of the columns (bit 0) and rows (bit 1).
_TRANSPOSITION = np.array([_FREQUENCIES.tolist().index(pair[::-1]) for pair in _FREQUENCIES.tolist()])
_SIGNS = np.float32(-1) ** (np.array([(0, 0), (0, 1), (1, 0), (1, 1)]) @ _FREQUENCIES.T).astype(np.float32)
COMPOSITIONS = np.array([[0, 1, 2, 3, 4, 5, 6, 7]] * 4 + [[0, 2, 1, 3, 4, 6, 5, 7]] * 4).T ^ np.arange(8)
"""`COMPOSITIONS[a, b]` is orientation `a` followed by orientation `b`."""
INVERSES = COMPOSITIONS.argmin(axis=1)

# Homogeneous (x, y, 1) of each pixel, with the image spanning -0.5 to 0.5.
_GRID = np.vstack(
    [(np.mgrid[:_SIDE, :_SIDE][::-1].reshape(2, -1) + 0.5) / _SIDE - 0.5, np.ones(_SIDE**2)], dtype=np.float32
)


def _build_transform(x: float = 0, y: float = 0, degrees: float = 0, scale: float = 1) -> list[list[float]]:
    cosine, sine = scale * np.cos(np.radians(degrees)), scale * np.sin(np.radians(degrees))
    return [[cosine, -sine, x], [sine, cosine, y], [0, 0, 1]]


_SHIFTS = sorted(itertools.product((0, -0.07, 0.07, -0.14, 0.14), repeat=2), key=lambda xy: math.hypot(*xy))
VIEWS = np.array(
    [_build_transform(*shift) for shift in _SHIFTS[:9]]
    + [_build_transform(degrees=degrees) for degrees in (-12, 12, -24, 24)]
    + [_build_transform(scale=0.83)]
    + [_build_transform(*shift) for shift in _SHIFTS[9:]],
    np.float32,
)
"""The affine transforms (V, 3, 3) from which alignment starts, the most useful first."""


def describe(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit descriptors (N, LENGTH) of uint8 `thumbnails` (N, 32, 32); zeros for a constant image."""
    basis = _build_basis()
    parts = (_to_pixels(batch) @ basis for batch in _split_batches(thumbnails))
    return np.concatenate(list(map(_compress_coefficients, parts)))


def describe_views(thumbnails: np.ndarray, count: int) -> np.ndarray:
    """Return coarse unit descriptors (N, count, COARSE_LENGTH) of `thumbnails` under `VIEWS[:count]`."""
    basis = _build_view_basis()[:, : count * COARSE_LENGTH]
    parts = (_to_pixels(batch) @ basis for batch in _split_batches(thumbnails))
    return np.concatenate([_compress_coefficients(part.reshape(-1, count, COARSE_LENGTH)) for part in parts])


def coarsen(descriptors: np.ndarray) -> np.ndarray:
    """Return the counterparts (N, COARSE_LENGTH) of `descriptors` that `describe_views` is compared with."""
    return normalize(descriptors[:, :COARSE_LENGTH].astype(np.float32))


def orient(descriptors: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Return the descriptors (N, D) of the images flipped and rotated by `orientations` (N,), 0 to 7."""
    length = descriptors.shape[1]
    transposed = np.where(orientations[:, None] >= 4, descriptors[:, _TRANSPOSITION[:length]], descriptors)
    return transposed * _SIGNS[orientations % 4, :length]


def orient_all(descriptors: np.ndarray) -> np.ndarray:
    """Return all eight orientations (8 * N, D), with orientation `o` of row `n` at `o * N + n`."""
    return orient(np.tile(descriptors, (8, 1)), np.arange(8).repeat(len(descriptors)))


def measure_aligned_distances(
    thumbnails: np.ndarray, rows: np.ndarray, views: np.ndarray, targets: np.ndarray, max_distance: float
) -> np.ndarray:
    """Warp thumbnails towards target descriptors by Gauss-Newton steps on an affine transform.

    Args:
        thumbnails: uint8 (M, 32, 32).
        rows: (N,), the thumbnail of each pair.
        views: (N,), the index in `VIEWS` of each pair's initial transform.
        targets: unit descriptors (N, LENGTH).
        max_distance: a pair is abandoned once it is unlikely to come within this distance.

    Returns:
        The least distance (N,) between each target and the descriptor of its warped thumbnail.
    """
    transforms, distances = VIEWS[views], np.full(len(rows), 2, np.float32)
    active = np.arange(len(rows))
    for bandwidth, margin in _ALIGNMENT_STEPS:
        for batch in _split_batches(active):
            warped = _warp_pixels(_to_pixels(thumbnails[rows[batch]]), transforms[batch])
            coefficients = warped @ _build_basis()
            current = to_distances(np.vecdot(_compress_coefficients(coefficients), targets[batch]))
            distances[batch] = np.minimum(distances[batch], current)
            if bandwidth:
                steps = _solve_step(coefficients, _expand_descriptors(targets[batch]), bandwidth)
                change = transforms[batch] + transforms[batch, :, :2] @ steps - VIEWS[0]
                transforms[batch] = VIEWS[0] + change.clip(-_MAX_DEFORMATION, _MAX_DEFORMATION)
        active = active[distances[active] < max_distance + margin]
    return distances


def _solve_step(coefficients: np.ndarray, targets: np.ndarray, bandwidth: float) -> np.ndarray:
    """Return the affine updates (N, 2, 3) that bring `coefficients` nearest to `targets`, up to a gain."""
    weights = np.exp(-(_FREQUENCIES**2).sum(axis=1) / bandwidth**2, dtype=np.float32)
    coefficients = coefficients / (np.linalg.norm(coefficients * weights, axis=1, keepdims=True) + 1e-12)
    # The seventh parameter is the gain.
    jacobians = (coefficients @ (_build_jacobian() * np.tile(weights, 7))).reshape(-1, 7, LENGTH)
    residuals = normalize(targets * weights) - jacobians[:, 6]
    hessians = jacobians @ jacobians.swapaxes(1, 2) + _DAMPING * np.eye(7, dtype=np.float32)
    return np.linalg.solve(hessians, jacobians @ residuals[..., None])[:, :6].reshape(-1, 2, 3)


def measure_texture(thumbnails: np.ndarray) -> np.ndarray:
    """Return how evenly each thumbnail's gradient is spread (N,): near 0 for a plain shape, at most 1."""
    results = []
    for batch in _split_batches(thumbnails):
        pixels = _halve_resolution(batch)
        diagonal = pixels[:, 1:, 1:] - pixels[:, :-1, :-1]
        antidiagonal = pixels[:, 1:, :-1] - pixels[:, :-1, 1:]
        squares = diagonal**2 + antidiagonal**2
        evenness = np.sqrt(squares).mean(axis=(1, 2)) ** 2 / (squares.mean(axis=(1, 2)) + 1e-6)
        results.append(evenness * (squares > 0).mean(axis=(1, 2)))
    return np.concatenate(results)


def describe_backgrounds(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit vectors (N, 196) in which every location has equal weight, so occlusion changes little."""
    results = []
    for batch in _split_batches(thumbnails):
        pixels = _halve_resolution(batch)
        neighbor_sum = pixels[:, :-2, 1:-1] + pixels[:, 2:, 1:-1] + pixels[:, 1:-1, :-2] + pixels[:, 1:-1, 2:]
        contrast = np.tanh(pixels[:, 1:-1, 1:-1] - neighbor_sum / 4)
        results.append(normalize(contrast.reshape(-1, (_SIDE // 2 - 2) ** 2)))
    return np.concatenate(results)


def normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.sqrt(np.vecdot(vectors, vectors))[..., None] + np.float32(1e-12))


def to_distances(cosines: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(2 - 2 * cosines, 0))


def _split_batches(array: np.ndarray) -> list[np.ndarray]:
    """An empty array gives one empty batch."""
    return np.array_split(array, len(array) // _BATCH_SIZE + 1)


def _halve_resolution(thumbnails: np.ndarray) -> np.ndarray:
    rows = thumbnails[:, ::2].astype(np.float32) + thumbnails[:, 1::2]
    return (rows[:, :, ::2] + rows[:, :, 1::2]) / 4


def _to_pixels(thumbnails: np.ndarray) -> np.ndarray:
    """The square root lifts shadows, and keeps a change of exposure a constant factor."""
    pixels = np.sqrt(thumbnails.reshape(-1, _SIDE**2) + np.float32(4))
    return pixels - pixels[:, :1]  # a constant image becomes exactly zero


def _compress_coefficients(coefficients: np.ndarray) -> np.ndarray:
    """The signed square root keeps a few strong edges from dominating the distance."""
    return normalize(np.copysign(np.sqrt(np.abs(coefficients)), coefficients))


def _expand_descriptors(descriptors: np.ndarray) -> np.ndarray:
    return descriptors * np.abs(descriptors)


def _warp_pixels(pixels: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """Sample each row of `pixels` (N, 1024) at its transformed grid, replicating the border."""
    import cv2

    if not len(pixels):
        return pixels
    x, y = (
        ((transforms[:, axis] * _SIDE) @ _GRID + np.float32((_SIDE - 1) / 2)).clip(0, _SIDE - 1)
        for axis in (0, 1)
    )
    y += _SIDE * np.arange(len(pixels), dtype=np.float32)[:, None]  # the images are stacked vertically
    return cv2.remap(pixels.reshape(-1, _SIDE), x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _evaluate_basis(transform: np.ndarray) -> np.ndarray:
    """The matrix (1024, LENGTH) from pixels to the coefficients of the image warped by `transform`."""
    x, y, _ = np.linalg.inv(transform) @ _GRID
    window = np.cos(np.pi * np.minimum(np.hypot(x, y), 0.5))[:, None]
    down, across = np.pi * _FREQUENCIES.T
    basis = window * np.cos(np.outer(y + 0.5, down)) * np.cos(np.outer(x + 0.5, across))
    basis -= window * basis.sum(axis=0) / window.sum()  # invariant to the mean
    return basis * np.hypot(*_FREQUENCIES.T) * np.where(down * across, 1, 0.5**0.5)  # whitens a 1/f spectrum


@functools.cache
def _build_basis() -> np.ndarray:
    return _evaluate_basis(np.eye(3)).astype(np.float32)


@functools.cache
def _build_jacobian() -> np.ndarray:
    """The matrix (LENGTH, 7 * LENGTH) from coefficients to their derivatives by each parameter.

    It is the least-squares estimate for images whose pixel covariance decays exponentially with distance.
    """
    step, identity, basis = 0.02, np.eye(3), _evaluate_basis(np.eye(3))
    derivatives = [
        (_evaluate_basis(identity + change) - _evaluate_basis(identity - change)) / (2 * step)
        for change in step * np.eye(9)[:6].reshape(6, 3, 3)
    ]
    weighted = basis.T @ np.exp(-3 * np.hypot(*(_GRID[:2, None] - _GRID[:2, :, None])))
    return np.linalg.solve(weighted @ basis, weighted @ np.hstack([*derivatives, basis])).astype(np.float32)


@functools.cache
def _build_view_basis() -> np.ndarray:
    return np.hstack([_evaluate_basis(view)[:, :COARSE_LENGTH] for view in VIEWS], dtype=np.float32)
