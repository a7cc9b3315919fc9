"""Resuming restores the saved settings, and compares only those that the caller passes."""

import json
import shutil
from collections import namedtuple
from pathlib import Path

import chex
import numpy as np
import optax
import pytest

import jaxcnn
from jaxcnn import cli
from jaxcnn.errors import InputError
from jaxcnn.runs import RunDirectory, key_paths
from jaxcnn.runs.checkpoints import Checkpoints
from jaxcnn.training import presets
from jaxcnn.transfer import flip_probe
from tests.cli.test_commands import run_command
from tests.runs.test_format import EXPECTED, RELEASED
from tests.support import LINEAR, create_dataset, write_directory
from tests.training.helpers import CustomModel, fit

pytestmark = pytest.mark.slow

FLAGS = "--preset quick --widths 4 --epochs 4 --size 10 --hold-out 0.3 --mirror --contrast 0.2 --seed 3"


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_directory(tmp_path_factory.mktemp("image_directory"), 60, size=12)


@pytest.fixture(scope="module")
def uninterrupted(image_directory, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    flags = [*FLAGS.split(), "--checkpoint-epochs", "1", "--no-report"]
    cli.app(["train", str(image_directory), "--out", str(out), *flags], standalone_mode=False)
    return jaxcnn.load(out)


@pytest.fixture
def resume_run(uninterrupted, image_directory, capsys):
    """Continue a copy of the run, as if it had been killed in its last epoch."""
    shutil.copytree(uninterrupted.path, "run")
    shutil.rmtree("run/checkpoints/8")
    Path("run/metrics.json").unlink()

    def run_with_flags(flags="", status=0):
        return run_command(
            capsys,
            "train",
            image_directory,
            *f"--out run --resume --no-report {flags}".split(),
            status=status,
        )

    return run_with_flags


def test_resume_needs_no_flags_and_ignores_new_rules_and_fields(uninterrupted, resume_run, monkeypatch):
    monkeypatch.setattr(presets.Preset, "build_recipe", None)
    monkeypatch.setattr(presets.Preset, "build_model", None)
    monkeypatch.setattr(flip_probe, "is_flip_invariant", None)
    manifest = json.loads(Path("run/run.json").read_text())
    del manifest["settings"]["mixup"], manifest["settings"]["augment"]["erasing"]
    del manifest["model"]["settings"]["stem_stride"]
    Path("run/run.json").write_text(json.dumps(manifest))
    assert "Resuming at step 6" in resume_run().err
    chex.assert_trees_all_equal(jaxcnn.load("run").variables, uninterrupted.variables)
    assert "already finished" in resume_run(FLAGS).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 5", "epochs: was 4, is now 5"),
        ("--preset best", "preset: was"),
        ("--widths 8", "model widths"),
        ("--model dense", "model type"),
        ("--no-mirror", "augment horizontal_flip: was true"),
        ("--no-augment", "augment: was"),
        ("--cutmix 1", "cutmix: was 0"),
        ("--size 12", "preprocessing shape"),
        ("--hold-out 0.2", "data train"),
    ],
)
def test_resume_rejects_a_conflicting_flag(resume_run, flags, message):
    assert message in resume_run(flags, status=1).err


@pytest.mark.parametrize(("name", "step"), [("unfinished", 6), ("fine-tuned", 8), ("preset", 8)])
def test_format_1_run_resumes_without_flags(name, step, capsys):
    shutil.copytree(RELEASED / name, "run")
    weights = ["--weights", RELEASED / "preset"] * (name == "fine-tuned")  # the saved path no longer exists
    directory = write_directory("stripes", 60, size=12)
    run_command(capsys, "train", directory, "--out", "run", "--resume", "--no-report", *weights)
    metrics = jaxcnn.load("run").metrics
    assert metrics["resumed_from_step"] == step
    assert metrics["validation_loss"] == pytest.approx(EXPECTED[name]["final_loss"], rel=1e-3)


def test_resume_reloads_the_starting_weights(uninterrupted, capsys):
    tuned = jaxcnn.fine_tune(
        write_directory("others", 30, seed=4), uninterrupted.path, out="run", report=False
    )
    assert "already finished" in run_command(capsys, "train", "others", "--out", "run", "--resume").err
    resumed = jaxcnn.fine_tune("others", out="run", resume=True, report=False)
    chex.assert_trees_all_equal(resumed.variables, tuned.variables)


def test_resume_requires_custom_code_again():
    fit(CustomModel(), optimizer=optax.sgd(0.1), out="run")
    with pytest.raises(InputError, match=r"custom `optimizer"):
        fit(CustomModel(), out="run", resume=True)
    with pytest.raises(InputError, match="your own module"):
        jaxcnn.train(create_dataset(), optimizer=optax.sgd(0.1), out="run", resume=True)


def test_recipe_argument_sets_every_field():
    recipe = jaxcnn.Recipe(epochs=2, optimizer="sgd")
    run = jaxcnn.fit(LINEAR, create_dataset(), recipe, out="run", report=False)
    chex.assert_trees_all_equal(run.variables, fit(optimizer="sgd").variables)
    with pytest.raises(InputError, match="optimizer: was"):
        jaxcnn.fit(LINEAR, create_dataset(), jaxcnn.Recipe(epochs=2), out="run", resume=True)
    with pytest.raises(TypeError, match="epoch"):
        fit(epoch=3)


def test_state_is_saved_by_key_path(uninterrupted):
    saved = Checkpoints(RunDirectory(uninterrupted.path)).read_latest().trees["training"]
    assert saved["state"]["step"] == 8
    chex.assert_trees_all_equal(saved["state"]["params"], uninterrupted.variables["params"])


def test_key_paths_restore_reordered_fields_and_name_missing_ones():
    first, second = np.zeros(2), np.ones(2)
    saved = key_paths.to_dicts(namedtuple("Old", "mu nu")(first, second))
    reordered = key_paths.from_dicts(namedtuple("New", "nu mu")(first, first), saved)
    chex.assert_trees_all_equal([reordered.mu, reordered.nu], [first, second])
    with pytest.raises(InputError, match="For trace the checkpoint has nothing"):
        key_paths.from_dicts({"trace": first}, saved)
