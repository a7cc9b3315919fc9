"""Ridge regression with closed-form cross-validation."""

import numpy as np

from jaxcnn.inference.out_of_distribution import compute_principal_components


class Ridge:
    """Least squares from `x` (N, D) to `targets` (N, C), with `weights` (N,), at any L2 regularization."""

    def __init__(self, x: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        self._sqrt_weights = np.sqrt(weights, dtype=np.float32)[:, None]
        self._x, self._targets = x * self._sqrt_weights, targets * self._sqrt_weights
        self._vectors, self._eigenvalues = compute_principal_components(self._x)
        self._projected_targets = self._vectors.T @ self._targets

    def compute_coefficients(self, regularization: float) -> np.ndarray:
        scaled_targets = self._projected_targets / (self._eigenvalues + regularization)[:, None]
        dual_coefficients = self._vectors @ scaled_targets.astype(self._vectors.dtype)
        return self._x.T @ dual_coefficients.astype(self._x.dtype)

    def predict_left_out(self, groups: np.ndarray, regularization: float) -> np.ndarray:
        """Return each row's prediction (N, C) by the regression on the rows outside its group.

        With H the hat matrix, leaving out a group turns its residuals r into (I - H[group, group])^-1 r.
        """
        shrinkage = (self._eigenvalues / (self._eigenvalues + regularization)).astype(self._vectors.dtype)
        residuals = self._targets - self._vectors @ (self._projected_targets * shrinkage[:, None])
        _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
        for size in np.unique(group_sizes):  # groups of equal size are solved in one batch
            indices = np.flatnonzero(group_sizes[group_indices] == size)
            rows = indices[np.argsort(group_indices[indices], kind="stable")].reshape(-1, size)
            group_vectors = self._vectors[rows]
            hat_blocks = (group_vectors * shrinkage) @ group_vectors.swapaxes(1, 2)
            residuals[rows] = np.linalg.solve(np.eye(size) - hat_blocks, residuals[rows])
        return (self._targets - residuals) / self._sqrt_weights
