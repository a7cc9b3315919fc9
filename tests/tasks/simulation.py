"""Seeded samples of grouped examples whose population scores are known."""

import numpy as np
from scipy.special import log_expit

from jaxcnn.tasks import SingleLabel


def sample_groups(rng, group_count, size_distribution):
    """The group ID of each example."""
    if size_distribution == "lognormal":
        return np.arange(group_count).repeat(np.ceil(rng.lognormal(1, 1, group_count)).astype(int))
    return np.arange(group_count).repeat({"single": 1, "equal": 5}[size_distribution])


def sample_noise(rng, groups, correlation):
    """Standard normal values with the given within-group `correlation`."""
    shared, individual = rng.normal(size=groups.max() + 1), rng.normal(size=len(groups))
    return np.sqrt(correlation) * shared[groups] + np.sqrt(1 - correlation) * individual


def create_binary_scores(labels, logits, groups, split="validation"):
    log_probabilities = log_expit(np.c_[-logits, logits])
    return SingleLabel().compute_scores(split, ("intact", "crack"), labels, log_probabilities, groups=groups)
