"""Confidence intervals for metrics, in which the sampling unit is the group and not the image."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean, stdev

import numpy as np

Interval = tuple[float, float]

_BOOTSTRAP_SAMPLE_COUNT = 100


def count_effective_groups(groups: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Kish's effective sample size: the group count if groups have equal weight, and less if they do not.

    Args:
        groups: (examples,) group IDs.
        weights: (examples,), 1 by default.
    """
    sizes = np.bincount(np.unique(groups, return_inverse=True)[1], weights).astype(float)
    return float(sizes.sum() ** 2 / (sizes @ sizes)) if sizes.any() else 0.0


def compute_binomial_interval(rate: float, trial_count: float, level: float = 0.95) -> Interval:
    """Clopper and Pearson's interval. `trial_count` may be fractional.

    At a `rate` of 0 or 1 it is Wilson's, limited by the exact one-sided bound.
    """
    if rate in (0, 1):
        wilson_bound = trial_count / (trial_count + NormalDist().inv_cdf((1 + level) / 2) ** 2)
        bound = min(wilson_bound, (1 - level) ** (1 / trial_count))
        return (bound, 1.0) if rate else (0.0, 1 - bound)
    successes, failures = rate * trial_count, (1 - rate) * trial_count
    return (
        _compute_beta_bound(successes, failures + 1, level),
        1 - _compute_beta_bound(failures, successes + 1, level),
    )


def compute_rate_interval(
    is_correct: np.ndarray, groups: np.ndarray | None, level: float = 0.95, variance_inflation: float = 1.0
) -> Interval:
    """An interval for the mean of `is_correct`, valid at any within-group correlation.

    A sample can miss a rare kind of group. So each bound adds one group with the opposite outcome, and is a
    quantile of the beta distribution with the resulting mean and cluster-robust variance. For independent
    images this equals `compute_binomial_interval`.

    Args:
        is_correct: (examples,) values from 0 to 1. If it is empty, the interval is (0, 1).
        groups: (examples,) group IDs, or None for independent examples.
        level: the confidence level.
        variance_inflation: a factor for dependence between groups.
    """
    if not len(is_correct):
        return 0.0, 1.0
    index = np.arange(len(is_correct)) if groups is None else np.unique(groups, return_inverse=True)[1]
    totals, sizes = np.bincount(index, is_correct), np.bincount(index).astype(float)
    added_size = float((sizes**3).sum() / (sizes**2).sum())  # weighted by each group's variance
    if (rate := float(totals.sum() / sizes.sum())) in (0, 1):
        return compute_binomial_interval(rate, len(is_correct) / added_size, level)
    sizes = np.r_[sizes, added_size]

    def compute_lower_bound(successes: np.ndarray) -> float:
        mean = successes.sum() / sizes.sum()
        variance = variance_inflation * np.square((successes - mean * sizes) / sizes.sum()).sum()
        concentration = mean * (1 - mean) / variance
        return _compute_beta_bound(mean * concentration, (1 - mean) * concentration, level)

    return compute_lower_bound(np.r_[totals, 0]), 1 - compute_lower_bound(sizes - np.r_[totals, added_size])


def compute_difference_interval(
    first: np.ndarray, second: np.ndarray, groups: np.ndarray, variance_inflation: float = 1.0
) -> Interval:
    """For the accuracy of `first` minus that of `second`: (examples,) masks of the correct predictions."""
    low, high = compute_rate_interval((1 + first.astype(int) - second) / 2, groups, 0.95, variance_inflation)
    return 2 * low - 1, 2 * high - 1


def add_independent_errors(estimate: float, *errors: Interval) -> Interval:
    """The interval of a sum of independent estimates (Newcombe, 1998).

    Args:
        estimate: the sum.
        errors: for each term, the distances from its estimate to its lower and upper bounds.
    """
    below, above = zip(*errors, strict=True)
    return estimate - math.hypot(*below), estimate + math.hypot(*above)


def compute_unpaired_interval(
    first: float, first_interval: Sequence[float], second: float, second_interval: Sequence[float]
) -> Interval:
    """For `first` minus `second`, from the interval of each."""
    return add_independent_errors(
        first - second,
        (first - first_interval[0], first_interval[1] - first),
        (second_interval[1] - second, second - second_interval[0]),
    )


def compute_mean_interval(values: Sequence[float], level: float = 0.95) -> Interval:
    """Student's interval for the mean of two or more scores."""
    margin = _compute_student_quantile(len(values) - 1, level) * stdev(values) / math.sqrt(len(values))
    return max(fmean(values) - margin, 0.0), min(fmean(values) + margin, 1.0)


def compute_seed_interval(scores: Sequence[float], intervals: Sequence[Sequence[float]]) -> Interval:
    """For the mean score of several seeds on new images, from each seed's score and 95% interval.

    The seeds share their images, so averaging over seeds does not reduce the sampling error of the images.
    """
    mean = fmean(scores)
    sources = compute_mean_interval(scores), np.mean(intervals, axis=0).tolist()
    low, high = add_independent_errors(mean, *((mean - low, high - mean) for low, high in sources))
    return max(low, 0.0), min(high, 1.0)


def compute_bootstrap_margin(
    compute_statistic: Callable[[np.ndarray], float], groups: np.ndarray, effective_count: float
) -> float:
    """Half the width of the 95% interval of a statistic that is not a mean, by a bootstrap of groups.

    Args:
        compute_statistic: maps an array of row indices to a value from -1 to 1.
        groups: (examples,) group IDs.
        effective_count: the effective number of groups on which the statistic depends.
    """
    if effective_count < 2:
        return 2.0
    distinct_ids, index = np.unique(groups, return_inverse=True)
    group_count, rows = len(distinct_ids), np.arange(len(groups))
    samples = np.random.RandomState(0).multinomial(
        group_count, [1 / group_count] * group_count, _BOOTSTRAP_SAMPLE_COUNT
    )
    standard_error = stdev(compute_statistic(np.repeat(rows, repeats[index])) for repeats in samples)
    unobserved_fraction = compute_binomial_interval(0, effective_count)[1]  # no bootstrap contains it
    margin = _compute_student_quantile(effective_count - 1, 0.95) * standard_error
    return math.hypot(margin, unobserved_fraction)


def _compute_beta_bound(alpha: float, beta: float, level: float) -> float:
    from scipy.special import betaincinv  # slow to import

    return float(betaincinv(alpha, beta, (1 - level) / 2))


def _compute_student_quantile(degrees_of_freedom: float, level: float) -> float:
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(degrees_of_freedom, (1 + level) / 2))
