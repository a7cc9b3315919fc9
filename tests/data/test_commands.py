"""`jaxcnn inspect`, `jaxcnn cache` and the data flags."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from jaxcnn import data, storage
from jaxcnn.cli.cache import cache
from jaxcnn.cli.data_flags import with_data_options
from jaxcnn.cli.inspect import inspect
from tests.data.samples import generate_noise, save_image, write_images


def invoke_command(command, *arguments, exit_code=0):
    app = typer.Typer()
    app.command()(command)
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stdout


@pytest.fixture
def _dataset_with_problems():
    write_images("set", {"train/[bold]$^$": 9, "train/b\x1b[2J": 1, "test/[bold]$^$": 1})
    shutil.copy("set/train/[bold]$^$/0.png", "set/train/b\x1b[2J/copy.png")
    shutil.copy("set/train/[bold]$^$/1.png", "set/test/[bold]$^$/leak.png")
    save_image("set/train/[bold]$^$/grey.png", generate_noise(4, 6))
    Path("set/test/[bold]$^$/zero.jpg").touch()


@pytest.mark.usefixtures("_dataset_with_problems")
def test_inspect_finds_every_problem():
    result = json.loads(invoke_command(inspect, "set", "--json"))
    assert result["classes"] == ["[bold]$^$", "b\x1b[2J"]
    assert result["splits"]["train"] == {"examples": 12, "counts": {"[bold]$^$": 10, "b\x1b[2J": 2}}
    assert (result["sizes"], result["modes"]) == ({"8 x 8": 13, "4 x 6": 1}, {"RGB": 13, "L": 1})
    cases = {problem["kind"]: problem["examples"] for problem in result["problems"]}
    assert set(cases) == {"unreadable", "overlap", "imbalance", "duplicates", "conflicting-labels"}
    assert [Path(name).name for name in cases["overlap"][0]] == ["1.png", "leak.png"]
    assert [Path(name).name for name in cases["duplicates"][0]] == ["0.png", "copy.png"]
    assert Path(result["sheet"]).exists()


@pytest.mark.usefixtures("_dataset_with_problems")
def test_inspect_escapes_markup_and_control_characters():
    text = invoke_command(inspect, "set", "--sheet", "sheet.png")
    assert all(part in text for part in ["[bold]$^$", "b\\x1b[2J", "5 problems", "zero.jpg", "5.0 to 1"])
    assert "\x1b" not in text
    assert Path("sheet.png").exists()


def test_inspect_reports_single_class_without_raising():
    write_images("set", {"only": 3})
    assert data.inspect("set").problems[0].kind == "one-class"


def test_contact_sheet_shows_decoded_pixels():
    images = np.zeros((2, 2, 2, 3), np.uint8)
    images[0, 0], images[1, :, 0] = (255, 0, 0), (0, 0, 255)  # a red top row, a blue left column
    sheet = np.asarray(data.contact_sheet(data.load((images, [0, 1]), quiet=True)))
    for color, box in [((255, 0, 0), (96, 48)), ((0, 0, 255), (48, 96))]:
        left, top, right, bottom = Image.fromarray((sheet == color).all(axis=2)).getbbox()
        assert (right - left, bottom - top) == box


def test_cache_command_lists_and_clears_entries():
    write_images("set", {"a": 3, "b": 3})
    data.load("set")
    listing = invoke_command(cache)
    assert str(storage.get_cache_directory()) in listing
    assert "8 x 8 x 3" in " ".join(listing.split())
    assert "0 bytes of" in invoke_command(cache, "--clear")
    assert data.cache_entries.list_entries() == []


def test_command_receives_only_passed_flags():
    received = []

    @with_data_options
    def command(source: str, data_options: dict):
        received.append(data_options)

    invoke_command(command, "x")
    invoke_command(
        command, *["x", "--size", "48x64", "--row-major", "--hold-out", "0", "--intensity", "0", "16"]
    )
    invoke_command(command, "x", "--split", "a", "--group", "", "--resize", "pad")
    invoke_command(command, "x", "--size", "big", exit_code=2)
    assert received == [
        {},
        {"size": (48, 64), "column_major": False, "hold_out": 0, "intensity": (0, 16)},
        {"split": ["a"], "group": "", "resize": "pad"},
    ]


def test_options_serialize_numpy_values_and_paths():
    options = data.Options(size=np.array([4, 6]), seed=np.int64(3), exclude=("a", "b"), labels=Path("t.csv"))
    expected = {"size": [4, 6], "seed": 3, "labels": str(Path("t.csv").resolve()), "exclude": ["a", "b"]}
    assert json.loads(json.dumps(options.to_json())) == expected
    assert options.height_width == (4, 6)
