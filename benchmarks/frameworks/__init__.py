"""The same workloads in each framework. Each `prepare_*` function takes a `Case` and returns a `Workload`."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import numpy as np

from benchmarks.frameworks import custom_models
from jaxcnn import models

Workload = Callable[[], int]
"""Runs one iteration, and returns the number of images that it processed."""

PREDICTION_COUNT = 2048


class Case(NamedTuple):
    """A model and its settings. `steps` is per workload iteration; `augment` holds arguments of `Augment`."""

    name: str
    optimizer: str
    batch_size: int
    steps: int
    augment: tuple[tuple[str, float], ...] = ()
    train_mode: bool = True

    @property
    def model(self) -> nn.Module:
        return custom_models.MODELS.get(self.name) or models.create(self.name)

    def generate_examples(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        rng, model = np.random.default_rng(0), self.model
        images = rng.integers(0, 256, (count, *(model.input_shape or (32, 32, 3))), np.uint8)
        return images, rng.integers(0, model.num_classes, count)


TUTORIALS = [
    Case("cifar10", "adam", 32, 96),
    Case("cifar10_deep", "adam", 32, 96),
    Case("mnist", "sgd", 32, 48),
    Case("cats_dogs", "adam", 32, 32, (("shear", 0.2), ("zoom", 0.2), ("horizontal_flip", True))),
    Case(
        "arabic",
        "rmsprop",
        100,
        8,
        (("rotation", 10), ("zoom", 0.1), ("width_shift", 0.1), ("height_shift", 0.1)),
    ),
]
RESNETS = [Case("resnet18_cifar", "sgd", 64, 1), Case("resnet18", "sgd", 32, 1)]
PUBLISHED = [
    Case(name, "adam", 16, 1)
    for name in ("resnet18", "resnet50", "efficientnet_b0", "mobilenetv3_large", "convnext_tiny")
]
FINE_TUNING = [
    Case("mobilenetv3_large", "adam", 32, 1, train_mode=False),
    Case("efficientnet_b0", "adam", 32, 1, train_mode=False),
    Case("convnext_atto", "adam", 16, 1),
    Case("convnext_tiny", "adam", 16, 1),
]
CUSTOM_MODELS = [
    Case("narrow", "adam", 250, 8),
    Case("wide", "sgd", 6, 2),
    Case("strided", "adam", 20, 4),
    Case("separable", "adam", 48, 2),
    Case("spectrogram", "adam", 40, 4),
    Case("pointwise", "sgd", 60, 2),
]
