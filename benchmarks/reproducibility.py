"""Whether a change leaves the weights of seeded runs unchanged, bit for bit.

    python -m benchmarks.reproducibility weights.json

The first call records a hash of each run's weights, and later calls compare with it. Floating-point results
depend on the processor and on JAX's version, so record on the machine that compares.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import optax
import typer
from sklearn.datasets import load_digits

import jaxcnn
from jaxcnn import data
from jaxcnn.models import Conv, ConvNet, Dense, Pool


def train_runs(directory: Path) -> Iterator[tuple[str, jaxcnn.Run]]:
    """Yield a run for each strategy. No split depends on the search for near-duplicates."""
    digits = load_digits()
    images, labels = np.uint8(digits.images[:400] * 15).repeat(2, 1).repeat(2, 2), digits.target[:400]

    def load(targets: np.ndarray, count: int = 300) -> data.Dataset:
        splits = {"train": (images[:count], targets[:count]), "validation": (images[300:], targets[300:])}
        return data.load(splits, near_duplicates=False, quiet=True)

    dataset, multi_hot = load(labels), np.c_[labels % 2, labels > 4, labels % 3 == 0]
    model = ConvNet(10, (Conv(8, pool=Pool(), batch_norm=True, dropout=0.1),), (Dense(16),))
    regularized = {"rotation": 10, "erasing": 0.3, "mixup": 0.2, "average_decay": 0.9, "keep_best": True}
    calls = {
        "fit": (
            jaxcnn.fit,
            model,
            dataset,
            {"epochs": 3, "schedule": "cosine", "clip_norm": 1, **regularized},
        ),
        "custom optimizer": (
            jaxcnn.fit,
            model,
            dataset,
            {"epochs": 2, "optimizer": optax.lion(1e-3), "seeds": 2},
        ),
        "folds": (jaxcnn.fit, model, dataset, {"epochs": 2, "folds": 2, "accumulate": 2}),
        "multi-label": (jaxcnn.fit, model.clone(num_classes=3), load(multi_hot), {"epochs": 2}),
        "preset": (jaxcnn.train, dataset, "quick", {"epochs": 4, "widths": (8, 8)}),
        "linear probe": (jaxcnn.fine_tune, load(labels, 60), "mobilenetv3_small", {"size": 32}),
        "fine-tuning": (jaxcnn.fine_tune, load(labels, 60), "mobilenetv3_small", {"size": 32, "epochs": 1}),
    }
    for name, (train, *arguments, keywords) in calls.items():
        yield name, train(*arguments, **keywords, out=directory / name, report=False, verbose=False)


def main(record_path: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        hashes = {
            name: hashlib.sha256(
                b"".join(leaf.tobytes() for leaf in jax.tree.leaves(run.members))
            ).hexdigest()
            for name, run in train_runs(Path(directory))
        }
    if not record_path.exists():
        record_path.write_text(json.dumps(hashes, indent=1))
        print(f"Recorded {len(hashes)} runs in {record_path}.")
        return
    expected = json.loads(record_path.read_text())
    for name, actual in hashes.items():
        print(f"{name}: {'unchanged' if actual == expected[name] else 'CHANGED'}")
    raise typer.Exit(hashes != expected)


if __name__ == "__main__":
    typer.run(main)
