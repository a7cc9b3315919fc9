"""`jaxcnn.train`: the flip probe, overrides, test-time augmentation and progressive resizing."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.datasets import load_sample_image

import jaxcnn
from jaxcnn import data
from jaxcnn.errors import InputError
from jaxcnn.transfer import flip_probe
from tests.support import LINEAR, create_dataset, generate_stripes
from tests.training.helpers import fit

pytestmark = pytest.mark.slow


def create_arrow_dataset(count, rotations):
    """Arrows of random color and position. Class i is a left arrow rotated `rotations[i]` times."""
    rng, labels = np.random.default_rng(0), np.arange(count) % len(rotations)
    arrow = np.zeros((5, 5), bool)
    arrow[2] = arrow[1:4, 1] = arrow[:, 2] = True
    images = rng.integers(0, 60, (count, 8, 8, 3), np.uint8)
    for image, label, (top, left) in zip(images, labels, rng.integers(0, 4, (count, 2)), strict=True):
        image[top : top + 5, left : left + 5][np.rot90(arrow, rotations[label])] = rng.integers(120, 256, 3)
    return data.load({"train": (images, labels)}, hold_out=0, quiet=True)


def test_flip_probe_detects_small_arrows_on_a_natural_image():
    rng, background = np.random.default_rng(0), load_sample_image("china.jpg")
    labels = np.arange(300) % 2
    masks = create_arrow_dataset(2, (0, 2)).train.images.max(axis=3).repeat(2, 1).repeat(2, 2) > 100
    images = np.array(
        [background[top : top + 40, left : left + 40] // 2 for top, left in rng.integers(0, 380, (300, 2))]
    )
    for image, label, (top, left) in zip(images, labels, rng.integers(0, 24, (300, 2)), strict=True):
        image[top : top + 16, left : left + 16][masks[label]] = 255
    assert not flip_probe.is_flip_invariant(data.load((images, labels), hold_out=0, quiet=True))
    assert flip_probe.is_flip_invariant(data.load((images.swapaxes(1, 2), labels), hold_out=0, quiet=True))


@pytest.mark.parametrize(
    ("rotations", "expected"), [((0, 2, 1), False), ((1, 3), True)], ids=["left", "upwards"]
)
def test_flip_probe_allows_flips_only_without_horizontal_arrows(rotations, expected):
    assert flip_probe.is_flip_invariant(create_arrow_dataset(150, rotations)) is expected


def test_overrides_are_applied_and_logged_and_resume_keeps_the_flip(capsys, monkeypatch):
    options = {"widths": (8,), "stem_stride": 2, "epochs": 4, "batch_size": 10, "out": "run", "report": False}
    monkeypatch.setattr(flip_probe, "is_flip_invariant", lambda *_: True)
    run = jaxcnn.train(create_dataset(), "quick", **options)
    assert run.model == jaxcnn.models.FastNet(3, (8,), 2)
    assert (run.history[-1]["step"], run.metrics["views"]) == (20, "mirror")
    stderr = " ".join(capsys.readouterr().err.split())
    assert "Preset quick: widths (8,), stem stride 2, epochs 4, batch size 10" in stderr
    assert "horizontal flip" in stderr

    monkeypatch.setattr(flip_probe, "is_flip_invariant", lambda *_: False)
    assert jaxcnn.train(create_dataset(), "quick", resume=True, **options).metrics["resumed_from_step"] == 20


def test_custom_widths_and_stride_learn():
    options = {"widths": (8,), "stem_stride": 2, "batch_size": 10, "report": False}
    assert jaxcnn.train(create_dataset(), "quick", mirror=True, **options).metrics["test_accuracy"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widths": (8, 0)}, r"`widths=\(8, 0\)` is out of range"),
        ({"stem_stride": 0}, "`stem_stride=0` is out of range"),
        ({"widths": (8,), "model": LINEAR}, "not of another model"),
        ({"mirror": True, "augment": lambda key, images: images}, "`augment` is a custom function"),
        ({"mirror": True, "horizontal_flip": False}, "contradicts"),
        ({"epochs": "3"}, "whole number|integer"),
        ({"monitor": "mean_average_precision", "mirror": False}, "For this data"),
        ({"resolutions": (1, 0.5)}, "end with 1"),
        ({"views": "all"}, "one of none, mirror"),
        ({"model": LINEAR, "mirror": False, "resolutions": (0.5, 1)}, "cannot take smaller images"),
    ],
)
def test_invalid_settings_are_rejected_before_writing(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        jaxcnn.train(create_dataset(), **options)
    assert not list(tmp_path.iterdir())


def test_saved_run_averages_logits_over_views():
    run, (images, _) = jaxcnn.load(fit(views="both").path), generate_stripes(5, seed=9)
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
    views = [images, images[:, :, ::-1], padded[:, :8, :8], padded[:, 2:, 2:][:, :, ::-1]]
    mean = np.mean([run.model.apply(run.variables, view / np.float32(255)) for view in views], axis=0)
    np.testing.assert_allclose(run.log_probabilities(images), log_softmax(mean, axis=1), atol=1e-5)


def test_early_epochs_use_smaller_images():
    sizes = []

    class Spy(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            if train:
                jax.debug.callback(lambda x: sizes.append(x.shape[1]), x)
            return nn.Dense(3)(x.mean((1, 2)))

    fit(Spy(), epochs=3, batch_size=50, resolutions=(0.5, 0.75, 1))
    assert sizes == [4, 6, 8]


def test_temperature_corrects_underconfidence_from_label_smoothing():
    def compute_confidence(**options):
        run = fit(epochs=30, learning_rate=0.05, schedule="linear", label_smoothing=0.2, **options)
        return np.exp(run.log_probabilities(generate_stripes(30, seed=9)[0]).max(1)).mean()

    assert compute_confidence() == pytest.approx(1 - 0.2 + 0.2 / 3, abs=0.05)
    assert compute_confidence(temperature=1.9) > 0.96
