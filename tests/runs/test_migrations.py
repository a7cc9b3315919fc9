"""Runs in formats 1 and 2 are read in the current format, and their files stay unchanged."""

import json
import shutil
from pathlib import Path

import pytest
from scipy import stats

import jaxcnn
from jaxcnn.runs import Manifest, RunDirectory

FIXTURES = Path(__file__).parent


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_format_1_metrics_gain_an_accuracy_interval():
    run = jaxcnn.load(FIXTURES / "format-1/plain")
    example_count = run.manifest.splits["test"]["examples"]
    correct_count = round(run.metrics["test_accuracy"] * example_count)
    expected = stats.binomtest(correct_count, example_count).proportion_ci(method="wilson")
    assert run.metrics["test_accuracy_interval"] == pytest.approx(list(expected))


def test_format_2_intervals_and_remarks_are_recomputed_without_changing_files():
    directory = shutil.copytree(FIXTURES / "format-2/linear-probe-folds", Path("run"))
    saved = json.loads((directory / "metrics.json").read_text())
    for split in ("out_of_fold", "validation"):
        saved |= {f"{split}_accuracy_interval": [0.5, 0.5], f"{split}_remarks": ["outdated"]}
    (directory / "metrics.json").write_text(json.dumps(saved))
    files = read_files(directory)

    run = jaxcnn.load(directory)
    scores = run.held_out["out_of_fold"].scores.with_task(run.manifest.build_task(saved))
    for split in ("out_of_fold", "validation"):
        saved |= {f"{split}_accuracy_interval": scores.accuracy_interval, f"{split}_remarks": scores.remarks}
    assert run.metrics == saved
    assert read_files(directory) == files


@pytest.mark.parametrize(
    ("fixture", "task"),
    [
        ("format-1/plain", "single_label"),
        ("format-2/unfinished", "single_label"),
        ("format-2/multi-label", "multi_label"),
    ],
)
def test_migrated_manifest_is_written_in_format_3(fixture, task):
    manifest = Manifest.read(RunDirectory(FIXTURES / fixture))
    manifest.write(RunDirectory("run"))
    saved = json.loads(Path("run/run.json").read_text())
    assert (saved["jaxcnn_format"], saved["task"], saved["multi_label"]) == (3, task, task == "multi_label")
    assert Manifest.read(RunDirectory("run")) == manifest
