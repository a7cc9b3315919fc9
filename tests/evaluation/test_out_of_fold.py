"""Evaluation on out-of-fold predictions, which may cover only part of the training split."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxcnn
from jaxcnn import data
from jaxcnn.models import ConvNet, Dense
from tests.analysis.test_report import read_report
from tests.support import (
    create_random_weights,
    generate_color_stripes,
    write_directory,
)
from tests.synthetic_images import generate_examples

pytestmark = pytest.mark.slow


def test_evaluate_on_training_data_uses_out_of_fold_predictions(image_directory):
    directory = Path(shutil.copytree(image_directory, "copy"))
    run = jaxcnn.fine_tune(directory, create_random_weights(), folds=5, report=False)
    saved = run.held_out["out_of_fold"].scores
    for source in (directory, data.load(directory, preprocessing=run.preprocessing, hold_out=0.2)):
        scores = jaxcnn.evaluate(run, source)
        assert (scores.split, scores.overlap) == ("out-of-fold", 0)
        np.testing.assert_array_equal(scores.log_probabilities, saved.log_probabilities)
    assert run.metrics["folds"]["validation_accuracy"]["interval"] == saved.accuracy_interval
    assert saved.accuracy_interval[0] < saved.accuracy == 1

    (directory / "top/0.png").rename(directory / "middle/relabelled.png")
    Image.fromarray(generate_color_stripes(1, seed=7)[0][0]).save(added := directory / "top/added.png")
    scores = jaxcnn.evaluate(run, directory)
    assert (scores.split, scores.examples) == ("out-of-fold", 151)
    assert [Path(scores.names[row]).name for row in scores.mistakes()] == ["relabelled.png"]
    added_row = [Path(name).name for name in scores.names].index(added.name)
    expected = list(run.predict(added)[0].probabilities.values())
    assert np.exp(scores.log_probabilities[added_row]) == pytest.approx(expected, rel=1e-3)
    text = read_report(jaxcnn.write_report(run))[1]
    assert "accuracy on 151 out-of-fold images" in text
    assert "relabelled.png" in text
    new_directory = write_directory("new", 30, seed=9, size=32, generate=generate_color_stripes)
    assert jaxcnn.evaluate(run, new_directory).split == "whole set"


def test_out_of_fold_is_primary_without_folds_and_warns_of_few_groups(image_directory, capsys):
    for path in list(Path(shutil.copytree(image_directory, "scenes")).glob("*/*.png")):
        path.rename(path.with_name(f"scene{int(path.stem) % 6}_{path.name}"))
    weights = create_random_weights()
    run = jaxcnn.fine_tune(weights.load_data("scenes", group=r"(scene\d)", hold_out=0), weights)
    assert run.held_out["out_of_fold"].folds is None
    assert run.metrics["validation_loss"] == run.metrics["out_of_fold_loss"]

    capsys.readouterr()
    jaxcnn.show_result(run)
    output, page = capsys.readouterr().out, read_report(run.path / "report.html")[1]
    assert output.startswith("out-of-fold accuracy 100.00%")
    assert "accuracy on 150 out-of-fold images" in page
    for text in (output, page, jaxcnn.evaluate(run, "scenes").remarks[0]):
        assert "Too few independent groups to score: these 150 images form 6 groups." in text
    assert "interval 60.7% to 100.0%" in output


def load_examples(rows):
    images, labels, _ = generate_examples("plain", 120)
    return data.load({"train": (np.array(images)[rows], labels[rows])}, size=16, hold_out=0, quiet=True)


@pytest.fixture(scope="module")
def partial_runs(tmp_path_factory):
    """Linear probes on examples 0 to 89, whose backbones trained on 0 to 59, 0 to 59 and 30 to 89."""
    root, options = tmp_path_factory.mktemp("partial"), {"report": False, "verbose": False}
    model = ConvNet(2, dense=(Dense(48),))
    backbones = [
        jaxcnn.fit(model, load_examples(rows), epochs=1, seed=seed, out=root / f"backbone{seed}", **options)
        for seed, rows in enumerate([np.r_[:60], np.r_[:60], np.r_[30:90]])
    ]
    return [
        jaxcnn.fine_tune(load_examples(np.r_[:90]), backbone, out=root / f"probe{index}", **options)
        for index, backbone in enumerate(backbones)
    ]


def test_evaluate_excludes_training_images_without_out_of_fold_prediction(partial_runs, capsys):
    run = partial_runs[0]
    scores = jaxcnn.evaluate(run, load_examples(np.r_[:90]))
    assert (scores.split, scores.examples, scores.overlap) == ("out-of-fold", 30, 0)
    assert scores.accuracy == run.metrics["out_of_fold_accuracy"]
    assert "Only 30 of the 90 training images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (np.r_[:70], ("out-of-fold", 10)),
        (np.r_[:100], ("out-of-fold", 40)),
        (np.r_[70:120], ("whole set", 50)),
        (np.r_[:60], ("whole set", 60)),
    ],
    ids=["mostly_unscored", "with_added_images", "mostly_new", "only_unscored"],
)
def test_training_data_is_recognized_by_all_its_images(partial_runs, rows, expected):
    scores = jaxcnn.evaluate(partial_runs[0], load_examples(rows))
    assert (scores.split, scores.examples) == expected


@pytest.mark.parametrize("has_saved_predictions", [True, False])
def test_report_shows_only_scored_images(partial_runs, has_saved_predictions):
    run, dataset = jaxcnn.load(shutil.copytree(partial_runs[0].path, "run")), load_examples(np.r_[:90])
    scores = jaxcnn.evaluate(run, dataset)
    if not has_saved_predictions:
        Path("run/predictions.npz").unlink()
    expected = f"{run.metrics['out_of_fold_accuracy']:.2%} accuracy on 30 out-of-fold images"
    assert expected in read_report(jaxcnn.write_report(run))[1]

    path = jaxcnn.write_report(run, dataset, scores={} if has_saved_predictions else {"out_of_fold": scores})
    assert expected in read_report(path)[1]
    expected_names = [dataset.train.names[60 + row] for row in scores.mistakes()[:12]]
    assert re.findall(r'<small title="([^"]*)"', path.read_text("utf-8")) == expected_names != []


def test_compare_ranks_only_runs_that_scored_same_images(partial_runs):
    comparison = jaxcnn.compare(partial_runs)
    ranks = {row["run"]: row["rank"] for row in comparison.rows}
    assert [ranks[str(run.path)] is not None for run in partial_runs] == [True, True, False]
    assert "cover different parts of the training split" in comparison.caveats[-1]
