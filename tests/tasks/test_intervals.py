"""Every 95% interval covers the population value in at least 93% of seeded samples."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

from jaxcnn.evaluation.significance import compute_paired_interval
from jaxcnn.tasks import MultiLabel
from jaxcnn.tasks.curves import ThresholdCurve
from jaxcnn.tasks.intervals import (
    compute_binomial_interval,
    compute_difference_interval,
    compute_rate_interval,
    compute_seed_interval,
    compute_unpaired_interval,
)
from tests.tasks.simulation import create_binary_scores, sample_groups, sample_noise

pytestmark = pytest.mark.slow

MIN_COVERAGE = 0.93
DESIGNS = [(6, "equal"), (6, "lognormal"), (15, "lognormal"), (100, "single"), (100, "lognormal")]


def measure_coverage(sample_interval, expected, sample_count=300):
    low, high = np.transpose([sample_interval() for _ in range(sample_count)])
    return np.mean((low <= expected) & (expected <= high))


def test_perfect_accuracy_counts_groups_as_trials():
    interval = compute_rate_interval(np.ones(33, bool), np.arange(33) % 6)
    assert interval == pytest.approx((0.61, 1), abs=0.01)


@pytest.mark.parametrize(("correct_count", "count"), [(3, 10), (59, 60), (6918, 10_000)])
@pytest.mark.parametrize("level", [0.95, 0.5])
def test_independent_images_match_scipy_exact_interval(correct_count, count, level):
    expected = pytest.approx(tuple(stats.binomtest(correct_count, count).proportion_ci(level)))
    assert compute_rate_interval(np.arange(count) < correct_count, None, level) == expected
    assert compute_binomial_interval(correct_count / count, count, level) == expected


def test_exact_coverage_of_independent_images_at_every_rate():
    rates = np.linspace(0.0005, 0.9995, 1000)
    for count in range(6, 101):
        bounds = np.array([compute_binomial_interval(k / count, count) for k in range(count + 1)])
        is_covered = (bounds[:, :1] <= rates) & (rates <= bounds[:, 1:])
        probabilities = stats.binom.pmf(np.arange(count + 1)[:, None], count, rates)
        assert (probabilities * is_covered).sum(axis=0).min() >= MIN_COVERAGE


def test_uncorrelated_groups_barely_widen_interval():
    is_correct = np.random.default_rng(0).random(500) < 0.8
    grouped_width = np.ptp(compute_rate_interval(is_correct, np.arange(500) // 5))
    assert grouped_width < 1.25 * np.ptp(compute_rate_interval(is_correct, None))


@pytest.mark.parametrize("design", DESIGNS)
def test_accuracy_coverage(design):
    rng = np.random.default_rng(0)

    def sample_interval():
        groups = sample_groups(rng, *design)
        return compute_rate_interval(sample_noise(rng, groups, correlation) < special.ndtri(rate), groups)

    for correlation, rate in itertools.product([0, 0.5, 1], [0.6, 0.9, 0.99]):
        assert measure_coverage(sample_interval, rate, 500) >= MIN_COVERAGE, (correlation, rate)


@pytest.mark.parametrize("group_count", [6, 30, 100])
def test_accuracy_coverage_when_only_large_groups_fail(group_count):
    rng = np.random.default_rng(0)

    def sample_interval():
        is_large, is_failing = rng.random((2, group_count)) < [[0.25], [0.1]]
        groups = np.arange(group_count).repeat(np.where(is_large, 12, 2))
        return compute_rate_interval(~(is_large & is_failing)[groups], groups)

    assert measure_coverage(sample_interval, 1 - 0.1 * 3 / 4.5, 1000) >= MIN_COVERAGE


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(("first_rate", "second_rate"), [(0.6, 0.6), (0.9, 0.7), (1, 0.95)])
def test_difference_coverage(design, first_rate, second_rate):
    rng = np.random.default_rng(0)

    def sample_outcomes():
        groups = sample_groups(rng, *design)
        first, second = (sample_noise(rng, groups, 0.9) < special.ndtri(x) for x in (first_rate, second_rate))
        return first, second, groups

    def sample_unpaired_interval():
        first, second, groups = sample_outcomes()
        intervals = compute_rate_interval(first, groups), compute_rate_interval(second, groups)
        return compute_unpaired_interval(first.mean(), intervals[0], second.mean(), intervals[1])

    expected = first_rate - second_rate
    assert measure_coverage(lambda: compute_difference_interval(*sample_outcomes()), expected) >= MIN_COVERAGE
    assert measure_coverage(sample_unpaired_interval, expected) >= MIN_COVERAGE


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(("rate", "seed_deviation"), [(0.7, 0.05), (0.7, 0.6), (0.98, 0.05)])
def test_seed_coverage(design, rate, seed_deviation):
    rng = np.random.default_rng(0)

    def sample_interval():
        groups = sample_groups(rng, *design)
        noise = sample_noise(rng, groups, 0.9) + seed_deviation * rng.normal(size=(3, 1))
        outcomes = noise < special.ndtri(rate) * np.hypot(1, seed_deviation)
        return compute_seed_interval(
            outcomes.mean(axis=1), [compute_rate_interval(x, groups) for x in outcomes]
        )

    assert measure_coverage(sample_interval, rate, 200) >= MIN_COVERAGE


@pytest.mark.parametrize(("count", "feature_count", "signal"), [(100, 20, 0), (60, 200, 1.5), (30, 10, 0.5)])
def test_out_of_fold_coverage_of_final_model_accuracy(count, feature_count, signal):
    """Ridge regression on Gaussian classes, whose accuracy is known in closed form."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        targets, features = rng.choice([-1, 1], count), rng.normal(size=(count, feature_count))
        features[:, 0] += signal * targets
        inverse = np.linalg.inv(features @ features.T + feature_count * np.eye(count))
        logits, weights = targets - inverse @ targets / inverse.diagonal(), features.T @ inverse @ targets
        low, high = create_binary_scores(np.int32(targets > 0), logits, None, "out-of-fold").interval()
        covered.append(low <= special.ndtr(signal * weights[0] / np.linalg.norm(weights)) <= high)
    assert np.mean(covered) >= MIN_COVERAGE


