"""Predictions and scores as CSV. A cell that a spreadsheet would evaluate is prefixed with an apostrophe."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxcnn import terminal
from jaxcnn.data.outputs import EVALUATION_COLUMNS, MULTI_LABEL_COLUMNS, PREDICTION_COLUMNS
from jaxcnn.runs import Prediction
from jaxcnn.tasks import Scores

_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?$)\s*[=+@-]")  # a signed number is not a formula


def format_predictions(
    predictions: Iterable[Prediction], top_k: int, classes: Sequence[str] = ()
) -> Iterator[str]:
    """Yield a header, then a line for each image.

    Args:
        predictions: with their probabilities in descending order.
        top_k: the number of ranked classes to write. If 0, one column holds all the predicted labels.
        classes: each gets a column with its probability.
    """
    rank_columns = (f"{name}_{rank}" for rank in range(2, top_k + 1) for name in PREDICTION_COLUMNS[1:])
    columns = [*PREDICTION_COLUMNS, *rank_columns] if top_k else MULTI_LABEL_COLUMNS[:2]
    yield format_line([*columns, *(f"probability_{name}" for name in classes), "unfamiliar"])
    for prediction in predictions:
        top_classes = itertools.chain(*itertools.islice(prediction.probabilities.items(), top_k))
        cells = top_classes if top_k else [join_labels(prediction.labels)]
        probabilities = (prediction.probabilities[name] for name in classes)
        yield format_line([prediction.file, *cells, *probabilities, prediction.unfamiliar])


def format_scores(scores: Scores) -> Iterator[str]:
    """Yield a header, then a line for each example of `scores`."""
    classes = np.array(scores.classes, object)
    yield format_line([*EVALUATION_COLUMNS, *(f"probability_{name}" for name in classes)])
    for row, is_correct in enumerate(scores.is_correct.tolist()):
        label, prediction = (_format_label(classes, x[row]) for x in (scores.labels, scores.predictions))
        name = scores.names and scores.names[row]
        is_seen = scores.seen is not None and bool(scores.seen[row])
        probabilities = np.exp(scores.log_probabilities[row]).tolist()
        yield format_line([name, label, prediction, is_correct, is_seen, *probabilities])


def join_labels(labels: Iterable[str]) -> str:
    return "|".join(labels)


def format_line(cells: Iterable[object]) -> str:
    csv.writer(buffer := io.StringIO(), lineterminator="\n").writerow(map(_format_cell, cells))
    return buffer.getvalue()


def _format_label(classes: np.ndarray, label: np.ndarray) -> str:
    return join_labels(classes[label > 0]) if label.ndim else classes[label]


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.6g}"
    text = "" if value is None else terminal.escape_control_characters(value)
    return f"'{text}" if _FORMULA.match(text) else text
