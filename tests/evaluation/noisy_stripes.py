"""A dataset with label noise, so that thresholds and comparisons are not trivial."""

import numpy as np

import jaxcnn
from jaxcnn import data
from tests.support import (
    LINEAR,
    generate_stripes,
)


def generate_noisy_stripes(count, seed):
    images, labels = generate_stripes(count, seed)
    rng = np.random.default_rng(seed)
    return images, np.where(rng.random(count) < 0.25, rng.integers(0, 3, count), labels)


SPLITS = {
    "train": generate_noisy_stripes(150, 0),
    "validation": generate_noisy_stripes(120, 1),
    "test": generate_noisy_stripes(60, 2),
}


def fit_linear_model(splits=SPLITS, **options):
    options = {"epochs": 6, "learning_rate": 0.02, "report": False, "verbose": False} | options
    return jaxcnn.fit(LINEAR, data.load(splits, quiet=True), **options)
