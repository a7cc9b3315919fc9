import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn import calibration, metrics

from jaxcnn.analysis.matrix import ConfusionMatrix
from jaxcnn.tasks import SingleLabelScores


def generate_scores(seed, example_count, class_count):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=example_count)
    logits = 2 * rng.normal(size=(example_count, class_count))
    logits[np.arange(example_count), labels] += 2
    classes = tuple(map(str, range(class_count)))
    return SingleLabelScores("test", classes, labels, special.log_softmax(logits, axis=1))


scores_strategy = st.builds(generate_scores, st.integers(0, 99), st.integers(1, 200), st.integers(2, 12))


@pytest.mark.filterwarnings("ignore::UserWarning:sklearn")
@settings(max_examples=30)
@given(scores_strategy)
def test_metrics_match_sklearn(scores):
    probabilities, classes = np.exp(scores.log_probabilities), range(len(scores.classes))
    targets, predictions = scores.labels, probabilities.argmax(axis=1)
    assert scores.accuracy == pytest.approx(metrics.accuracy_score(targets, predictions))
    assert scores.loss == pytest.approx(metrics.log_loss(targets, probabilities, labels=classes))
    np.testing.assert_array_equal(
        scores.confusion, metrics.confusion_matrix(targets, predictions, labels=classes)
    )
    np.testing.assert_allclose(
        [scores.precision, scores.recall, scores.f1, scores.support],
        metrics.precision_recall_fscore_support(
            targets, predictions, labels=classes, average=None, zero_division=0
        ),
    )
    rates = metrics.confusion_matrix(targets, predictions, labels=classes, normalize="true")
    np.testing.assert_allclose(ConfusionMatrix.from_scores(scores, rates=True).shades ** 2, rates)


@settings(max_examples=30)
@given(scores_strategy, st.integers(1, 15))
def test_calibration_matches_sklearn(scores, bins):
    is_correct, confidence = scores.predictions == scores.labels, np.exp(scores.log_probabilities).max(axis=1)
    accuracy, mean = calibration.calibration_curve(
        is_correct, confidence, pos_label=True, n_bins=bins, strategy="uniform"
    )
    counts = np.histogram(confidence, bins, (0, 1))[0]
    actual = scores.calibration(bins)
    np.testing.assert_allclose([actual.accuracy, actual.confidence], [accuracy, mean])
    assert actual.error == pytest.approx(np.abs(accuracy - mean) @ counts[counts > 0] / scores.examples)


def test_misclassifications_are_sorted_when_float32_saturates():
    logits = np.array([[1, 0], [0, 1], [0, 30], [0, 3], [0, 40]], np.float32)
    scores = SingleLabelScores("test", ("a", "b"), np.zeros(5, int), special.log_softmax(logits, axis=1))
    assert scores.mistakes().tolist() == [4, 2, 3, 1]
    assert scores.mix_ups(5) == [("a", "b", 4)]


def test_perfect_model_has_no_misclassifications():
    scores = SingleLabelScores("test", ("a", "b"), np.arange(2), np.log([[0.9, 0.1], [0.1, 0.9]]))
    assert (scores.mistakes().tolist(), scores.mix_ups(5)) == ([], [])


def test_large_matrix_keeps_most_confused_classes():
    labels = np.arange(300)
    predictions = np.where(labels == 250, 299, labels)
    scores = SingleLabelScores(
        "test", tuple(map(str, labels)), labels, np.log(np.eye(300)[predictions] + 1e-9)
    )
    matrix = ConfusionMatrix.from_scores(scores, rates=False)
    assert len(matrix.classes) == 100
    assert matrix.texts[matrix.classes.index("250")][matrix.classes.index("299")] == "1"
    assert "100 most confused of 300" in matrix.title
