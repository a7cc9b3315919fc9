"""Editors keep a file's metadata, so the creator's name alone does not show that replacing it is safe."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from tests.cli.test_commands import run_command
from tests.support import write_directory


def edit_keeping_metadata(path):
    if path.suffix == ".png":
        with Image.open(path) as image:
            metadata = PngImagePlugin.PngInfo()
            for name, value in image.text.items():
                metadata.add_text(name, value)
            edited = Image.fromarray(np.asarray(image) // 2)
        edited.save(path, pnginfo=metadata)
    elif path.suffix == ".svg":
        path.write_bytes(path.read_bytes().replace(b"</svg>", b"<text>my note</text></svg>"))
    else:
        path.write_bytes(path.read_bytes() + b"% an incremental update\n")


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"filter images/top/0.png --kernel blur --out figure.{suffix}" for suffix in ("png", "svg", "pdf")),
        "inspect images --sheet sheet.png",
    ],
)
def test_edited_figure_is_not_replaced(arguments, capsys):
    write_directory("images", 6, size=16)
    path = Path(arguments.split()[-1])
    for _ in range(2):  # the second replaces the unedited file
        run_command(capsys, *arguments.split())
    edit_keeping_metadata(path)
    expected = path.read_bytes()
    assert "edited" in run_command(capsys, *arguments.split(), status=1).err
    assert path.read_bytes() == expected
