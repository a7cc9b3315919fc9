"""`format-1/` holds runs as jaxcnn 0.1.0 saved them. Every later version must support them.

Never regenerate them. `expected.json` has that version's predictions, scores and final losses.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxcnn
from jaxcnn.errors import InputError
from jaxcnn.runs import RunDirectory
from jaxcnn.runs.checkpoints import Checkpoint, Checkpoints
from tests.support import MODEL, create_dataset, write_directory

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parent / "format-1"
PLAIN_RUN = RELEASED / "plain"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def fit_plain_run(**options):
    """The call that made the saved run."""
    recipe = {"epochs": 3, "batch_size": 16, "learning_rate": 0.02, "precision": "float32"}
    return jaxcnn.fit(
        MODEL, create_dataset().centered(), checkpoint_epochs=1, report=False, **recipe, **options
    )


def test_plain_run_loads_and_reproduces_its_scores():
    run = jaxcnn.load(PLAIN_RUN)
    assert (run.model, run.classes, len(run.history)) == (MODEL, ("0", "1", "2"), 3)
    assert len(run.read_digests("train")) == 50
    scores = jaxcnn.evaluate(run, create_dataset())
    assert scores.loss == pytest.approx(run.metrics["test_loss"], rel=1e-4)
    assert scores.accuracy == run.metrics["test_accuracy"]


def test_plain_run_resumes_to_the_recorded_loss():
    shutil.copytree(PLAIN_RUN, "run")
    shutil.rmtree("run/checkpoints/12")
    metrics = fit_plain_run(out="run", resume=True).metrics
    assert metrics["resumed_from_step"] == 8
    assert metrics["test_loss"] == pytest.approx(jaxcnn.load(PLAIN_RUN).metrics["test_loss"], rel=1e-3)


@pytest.fixture
def stripes():
    return write_directory("stripes", 60, size=12)


def resume_run(name, stripes):
    """The calls that made the other saved runs."""
    options = {"precision": "float32", "report": False, "out": "run", "resume": True}
    if name == "preset":
        small = jaxcnn.data.load(stripes, size=8)
        return jaxcnn.train(small, "quick", widths=(4, 4), epochs=4, seeds=2, batch_size=64, **options)
    if name == "fine-tuned":
        return jaxcnn.fine_tune(stripes, RELEASED / "preset", size=10, epochs=4, **options)
    recipe = {"optimizer": "rmsprop", "learning_rate": 0.01, "schedule": "cosine", "average_decay": 0.9}
    recipe |= {"keep_best": True, "augment": jaxcnn.Augment(width_shift=1, horizontal_flip=True)}
    return jaxcnn.fit(MODEL, jaxcnn.data.load(stripes), epochs=5, batch_size=16, **recipe, **options)


@pytest.mark.parametrize("name", EXPECTED)
def test_released_run_predicts_scores_and_exports_the_recorded_values(name, stripes):
    run, expected = jaxcnn.load(RELEASED / name), EXPECTED[name]
    (prediction,) = run.predict(stripes / "top/0.png")
    assert list(prediction.probabilities.values()) == pytest.approx(expected["probabilities"], abs=1e-5)
    scores = jaxcnn.evaluate(run, stripes)
    assert (scores.split, scores.loss) == ("validation", pytest.approx(expected["loss"], abs=1e-5))
    program, *_ = jaxcnn.export(run, "model.jax")
    exported = jax.export.deserialize(bytearray(program.read_bytes()))
    probabilities = exported.call(run.preprocessing.read(stripes / "top/0.png"))[0]
    assert probabilities.tolist() == pytest.approx(expected["probabilities"], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "last_checkpoint", "step"),
    [
        ("preset", "ensemble/seed-1/checkpoints/4", 4 + 2),
        ("fine-tuned", "checkpoints/8", 4),
        ("unfinished", None, 6),
    ],
)
def test_released_run_resumes_to_the_recorded_loss(name, last_checkpoint, step, stripes):
    run = shutil.copytree(RELEASED / name, Path("run"))
    if last_checkpoint:  # simulates a kill before that checkpoint
        shutil.rmtree(run / last_checkpoint)
        for metrics in list(run.rglob("metrics.json")):
            metrics.unlink()
    metrics = resume_run(name, stripes).metrics
    assert metrics["resumed_from_step"] == step
    assert metrics["validation_loss"] == pytest.approx(EXPECTED[name]["final_loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"jaxcnn_format": 99}, "Upgrade jaxcnn"),
        ({"model": {"type": "os.system", "settings": {}}}, "holds no code"),
        ({"unknown_field": 1}, "corrupt"),
    ],
)
def test_invalid_manifest_is_rejected(change, message):
    manifest = shutil.copytree(PLAIN_RUN, Path("run")) / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=message):
        jaxcnn.load("run")


def test_checksum_detects_one_flipped_bit():
    checkpoints, weights = Checkpoints(RunDirectory("run"), keep=2), np.random.default_rng(0).random(5000)
    for step in (1, 2):
        checkpoints.save(Checkpoint(step, {}, {"weights": {"w": weights}, "training": {"t": np.ones(1)}}))
    checkpoints.wait_until_finished()
    assert checkpoints.read_latest().step == 2
    largest = max(Path("run/checkpoints/2/weights").rglob("*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[20_000] ^= 1
    largest.write_bytes(content)
    assert checkpoints.read_latest().step == 1
