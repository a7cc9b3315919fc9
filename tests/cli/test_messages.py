import json

import pytest

from jaxcnn import cli
from jaxcnn.cli.messages import replace_parameters_with_flags
from tests.cli.test_commands import run_command
from tests.support import write_directory


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Lower `batch_size`, to `batch_size=8`.", "Lower --batch-size, to --batch-size 8."),
        ("`pretrained=False` or `resume=True`", "--no-pretrained or --resume"),
        ("`column_major=False` `drop_alpha=False`", "--row-major --keep-alpha"),
        (r"`label_pattern='(\\d+) x'`", r"--label-pattern '(\d+) x'"),
        ("`exclude=['old', '*.png']`", "--exclude old --exclude '*.png'"),
        ("`label_column=['a', 'b']` `intensity=(0, 9)`", "--label-column a,b --intensity 0 9"),
        ("`group=COLUMN`", "--group COLUMN"),
        ("Pass `exclude='a`b'` (or `group=''`).", "Pass --exclude 'a`b' (or --group '')."),
        ("`input_shape=(8, 8, 1)`, `num_classes`", "--input 8x8x1, --classes"),
    ],
)
def test_parameters_are_shown_as_flags(message, expected):
    assert replace_parameters_with_flags(cli.app, message) == expected


@pytest.mark.parametrize(
    "message",
    ["`on_epoch` and `a b`", "`classes`, `source`", "data/`size`/1.png", "`size`.png", "class '`seed`'"],
)
def test_other_backticks_are_unchanged(message):
    assert replace_parameters_with_flags(cli.app, message) == message


def test_inspect_shows_flags_in_problems_and_keeps_class_names(capsys):
    arguments = ["inspect", write_directory("images", 9, names=("`size`", "b", "c")), "--exclude", "absent"]
    text = run_command(capsys, *arguments).out
    assert "--exclude absent matches nothing" in text
    assert "\n`size` " in text
    problems = json.loads(run_command(capsys, *arguments, "--json").out)["problems"]
    assert any(problem["message"].startswith("--exclude absent") for problem in problems)
