"""Ranking of runs by their validation metric. The test split never affects the ranking."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxcnn import terminal
from jaxcnn.errors import InputError
from jaxcnn.evaluation import results, significance
from jaxcnn.models import count_parameters
from jaxcnn.runs import Run

_Row = dict[str, Any]
_COLUMNS = {
    "rank": ("rank", "{}"),
    "run": ("run", "{}"),
    "model": ("model", "{}"),
    "parameters": ("parameters", "{:,}"),
    "epochs": ("epochs", "{}"),
    "validation_accuracy": ("validation", "{:.2%}"),
    "validation_mean_average_precision": ("validation mAP", "{:.2%}"),
    "validation_interval": ("95% interval", "{0[0]:.1%} to {0[1]:.1%}"),
    "test_accuracy": ("test", "{:.2%}"),
    "test_mean_average_precision": ("test mAP", "{:.2%}"),
    "train_seconds": ("seconds", "{:.1f}"),
}


@dataclass(frozen=True, repr=False)
class Comparison:
    """Runs, ranked only against those with the same classes and validation images.

    Attributes:
        rows: one per run, the best first and unranked runs last. `gap` is the metric of `leader`, the best
            comparable run, minus this run's. `beyond_noise` is whether `gap_interval` lies above zero.
        histories: each `Run.history` by run name, in the order of `rows`.
        caveats: warnings about unranked runs and data leakage.
        measure: the name of the ranking metric.
    """

    rows: list[_Row]
    histories: dict[str, list[dict[str, float]]]
    caveats: list[str]
    metric: str

    def show(self) -> None:
        """Print the table, and whether each gap is statistically significant."""
        columns = {key: column for key, column in _COLUMNS.items() if all(key in row for row in self.rows)}
        cells = [
            ["-" if row[key] is None else spec.format(row[key]) for key, (_, spec) in columns.items()]
            for row in self.rows
        ]
        headings = [heading for heading, _ in columns.values()]
        terminal.print_table(terminal.format_table(headings, cells, text_columns=3))
        for row in self.rows:
            if (interval := row["gap_interval"]) is not None:
                outcome = "significant" if row["beyond_noise"] else "not significant"
                line = f"{row['leader']} leads {row['run']} by {100 * row['gap']:.1f} points: {outcome}"
                bounds = " to ".join(f"{100 * bound:.1f}" for bound in interval)
                terminal.stdout.print(terminal.escape_control_characters(f"{line} (95% interval {bounds})."))


def compare(runs: Iterable[Run | str | os.PathLike[str]]) -> Comparison:
    """Rank runs by their validation metric, or their out-of-fold metric if they have no validation split.

    Args:
        runs: runs or their directories. A directory suffices even for a run of a custom module.

    Returns:
        The ranking, with a 95% interval for each gap to the best run.
    """
    runs_by_name: dict[str, Run] = {}
    for run in runs:
        runs_by_name |= {str(run.path): run} if isinstance(run, Run) else {os.fspath(run): Run.read(run)}
    if len(metrics := {run.task.primary_metric for run in runs_by_name.values()}) > 1:
        raise InputError("Multi-label and single-label metrics differ, so compare each kind on its own.")
    metric = next(iter(metrics), "accuracy")
    key = f"validation_{metric}"
    rows = [_build_row(name, run) for name, run in runs_by_name.items()]
    partitions = _partition_rows([row for row in rows if row[key] is not None], runs_by_name)
    caveats = list(_list_warnings(runs_by_name))
    for first, second in itertools.combinations([partition[0]["run"] for partition in partitions], 2):
        reason = significance.find_incomparability(runs_by_name[first], runs_by_name[second])
        caveats.append(f"{first} and {second} are not ranked against each other, because {reason}.")
    for partition in partitions:
        if len(partition) > 1 or len(partitions) == 1:
            _rank_partition(partition, runs_by_name, key)
    ranked_rows = [row for partition in partitions for row in partition if row["rank"]]
    rows = ranked_rows + [row for row in rows if not row["rank"]]
    return Comparison(rows, {row["run"]: runs_by_name[row["run"]].history for row in rows}, caveats, metric)


def _partition_rows(rows: list[_Row], runs: dict[str, Run]) -> list[list[_Row]]:
    """Group the rows whose runs are comparable."""
    partitions: list[list[_Row]] = []
    for row in rows:
        for partition in partitions:
            if not significance.find_incomparability(runs[partition[0]["run"]], runs[row["run"]]):
                partition.append(row)
                break
        else:
            partitions.append([row])
    return partitions


def _rank_partition(rows: list[_Row], runs: dict[str, Run], key: str) -> None:
    """Sort `rows` by `key`, and fill in their ranks and their gaps to the first."""
    rows.sort(key=lambda row: -row[key])
    for row in rows:
        row["rank"] = 1 + sum(other[key] > row[key] for other in rows)
    for row in rows[1:]:
        interval = significance.compute_gap_interval(runs[rows[0]["run"]], runs[row["run"]])
        row.update(leader=rows[0]["run"], gap=rows[0][key] - row[key])
        row.update(gap_interval=interval, beyond_noise=interval and interval[0] > 0)


def _list_warnings(runs: dict[str, Run]) -> Iterator[str]:
    if names := [name for name, run in runs.items() if significance.get_fingerprint(run) is None]:
        yield (
            f"Not ranked, because there is no validation split: {', '.join(names)}. Selecting a run by its "
            "test metric would bias that metric, so train with `hold_out=0.1`."
        )
    if names := [name for name, run in runs.items() if not run.metrics]:
        yield f"Not ranked, because training has not finished: {', '.join(names)}."
    for (name, run), split in itertools.product(runs.items(), ("validation", "test")):
        if warning := results.describe_recorded_overlap(results.read_split_metrics(run, split)):
            yield f"{name}, {split} split: {warning}"


def _build_row(name: str, run: Run) -> _Row:
    metric = run.task.primary_metric
    validation = results.read_split_metrics(run, significance.select_ranking_split(run))
    interval = validation.get("accuracy_interval")
    return {
        "rank": None,
        "run": name,
        "model": run.manifest.model["type"],
        "parameters": count_parameters(run.variables["params"]),
        "epochs": len(run.history),
        f"validation_{metric}": validation.get(metric),
        f"test_{metric}": run.metrics.get(f"test_{metric}"),
        **({"validation_interval": interval and tuple(interval)} if metric == "accuracy" else {}),
        "train_seconds": run.metrics.get("train_seconds"),
        **dict.fromkeys(["leader", "gap", "gap_interval", "beyond_noise"]),
    }
