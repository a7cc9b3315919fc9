"""Selection of an operating point: the probability threshold at which a class is predicted."""

from jaxcnn.data import Dataset
from jaxcnn.data.names import format_truncated_list
from jaxcnn.errors import InputError
from jaxcnn.evaluation.run_data import load_run_data
from jaxcnn.evaluation.scoring import score_split
from jaxcnn.evaluation.splits import select_evaluation_split
from jaxcnn.runs import Run
from jaxcnn.runs.held_out import select_tuning_scores
from jaxcnn.runs.operating_points import OperatingPoint
from jaxcnn.tasks import Scores
from jaxcnn.tasks.threshold_selection import select_precision_threshold, select_recall_threshold


def select_operating_point(
    run: Run, label: str, recall: float | None, precision: float | None, dataset: Dataset | None
) -> OperatingPoint:
    """Select the threshold for `set_threshold`. Only a run without saved predictions reads `dataset`."""
    goal, target = ("precision", precision) if recall is None else ("recall", recall)
    if target is None or None not in (recall, precision):
        raise InputError(f"Pass exactly one of `recall` and `precision`; got {recall=}, {precision=}.")
    if not 0 < target < 1:
        raise InputError(f"`{goal}={target:g}` must be above 0 and below 1, such as 0.95.")
    index = get_class_index(run, label)
    scores = _load_tuning_scores(run, dataset)
    if not 0 < scores.support[index] < scores.examples:
        raise InputError(
            f"A threshold needs positive and negative examples. Of the {scores.examples:,} {scores.split} "
            f"images that the run did not train on, {scores.support[index]:,} are {label}."
        )

    select_threshold = select_recall_threshold if goal == "recall" else select_precision_threshold
    threshold = select_threshold(scores, index, target)
    scores = scores.with_task(run.task.with_threshold(index, threshold, len(run.classes)))
    rates = {name: float(getattr(scores, name)[index]) for name in ("recall", "precision", "specificity")}
    interval = list(getattr(scores, f"compute_{goal}_interval")(index))
    return OperatingPoint(
        label, threshold, goal, target, scores.split, **rates, accuracy=scores.accuracy, interval=interval
    )


def describe_operating_point(run: Run, point: OperatingPoint) -> str:
    """Return three lines: the threshold of `point`, its rates, and its effect on the accuracy of `run`."""
    low, high = point.interval
    trained_accuracy = run.metrics.get(f"{point.split.replace('-', '_')}_accuracy")
    return (
        f"{point.label} is predicted at a probability of {point.threshold:.4g} or more.\n"
        f"On the {point.split} images: recall {point.recall:.1%}, precision {point.precision:.1%}, "
        f"false positive rate {1 - point.specificity:.1%}.\n"
        f"The {point.goal}'s 95% interval is {low:.1%} to {high:.1%}. Accuracy is {point.accuracy:.1%}"
        + ("." if trained_accuracy is None else f", against {trained_accuracy:.1%} as trained.")
    )


def get_class_index(run: Run, label: str) -> int:
    """Return the index of the class name `label`. Raises InputError if it is unknown or `run` unfinished."""
    if not run.metrics:
        raise InputError(f"{run.directory} has not finished training. Continue it with `resume=True`.")
    if label not in run.classes:
        classes = format_truncated_list(run.classes, max_items=20)
        raise InputError(f"The run has no class {label!r}. It has {classes}.")
    return run.classes.index(label)


def _load_tuning_scores(run: Run, dataset: Dataset | None) -> Scores:
    if (scores := select_tuning_scores(run.held_out)) is not None:
        return scores
    if "validation" in run.manifest.splits:
        dataset = dataset or load_run_data(run)
        name, split = select_evaluation_split(run, dataset, ["validation"])
        if name == "validation":
            return score_split(run, dataset, name, split).exclude_seen()
    raise InputError(
        "A threshold is selected on validation images, never on the test split, and there are none. "
        "Train with `hold_out=0.2` or `folds=5`."
    )
