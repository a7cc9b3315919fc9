"""Platt scaling (Platt, 1999): from regression scores to calibrated logits."""

import numpy as np

from jaxcnn.tasks import Task

_PRIOR_SLOPE = 8.0  # the median of the prior, which dominates on few examples


def fit_platt_scaling(
    scores: np.ndarray, targets: np.ndarray, weights: np.ndarray, task: Task
) -> tuple[float, np.ndarray]:
    """Return a slope, and offsets (C,), that fit out-of-fold `scores` (N, C) to binary `targets` (N, C).

    `weights` are (N, 1) or, if the classes of `task` are not exclusive, (N, C).
    """
    from scipy import optimize, special

    label_smoothing = 1 / (len(scores) + 2)  # keeps the slope finite for separable classes
    outcome_count = scores.shape[1] if task.has_exclusive_classes else 2
    targets = targets * (1 - label_smoothing) + label_smoothing / outcome_count
    scores = scores - 0.5  # centered, so that the offsets have a zero-mean prior

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope = _PRIOR_SLOPE * np.exp(parameters[0])
        logits = slope * scores + parameters[1:]
        if not task.has_exclusive_classes:
            losses, probabilities = np.logaddexp(0, logits) - targets * logits, special.expit(logits)
        else:
            log_probabilities = special.log_softmax(logits, axis=1)
            losses, probabilities = -targets * log_probabilities, np.exp(log_probabilities)
        errors = weights * (probabilities - targets)
        gradient = np.r_[slope * (errors * scores).sum(), errors.sum(axis=0)]
        return (weights * losses).sum() + parameters @ parameters / 2, gradient + parameters

    optimum = optimize.minimize(compute_loss, np.zeros(1 + scores.shape[1]), jac=True, method="L-BFGS-B").x
    slope = _PRIOR_SLOPE * float(np.exp(optimum[0]))
    return slope, optimum[1:] - slope / 2
