"""`jaxcnn train` with default settings on small real datasets, compared with fastai.

    python dev.py --group peers python -m benchmarks.small_data accuracy DATASETS
    python -m benchmarks.small_data unseen DATASETS CATS_DOGS

DATASETS has a directory per dataset, with training and test splits. Times are of whole commands from a
cold cache, with the weights downloaded beforehand.
"""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import jaxcnn
from benchmarks import processes
from jaxcnn import terminal
from jaxcnn.training import transfer_presets

app = typer.Typer()


def list_datasets(datasets_root: Path) -> list[Path]:
    return sorted(datasets_root.glob("*/"))


def run_jaxcnn(directory: Path, preset: str, runs: Path | None) -> tuple[float, float]:
    jaxcnn.pretrained(transfer_presets.get_weights_name(preset))
    with tempfile.TemporaryDirectory() as temp_dir:
        run = (runs or Path(temp_dir)) / f"{directory.name}-{preset}"
        seconds = processes.time_command(
            "train", directory, "--preset", preset, "--out", run, JAXCNN_CACHE=f"{temp_dir}/cache"
        )
        return json.loads((run / "metrics.json").read_bytes())["test_accuracy"], seconds


def run_fastai(directory: Path) -> tuple[float, float]:
    dataset = jaxcnn.data.load(directory, quiet=True)
    files = {
        name: [[file, dataset.classes[label]] for file, label in zip(split.names, split.labels, strict=True)]
        for name, split in dataset.splits.items()
    }
    with tempfile.NamedTemporaryFile("w", suffix=".json") as listing:
        json.dump(files, listing)
        listing.flush()
        seconds, _, stdout = processes.run_python("-m", "benchmarks.frameworks.fastai_baseline", listing.name)
    return float(stdout.split()[-1]), seconds


@app.command("accuracy")
def compare_accuracy(
    datasets_root: Path,
    methods: str = "quick,standard,fastai,best",
    runs: Annotated[Path | None, typer.Option(help="Keep the runs in this directory.")] = None,
) -> None:
    """Print the test accuracy and the time of each preset, and of fastai."""
    rows, format_result = [], "{:.1%} in {:.0f} s".format
    for method in methods.split(","):
        results = []
        for path in list_datasets(datasets_root):
            results.append(run_fastai(path) if method == "fastai" else run_jaxcnn(path, method, runs))
            terminal.log_info(f"{method} on {path.name}: {format_result(*results[-1])}")
        rows.append([method, *(format_result(*result) for result in [*results, np.mean(results, 0)])])
    headings = ["", *(directory.name for directory in list_datasets(datasets_root)), "mean"]
    terminal.print_table(terminal.format_table(headings, rows))


@app.command("unseen")
def compare_initializations(datasets_root: Path, cats_dogs: Path, preset: str = "standard") -> None:
    """Compare the default initialization with training from scratch, on data that it was not tuned on."""
    cats_dogs_train = cats_dogs / "training_set"
    cases = {
        "TrashNet, 5 per class": (datasets_root / "trash/train", 5, {}),
        "Cats and dogs, 30 per class, grayscale, 100 px": (cats_dogs_train, 30, {"size": 100, "channels": 1}),
        "Cats and dogs, 100 per class, 32 px": (cats_dogs_train, 100, {"size": 32}),
    }
    for title, (directory, per_class, options) in cases.items():
        split = jaxcnn.data.load(directory, hold_out=0, quiet=True, **{"size": 224} | options).train
        indices, _, ranks = split.sort_by_class()
        subsets = {
            "train": split.take(indices[ranks < per_class]),
            "test": split.take(indices[ranks >= per_class]).sample(200),
        }
        arrays = {name: (subset.images[:], subset.labels) for name, subset in subsets.items()}
        for pretrained in (None, False):
            with tempfile.TemporaryDirectory() as out:
                run = jaxcnn.train(
                    arrays, preset, pretrained=pretrained, out=out, report=False, verbose=False
                )
                initialization = "pretrained" if run.manifest.start else "from scratch"
                print(f"{title}, {initialization}: {run.metrics['test_accuracy']:.1%}", flush=True)


if __name__ == "__main__":
    app()
