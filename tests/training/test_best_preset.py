"""What `best` selects for pretrained weights: the resolution, the flips, and whether to keep fine-tuning."""

from pathlib import Path

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image

import jaxcnn
from jaxcnn import data
from jaxcnn.pretrained_weights import Pretrained
from jaxcnn.training import resolution
from jaxcnn.training.overrides import parse_overrides
from tests.support import create_random_weights, generate_color_stripes

pytestmark = pytest.mark.slow


class PointwiseBackbone(nn.Module):
    """Its features depend on the histogram of the pixel values only."""

    @nn.compact
    def __call__(self, images):
        features = nn.relu(nn.Dense(16, bias_init=nn.initializers.normal(0.5))(images))
        return nn.Dense(2, name="head")(features.mean((1, 2)))


def resolve_best_job(source, weights, **arguments):
    arguments |= {"preset": "best", "weights": weights}
    return resolution.resolve_job(source, parse_overrides(arguments))


@pytest.mark.parametrize(
    ("image_size", "signal", "expected_size", "expected_message"),
    [
        (32, "checkerboard", 32, "Using 32 px"),
        (32, "brightness", 16, "Not using 32 px"),
        (18, "checkerboard", 16, None),
    ],
)
def test_high_resolution_is_used_only_if_it_lowers_the_error(
    monkeypatch, capsys, image_size, signal, expected_size, expected_message
):
    monkeypatch.setattr(resolution, "_HIGH_RESOLUTION", 32)
    # Downsampling by two erases the checkerboard, and preserves the brightness.
    checkerboard = np.indices((image_size, image_size, 1)).sum(axis=0) % 2 * 120 - 60
    for index, color in enumerate(np.random.default_rng(0).integers(100, 150, (60, 3))):
        pattern = checkerboard if signal == "checkerboard" else np.full_like(checkerboard, 20)
        Path(f"images/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(color + index % 2 * pattern)).save(f"images/{index % 2}/{index}.png")
    model, shape = PointwiseBackbone(), (16, 16, 3)
    variables = jax.device_get(jax.jit(model.init)(jax.random.key(0), np.zeros((1, *shape), np.float32)))
    weights = Pretrained(model, variables, data.Preprocessing(shape), None, "pointwise")

    options = {"near_duplicates": False, "channels": 3}
    job = resolve_best_job("images", weights, model=model, mirror=False, data_options=options)
    assert job.dataset.preprocessing.shape == (expected_size, expected_size, 3)
    assert job.extractor.weights.preprocessing.shape == job.dataset.preprocessing.shape
    messages = [line.partition(":")[0] for line in capsys.readouterr().err.splitlines() if " px: " in line]
    assert messages == ([expected_message] if expected_message else [])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_flip_probe_enables_only_the_flip_that_preserves_the_labels(is_transposed):
    images, labels = generate_color_stripes(150)  # the label is the bright row band
    images = images.swapaxes(1, 2) if is_transposed else images
    augment = resolve_best_job((images, labels), create_random_weights()).recipe.augment
    assert (augment.horizontal_flip, augment.vertical_flip) == (not is_transposed, is_transposed)


def test_harmful_fine_tuning_reverts_to_the_linear_probe():
    splits = {"train": generate_color_stripes(60), "test": generate_color_stripes(15, 1)}
    weights = create_random_weights()
    run = jaxcnn.fine_tune(splits, weights, preset="best", epochs=2, learning_rate=1.0, mirror=False)
    assert (run.metrics["best_epoch"], run.metrics["test_accuracy"], len(run.history)) == (0, 1, 2)
    chex.assert_trees_all_equal(
        jaxcnn.load(run.path).variables["params"]["block1"], weights.variables["params"]["block1"]
    )
