"""Operating points, and their effect on predictions, exports and the report."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import jaxcnn
from jaxcnn import data
from jaxcnn.errors import InputError
from tests.analysis.test_report import read_report
from tests.cli.test_commands import run_command
from tests.evaluation.noisy_stripes import SPLITS, fit_linear_model
from tests.support import (
    create_random_weights,
)


@pytest.mark.parametrize(("goal", "target"), [("recall", 0.95), ("precision", 0.65)])
def test_predict_matches_operating_point_on_validation(run, capsys, goal, target):
    point = json.loads(run_command(capsys, "threshold", "run", "1", f"--{goal}", target, "--json").out)
    images, labels = SPLITS["validation"]
    predictions = np.array([int(prediction.label) for prediction in jaxcnn.load("run").predict(images)])
    assert (point["split"], point[goal] >= target) == ("validation", True)
    assert point["recall"] == metrics.recall_score(labels == 1, predictions == 1)
    assert point["precision"] == metrics.precision_score(labels == 1, predictions == 1)
    assert (
        point["accuracy"] == metrics.accuracy_score(labels, predictions) != run.metrics["validation_accuracy"]
    )
    description = json.loads(jaxcnn.export(jaxcnn.load("run"), "model.jax")[1].read_text())
    assert description["thresholds"] == [None, point["threshold"], None]

    run_command(capsys, "threshold", "run", "1", "--clear")
    assert jaxcnn.load("run").predict(images) == run.predict(images)


def test_threshold_maximizes_recall_at_equal_precision(image_directory):
    run = jaxcnn.fine_tune(image_directory, create_random_weights(), report=False)
    (point,) = jaxcnn.set_threshold(run, "top", recall=0.5).operating_points
    assert (point.recall, point.precision) == (1, 1)


def test_threshold_is_never_selected_on_test_split():
    with pytest.raises(InputError, match="never on the test split"):
        jaxcnn.set_threshold(
            fit_linear_model({"train": SPLITS["train"], "test": SPLITS["test"]}), "1", recall=0.9
        )


def test_threshold_from_data_matches_threshold_from_saved_predictions(run):
    expected = jaxcnn.set_threshold(run, "2", recall=0.9).operating_points[0].threshold
    Path("run/predictions.npz").unlink()
    reselected = jaxcnn.set_threshold(run, "2", recall=0.9, data=SPLITS)
    assert reselected.operating_points[0].threshold == pytest.approx(expected, rel=1e-4)


def test_invalid_targets_leave_run_unchanged(run):
    for label, targets, message in [
        ("cat", {"recall": 0.9}, "It has 0, 1, 2"),
        ("1", {"recall": 95}, "such as 0.95"),
        ("1", {"recall": 1}, "below 1"),
        ("1", {"recall": 0.99}, "needs at least 99 independent images"),
        ("1", {"recall": 0.9, "precision": 0.9}, "exactly one"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxcnn.set_threshold(run, label, **targets)
    assert not run.operating_points


def test_evaluate_and_report_apply_threshold(run, capsys):
    report_path = jaxcnn.write_report(run, data.load(SPLITS, quiet=True))
    run = jaxcnn.set_threshold(run, "1", recall=0.95)
    scores = jaxcnn.evaluate(run, SPLITS)
    scores.show()
    (point,) = scores.to_json()["operating_points"]
    assert point["recall"] == metrics.recall_score(scores.labels == 1, scores.predictions == 1)
    assert scores.accuracy != run.metrics["test_accuracy"]
    for text in (capsys.readouterr().out, read_report(report_path)[1]):
        assert f"At its threshold of {run.operating_points[0].threshold:.4g}, 1 has recall" in text
        for name in ("recall", "precision"):
            low, high = point[f"{name}_interval"]
            assert f"{name} {point[name]:.1%} (95% interval {low:.1%} to {high:.1%})" in text
        assert f"{scores.accuracy:.2%}" in text
        assert "majority-class baseline." not in text

    jaxcnn.clear_threshold(run, "1", data=SPLITS)
    sections, text = read_report(report_path)
    assert "mistakes" in sections
    assert "At its threshold" not in text
    assert f"{run.metrics['test_accuracy']:.2%} accuracy" in text
