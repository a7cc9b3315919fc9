"""Convolutional image classifiers on JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxcnn.analysis.comparison import compare as compare
    from jaxcnn.analysis.evaluation import evaluate as evaluate
    from jaxcnn.analysis.gradcam import GradCam as GradCam
    from jaxcnn.analysis.report import write_report as write_report
    from jaxcnn.analysis.results import show_result as show_result
    from jaxcnn.analysis.summary import summarize as summarize
    from jaxcnn.analysis.thresholds import clear_threshold as clear_threshold
    from jaxcnn.analysis.thresholds import set_threshold as set_threshold
    from jaxcnn.auditing import audit as audit
    from jaxcnn.augment import Augment as Augment
    from jaxcnn.backend import jit as jit
    from jaxcnn.backend.hosts import connect as connect
    from jaxcnn.config import Recipe as Recipe
    from jaxcnn.errors import JaxcnnError as JaxcnnError
    from jaxcnn.exporting import export as export
    from jaxcnn.fitting import fine_tune as fine_tune
    from jaxcnn.fitting import fit as fit
    from jaxcnn.fitting import loading as loading
    from jaxcnn.fitting import train as train
    from jaxcnn.pretrained_weights import pretrained as pretrained
    from jaxcnn.program_cache import cache_programs as cache_programs
    from jaxcnn.runs import Run as Run
    from jaxcnn.runs import load as load
    from jaxcnn.training import Batch as Batch
    from jaxcnn.training import TrainState as TrainState
    from jaxcnn.training import make_steps as make_steps

# Names are imported on first use, so that `jaxcnn.models` and `jaxcnn --help` pay for nothing else.
_HOMES = {
    "Augment": "augment",
    "Batch": "training",
    "GradCam": "analysis.gradcam",
    "JaxcnnError": "errors",
    "Recipe": "config",
    "Run": "runs",
    "TrainState": "training",
    "audit": "auditing",
    "cache_programs": "program_cache",
    "clear_threshold": "analysis.thresholds",
    "compare": "analysis.comparison",
    "connect": "backend.hosts",
    "evaluate": "analysis.evaluation",
    "export": "exporting",
    "fine_tune": "fitting",
    "fit": "fitting",
    "jit": "backend",
    "load": "runs",
    "loading": "fitting",
    "make_steps": "training",
    "pretrained": "pretrained_weights",
    "set_threshold": "analysis.thresholds",
    "show_result": "analysis.results",
    "summarize": "analysis.summary",
    "train": "fitting",
    "write_report": "analysis.report",
}
_PARTS = ("analysis", "augment", "data", "models", "training")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxcnn.{_HOMES[name]}"), name)
    if name in _PARTS:
        return importlib.import_module(f"jaxcnn.{name}")
    raise AttributeError(f"module 'jaxcnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_PARTS]
