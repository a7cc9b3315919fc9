import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxcnn
from tests.cli.test_commands import run_command
from tests.support import create_random_weights, generate_color_stripes, generate_outlier, write_directory
from tests.synthetic_images import generate_natural_image, recompress_image

NAMES = "<b>top", "middle", "=1+1"


@pytest.fixture(autouse=True)
def _use_random_weights(monkeypatch):
    monkeypatch.setattr("jaxcnn.auditing.detection.pretrained", lambda _: create_random_weights())


@pytest.fixture
def image_directory():
    directory = write_directory("images", 120, names=NAMES, size=32, generate=generate_color_stripes)
    (directory / "=1+1/2.png").rename(directory / "middle/2.png")
    (directory / "<b>top/3.png").rename(directory / "middle/3.png")
    shutil.copy(directory / "middle/4.png", directory / "middle/copy.png")
    Image.fromarray(generate_outlier()).save(directory / "middle/odd.png")
    return directory


def read_images(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.png")}


def test_audit_finds_label_errors_duplicates_and_outliers(image_directory, capsys):
    before = read_images(image_directory)
    result = json.loads(
        run_command(capsys, "audit", image_directory, "--json", "--out", image_directory / "audit.html").out
    )
    issues = {(Path(x["file"]).name, x["label"], x["suggested"]) for x in result["label_issues"]}
    assert {x for x in issues if x[0] != "odd.png"} == {
        ("2.png", "middle", "=1+1"),
        ("3.png", "middle", "<b>top"),
    }
    assert Path(result["outliers"][0]["file"]).name == "odd.png"
    assert any(
        {"4.png", "copy.png"} <= {Path(x["file"]).name for x in group} for group in result["near_duplicates"]
    )
    assert read_images(image_directory) == before

    page, table = (
        (image_directory / "audit.html").read_text("utf-8"),
        (image_directory / "audit.csv").read_text("utf-8"),
    )
    assert ("model-labelled" in page, "&lt;b&gt;top" in page, "<b>top" in page) == (True, True, False)
    row = next(row for row in csv.DictReader(table.splitlines()) if row["file"].endswith("/2.png"))
    assert (row["suggested"], row["suggestion_is"]) == ("'=1+1", "model-labelled")
    assert (
        json.loads(
            run_command(
                capsys, "audit", image_directory, "--json", "--out", image_directory / "audit.html"
            ).out
        )
        == result
    )


@pytest.mark.parametrize("name", ["audit.html", "audit.csv"])
def test_unrelated_file_is_not_overwritten(image_directory, capsys, name):
    Path(name).write_text("mine")
    assert "Choose another --out" in run_command(capsys, "audit", image_directory, status=1).err
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "original", "replacement"),
    [("audit.csv", b",middle,", b",top,"), ("audit.html", b"</h1>", b"</h1><p>Reviewed.</p>")],
)
def test_edited_output_is_not_overwritten(image_directory, capsys, name, original, replacement):
    run_command(capsys, "audit", image_directory)
    path = Path(name)
    path.write_bytes(path.read_bytes().replace(original, replacement))
    expected = {file: file.read_bytes() for file in Path().glob("audit.*")}
    assert f"{name} has been edited" in run_command(capsys, "audit", image_directory, status=1).err
    assert {file: file.read_bytes() for file in expected} == expected


def test_recompressed_duplicate_does_not_hide_label_error():
    rng, labels = np.random.default_rng(0), np.arange(60) % 2
    tints = np.array([[1, 0.85, 0.7], [0.7, 0.85, 1]])
    images = [
        np.uint8(generate_natural_image(seed, (32, 32)) * tints[label]) for seed, label in enumerate(labels)
    ]
    wrong_rows = rng.choice(60, 6, replace=False)
    labels[wrong_rows] ^= 1
    copies = [np.asarray(recompress_image(Image.fromarray(images[row]), 95)) for row in wrong_rows]
    result = jaxcnn.audit((np.array(images + copies), np.r_[labels, labels[wrong_rows]]), quiet=True)
    assert {issue.example.row for issue in result.label_issues} >= {*wrong_rows, *range(60, 66)}


def test_test_split_is_audited_but_not_fitted():
    train, (images, labels) = generate_color_stripes(45), generate_color_stripes(150, 1)
    result = jaxcnn.audit({"train": train, "test": (images, (labels + 1) % 3)}, quiet=True)
    assert [issue.example.split for issue in result.label_issues] == ["test"] * 150


def test_missing_label_is_found_in_multi_label_data():
    images, labels = generate_color_stripes(90)
    multi_hot = np.c_[np.eye(3, dtype=int)[labels], labels > 0]
    multi_hot[7, 3] = 0
    first = jaxcnn.audit((images, multi_hot), quiet=True).label_issues[0]
    assert (first.example.row, first.example.label, first.suggested) == (7, "1", "1|3")
