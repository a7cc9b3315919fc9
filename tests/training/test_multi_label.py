"""Multi-label classification, from a table of tags to an exported file."""

import csv
import io
import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from sklearn import metrics

import jaxcnn
from jaxcnn import cli, data
from jaxcnn.analysis import figures
from jaxcnn.errors import InputError
from tests.cli.test_commands import run_command
from tests.data.samples import save_image
from tests.support import MODEL, create_dataset
from tests.training.helpers import fit

pytestmark = pytest.mark.slow

NAMES = np.array(["<i>low", "=middle", "top"])


def generate_bands(count, seed=0, noise=156):
    """Each of three bands is bright with its own independent probability."""
    random = np.random.default_rng(seed)
    multi_hot = random.random((count, 3)) < [0.5, 0.3, 0.2]
    bright = multi_hot[:, np.arange(8) * 3 // 8, None] * (256 - noise)
    return np.uint8(random.integers(0, noise, (count, 8, 8)) + bright), multi_hot


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, lines = tmp_path_factory.mktemp("tagged"), ["file,tags,split"]
    for index, (image, multi_hot) in enumerate(zip(*generate_bands(240, noise=215), strict=True)):
        save_image(directory / f"{index:03}.png", image)
        lines.append(f"{index:03}.png,{' '.join(NAMES[multi_hot])},{'train' if index < 200 else 'test'}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory


@pytest.fixture(scope="module")
def run(directory, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    flags = "--model dense --epochs 12 --keep-best --class-weights --mixup 0.2"
    cli.app(["train", str(directory), "--out", str(out), *flags.split()], standalone_mode=False)
    return jaxcnn.load(out)


def test_recorded_metrics_match_scikit_learn(run, directory, capsys):
    rows = json.loads(run_command(capsys, "predict", run.path, directory, "--json").out)[200:]
    targets = generate_bands(240, noise=215)[1][200:]
    probabilities = [[row["probabilities"][name] for name in NAMES] for row in rows]
    predicted = [[name in row["labels"] for name in NAMES] for row in rows]
    precision = metrics.average_precision_score(targets, probabilities)
    assert run.metrics["test_mean_average_precision"] == pytest.approx(precision)
    assert run.metrics["test_f1"] == pytest.approx(metrics.f1_score(targets, predicted, average="macro"))
    assert 0.6 < precision < 1
    assert [row["label"] for row in rows] == [next(iter(row["labels"]), None) for row in rows]

    scores = json.loads(run_command(capsys, "evaluate", run.path, directory, "--json").out)
    assert (scores["macro_f1"], scores["thresholds"]) == (run.metrics["test_f1"], run.metrics["thresholds"])
    assert "mean average precision" in run_command(capsys, "evaluate", run.path, directory).out


def test_thresholds_and_best_epoch_use_only_the_validation_split(run, directory):
    validation = data.load(directory, quiet=True).validation
    scores = run.task.compute_scores(
        "", run.classes, validation.labels, run.log_probabilities(validation.images)
    )
    assert run.task.tune_thresholds(scores).thresholds == pytest.approx(run.task.thresholds, abs=1e-5)
    assert set(run.task.thresholds) != {0.5}
    best = max(row["validation_mean_average_precision"] for row in run.history)
    assert run.metrics["validation_mean_average_precision"] == pytest.approx(best)


def test_predictions_have_every_label_and_are_not_read_back_as_labels(run, directory, capsys):
    predictions = run.predict(directory)
    text = run_command(capsys, "predict", run.path, directory, "--csv").out
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["labels"].removeprefix("'") for row in rows] == [
        "|".join(prediction.labels) for prediction in predictions
    ]
    assert float(rows[0]["probability_top"]) == pytest.approx(predictions[0].probabilities["top"], rel=1e-5)
    (directory / "predicted.csv").write_text(text)
    assert data.load(directory, quiet=True).classes == run.classes

    two_labels, no_labels = (
        next(prediction for prediction in predictions if len(prediction.labels) == count) for count in (2, 0)
    )
    lines = run_command(
        capsys, "predict", run.path, two_labels.file, no_labels.file, "--explain"
    ).out.splitlines()
    assert [lines[1].split()[1], lines[2].split()[0], lines[3].split()[1]] == [*two_labels.labels, "-"]
    assert len(list(Path("explanations").iterdir())) == 2


def test_export_predicts_the_same_labels(run):
    program, description, _ = jaxcnn.export(run, "model.jax")
    metadata, images = json.loads(description.read_text()), generate_bands(20, seed=5)[0]
    probabilities = jax.export.deserialize(bytearray(program.read_bytes())).call(images[..., None])
    labels = [
        set(np.compress(row, metadata["classes"]))
        for row in probabilities >= np.array(metadata["thresholds"])
    ]
    assert labels == [set(prediction.labels) for prediction in run.predict(images)]


def test_report_with_and_without_images(run, directory):
    primary_score = f"{run.metrics['test_mean_average_precision']:.2%}"
    for page in (
        Path(run.path, "report.html").read_text("utf-8"),
        Path(jaxcnn.write_report(run)).read_text("utf-8"),
    ):
        assert all(text in page for text in (primary_score, "Each label, the weakest first", "&lt;i&gt;low"))
        assert "<i>low" not in page
    with pytest.raises(InputError, match="precision_recall"):
        figures.confusion(jaxcnn.evaluate(run, directory))
    in_memory = fit(splits=data.load(generate_bands(40), quiet=True))
    assert "mean average precision on" in Path(jaxcnn.write_report(in_memory)).read_text("utf-8")


def test_compare_uses_mean_average_precision_and_rejects_mixed_tasks(run, capsys):
    rows = json.loads(run_command(capsys, "compare", run.path, "--json").out)
    assert rows[0]["validation_mean_average_precision"] == run.metrics["validation_mean_average_precision"]
    with pytest.raises(InputError, match="each kind on its own"):
        jaxcnn.compare([run, fit()])


def test_seeds_with_a_custom_loss_resume():
    def compute_loss(logits, labels):
        return optax.sigmoid_focal_loss(logits, labels).sum(-1)

    options = {
        "splits": data.load(generate_bands(400, noise=60), quiet=True),
        "seeds": 2,
        "loss": compute_loss,
        "out": "run",
    }
    run = fit(epochs=30, learning_rate=0.03, **options)
    assert run.metrics["seeds"]["validation_mean_average_precision"]["mean"] > 0.95
    assert jaxcnn.load("run").task == run.task == fit(epochs=30, resume=True, **options).task


def test_linear_probe_on_a_single_label_run():
    base_run = fit(MODEL, create_dataset(), epochs=8, learning_rate=0.02)
    images, multi_hot = generate_bands(120, noise=60)
    multi_hot[:, 2] = False
    probe = jaxcnn.fine_tune((images, multi_hot), base_run, report=False)
    assert probe.metrics["validation_mean_average_precision"] > 0.9
    assert not any("2" in prediction.labels for prediction in probe.predict(images))
