"""Setting and clearing a run's thresholds, with its report kept up to date."""

from dataclasses import replace
from typing import Any

from jaxcnn import terminal
from jaxcnn.analysis.report import write_report
from jaxcnn.data import Dataset
from jaxcnn.evaluation.run_data import load_run_data
from jaxcnn.evaluation.thresholds import get_class_index, select_operating_point
from jaxcnn.runs import Run, operating_points
from jaxcnn.runs.operating_points import OperatingPoint
from jaxcnn.runs.run_directory import REPORT


def set_threshold(
    run: Run, label: str, *, recall: float | None = None, precision: float | None = None, data: Any = None
) -> Run:
    """Select and save the threshold at which a class meets a recall or precision target on average.

    It is selected on out-of-fold or validation predictions, never on a test split. Any report is rewritten.

    Args:
        run: a finished run.
        label: the class name.
        recall: the target recall, between 0 and 1.
        precision: the target precision, between 0 and 1. Pass exactly one of the two.
        data: the run's data if it has moved, for the report or for a run without saved predictions.

    Returns:
        The run with the new threshold.

    Raises:
        InputError: there are too few independent images for the target. The message gives the number needed.
    """
    dataset = None if data is None else load_run_data(run, data, quiet=True)
    point = select_operating_point(run, label, recall, precision, dataset)
    others = [other for other in run.operating_points if other.label != label]
    if others and run.task.has_exclusive_classes:
        terminal.log_info(f"A single-label run has one threshold: replacing that of {others.pop().label}.")
    return _save_operating_points(run, [*others, point], dataset)


def clear_threshold(run: Run, label: str, *, data: Any = None) -> Run:
    """Undo `set_threshold`, whose `run`, `label` and `data` it takes. Return the updated run."""
    get_class_index(run, label)
    dataset = None if data is None else load_run_data(run, data, quiet=True)
    others = [other for other in run.operating_points if other.label != label]
    return _save_operating_points(run, others, dataset)


def _save_operating_points(run: Run, points: list[OperatingPoint], dataset: Dataset | None) -> Run:
    with run.directory.locked():
        is_report_stale = run.directory.has_file(REPORT) and points != run.operating_points
        if is_report_stale:  # deleted first, so that an interruption cannot leave stale metrics
            (run.directory.path / REPORT).unlink()
        operating_points.write(run.directory, points)
        task = run.manifest.build_task(run.metrics)
        run = replace(run, task=operating_points.apply_operating_points(task, run.directory, run.classes))
        if is_report_stale:
            write_report(run, dataset)
    return run
