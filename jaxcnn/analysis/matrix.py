"""A confusion matrix prepared for display, in the report and in figures."""

from typing import Any, NamedTuple, Self

import numpy as np

from jaxcnn.analysis.pictures import to_pixels
from jaxcnn.tasks import SingleLabelScores

_MAX_CLASSES = 100
_CORRECT_RGB, _ERROR_RGB = (37, 99, 176), (217, 80, 0)


class ConfusionMatrix(NamedTuple):
    """`texts` (empty for a count of 0) and `shades` (from 0 to 1) are (true classes, predicted classes)."""

    title: str
    classes: list[str]
    texts: list[list[str]]
    shades: np.ndarray

    @classmethod
    def from_scores(cls, scores: SingleLabelScores, *, rates: bool) -> Self:
        """Build it from `scores`, as counts or as `rates` of each true class, for at most 100 classes."""
        labels = scores.find_most_confused(_MAX_CLASSES)
        counts = scores.compute_confusion(labels)
        support = scores.support[labels, None].clip(1)
        values: Any = counts / support if rates else counts  # a precise type takes mypy minutes
        title = "Percent of each true class" if rates else "Number of images"
        if len(labels) < len(scores.classes):
            title += f": the {len(labels)} most confused of {len(scores.classes):,} classes"
        format_value = _format_percentage if rates else str
        texts = [[format_value(value) if value else "" for value in row] for row in values.tolist()]
        shades = np.sqrt(values / (1 if rates else max(values.max(), 1)))  # keeps small values visible
        return cls(title, [scores.classes[index] for index in labels], texts, shades)

    def render_pixels(self) -> np.ndarray:
        """Return a uint8 image (classes, classes, 3): blue on the diagonal and orange elsewhere."""
        colors = np.where(np.eye(len(self.classes), dtype=bool)[..., None], _CORRECT_RGB, _ERROR_RGB)
        return to_pixels(255 + self.shades[..., None] * (colors - 255), 0, 255)


def _format_percentage(rate: float) -> str:
    """Never round a nonzero error rate to 0."""
    return "<1" if rate < 0.01 else ">99" if 0.99 < rate < 1 else f"{100 * rate:.0f}"
