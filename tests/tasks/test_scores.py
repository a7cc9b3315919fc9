"""The metrics and remarks that all tasks share."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from sklearn import metrics
from sklearn.dummy import DummyClassifier

from jaxcnn.tasks import SingleLabel
from jaxcnn.tasks.intervals import compute_difference_interval


def create_scores(labels, logits, **fields):
    return SingleLabel().compute_scores(
        "test", tuple("abcd")[: logits.shape[1]], labels, log_softmax(logits, axis=1), **fields
    )


@given(st.integers(0, 1000), st.integers(2, 4))
def test_metrics_match_sklearn(seed, class_count):
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(class_count), rng.integers(0, class_count, 40)]
    tied_logits = rng.integers(0, 3, (len(labels), class_count)) + np.eye(class_count)[labels]
    scores = create_scores(labels, tied_logits)
    one_hot, log_probabilities = np.eye(class_count)[labels], scores.log_probabilities
    (true_negatives, false_positives), _ = metrics.multilabel_confusion_matrix(
        labels, scores.predictions
    ).transpose(1, 2, 0)
    for actual, expected in [
        (scores.balanced_accuracy, metrics.balanced_accuracy_score(labels, scores.predictions)),
        (scores.baseline_accuracy, DummyClassifier().fit(one_hot, labels).score(one_hot, labels)),
        (scores.roc_auc, metrics.roc_auc_score(one_hot, log_probabilities)),
        (scores.pr_auc, metrics.average_precision_score(one_hot, log_probabilities)),
        (scores.specificity, true_negatives / (true_negatives + false_positives)),
        (
            scores.brier_score,
            metrics.brier_score_loss(labels, np.exp(log_probabilities), scale_by_half=False),
        ),
    ]:
        np.testing.assert_allclose(actual, expected)


def test_remarks_name_classes_with_zero_recall_or_few_groups():
    labels, groups = np.repeat([0, 1, 2], 30), np.r_[np.arange(60), [60, 61] * 15]
    scores = create_scores(labels, np.eye(3)[np.where(labels == 1, 0, labels)], groups=groups)
    assert scores.remarks[-2:] == [
        "Classes with zero recall: b.",
        "Classes with fewer than 10 independent images, whose metrics are imprecise: c.",
    ]


@pytest.mark.parametrize(
    ("group_sizes", "expected"),
    [
        ([120], "120 images form 1 group."),
        ([20] * 6, "120 images form 6 groups."),
        ([100] + [1] * 20, "21 groups, so unequal in size that they count as 1.4."),
        ([10] * 12, None),
    ],
)
def test_too_few_groups_is_the_first_remark(group_sizes, expected):
    labels, groups = np.arange(120) % 2, np.arange(len(group_sizes)).repeat(group_sizes)
    remarks = create_scores(labels, np.eye(2)[labels], groups=groups).remarks
    assert expected in remarks[0] if expected else remarks == []


def test_threshold_baseline_is_false_positive_rate():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [360, 40])

    def get_remarks(separation):
        logits = np.c_[np.zeros(400), separation * labels + rng.normal(size=400)]
        scores = SingleLabel((1, 0.5)).compute_scores("test", ("a", "b"), labels, log_softmax(logits, axis=1))
        assert scores.accuracy < scores.baseline_accuracy
        return scores.remarks

    assert get_remarks(1.9) == []
    assert "not significantly above its false positive rate" in get_remarks(0)[0]


def test_difference_interval_size_and_power():
    rng, groups = np.random.default_rng(0), np.arange(60).repeat(3)

    def is_significant(gap):
        first, second = (rng.random((2, 60)) < [[0.6 + gap], [0.6]]).repeat(3, axis=1)
        return compute_difference_interval(first, second, groups)[0] > 0

    assert np.mean([is_significant(0) for _ in range(600)]) < 0.05
    assert np.mean([is_significant(0.35) for _ in range(50)]) > 0.9
