"""The choice between pretrained weights and training from scratch."""

import re
import sys
from pathlib import Path

import chex
import pytest

import jaxcnn
from jaxcnn.config.initialization import should_use_pretrained
from jaxcnn.errors import InputError, JaxcnnError
from tests.cli.test_commands import run_command
from tests.support import create_random_weights, generate_color_stripes, write_directory

pytestmark = pytest.mark.slow

SPLITS = {"train": generate_color_stripes(60), "test": generate_color_stripes(15, 1)}


@pytest.fixture
def requested_weights(monkeypatch):
    names, weights = [], create_random_weights()
    monkeypatch.setattr(
        "jaxcnn.pretrained_weights.pretrained", lambda name, *_: names.append(name) or weights
    )
    return names


@pytest.mark.parametrize(
    ("example_count", "shape", "expected"),
    [
        *[(10, (224, 224, 3), True), (5000, (100, 100, 1), True), (500, (32, 32, 3), True)],
        *[(1400, (8, 8, 1), False), (500, (28, 28, 1), False), (50_000, (32, 32, 3), False)],
        (100_000, (224, 224, 3), False),
    ],
)
def test_should_use_pretrained(example_count, shape, expected):
    assert should_use_pretrained(example_count, shape)[0] is expected


def test_small_dataset_uses_the_presets_weights_and_resumes_with_them(requested_weights, capsys):
    run = jaxcnn.train(SPLITS, "quick", out="run", report=False)
    assert "Using pretrained weights: 60 images of 32x32 are too few" in capsys.readouterr().err
    assert run.manifest.settings["frozen"]
    assert (run.manifest.preset, run.manifest.licence) == ("quick", "mit")
    assert run.metrics["test_accuracy"] == run.metrics["out_of_fold_accuracy"] == 1
    chex.assert_trees_all_equal(
        jaxcnn.train(SPLITS, out="run", resume=True, report=False).variables, run.variables
    )
    assert requested_weights == ["mobilenetv3_large", "random"]


def test_download_failure_raises_and_names_the_alternative(request, capsys):
    options = {"epochs": 1, "mirror": False, "out": "run", "report": False}
    with pytest.raises(JaxcnnError, match=r"(?s)timm/mobilenetv3.*pretrained=False"):
        jaxcnn.train(SPLITS, "quick", **options)
    directory = write_directory("images", 30, size=32, generate=generate_color_stripes)
    assert "--no-pretrained trains from scratch" in run_command(capsys, "train", directory, status=1).err
    assert not Path("run").exists()
    assert jaxcnn.train(SPLITS, "quick", pretrained=False, **options).manifest.start is None

    requested_weights = request.getfixturevalue("requested_weights")
    assert jaxcnn.train(SPLITS, resume=True, **options).manifest.start is None
    assert jaxcnn.train(SPLITS, "quick", pretrained=False, overwrite=True, **options).manifest.start is None
    assert not requested_weights


def test_contradictory_settings_are_rejected(requested_weights):
    with pytest.raises(InputError, match="`widths` is for training from scratch"):
        jaxcnn.train(SPLITS, pretrained=True, widths=(8, 8))
    with pytest.raises(InputError, match="need pretrained weights"):
        jaxcnn.train(SPLITS, pretrained=False, frozen=True)


def test_catalog_model_on_a_small_dataset_suggests_pretrained(capsys, monkeypatch):
    monkeypatch.setattr("jaxcnn.backend.Placement", lambda: sys.exit(0))  # stop before training
    directory = write_directory("images", 16, size=32, generate=generate_color_stripes)
    assert "Add --pretrained" in run_command(capsys, "train", directory, "--model", "mobilenetv3_small").err


@pytest.mark.parametrize(
    ("size", "expected"), [(300, "224 x 224 x 3"), (32, "224 x 224 x 3"), (12, "12 x 12 x 3")]
)
def test_inspect_shows_the_input_size_that_train_uses(capsys, size, expected):
    directory = write_directory("images", 9, size=size, generate=generate_color_stripes)
    assert re.search(f"Model input +{expected}", run_command(capsys, "inspect", directory).out)
