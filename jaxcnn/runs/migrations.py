"""Converts what earlier versions saved to the current run format, in memory. No file is changed.

Format 1 was written by jaxcnn 0.1, and format 2 by jaxcnn 0.2.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxcnn.runs import held_out
from jaxcnn.runs.run_directory import MANIFEST, RunDirectory
from jaxcnn.runs.training_digests import TrainingDigests
from jaxcnn.tasks.intervals import compute_binomial_interval

if TYPE_CHECKING:
    from jaxcnn.runs.manifest import Manifest

FORMAT = 3
UNRECORDED_PRESET = "not recorded"  # format 1 did not save the preset


def migrate_manifest(fields: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the `Manifest` fields for the `fields` of a `run.json` in format `version`."""
    if version == 1:
        settings = fields["settings"]
        loss = None if settings["loss"] == "cross_entropy" else settings["loss"]
        fields = fields | {"preset": UNRECORDED_PRESET, "settings": settings | {"loss": loss}}
    if version <= 2:
        fields = {"task": "multi_label" if fields.get("multi_label") else "single_label"} | fields
    return fields


def compute_metric_updates(directory: RunDirectory, manifest: "Manifest") -> dict[str, Any]:
    """Return the entries that replace or add to those of a finished run's `metrics.json`.

    Format 1 has no accuracy intervals. Those of format 2, and the remarks based on them, are too narrow.
    """
    if directory.read_json(MANIFEST)["jaxcnn_format"] == FORMAT:
        return {}
    metrics = directory.read_metrics()
    predictions = held_out.read(directory, manifest.build_task(metrics), tuple(manifest.classes))
    if "validation" not in manifest.splits and held_out.OUT_OF_FOLD in predictions:
        predictions["validation"] = predictions[held_out.OUT_OF_FOLD]  # the metrics repeat it too
    updates: dict[str, Any] = {}
    for split in held_out.SPLITS:
        if (accuracy := metrics.get(f"{split}_accuracy")) is None:
            continue
        interval_key = f"{split}_accuracy_interval"
        if split in predictions:
            scores = predictions[split].scores
            updates |= {interval_key: scores.accuracy_interval, f"{split}_remarks": scores.remarks}
        elif interval_key not in metrics:
            updates[interval_key] = list(
                compute_binomial_interval(accuracy, manifest.splits[split]["examples"])
            )
    return updates


def migrate_numbered_leaves(
    leaves: dict[tuple[str, ...], Any], key_paths: Sequence[tuple[str, ...]]
) -> dict[tuple[str, ...], Any]:
    """Return a checkpoint's `leaves` by key path. Format 1 named each by its index in `key_paths`."""
    if not all(path[0].isdecimal() for path in leaves):
        return leaves
    path_by_index = dict(enumerate(key_paths))
    return {path_by_index.get(int(path[0]), path): leaf for path, leaf in leaves.items()}


def infer_inherited_digests(source: str, run_digests: TrainingDigests) -> TrainingDigests:
    """Return what the initial weights from `source` may have trained on, which formats 1 and 2 do not record.

    If `source` is a run, its digests cannot be separated from `run_digests`, so all of those count.
    """
    is_path = "://" in source or Path(source).is_absolute()
    return run_digests if is_path and not source.endswith(".safetensors") else TrainingDigests()
