"""Each flag changes only its own setting."""

import re
from dataclasses import asdict

import pytest
import typer

from jaxcnn import cli
from jaxcnn.augment import Augment
from jaxcnn.config import Recipe, RunOptions, get_settings
from jaxcnn.training import api
from jaxcnn.transfer import flip_probe
from tests.cli.test_commands import run_command
from tests.support import ROOT, write_directory


class RecipeResolved(Exception):
    pass


@pytest.fixture
def resolve_recipe(capsys, monkeypatch):
    """A function that returns the recipe for a string of flags, on 48 training images."""

    def raise_recipe(job):
        raise RecipeResolved(asdict(job.recipe))

    monkeypatch.setattr(api, "run_job", raise_recipe)
    monkeypatch.setattr(flip_probe, "is_flip_invariant", lambda *_: True)
    directory = write_directory("images", 60)

    def resolve_flags(flags):
        with pytest.raises(RecipeResolved) as raised:
            run_command(capsys, "train", directory, *flags.split())
        return raised.value.args[0]

    return resolve_flags


def diff_settings(before, after):
    return {name: value for name, value in after.items() if value != before[name]}


def list_enabled(augment):
    return {name for name, value in augment.items() if value} - {"nearest"}


@pytest.mark.parametrize("flags", ["--no-mirror", "--no-augment", "--no-mirror --no-augment"])
def test_disabling_absent_augmentation_changes_nothing(resolve_recipe, flags):
    assert resolve_recipe(f"--model resnet18_cifar {flags}") == resolve_recipe("--model resnet18_cifar")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--augment", {"width_shift", "height_shift", "horizontal_flip"}),
        ("--augment --no-mirror", {"width_shift", "height_shift"}),
        ("--mirror", {"horizontal_flip"}),
    ],
)
@pytest.mark.parametrize("base", ["--model resnet18_cifar", "--preset quick --epochs 2 --views none"])
def test_augment_and_mirror_change_only_augmentation(resolve_recipe, base, flags, expected):
    changed = diff_settings(resolve_recipe(base), resolve_recipe(f"{base} {flags}"))
    assert (changed.keys(), list_enabled(changed["augment"])) == ({"augment"}, expected)


def test_learning_rate_scales_with_effective_batch_size(resolve_recipe):
    def get_rate(flags):
        return resolve_recipe(flags)["learning_rate"]

    assert (
        get_rate("--batch-size 4096")
        == get_rate("--batch-size 48")
        == get_rate("--batch-size 8 --accumulate 6")
    )
    assert get_rate("--batch-size 8") < get_rate("--batch-size 48")


@pytest.mark.parametrize("flag", ["--rotation 20", "--vertical-flip", "--saturation 0.3", "--erasing 0.2"])
def test_augmentation_flag_extends_preset_or_applies_alone(resolve_recipe, flag):
    name, before = flag.split()[0][2:].replace("-", "_"), resolve_recipe("--epochs 5")
    assert diff_settings(before["augment"], resolve_recipe(f"--epochs 5 {flag}")["augment"]).keys() == {name}
    assert list_enabled(resolve_recipe(f"--no-augment {flag}")["augment"]) == {name}


def test_docs_list_every_setting():
    text = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("training.md", "runs.md"))
    names = [name for config in (Recipe, RunOptions, Augment) for name in get_settings(config)]
    missing = [name for name in names if not re.search(f"`(--)?{name.replace('_', '[_-]')}[`= ]", text)]
    assert not missing


def test_every_option_has_help_without_python_parameter_names():
    for command in typer.main.get_command(cli.app).commands.values():
        for parameter in command.params:
            assert parameter.help, (command.name, parameter.name)
            assert "`" not in parameter.help
