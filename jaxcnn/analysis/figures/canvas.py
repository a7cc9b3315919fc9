"""What the figures share: style, literal rendering of user text, and saving."""

import functools
import io
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxcnn import terminal
from jaxcnn.data.outputs import SIGNATURE, add_checksum, require_replaceable
from jaxcnn.errors import InputError

BLUE, ORANGE, GRAY, LIGHT_GRAY = "#2563b0", "#d9660b", "#667080", "#e3e6ea"

# Matplotlib's default font covers Arabic, but not Chinese, Japanese or Korean.
_CJK_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic")


class NotebookFigure(Figure):
    """A figure that a notebook displays without pyplot."""

    def _repr_png_(self) -> bytes:
        return render_figure(self, "png")


def create_figure(width: float, height: float, layout: Any = "constrained") -> Figure:
    return NotebookFigure(figsize=(width, height), layout=layout)


def style_axes(axes: Axes, **settings: Any) -> None:
    axes.set(axisbelow=True, **settings)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color=LIGHT_GRAY)


@functools.cache
def get_text_properties() -> dict[str, Any]:
    """Return the properties that render user text literally, without mathtext or TeX."""
    installed = font_manager.get_font_names()
    fallbacks = [name for name in _CJK_FONTS if name in installed]
    return {"parse_math": False, "usetex": False, "fontfamily": ["sans-serif", *fallbacks]}


def truncate_name(name: str, max_length: int = 24) -> str:
    """Return `name` on one line. The middle is elided, since names often differ only at the end."""
    text = terminal.escape_control_characters(name)
    head = max_length // 3
    return text if len(text) <= max_length else f"{text[:head]}…{text[head + 1 - max_length :]}"


def set_tick_labels(axis: Any, names: Iterable[str], **properties: Any) -> None:
    labels = [truncate_name(name) for name in names]
    axis.set_ticks(range(len(labels)), labels, **get_text_properties(), **properties)


def add_legend(figure: Figure, handles: list[Any], names: Iterable[str], *, max_length: int) -> None:
    # The names are set afterwards, because `Figure.legend` hides labels that start with "_".
    box = figure.legend(handles, [" "] * len(handles), loc="outside lower center", ncols=3, frameon=False)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=truncate_name(name, max_length), **get_text_properties())


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Encode `figure` as "png", "svg" or "pdf". SVG keeps text as text, for the viewer's fonts."""
    metadata = {"Creator": SIGNATURE} | ({"Date": None} if file_format == "svg" else {})
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxcnn"}), warnings.catch_warnings():
        if file_format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer := io.BytesIO(), format=file_format, dpi=120, metadata=metadata)
    return buffer.getvalue()


def save(figure: Figure, out: str | os.PathLike[str]) -> None:
    """Write `figure` to `out`, a .png, .svg or .pdf path. Only an unedited jaxcnn figure is overwritten."""
    path = Path(out)
    if (file_format := path.suffix[1:].lower()) not in ("png", "svg", "pdf"):
        raise InputError(f"`out={str(path)!r}` must end with .png, .svg or .pdf.")
    require_replaceable(path, "`out`")
    content = add_checksum(render_figure(figure, file_format), file_format)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
