"""Out-of-distribution detection by the Mahalanobis distance of an image's features from the training set's.

Softmax confidence cannot detect this, because it distributes all probability over the known classes.
"""

from typing import NamedTuple, Self

import numpy as np

_FALSE_POSITIVE_RATE = 0.02
_FOLD_COUNT, _MIN_GROUPS = 5, 10
_MAX_COMPONENTS, _MAX_FEATURES = 256, 20_000
_SHRINKAGE = 0.01  # of a feature vector's squared norm; components with smaller eigenvalues count as unseen


class OutOfDistributionDetector(NamedTuple):
    """The field names are the keys of `familiarity.npz`.

    Attributes:
        mean: of each training feature, (D,).
        spread: the standard deviation of each training feature, (D,).
        directions: the principal components, scaled by their shrinkage, (D, components).
        limit: the distance above which an image is out of distribution.
    """

    mean: np.ndarray
    spread: np.ndarray
    directions: np.ndarray
    limit: float = np.inf

    @classmethod
    def fit(cls, features: np.ndarray, groups: np.ndarray, held_out: np.ndarray | None = None) -> Self | None:
        """Return a detector, or None if there are too few groups, or too many or non-finite features.

        Args:
            features: of training images, (N, D).
            groups: group IDs (N,). A group lies in one cross-validation fold.
            held_out: features (M, D) of images that were not trained on. They can only raise `limit`.
        """
        if (distances := compute_held_out_distances(features, groups)) is None:
            return None
        detector = cls._fit_components(features)
        samples = [distances] if held_out is None else [distances, detector._compute_distances(held_out)]
        return detector._replace(limit=max(map(_select_threshold, samples)))

    def is_out_of_distribution(self, features: np.ndarray) -> np.ndarray:
        """Return a mask (N,) of the rows of `features` (N, D) whose distance is above `limit`, or NaN."""
        return ~(self._compute_distances(features) <= self.limit)

    def _compute_distances(self, features: np.ndarray) -> np.ndarray:
        x = (features - self.mean) / self.spread
        return np.square(x).sum(axis=1) - np.square(x @ self.directions).sum(axis=1)

    @classmethod
    def _fit_components(cls, features: np.ndarray) -> Self:
        mean, variance = features.mean(axis=0), features.var(axis=0)
        std = np.sqrt(variance + 1e-3 * variance.mean() + 1e-12)
        x = (features - mean) / std
        vectors, eigenvalues = (part[..., :_MAX_COMPONENTS] for part in compute_principal_components(x))
        scaled_vectors = vectors / np.sqrt(eigenvalues + _SHRINKAGE * max(x.shape))
        return cls(mean, std, x.T @ scaled_vectors.astype(np.float32))


def compute_principal_components(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the left singular vectors (N, rank) of `x` (N, D) and squared singular values, descending."""
    is_wide = len(x) <= x.shape[1]
    eigenvalues, vectors = np.linalg.eigh((x @ x.T if is_wide else x.T @ x).astype(np.float64))
    indices = np.flatnonzero(eigenvalues > 1e-6 * eigenvalues.mean())[::-1]
    eigenvalues, vectors = eigenvalues[indices], vectors[:, indices]
    return (vectors if is_wide else x @ (vectors / np.sqrt(eigenvalues)).astype(x.dtype)), eigenvalues


def compute_held_out_distances(features: np.ndarray, groups: np.ndarray) -> np.ndarray | None:
    """Return out-of-fold distances (N,), or None. The arguments are those of the detector's `fit`."""
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    if len(group_ids) < _MIN_GROUPS or features.shape[1] > _MAX_FEATURES or not np.isfinite(features).all():
        return None
    distances = np.empty(len(features), np.float32)
    for fold in range(_FOLD_COUNT):
        is_held_out = group_indices % _FOLD_COUNT == fold
        detector = OutOfDistributionDetector._fit_components(features[~is_held_out])
        distances[is_held_out] = detector._compute_distances(features[is_held_out])
    return distances


def _select_threshold(distances: np.ndarray) -> float:
    """In a small sample the quantile is the maximum, which is too low, so it is extrapolated."""
    median, quantile = np.quantile(distances, [0.5, 1 - _FALSE_POSITIVE_RATE], method="higher")
    return float(quantile + (quantile - median) * max(1 - _FALSE_POSITIVE_RATE * len(distances), 0))
