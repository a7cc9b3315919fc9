"""The time and size of report.html for a CIFAR-10 run, with 10 classes and with 100.

    python -m benchmarks.report path/to/cifar-10-batches-bin

For 100 classes, each class is split into ten at random, which fills the confusion matrix. The cost does
not depend on how long the network trained, so it trains briefly. Each timing is made in a new process that
has scored the test split, as `fit` has by then, and includes importing Matplotlib and all compiling.
"""

import dataclasses
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import typer

import jaxcnn
from jaxcnn import data, models

TRAINING_IMAGES = 5000
MAX_SECONDS, MAX_MEGABYTES = 3, 3


def load_dataset(source: str, num_classes: int) -> data.Dataset:
    cifar = data.load(source, hold_out=0, quiet=True)
    subclass_count = num_classes // 10
    rng = np.random.default_rng(0)
    splits = {
        name: dataclasses.replace(
            split, labels=split.labels * subclass_count + rng.integers(subclass_count, size=len(split))
        )
        for name, split in (cifar.splits | {"train": cifar.train.take(slice(TRAINING_IMAGES))}).items()
    }
    names = tuple(f"{name} {index}" for name in cifar.classes for index in range(subclass_count))
    return dataclasses.replace(cifar, classes=names, **splits)


def time_report(source: str, directory: Path) -> float:
    run = jaxcnn.load(directory)
    dataset = load_dataset(source, len(run.classes))
    scores = {"test": jaxcnn.evaluate(run, dataset)}
    start_time = time.perf_counter()
    jaxcnn.write_report(run, dataset, scores=scores)
    return time.perf_counter() - start_time


def main(source: str, repeats: int = 5) -> None:
    """Print the time and the size, and fail if either is over its limit."""
    is_within_limits = True
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as temp_dir,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        for num_classes in (10, 100):
            directory, dataset = Path(temp_dir, str(num_classes)), load_dataset(source, num_classes)
            model = models.Cifar10Net(num_classes=num_classes)
            jaxcnn.fit(model, dataset, epochs=1, out=directory, report=False, verbose=False)
            times = [pool.submit(time_report, source, directory).result() for _ in range(repeats)]
            seconds, megabytes = statistics.median(times), (directory / "report.html").stat().st_size / 1e6
            print(f"{num_classes} classes: {seconds:.2f} s (slowest {max(times):.2f}), {megabytes:.2f} MB")
            is_within_limits &= seconds < MAX_SECONDS and megabytes < MAX_MEGABYTES
    raise typer.Exit(0 if is_within_limits else 1)


if __name__ == "__main__":
    typer.run(main)
