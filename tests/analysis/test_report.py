import dataclasses
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import jaxcnn
from jaxcnn import data, terminal
from jaxcnn.analysis.report import write_report
from jaxcnn.data.images import LazyImages
from jaxcnn.errors import InputError
from jaxcnn.evaluation.run_data import load_run_data
from jaxcnn.tasks import SingleLabelScores
from tests import support
from tests.analysis import networks

pytestmark = pytest.mark.slow

SECTIONS = [
    "learning",
    "confusion",
    "mistakes",
    "thresholds",
    "calibration",
    "samples",
    "features",
    "architecture",
    "recipe",
]

# The report's content security policy blocks scripts, so an enclosing page measures it.
FRAMES_HTML = """<iframe src="ours/report.html" width="360"></iframe>
<iframe src="ours/report.html" width="1200"></iframe>
<iframe src="ours/report.html" width="1100"></iframe>
<script>onload = () => document.body.textContent = JSON.stringify(Array.from(window).map(({document}) => ({
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  clipped: (table => table.scrollWidth - table.clientWidth)(document.querySelector(".layers").parentNode),
  images: [...document.images].map(image => image.naturalWidth && image.width),
  classes: [...document.querySelectorAll(".matrix tbody th")].map(cell => cell.textContent),
})))</script>"""


def read_report(path):
    """Return the section IDs and the visible text."""
    page = path.read_text(encoding="utf-8")
    text = html.unescape(" ".join(re.sub(r"<[^>]*>", " ", page).split()))
    return re.findall(r'<section id="(\w+)"', page), text


def test_report_has_all_sections_and_correct_metrics(run, special_character_dataset):
    path, scores = (
        write_report(run, special_character_dataset),
        jaxcnn.evaluate(run, special_character_dataset),
    )
    sections, text = read_report(path)
    assert sections == SECTIONS
    assert f"{run.metrics['test_accuracy']:.2%} accuracy on 30 test images" in text
    assert "interval {:.1%} to {:.1%}".format(*scores.interval()) in text
    assert all(special_character_dataset.test.names[row] in text for row in scores.mistakes()[:12])
    assert "three random augmentations" in text
    assert f"jax {run.manifest.environment['versions']['jax']}" in text
    assert not re.search(r'(src|href)="(?!data:)|url\(|\x1b|<b>\$', path.read_text(encoding="utf-8"))

    before = path.read_bytes()
    assert write_report(run).read_bytes() == before, (
        "a page without the images must not replace one with them"
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_layout_fits_phone_and_desktop_widths(run, special_character_dataset, monkeypatch):
    resnet_summary = jaxcnn.summarize(jaxcnn.models.create("resnet50"))  # long names and large counts
    monkeypatch.setattr("jaxcnn.analysis.report.page.summarize", lambda _: resnet_summary)
    write_report(run, special_character_dataset)
    Path("frames.html").write_text(FRAMES_HTML)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += (
        " --disable-component-update --disable-sync --allow-file-access-from-files --user-data-dir=profile"
    )
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = ["chromium", *flags.split(), "--dump-dom", Path("frames.html").resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=120).stdout
    phone, desktop, laptop = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert (desktop["clipped"], laptop["clipped"]) == (0, 0)
    for measurement in (phone, desktop, laptop):
        assert measurement["overflow"] == 0
        assert min(measurement["images"]) >= 30
        assert measurement["classes"] == 2 * [
            terminal.escape_control_characters(name) for name in run.classes
        ]


def test_report_without_data_lists_missing_sections(run):
    sections, text = read_report(write_report(run))
    assert sections == [name for name in SECTIONS if name not in ("mistakes", "samples")]
    assert f"{run.metrics['test_accuracy']:.2%} accuracy on 30 test images" in text
    assert "to jaxcnn report. The run was trained on arrays in memory." in text

    Path(run.path, "predictions.npz").unlink()
    sections, text = read_report(write_report(run))
    assert sections == ["learning", "features", "architecture", "recipe"]
    assert f"{run.metrics['test_accuracy']:.2%} accuracy on 30 test images" in text


def test_training_metrics_are_labeled_as_training(run, special_character_dataset):
    text = read_report(
        write_report(
            run, dataclasses.replace(special_character_dataset, validation=None, test=None), scores={}
        )
    )[1]
    assert f"accuracy on {len(special_character_dataset.train)} training images" in text
    assert "no validation or test split" in text


def test_changed_or_leaking_test_split_is_reported(run, special_character_dataset):
    text = read_report(
        write_report(
            run,
            dataclasses.replace(
                special_character_dataset, test=special_character_dataset.train.take(slice(5))
            ),
        )
    )[1]
    assert "not the test split that the run was started with" in text
    assert text.index("trained on 5 of these 5 images or near-duplicates") < text.index("validation images")


def test_dataset_with_other_classes_is_rejected(run):
    with pytest.raises(InputError, match="other classes"):
        write_report(run, support.create_dataset())


def test_added_images_do_not_change_validation_split(runs):
    run = jaxcnn.load("theirs", networks.create_sequential())
    for image in support.write_directory("more", 30, seed=1).glob("*/*"):
        image.rename(Path("photos", image.parent.name, f"new{image.name}"))
    dataset = load_run_data(run, "photos")
    assert sorted(dataset.validation.digests) == sorted(run.read_digests("validation"))
    assert len(dataset.train) + len(dataset.validation) == 75


def test_report_of_100_classes_and_large_images_is_under_3_mb(run):
    """Noise compresses worst, and random predictions fill the confusion matrix."""
    rng, shape = np.random.default_rng(0), (300, 300, 3)
    images = rng.integers(0, 256, (100, *shape), np.uint8)
    dataset = data.load({"train": (images, np.arange(100))}, size=300, hold_out=0, quiet=True)
    rows = np.arange(10_000) % 100
    test = data.Split(
        LazyImages(images, rows), rows, ["noise"] * len(rows), None, dataset.train.digests[rows]
    )
    random_scores = SingleLabelScores(
        "test", dataset.classes, rows, np.log(rng.dirichlet(np.ones(100), len(rows)))
    )
    large_run = networks.create_run(networks.ResNet(100, depth=1), shape, dataset.classes)
    manifest = dataclasses.replace(
        run.manifest, classes=large_run.manifest.classes, preprocessing=large_run.manifest.preprocessing
    )
    large_run = dataclasses.replace(large_run, directory=run.directory, manifest=manifest)
    path = write_report(large_run, dataclasses.replace(dataset, test=test), scores={"test": random_scores})
    assert read_report(path)[0] == SECTIONS
    assert len(path.read_bytes()) < 3e6


def test_multi_label_table_is_sorted_by_average_precision():
    images, labels = support.generate_stripes(60)
    multi_hot = np.uint8(np.c_[labels == 0, np.arange(60) % 2, labels > 0])
    dataset = data.load({"train": (images, multi_hot)}, multi_label=True, hold_out=0.4, quiet=True)
    run = jaxcnn.fit(support.LINEAR, dataset, epochs=3, learning_rate=0.02, report=False, verbose=False)
    scores = run.held_out["validation"].scores
    columns = scores.average_precision, scores.precision, scores.recall, scores.f1, scores.specificity
    rows = [
        " ".join([name, *(f"{value:.3f}" for value in values), str(count)])
        for name, *values, count in zip(run.classes, *columns, scores.thresholds, scores.support, strict=True)
    ]
    text = read_report(write_report(run))[1]
    assert " ".join(rows[index] for index in np.argsort(scores.average_precision, kind="stable")) in text
    assert "The thresholds were tuned on the validation split" in text
