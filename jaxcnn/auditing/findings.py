"""The result of an audit, and its JSON, HTML and CSV formats."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcnn import data, storage
from jaxcnn.analysis import csv_format
from jaxcnn.analysis.report import markup
from jaxcnn.data import outputs
from jaxcnn.data.names import format_count
from jaxcnn.errors import InputError
from jaxcnn.runs.run_directory import find_owning_run, translate_save_errors

MODEL_LABELED = "model-labelled"
_MAX_SHOWN = 120  # per section of the page


class Example(NamedTuple):
    """An image's `file`, its `label` (several are joined by "|"), its `split`, and its `row` in it."""

    file: str
    label: str
    split: str
    row: int

    def to_json(self) -> dict[str, Any]:
        return {"file": self.file, "label": self.label, "split": self.split}


class LabelIssue(NamedTuple):
    """An `example` whose label differs from the `suggested` one, which is predicted with `probability`."""

    example: Example
    suggested: str
    probability: float


@dataclass(frozen=True, repr=False)
class Audit:
    """The result of `audit`. Each list is in descending order of severity.

    Attributes:
        dataset: the audited data.
        weights: the source of the backbone that extracted the features.
        label_issues: examples whose out-of-fold prediction differs from their label.
        near_duplicates: groups of near-duplicate examples.
        outliers: examples whose features are far from all the others.
    """

    dataset: data.Dataset
    weights: str
    label_issues: list[LabelIssue]
    near_duplicates: list[list[Example]]
    outliers: list[Example]

    def __repr__(self) -> str:
        return (
            f"{format_count(self.example_count, 'image')}: "
            f"{format_count(len(self.label_issues), 'likely label error')}, "
            f"{format_count(len(self.near_duplicates), 'set')} of near-duplicates, "
            f"{format_count(len(self.outliers), 'outlier')}"
        )

    @property
    def example_count(self) -> int:
        return sum(map(len, self.dataset.splits.values()))

    def to_json(self) -> dict[str, Any]:
        return {
            "examples": self.example_count,
            "weights": self.weights,
            "suggestions_are": MODEL_LABELED,
            "label_issues": [
                example.to_json() | {"suggested": suggested, "probability": probability}
                for example, suggested, probability in self.label_issues
            ],
            "near_duplicates": [[example.to_json() for example in group] for group in self.near_duplicates],
            "outliers": [example.to_json() for example in self.outliers],
        }

    def read_image(self, example: Example) -> np.ndarray:
        return self.dataset.splits[example.split].images[np.array([example.row])][0]

    def save(self, out: str | os.PathLike[str] = "audit.html") -> list[Path]:
        """Write an HTML page to `out`, and a CSV table with the same stem. Return both paths."""
        page_path, table_path = resolve_output_paths(out)
        table = "".join(map(csv_format.format_line, self._iterate_rows())).encode()
        html = markup.render_template(
            "audit.html", audit=self, max_shown=_MAX_SHOWN, signature=outputs.SIGNATURE
        )
        page = html.encode() + _format_checksum("table", table)
        with translate_save_errors(page_path):
            page_path.parent.mkdir(parents=True, exist_ok=True)
            storage.write_atomically({page_path: page + _format_checksum("page", page), table_path: table})
        return [page_path, table_path]

    def _iterate_rows(self) -> Iterator[tuple[object, ...]]:
        yield outputs.AUDIT_COLUMNS
        for (file, label, split, _), suggested, probability in self.label_issues:
            yield file, label, suggested, MODEL_LABELED, probability, "label", split, None
        for file, label, split, _ in self.outliers:
            yield file, label, None, None, None, "outlier", split, None
        for number, group in enumerate(self.near_duplicates, 1):
            for file, label, split, _ in group:
                yield file, label, None, None, None, "near-duplicate", split, number


def resolve_output_paths(out: str | os.PathLike[str]) -> list[Path]:
    """Return the paths of the page `out` and its table, unless either holds more than an unedited audit."""
    page_path = Path(out).expanduser()
    if page_path.suffix.lower() != ".html" or page_path.is_dir() or find_owning_run(page_path):
        raise InputError(f"`out={str(page_path)!r}` must name an .html file outside any run directory.")
    outputs.require_replaceable(page_path, "`out`")
    page = page_path.read_bytes() if page_path.exists() else b""
    body = page[: -len(_format_checksum("page", b""))]
    if page and page != body + _format_checksum("page", body):
        raise InputError(f"{page_path} has been edited, or has no checksum. Choose another `out`.")
    table_path = page_path.with_suffix(".csv")
    if table_path.exists() and (
        not table_path.is_file() or _format_checksum("table", table_path.read_bytes()) not in page
    ):
        raise InputError(
            f"{table_path} has been edited, or is not from this audit page. Choose another `out`."
        )
    return [page_path, table_path]


def _format_checksum(name: str, content: bytes) -> bytes:
    """The page ends with the table's hash and its own, so that a later audit detects edits to either."""
    return f"<!-- {name} sha256: {hashlib.sha256(content).hexdigest()} -->\n".encode()
