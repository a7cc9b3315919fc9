"""The presets for training from scratch: a network and a recipe, from a data set's size, shape and classes.

No rule depends on timing, so every machine selects the same values. `overrides` holds the fields of `Recipe`
that the caller passed. Other fields are derived from them, such as the learning rate from the batch size.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxcnn.augment import Augment
from jaxcnn.backend import jaxprs
from jaxcnn.config import Recipe
from jaxcnn.data import Dataset
from jaxcnn.errors import InputError
from jaxcnn.models import FastNet
from jaxcnn.tasks import infer_task

MIN_EPOCHS_TO_AUGMENT = 4  # a shorter run does not overfit
_MIN_EPOCHS_TO_ROTATE = 30
_REFERENCE_EXAMPLES, _REFERENCE_SIZE, _REFERENCE_CLASSES = 50_000, 32, 10
_LONG_RUN_EXAMPLES = 300_000  # over all epochs; above it, the learning rate is lower and weights decay
# Progressive resizing needs all three. With fewer multiply-adds, it saves less than it takes to compile.
_MIN_EPOCHS_TO_RESIZE, _MIN_GRID_TO_RESIZE, _MIN_MULTIPLY_ADDS_TO_RESIZE = 8, 28, 7e11
_SHIFT_FRACTION, _LABEL_SMOOTHING = 0.07, 0.2

SHIFT_AUGMENT = Augment(width_shift=_SHIFT_FRACTION, height_shift=_SHIFT_FRACTION, nearest=True)


@dataclass(frozen=True)
class Preset:
    """Values for 50,000 RGB images of 32 px in 10 classes. The methods scale them to other data.

    Attributes:
        grid_sizes: the side of the stem's output, and its maximum for larger images.
        widths: the channels of the first, the second and every later block.
        budget: the maximum multiply-adds in the forward passes of a run, unless `min_epochs` needs more.
    """

    grid_sizes: tuple[int, int]
    widths: tuple[int, int, int]
    epochs: float
    min_epochs: int
    max_epochs: int
    budget: float

    def build_model(
        self, dataset: Dataset, widths: Sequence[int] | None = None, stem_stride: int | None = None
    ) -> FastNet:
        for name, value in {"widths": widths or None, "stem_stride": stem_stride}.items():
            if value is not None and np.min(value) < 1:
                raise InputError(f"`{name}={value!r}` is out of range: the minimum is 1.")
        height, width, channels = dataset.preprocessing.shape
        size, class_count = math.sqrt(height * width), len(dataset.classes)
        grid_size = min(self.grid_sizes[0] * math.sqrt(max(size / _REFERENCE_SIZE, 1)), self.grid_sizes[1])
        stem_stride = stem_stride or max(1, min(round(size / grid_size), height, width))
        if not widths:
            block_count = max(2, round(math.log2(size / stem_stride / 4)))  # down to a grid of about 4 x 4
            scale = min((len(dataset.train) * channels / (3 * _REFERENCE_EXAMPLES)) ** 0.5, 1)
            scaled = [max(16 * round(x * scale / 16), 32 << index) for index, x in enumerate(self.widths)]
            widths = [scaled[min(index, 2)] for index in range(block_count)]
            widths[-1] = max(widths[-1], min(32 * math.ceil(class_count / 16), 512))  # two for each class
        return FastNet(class_count, tuple(widths), stem_stride)

    def build_recipe(self, dataset: Dataset, overrides: Mapping[str, Any], model: FastNet | None) -> Recipe:
        """Return a recipe without augmentation. `model` is None unless `build_model` built it."""
        example_count, shape = len(dataset.train), dataset.preprocessing.shape
        epochs = overrides.get("epochs") or self._select_epochs(model or self.build_model(dataset), dataset)
        batch_size = overrides.get("batch_size") or _select_batch_size(example_count * epochs)
        rate = _select_muon_learning_rate(example_count, epochs, batch_size * overrides.get("accumulate", 1))
        can_smooth = overrides.get("loss") is None and infer_task(dataset).has_exclusive_classes
        smoothing = overrides.get("label_smoothing", _LABEL_SMOOTHING * can_smooth)
        should_resize = (
            model is not None
            and min(shape[:2]) / model.stem_stride > _MIN_GRID_TO_RESIZE
            and epochs >= _MIN_EPOCHS_TO_RESIZE
            and epochs * example_count * _count_multiply_adds(model, shape) >= _MIN_MULTIPLY_ADDS_TO_RESIZE
        )
        recipe = Recipe(
            epochs=epochs,
            batch_size=batch_size,
            optimizer="muonw" if epochs * example_count >= _LONG_RUN_EXAMPLES else "muon",
            learning_rate=rate if overrides.get("optimizer", "muon") in ("muon", "muonw") else None,
            schedule="linear",
            label_smoothing=smoothing,
            temperature=round(1 + 4.5 * smoothing, 3),  # corrects the underconfidence that smoothing causes
            alternate_mirror=True,
            resolutions=(0.75, 1) if should_resize else (1.0,),
        )
        return replace(recipe, **overrides)

    def _select_epochs(self, model: FastNet, dataset: Dataset) -> int:
        class_factor = math.sqrt(max(model.num_classes / _REFERENCE_CLASSES, 1))
        epochs = self.epochs * class_factor * (_REFERENCE_EXAMPLES / len(dataset.train)) ** 0.75
        epoch_cost = len(dataset.train) * _count_multiply_adds(model, dataset.preprocessing.shape)
        return max(self.min_epochs, round(min(epochs, self.budget / epoch_cost, self.max_epochs)))


PRESETS = {
    "quick": Preset((16, 32), (32, 64, 128), epochs=1.4, min_epochs=1, max_epochs=20, budget=3.5e11),
    "standard": Preset((32, 32), (32, 64, 128), epochs=5, min_epochs=4, max_epochs=50, budget=4e12),
    "best": Preset((32, 56), (64, 256, 256), epochs=9, min_epochs=12, max_epochs=150, budget=6.5e13),
}


def get_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"`preset={name!r}` is not a preset. Choose from {', '.join(PRESETS)}.")
    return PRESETS[name]


def add_augmentation(recipe: Recipe, shape: tuple[int, ...], *, mirror: bool) -> Recipe:
    """Return `recipe` with the presets' augmentation, and the matching test-time augmentation."""
    augment = replace(SHIFT_AUGMENT, horizontal_flip=mirror)
    if recipe.epochs >= _MIN_EPOCHS_TO_ROTATE:
        augment = replace(augment, rotation=8, zoom=0.15)
    if min(shape[:2]) * _SHIFT_FRACTION < 1:  # a shift of one pixel would exceed any shift in training
        return replace(recipe, augment=augment, views="mirror" if mirror else "none")
    return replace(recipe, augment=augment, views="both" if mirror else "shifts")


def _select_batch_size(total_examples: int) -> int:
    # Muon gains more from many small steps than from few large ones, up to a few thousand steps.
    min_steps = {256: 1500, 128: 350, 64: 350, 32: 0}
    return next(size for size, steps in min_steps.items() if total_examples >= size * steps)


def _select_muon_learning_rate(example_count: int, epochs: int, examples_per_update: int) -> float:
    examples_per_update = min(examples_per_update, example_count)
    if epochs * example_count >= _LONG_RUN_EXAMPLES:
        rate = 0.065 * (_LONG_RUN_EXAMPLES / (epochs * example_count)) ** 0.25
    else:
        rate = min(0.12 * (350 / (epochs * math.ceil(example_count / examples_per_update))) ** 0.25, 0.15)
    return round(rate * math.sqrt(examples_per_update / 128), 3)


@functools.cache
def _count_multiply_adds(model: FastNet, shape: tuple[int, ...]) -> int:
    image = jax.ShapeDtypeStruct((1, *shape), np.float32)
    jaxpr = jax.make_jaxpr(model.apply)(jax.eval_shape(model.init, jax.random.key(0), image), image)
    return sum(map(jaxprs.count_multiply_adds, jaxprs.iterate_equations(jaxpr)))
