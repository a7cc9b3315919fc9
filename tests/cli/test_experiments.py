"""Each experiment, for one epoch on a few synthetic images in its dataset's published format."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import jaxcnn
from jaxcnn import models
from tests.data import loopback
from tests.support import generate_stripes, write_directory

pytestmark = pytest.mark.slow


def run_experiment(capsys, name, *flags, status=0):
    arguments = [name, "--epochs", "1", "--out", "run", "--no-report", *flags]
    with mock.patch.object(sys, "argv", arguments), pytest.raises(SystemExit) as exit_info:
        runpy.run_module(f"experiments.{name}", run_name="__main__")
    output = capsys.readouterr()
    assert exit_info.value.code == status, output.err
    return output


def write_cifar():
    Path("cifar").mkdir()
    Path("cifar/batches.meta.txt").write_text("\n".join("abcdefghij"))
    for seed, batch in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        pixels = np.random.default_rng(seed).integers(0, 256, (10, 3072))
        Path(f"cifar/{batch}.bin").write_bytes(np.c_[np.arange(10), pixels].astype(np.uint8).tobytes())


@pytest.mark.parametrize(
    ("name", "flags", "model"),
    [
        ("cifar10", ["--model", "dense"], "dense"),
        ("cifar10_deep", [], "cifar10_deep"),
    ],
)
def test_cifar_experiment_trains_its_model(capsys, name, flags, model):
    write_cifar()
    assert "on 10 images" in run_experiment(capsys, name, "--data", "cifar", *flags).out
    assert jaxcnn.load("run").model == models.create(model)


def test_speedrun_flips_and_prints_training_time(capsys):
    write_cifar()
    output = run_experiment(capsys, "cifar10_speedrun", "--data", "cifar").out
    run = jaxcnn.load("run")
    assert run.manifest.settings["augment"]["horizontal_flip"]
    assert "test-time augmentation" in output
    assert f"training took {run.metrics['train_seconds']:.1f} s" in output


def test_speedrun_resumes_with_saved_schedule(capsys):
    write_cifar()
    cifar, settings = jaxcnn.data.load("cifar", hold_out=0), {"epochs": 1, "resolutions": (0.75, 1)}
    jaxcnn.train(cifar, "best", widths=(8,), augment=True, mirror=True, out="run", report=False, **settings)
    assert "training took" in run_experiment(capsys, "cifar10_speedrun", "--data", "cifar", "--resume").out


@pytest.mark.parametrize("name", ["cifar10", "mnist"])
def test_dataset_is_downloaded_by_default(capsys, monkeypatch, tmp_path, name):
    labels = loopback.fill_mirror(tmp_path / "mirror")[name]["test"][1]
    monkeypatch.setenv("JAXCNN_CACHE", str(tmp_path / "cache"))
    with loopback.serve_directory(tmp_path / "mirror") as url:
        monkeypatch.setenv("JAXCNN_MIRROR", url)
        assert f"on {len(labels)} images" in run_experiment(capsys, name).out
    assert jaxcnn.load("run").model == models.create(name, num_classes=len(jaxcnn.load("run").classes))


@pytest.mark.parametrize("name", ["cifar10", "cifar10_deep", "mnist"])
def test_download_error_suggests_data_flag(capsys, monkeypatch, tmp_path, name):
    monkeypatch.setenv("JAXCNN_CACHE", str(tmp_path / "cache"))
    with loopback.closed_port() as url:
        monkeypatch.setenv("JAXCNN_MIRROR", url)
        assert "--data PATH" in run_experiment(capsys, name, status=1).err


@pytest.mark.parametrize("name", ["cats_dogs", "arabic"])
def test_missing_data_prints_download_instructions(capsys, name):
    assert "https://www.kaggle.com/" in run_experiment(capsys, name, status=1).err


def test_cats_dogs_predicts_single_images(capsys):
    for seed, split in enumerate(["training_set", "test_set"]):
        write_directory(f"pets/{split}", 8, seed, names=("cats", "dogs", "dogs"))
    Path("pets/single_prediction").mkdir()
    for number in (1, 2):
        Image.new("RGB", (90, 70), (number, 99, 200)).save(f"pets/single_prediction/{number}.jpg")
    lines = run_experiment(capsys, "cats_dogs", "--data", "pets").out.splitlines()[-2:]
    for line, prediction in zip(lines, jaxcnn.load("run").predict("pets/single_prediction"), strict=True):
        assert line.startswith(f"{prediction.file}: {prediction.label} (")


def test_arabic_transposes_images_and_centers_on_training_mean(capsys):
    Path("letters").mkdir()
    for split, count in (("Test", 5), ("Train", 6)):
        images, labels = generate_stripes(count, seed=count, size=32)
        rows = images.transpose(0, 2, 1, 3).reshape(count, -1)
        np.savetxt(f"letters/csv{split}Images {count}x1024.csv", rows, "%d", ",")
        np.savetxt(f"letters/csv{split}Label {count}x1.csv", labels + 1, "%d")
    run_experiment(capsys, "arabic", "--data", "letters")
    np.testing.assert_allclose(jaxcnn.load("run").preprocessing.mean, images.mean(0) / 255, atol=1e-6)


def test_error_names_experiment_flags(capsys):
    write_cifar()
    run_experiment(capsys, "cifar10", "--data", "cifar", "--model", "dense")
    message = run_experiment(capsys, "cifar10", "--data", "cifar", "--model", "dense", status=1).err
    assert "--resume" in message
    assert "`" not in message
