"""Describes a job as the manifest of its run."""

import shlex
import sys
from pathlib import Path
from typing import Any

from jaxcnn import backend, models
from jaxcnn.runs import Manifest, manifest
from jaxcnn.training.job import TrainingJob


def build_manifest(job: TrainingJob, recipe_json: dict[str, Any], precision: str) -> Manifest:
    """`recipe_json` is `job.recipe`, serialized, and `precision` is the one that training really uses."""
    dataset, placement = job.dataset, backend.Placement()
    return Manifest(
        model=models.to_json(job.model),
        classes=list(dataset.classes),
        task=job.task.name,
        on_jpegs=dataset.train.source_images.are_mostly_jpegs,
        preprocessing=dataset.preprocessing.to_json(),
        splits={name: manifest.compute_fingerprint(split) for name, split in dataset.splits.items()},
        preset=job.preset,
        settings=recipe_json | {"monitor": job.monitor},
        start=job.extractor.weights.to_json() if job.extractor else None,
        origin=dataset.origin,
        environment={
            "command": _get_command_line(),
            "versions": manifest.get_package_versions(),
            "devices": str(placement),
            "precision": precision,
        },
    )


def _get_command_line() -> str | None:
    """None unless the program is jaxcnn or an experiment: a user's script may take secrets as arguments."""
    module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    if module == "jaxcnn.__main__" or Path(sys.argv[0]).stem == "jaxcnn":
        return shlex.join(["jaxcnn", *sys.argv[1:]])
    return shlex.join(["python", "-m", module, *sys.argv[1:]]) if module.startswith("experiments.") else None
