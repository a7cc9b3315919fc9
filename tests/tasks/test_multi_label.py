import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_expit
from sklearn import metrics

from jaxcnn.tasks import MultiLabel

CLASSES = tuple("abcd")


def generate_predictions(seed, count=60):
    """Return labels and logits, which are rounded to produce ties."""
    rng = np.random.default_rng(seed)
    labels = np.uint8(rng.random((count, 4)) < [0.5, 0.3, 0.1, 0.8])
    labels[:2] = [[1] * 4, [0] * 4]
    return labels, np.float32(np.round(2 * labels - 1.5 + rng.normal(size=labels.shape), 1))


@given(st.integers(0, 2**32 - 1))
def test_metrics_match_sklearn(seed):
    (labels, logits), thresholds = generate_predictions(seed), (0.21, 0.5001, 0.41, 0.71)
    scores = MultiLabel(thresholds).compute_scores("test", CLASSES, labels, log_expit(logits))
    predicted = expit(logits) >= thresholds
    expected = metrics.precision_recall_fscore_support(labels, predicted, average=None, zero_division=0)
    np.testing.assert_allclose([scores.precision, scores.recall, scores.f1, scores.support], expected)
    expected = {
        "mean_average_precision": metrics.average_precision_score(labels, logits),
        "f1": metrics.f1_score(labels, predicted, average="macro", zero_division=0),
        "micro_f1": metrics.f1_score(labels, predicted, average="micro"),
        "accuracy": metrics.accuracy_score(labels, predicted),
        "accuracy_without_overlap": metrics.accuracy_score(labels, predicted),
        "loss": metrics.log_loss(labels.ravel(), expit(np.float64(logits)).ravel()),
        "overlap": 0,
        "roc_auc": metrics.roc_auc_score(labels, logits),
    }
    assert {name: scores.collect_metrics()[name] for name in expected} == pytest.approx(expected)


def test_reported_loss_matches_training_loss_at_large_logits():
    labels, logits = generate_predictions(0)
    scores = MultiLabel().compute_scores(
        "test", CLASSES, labels, np.asarray(MultiLabel().compute_log_probabilities(15 * logits))
    )
    assert scores.loss == pytest.approx(
        float(MultiLabel().compute_loss(15 * logits, labels).mean()), rel=1e-5
    )


@given(st.integers(0, 2**32 - 1))
def test_tuned_thresholds_maximize_f1(seed):
    labels, logits = generate_predictions(seed)
    arguments = "validation", CLASSES, labels, log_expit(logits)
    tuned_f1 = (
        MultiLabel().tune_thresholds(MultiLabel().compute_scores(*arguments)).compute_scores(*arguments).f1
    )
    for label in range(4):
        precision, recall, _ = metrics.precision_recall_curve(labels[:, label], logits[:, label])
        assert tuned_f1[label] == pytest.approx(np.max(2 * precision * recall / (precision + recall + 1e-30)))


def test_threshold_tuning_excludes_seen_examples():
    (labels, logits), seen = generate_predictions(0), np.arange(60) >= 30
    logits[seen] = 10.0 * labels[seen] - 2
    scores = MultiLabel().compute_scores("out-of-fold", CLASSES, labels, log_expit(logits), seen)
    unseen = MultiLabel().compute_scores("out-of-fold", CLASSES, labels[:30], log_expit(logits[:30]))
    assert MultiLabel().tune_thresholds(scores) == MultiLabel().tune_thresholds(unseen)
    assert MultiLabel().tune_thresholds(scores.take(seen)).thresholds == (0.5,) * 4


def test_label_without_positives_keeps_default_threshold_and_is_not_averaged():
    labels, logits = generate_predictions(0)
    labels[:, 2] = 0
    scores = MultiLabel().compute_scores("validation", CLASSES, labels, log_expit(logits))
    assert MultiLabel().tune_thresholds(scores).thresholds[2] == 0.5
    others = labels[:, [0, 1, 3]], logits[:, [0, 1, 3]]
    assert scores.mean_average_precision == pytest.approx(metrics.average_precision_score(*others))


def test_misclassifications_are_sorted_by_confidence_and_captioned():
    labels, logits = np.uint8([[1, 0], [1, 0], [0, 0]]), np.float32([[3, -3], [-5, 1], [-2, 2]])
    scores = MultiLabel().compute_scores("test", ("a", "b"), labels, log_expit(logits))
    assert list(map(scores.describe_misclassification, scores.mistakes())) == [
        (0, "missed a (0.7%)", "labelled a"),
        (1, "b (88.1%)", "labelled nothing"),
    ]
