"""Recall and precision targets hold on average in the population, or are rejected."""

import contextlib
import dataclasses
import re

import numpy as np
import pytest
from scipy import special

from jaxcnn.errors import InputError
from jaxcnn.tasks import SingleLabel
from jaxcnn.tasks.threshold_selection import select_precision_threshold, select_recall_threshold
from tests.tasks.simulation import create_binary_scores, sample_groups, sample_noise

NEGATIVES_PER_POSITIVE = 3


def sample_scores(rng, positive_count, size_distribution, correlation, separation):
    groups = sample_groups(rng, (1 + NEGATIVES_PER_POSITIVE) * positive_count, size_distribution)
    labels = np.int32(groups < positive_count)
    return create_binary_scores(labels, separation * labels + sample_noise(rng, groups, correlation), groups)


def simulate_selection(goal, target, *design, separation, sample_count=400):
    """For each accepted sample, the population value of `goal` and whether its interval covers that."""
    rng, results = np.random.default_rng(0), []
    select_threshold = select_recall_threshold if goal == "recall" else select_precision_threshold
    for _ in range(sample_count):
        scores = sample_scores(rng, *design, separation)
        with contextlib.suppress(InputError):
            threshold = select_threshold(scores, 1, target)
            recall, false_positive_rate = special.ndtr(np.array([separation, 0]) - special.logit(threshold))
            precision = recall / (recall + NEGATIVES_PER_POSITIVE * false_positive_rate)
            value = recall if goal == "recall" else precision
            scores = dataclasses.replace(scores, task=SingleLabel((1, threshold)))
            low, high = getattr(scores, f"compute_{goal}_interval")(1)
            results.append((value, low <= value <= high))
    return np.reshape(results, (-1, 2)).T


@pytest.mark.parametrize(
    ("goal", "target", "design", "separation"),
    [
        ("recall", 0.8, (6, "equal", 1), 1.5),
        ("recall", 0.95, (20, "single", 0), 2),
        ("recall", 0.9, (25, "lognormal", 0.9), 2),
        ("recall", 0.9, (100, "equal", 0.3), 3),
        ("precision", 0.6, (8, "equal", 1), 3),
        ("precision", 0.8, (20, "single", 0), 2.5),
        ("precision", 0.9, (100, "single", 0), 2),
        ("precision", 0.8, (60, "lognormal", 0.9), 2.5),
    ],
)
def test_target_holds_on_average_and_its_interval_covers(goal, target, design, separation):
    values, is_covered = simulate_selection(goal, target, *design, separation=separation)
    assert len(values) >= 100
    assert values.mean() >= target
    assert is_covered.mean() >= 0.93


@pytest.mark.parametrize("goal", ["recall", "precision"])
def test_margin_is_small_with_many_examples(goal):
    values, _ = simulate_selection(goal, 0.8, 1000, "single", 0, separation=2, sample_count=50)
    assert 0.795 < values.mean() < 0.825


@pytest.mark.parametrize("positive_count", [5, 20, 100])
def test_unattainable_precision_is_rejected(positive_count):
    values, _ = simulate_selection("precision", 0.9, positive_count, "single", 0, separation=0.7)
    assert len(values) <= 4


def test_recall_error_reports_required_group_count():
    groups, labels = np.r_[np.arange(33) % 6, 6:106], np.repeat([1, 0], [33, 100])
    scores = create_binary_scores(labels, 4.0 * labels - 2, groups)
    with pytest.raises(InputError, match=r"at least 19 .* 33 validation images count as 6\..*recall=0.85`"):
        select_recall_threshold(scores, 1, 0.95)
    assert select_recall_threshold(scores, 1, 0.85) == pytest.approx(0.5)


def test_precision_error_reports_sufficient_count():
    def select_threshold(count):
        labels = np.repeat([1, 0], count)
        return select_precision_threshold(create_binary_scores(labels, 4.0 * labels - 2, None), 1, 0.9)

    with pytest.raises(InputError, match=r"needs about 2\d ") as error:
        select_threshold(5)
    assert select_threshold(int(re.search(r"about (\d+)", str(error.value))[1])) == pytest.approx(0.5)
