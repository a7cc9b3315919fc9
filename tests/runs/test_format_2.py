"""`format-2/` holds runs as jaxcnn 0.2 saved them. Every later version must support them.

Never regenerate them. `expected.json` has that version's predictions, scores and final losses.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest

import jaxcnn
from tests.runs.format_2_calls import RUN_NAMES, train, write_data

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parent / "format-2"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_released_run_predicts_scores_and_exports_the_recorded_values(run_name):
    run, expected, source = jaxcnn.load(RELEASED / run_name), EXPECTED[run_name], write_data(run_name)
    image_path = min(source.rglob("*.png"))
    probabilities = pytest.approx(expected["probabilities"], abs=1e-5)
    (prediction,) = run.predict(image_path)
    assert list(prediction.probabilities.values()) == probabilities
    assert (prediction.labels, prediction.unfamiliar) == (expected["labels"], expected["unfamiliar"])

    scores = jaxcnn.evaluate(run, source)
    if run_name == "linear-probe-folds":  # 0.2 scored the final model on its own training images
        assert scores.split == "out-of-fold"
        assert scores.loss == pytest.approx(expected["final_loss"], abs=1e-5)
        split = run.load_data(source).train
        scores = run.task.compute_scores(
            "whole set", run.classes, split.labels, run.log_probabilities(split.images)
        )
    assert scores.split == expected["split"]
    assert (scores.loss, scores.accuracy) == pytest.approx((expected["loss"], expected["accuracy"]), abs=1e-5)

    images = run.preprocessing.read(image_path)
    exported = jax.export.deserialize(bytearray(jaxcnn.export(run, "model.jax")[0].read_bytes()))
    assert exported.call(images)[0].tolist() == probabilities
    session = onnxruntime.InferenceSession(jaxcnn.export(run, "model.onnx")[0])
    rgb_images = np.broadcast_to(images, (*images.shape[:3], 3))
    assert session.run(None, {"images": rgb_images})[0][0].tolist() == probabilities


def test_released_linear_probe_keeps_its_threshold_and_folds():
    run = jaxcnn.load(RELEASED / "linear-probe-folds")
    (point,) = run.operating_points
    assert (point.label, point.goal, point.target) == ("top", "recall", 0.9)
    assert run.task.threshold == (run.classes.index("top"), point.threshold)
    assert np.bincount(run.held_out["out_of_fold"].folds).tolist() == [25, 25, 25]


@pytest.mark.parametrize(
    ("run_name", "deleted_checkpoint", "resumed_from_step"),
    [
        ("linear-probe-folds", None, 0),
        ("linear-probe-hold-out", None, 0),
        ("linear-probe-hold-out", "0", 0),
        ("multi-label", "9", 6),
        ("unfinished", None, 6),
    ],
)
def test_released_run_resumes_to_the_recorded_loss(run_name, deleted_checkpoint, resumed_from_step):
    directory = shutil.copytree(RELEASED / run_name, Path("run"))
    if deleted_checkpoint:
        shutil.rmtree(directory / "checkpoints" / deleted_checkpoint)
        (directory / "metrics.json").unlink()
    run = train(run_name, write_data(run_name), out=directory, resume=True)
    assert run.metrics["resumed_from_step"] == resumed_from_step
    assert run.metrics["validation_loss"] == pytest.approx(EXPECTED[run_name]["final_loss"], rel=1e-3)
    assert len(run.operating_points) == (run_name == "linear-probe-folds")


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_released_run_gets_a_report(run_name):
    run = jaxcnn.load(shutil.copytree(RELEASED / run_name, Path("run")))
    jaxcnn.write_report(run, run.restore_validation_split(run.load_data(write_data(run_name))))
    assert all(name in Path("run/report.html").read_text() for name in run.classes)
