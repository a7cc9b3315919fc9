"""Tasks: each defines the loss, the conversion from logits to predictions, and the metrics."""

from jaxcnn.data import Dataset
from jaxcnn.tasks.multi_label import MultiLabel, MultiLabelScores
from jaxcnn.tasks.scores import Scores
from jaxcnn.tasks.single_label import SingleLabel, SingleLabelScores
from jaxcnn.tasks.task import Task

__all__ = ["MultiLabel", "MultiLabelScores", "Scores", "SingleLabel", "SingleLabelScores", "Task"]
__all__ += ["TASKS", "infer_task"]

TASKS: dict[str, Task] = {task.name: task for task in (SingleLabel(), MultiLabel())}
"""Every task, without thresholds, by the name that a manifest records."""


def infer_task(dataset: Dataset) -> Task:
    """Return the task that matches the labels of `dataset`."""
    return MultiLabel() if dataset.multi_label else SingleLabel()
