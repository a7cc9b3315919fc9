"""Ridge regression, its closed-form cross-validation, calibration and out-of-distribution detection."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import linear_model
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from jaxcnn.inference.out_of_distribution import OutOfDistributionDetector
from jaxcnn.tasks import SingleLabel
from jaxcnn.transfer.linear_probe import LinearProbe
from jaxcnn.transfer.ridge import Ridge


def generate_blobs(count, seed, frequencies=(1 / 3,) * 3, width=20):
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(frequencies), count, p=frequencies)
    return (rng.normal(size=(count, width)) + 1.5 * np.eye(width)[labels]).astype(np.float32), labels


def fit_probe(x, labels, class_count, groups=None, standardize=False, **options):
    groups = np.arange(len(x)) if groups is None else groups
    return LinearProbe(x, labels, groups, SingleLabel(), class_count, standardize=standardize, **options)


@pytest.mark.parametrize("width", [7, 90])
def test_ridge_and_cross_validation_match_scikit_learn(width):
    rng = np.random.default_rng(width)
    x, y = rng.normal(size=(40, width)).astype(np.float32), rng.normal(size=(40, 3)).astype(np.float32)
    weights, groups = rng.uniform(0.5, 2, 40), rng.integers(0, 15, 40)
    ridge, reference = Ridge(x, y, weights), linear_model.Ridge(0.7, fit_intercept=False)
    np.testing.assert_allclose(
        ridge.compute_coefficients(0.7), reference.fit(x, y, weights).coef_.T, atol=1e-4
    )
    expected = cross_val_predict(
        reference, x, y, groups=groups, cv=LeaveOneGroupOut(), params={"sample_weight": weights}
    )
    np.testing.assert_allclose(ridge.predict_left_out(groups, 0.7), expected, atol=1e-3)


def test_probe_is_calibrated_on_new_data():
    probe = fit_probe(*generate_blobs(600, 0), 3)
    x, labels = generate_blobs(5000, 1)
    probabilities = softmax(probe.compute_logits(x), axis=1)
    accuracy = (probabilities.argmax(1) == labels).mean()
    assert accuracy > 0.72
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.03)


def test_duplicates_are_left_out_together():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 4)
    x, labels = rng.normal(size=(60, 300)).astype(np.float32)[groups], rng.integers(0, 2, 60)[groups]
    grouped = fit_probe(x, labels, 2, groups, standardize=True).predict_out_of_fold()
    ungrouped = fit_probe(x, labels, 2, standardize=True).predict_out_of_fold()
    assert (grouped.argmax(1) == labels).mean() < 0.7 < (ungrouped.argmax(1) == labels).mean()


def test_balancing_raises_recall_of_rare_class():
    x, labels = generate_blobs(1000, 0, (0.95, 0.05))
    test_x, test_labels = generate_blobs(2000, 1, (0.5, 0.5))
    rare_x = test_x[test_labels == 1]
    assert fit_probe(x, labels, 2).compute_logits(rare_x).argmax(1).mean() < 0.6
    assert fit_probe(x, labels, 2, balanced=True).compute_logits(rare_x).argmax(1).mean() > 0.75


@pytest.mark.parametrize(("class_count", "output_count"), [(2, 1), (2, 2), (3, 3)])
def test_dense_layer_matches_probe_at_any_feature_scale(class_count, output_count):
    x, labels = generate_blobs(80, 0, (0.5, 0.5))  # a third class has no example
    probe, scaled = fit_probe(x, labels, class_count), fit_probe(300 * x + 70, labels, class_count)
    arrays = scaled.to_variables((), output_count)
    logits = (300 * x + 70) @ arrays["kernel",] + arrays["bias",]
    probabilities = softmax(np.c_[np.zeros((80, class_count - output_count)), logits], axis=1)
    np.testing.assert_allclose(probabilities, softmax(probe.compute_logits(x), axis=1), atol=1e-3)
    assert probabilities[:, 2:].sum() < 1e-3


def test_detector_flags_only_out_of_distribution_features():
    rng = np.random.default_rng(0)
    train_directions, other_directions = rng.normal(size=(2, 8, 400))

    def sample_features(count, directions):
        return (rng.normal(size=(count, 8)) @ directions + rng.normal(size=(count, 400))).astype(np.float32)

    detector = OutOfDistributionDetector.fit(sample_features(200, train_directions), np.arange(200))
    assert detector.is_out_of_distribution(sample_features(1000, train_directions)).mean() < 0.05
    assert detector.is_out_of_distribution(sample_features(1000, other_directions)).mean() > 0.95
    assert OutOfDistributionDetector.fit(sample_features(200, train_directions), np.arange(200) % 5) is None