def sample_multi_label_scores(rng, groups, separations):
    labels = np.uint8(rng.random((groups.max() + 1, 2)) < [0.5, 0.25])[groups]
    for separation in separations:
        logits = separation * labels + np.transpose([sample_noise(rng, groups, 0.9) for _ in range(2)])
        yield MultiLabel().compute_scores(
            "validation", ("a", "b"), labels, special.log_expit(logits), groups=groups
        )


def compute_population_average_precision(separation):
    quantiles = special.ndtri((np.arange(20_000) + 0.5) / 20_000)
    labels = (np.repeat([1, 0], [20_000, 20_000 * ratio]) for ratio in (1, 3))
    curves = (ThresholdCurve.from_scores(x, np.resize(quantiles, len(x)) + separation * x) for x in labels)
    return np.mean([curve.average_precision for curve in curves])


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("separation", [0.5, 2, 4])
def test_mean_average_precision_coverage(design, separation):
    rng = np.random.default_rng(0)

    def sample_interval():
        (scores,) = sample_multi_label_scores(rng, sample_groups(rng, *design), [separation])
        return scores.mean_average_precision_interval

    expected = compute_population_average_precision(separation)
    assert measure_coverage(sample_interval, expected) >= MIN_COVERAGE


@pytest.mark.parametrize(("design", "separations"), [((6, "equal"), (5, 2)), ((40, "equal"), (1.5, 1))])
def test_mean_average_precision_difference_coverage(design, separations):
    rng = np.random.default_rng(0)

    def sample_interval():
        groups = sample_groups(rng, *design)
        return compute_paired_interval(*sample_multi_label_scores(rng, groups, separations))

    expected = np.subtract(*map(compute_population_average_precision, separations))
    assert measure_coverage(sample_interval, expected, 60) >= MIN_COVERAGE
