"""Ranking of runs, and the significance of their gaps."""

import numpy as np

import jaxcnn
from tests.cli.test_commands import run_command
from tests.evaluation.noisy_stripes import SPLITS, fit_linear_model, generate_noisy_stripes


def test_gap_significance_with_and_without_saved_predictions(run, capsys):
    runs = [run, fit_linear_model(seed=1), fit_linear_model(epochs=1, learning_rate=1e-6)]
    paired = jaxcnn.compare(runs).rows
    assert [row["beyond_noise"] for row in paired] == [None, False, True]
    assert (
        "not significant" in run_command(capsys, "compare", *(compared_run.path for compared_run in runs)).out
    )
    for compared_run in runs:
        (compared_run.path / "predictions.npz").unlink()
    unpaired = jaxcnn.compare(runs).rows
    assert [row["beyond_noise"] for row in unpaired] == [None, False, True]
    assert np.ptp(paired[1]["gap_interval"]) < np.ptp(unpaired[1]["gap_interval"])


def test_runs_with_different_classes_splits_or_labels_are_not_ranked(run, capsys):
    images, labels = SPLITS["validation"]
    untrained = {"epochs": 1, "learning_rate": 1e-6}
    others = [
        (
            fit_linear_model(SPLITS | {"validation": generate_noisy_stripes(120, 5)}, **untrained),
            "validation splits differ",
        ),
        (
            fit_linear_model(SPLITS | {"validation": (images, labels[::-1])}, **untrained),
            "validation splits differ",
        ),
        (
            fit_linear_model({name: (x, y + 1) for name, (x, y) in SPLITS.items()}, **untrained),
            "classes differ",
        ),
    ]
    for other, reason in others:
        comparison = jaxcnn.compare([run, other])
        assert {row[key] for row in comparison.rows for key in ("rank", "gap", "beyond_noise")} == {None}
        assert reason in comparison.caveats[-1]
    assert "leads" not in run_command(capsys, "compare", run.path, other.path).out
