"""Tests whether labels are invariant under a flip: true of animals, and false of letters and arrows.

A linear probe is fitted to one subset, and predicts a held-out subset with and without the flip.
"""

import math

import numpy as np

from jaxcnn import data
from jaxcnn.data.labels import list_label_pairs
from jaxcnn.data.splitting import holdout
from jaxcnn.tasks import infer_task
from jaxcnn.transfer.edge_features import compute_edge_features
from jaxcnn.transfer.linear_probe import LinearProbe

HOLD_OUT_FRACTION = 0.3
_MAX_EXAMPLES, _MAX_BYTES = 6000, 128 << 20
_MIN_Z_SCORE = 3
_MAX_MEAN_DROP, _MAX_CLASS_DROP = 0.05, 0.15  # in the mean probability of the true class


def are_predictions_invariant(original: np.ndarray, flipped: np.ndarray, labels: np.ndarray) -> bool:
    """Compare probabilities (N, C) before and after a flip. Inconclusive is False, the cheaper error."""
    rows, classes = list_label_pairs(labels)
    predictions = original.argmax(axis=1)
    is_correct = np.isin(np.arange(len(labels)), rows[predictions[rows] == classes])
    chance_accuracy = (np.bincount(classes, minlength=original.shape[1]) / len(labels))[predictions].mean()
    if not _is_mean_above(is_correct - chance_accuracy, 0):
        return False
    drops = original[rows, classes] - flipped[rows, classes]
    # Each class is tested too: one pair of arrows among forty traffic signs barely changes the mean.
    is_class_affected = (
        _is_mean_above(drops[classes == label], _MAX_CLASS_DROP) for label in np.unique(classes)
    )
    return not any(is_class_affected) and not _is_mean_above(drops, _MAX_MEAN_DROP)


def is_flip_invariant(dataset: data.Dataset) -> bool:
    """Test a horizontal flip on edge features of the training split of `dataset`, without compilation."""
    shape, class_count = dataset.preprocessing.shape, len(dataset.classes)
    sample = dataset.train.sample(min(max(_MAX_EXAMPLES, 60 * class_count), _MAX_BYTES // math.prod(shape)))
    is_held_out = holdout.select_hold_out(sample.labels, sample.digests, sample.groups, HOLD_OUT_FRACTION, 0)
    if is_held_out.sum() < 2 * _MIN_Z_SCORE**2:  # too few for significance
        return False
    train, held_out = sample.take(~is_held_out), sample.take(is_held_out)
    features, images = compute_edge_features(train.images[:]), held_out.images[:]
    probe = LinearProbe(
        features, train.labels, train.digests, infer_task(dataset), class_count, standardize=True
    )
    original = probe.predict_probabilities(compute_edge_features(images))
    flipped = probe.predict_probabilities(compute_edge_features(np.flip(images, 2)))
    return are_predictions_invariant(original, flipped, held_out.labels)


def _is_mean_above(values: np.ndarray, threshold: float) -> bool:
    """Whether the mean exceeds `threshold`, and is significantly above zero."""
    if len(values) <= 2:
        return False
    return values.mean() > max(threshold, _MIN_Z_SCORE * values.std(ddof=1) / math.sqrt(len(values)))
