"""Functions that each return a Matplotlib `Figure`, without using pyplot."""

from jaxcnn.analysis.figures.canvas import save
from jaxcnn.analysis.figures.galleries import (
    feature_maps,
    filter_steps,
    first_filters,
    gallery,
    mistakes,
    samples,
)
from jaxcnn.analysis.figures.learning_curves import curves, overlaid_curves
from jaxcnn.analysis.figures.network import architecture
from jaxcnn.analysis.figures.scores import calibration, confusion, per_class, precision_recall, roc

__all__ = [
    "architecture", "calibration", "confusion", "curves", "feature_maps", "filter_steps", "first_filters",
    "gallery", "mistakes", "overlaid_curves", "per_class", "precision_recall", "roc", "samples", "save",
]  # fmt: skip
