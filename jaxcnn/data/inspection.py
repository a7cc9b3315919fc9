"""Dataset statistics, the results of all checks, and a contact sheet."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxcnn.config.data_options import Options
from jaxcnn.config.initialization import PRETRAINED_IMAGE_SIZE, should_use_pretrained
from jaxcnn.data import checks, outputs
from jaxcnn.data.cache import cache_entries
from jaxcnn.data.contents import Problem
from jaxcnn.data.dataset import Dataset
from jaxcnn.data.loader import build_dataset, format_one_class_error, scan_source
from jaxcnn.errors import InputError
from jaxcnn.terminal import escape_control_characters

_MAX_CLASSES = 30
_COLUMNS = 10
_CELL, _GAP, _MARGIN = 96, 4, 180  # px
_MAX_NAME_LENGTH = 20


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`.

    Attributes:
        dataset: the decoded dataset.
        sizes: image counts by stored size ("height x width"), most frequent first.
        modes: image counts by Pillow mode, most frequent first.
        problems: the findings of all checks.
        input_shape: the height, width and channels of the first layer's input under `train`'s defaults.
    """

    dataset: Dataset
    sizes: dict[str, int]
    modes: dict[str, int]
    problems: list[Problem]
    input_shape: tuple[int, int, int]

    @property
    def imbalance(self) -> float:
        """The size of the largest training class divided by that of the smallest."""
        counts = self.dataset.count_classes(self.dataset.train)
        return float(counts.max() / counts[counts > 0].min())

    def save_sheet(self, path: Path | None = None) -> Path:
        """Save the contact sheet as the PNG file `path`, by default in the cache, and return its path."""
        if path is None:
            path = cache_entries.get_sheet_path(self.dataset.origin)
        elif path.suffix.lower() != ".png":
            raise InputError(f"The contact sheet is a PNG, so its path must end with .png, unlike {path}.")
        else:
            outputs.require_replaceable(path, "`sheet`")
        sheet = outputs.encode_signed_png(contact_sheet(self.dataset))
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_bytes(sheet)
        except OSError as error:
            raise InputError(f"Cannot save the contact sheet ({error}). Choose another path.") from None
        return path

    def to_json(self) -> dict[str, Any]:
        dataset = self.dataset
        splits = {
            name: {
                "examples": len(split),
                "counts": dict(zip(dataset.classes, dataset.count_classes(split).tolist(), strict=True)),
            }
            for name, split in dataset.splits.items()
        }
        return {
            "layout": dataset.layout,
            "classes": list(dataset.classes),
            "multi_label": dataset.multi_label,
            "splits": splits,
            "imbalance": self.imbalance,
            "sizes": self.sizes,
            "modes": self.modes,
            "preprocessing": dataset.preprocessing.to_json(),
            "input_shape": list(self.input_shape),
            "problems": [
                {name: getattr(problem, name) for name in ("kind", "message", "examples")}
                for problem in self.problems
            ],
        }


def inspect(source: Any, *, test: Any = None, **options: Any) -> Inspection:
    """Read `source` as `jaxcnn.train` would, with the arguments of `load`, and run every check."""
    index, requested = scan_source(source, test=test, **options), Options(**options)
    uses_pretrained, _ = should_use_pretrained(*index.info, requested.height_width)
    if uses_pretrained:
        options = {"size": PRETRAINED_IMAGE_SIZE, "enlarge": False, "hold_out": 0} | options
    options["skip_unreadable"] = True
    dataset, problems, metadata = build_dataset(index, Options(**options), is_thorough=True)
    problems += checks.check_duplicates(dataset)
    if len(dataset.classes) < 2:
        problems.insert(0, Problem("one-class", format_one_class_error(dataset)))
    sizes = Counter(f"{height} x {width}" for height, width in metadata[["height", "width"]].tolist())
    modes = Counter(metadata["mode"].tolist())
    height, width, channels = dataset.preprocessing.shape
    min_area = math.prod(requested.height_width or [PRETRAINED_IMAGE_SIZE] * 2) * uses_pretrained
    scale = max(math.isqrt(min_area) / math.sqrt(height * width), 1)  # a pretrained model upsamples its input
    input_shape = round(height * scale), round(width * scale), channels
    return Inspection(dataset, dict(sizes.most_common()), dict(modes.most_common()), problems, input_shape)


def contact_sheet(dataset: Dataset, seed: int = 0) -> Image.Image:
    """Return a row of training images, sampled with `seed`, for each of up to 30 classes of `dataset`."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    examples, classes, _ = dataset.train.sort_by_class(seed)
    present = np.unique(classes)
    shown = present[np.unique(np.linspace(0, len(present) - 1, _MAX_CLASSES).round().astype(int))]
    height, width = dataset.preprocessing.shape[:2]
    scale = _CELL / max(height, width)
    cell_width, cell_height = max(1, round(width * scale)), max(1, round(height * scale))
    row_height = max(cell_height, 20) + _GAP
    size = _MARGIN + _COLUMNS * (cell_width + _GAP), _GAP + len(shown) * row_height

    # Matplotlib renders the names: its font has accents, Greek, Cyrillic and more, which Pillow's lacks.
    figure = Figure(figsize=((size[0] + 0.5) / 100, (size[1] + 0.5) / 100), dpi=100, facecolor="#eeeeee")
    for row, label in enumerate(shown):
        name = escape_control_characters(dataset.classes[label])
        name = name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "…"
        position = (_MARGIN - 2 * _GAP) / size[0], 1 - (row + 0.5) * row_height / size[1]
        figure.text(*position, name, ha="right", va="center", color="black", parse_math=False, usetex=False)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        canvas.draw()
    sheet = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")

    method = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BILINEAR
    for row, label in enumerate(shown):
        for column, pixels in enumerate(dataset.train.images[examples[classes == label][:_COLUMNS]]):
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            corner = _MARGIN + column * (cell_width + _GAP), _GAP + row * row_height
            sheet.paste(image.resize((cell_width, cell_height), method), corner)
    return sheet
