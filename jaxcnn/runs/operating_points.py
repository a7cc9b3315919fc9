"""`operating_points.json`: thresholds selected after training to meet a recall or a precision."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from jaxcnn.errors import InputError
from jaxcnn.runs.run_directory import OPERATING_POINTS, RunDirectory, remove_path
from jaxcnn.tasks import Task


@dataclass(frozen=True)
class OperatingPoint:
    """A decision threshold, with its `recall`, `precision`, `specificity` and `accuracy` on `split`.

    Attributes:
        label: the class that is predicted if its probability is at least `threshold`.
        goal: "recall" or "precision".
        target: the requested value of `goal`.
        interval: the 95% confidence interval of `goal`.
    """

    label: str
    threshold: float
    goal: str
    target: float
    split: str
    recall: float
    precision: float
    specificity: float
    accuracy: float
    interval: list[float]


def read(directory: RunDirectory, file_name: str = OPERATING_POINTS) -> list[OperatingPoint]:
    records = directory.read_json(file_name) if directory.has_file(file_name) else []
    try:
        return [OperatingPoint(**record) for record in records]
    except TypeError as error:
        raise InputError(f"{directory.path / file_name} is corrupt: {error}") from None


def write(
    directory: RunDirectory, points: Sequence[OperatingPoint], file_name: str = OPERATING_POINTS
) -> None:
    if points:
        directory.write_json(file_name, list(map(asdict, points)))
    else:
        remove_path(directory.path / file_name)


def apply_operating_points(task: Task, directory: RunDirectory, classes: Sequence[str]) -> Task:
    """Return `task` with the thresholds that are saved in `directory`."""
    for point in read(directory):
        task = task.with_threshold(classes.index(point.label), point.threshold, len(classes))
    return task
