"""Out-of-distribution flags and CSV tables, from the predict and evaluate commands."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jaxcnn
from jaxcnn import data
from jaxcnn.errors import InputError
from tests.cli.test_commands import run_command
from tests.support import (
    create_random_weights,
    generate_color_stripes,
    generate_outlier,
    write_directory,
)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_directory(
        tmp_path_factory.mktemp("image_directory"), 150, size=32, generate=generate_color_stripes
    )


@pytest.fixture(scope="module")
def probe_run(image_directory, tmp_path_factory):
    return jaxcnn.fine_tune(
        image_directory, create_random_weights(), out=tmp_path_factory.mktemp("probe_run"), report=False
    )


def parse_csv(output):
    return list(csv.DictReader(io.StringIO(output.out)))


def test_out_of_distribution_flag_is_in_every_format_and_optional(probe_run, capsys):
    Image.fromarray(generate_outlier()).save("outlier.png")
    in_distribution = write_directory("new", 60, seed=9, size=32, generate=generate_color_stripes)
    predictions = json.loads(
        run_command(capsys, "predict", probe_run.path, "outlier.png", in_distribution, "--json").out
    )
    assert predictions[0]["unfamiliar"] is True
    assert sum(prediction["unfamiliar"] for prediction in predictions[1:]) <= 3
    assert "unfamiliar" in run_command(capsys, "predict", probe_run.path, "outlier.png").out
    assert (
        parse_csv(run_command(capsys, "predict", probe_run.path, "outlier.png", "--csv"))[0]["unfamiliar"]
        == "true"
    )
    Path(shutil.copytree(probe_run.path, "older"), "familiarity.npz").unlink()
    assert jaxcnn.load("older").predict("outlier.png")[0].unfamiliar is None


def test_evaluate_csv_has_one_row_per_image_and_is_not_loaded_as_labels(probe_run, image_directory, capsys):
    directory = Path(shutil.copytree(image_directory, "copy"))
    output = run_command(capsys, "evaluate", probe_run.path, directory, "--csv")
    table = parse_csv(output)
    saved = next(iter(probe_run.held_out.values())).scores
    for row, log_probabilities in zip(table, saved.log_probabilities, strict=True):
        assert row["label"] == row["predicted"] == Path(row["file"]).parent.name
        assert (row["correct"], row["trained_on"]) == ("true", "false")
        assert float(row["probability_top"]) == pytest.approx(np.exp(log_probabilities[-1]), rel=1e-3)
    (directory / "labels.csv").write_text(output.out)
    assert len(data.load(directory, hold_out=0, quiet=True).train) == 150


@pytest.mark.parametrize(
    "table",
    [
        "id;picture;note\n7;4.png;x\n8;top/0.png;y\n9;4.png;z",
        "middle/4.png\n0.png\n4.png",
        "image_id\n4\n0\n4",
    ],
)
def test_predict_preserves_table_rows_with_column_per_class(probe_run, image_directory, capsys, table):
    (table_path := Path(shutil.copytree(image_directory, "copy"), "files.csv")).write_text(table)
    rows = parse_csv(run_command(capsys, "predict", probe_run.path, table_path, "--csv", "--all-classes"))
    assert [row["file"] for row in rows] == ["copy/middle/4.png", "copy/top/0.png", "copy/middle/4.png"]
    assert list(rows[0]) == [
        "file",
        "label",
        "probability",
        *(f"probability_{x}" for x in probe_run.classes),
        "unfamiliar",
    ]
    assert rows[1]["probability"] == rows[1]["probability_top"]


def test_table_with_missing_file_or_no_file_column_is_rejected(probe_run):
    for text, message in [
        ("file\nmissing.png", r"line 2: there is no file .*missing\.png"),
        ("a,b\n1,2", "No column"),
    ]:
        Path("files.csv").write_text(text)
        with pytest.raises(InputError, match=message):
            probe_run.predict("files.csv")
