"""The presets on data of other sizes, shapes and class counts than their rules were tuned on.

    python -m benchmarks.other_data CIFAR10 MNIST CATS_DOGS AHCD

Each dataset is sampled from a training split, and evaluated on other images of that split.
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import typer

import jaxcnn
from jaxcnn import data, terminal

VALIDATION_SIZE = 1000
Examples = tuple[np.ndarray, np.ndarray]


def read_shuffled(directory: Path, size: int | None = None) -> Examples:
    split = data.load(directory, size=size, hold_out=0, quiet=True).train
    order = np.random.default_rng(0).permutation(len(split))
    return split.images[order], split.labels[order]


def sample_splits(examples: Examples, per_class: int, num_classes: int | None = None) -> dict[str, Examples]:
    images, labels = examples
    class_indices = [np.flatnonzero(labels == label) for label in np.unique(labels)[:num_classes]]
    slices = {"train": slice(per_class), "validation": slice(-VALIDATION_SIZE // len(class_indices), None)}
    rows = {name: np.concatenate([ids[part] for ids in class_indices]) for name, part in slices.items()}
    return {name: (images[indices], labels[indices]) for name, indices in rows.items()}


def apply_random_tint(examples: Examples) -> Examples:
    images, labels = examples
    colors = np.random.default_rng(0).uniform(0.3, 1, (len(images), 1, 1, 3))
    return (images * colors).astype(np.uint8), labels


def concatenate_pairs(examples: Examples, count: int) -> Examples:
    images, labels = examples
    left, right = np.random.default_rng(0).integers(len(images), size=(2, count))
    return np.concatenate([images[left], images[right]], axis=2), 10 * labels[left] + labels[right]


def generate_cases(cifar10: Path, mnist: Path, cats_dogs: Path, ahcd: Path) -> Iterator[tuple[str, dict]]:
    yield "CIFAR-10", sample_splits(read_shuffled(cifar10), 50)
    yield "CIFAR-10, three classes", sample_splits(read_shuffled(cifar10, 8), 1000, num_classes=3)
    yield "Cats and dogs", sample_splits(read_shuffled(cats_dogs, 224), 100)
    yield "Arabic letters", sample_splits(read_shuffled(ahcd), 50)
    yield "Tinted digits", sample_splits(apply_random_tint(read_shuffled(mnist, 20)), 100)
    digits = sample_splits(read_shuffled(mnist, 10), 5000)
    pairs = {
        "train": concatenate_pairs(digits["train"], 100_000),
        "validation": concatenate_pairs(digits["validation"], VALIDATION_SIZE),
    }
    yield "Two-digit numbers", pairs


def main(cifar10: Path, mnist: Path, cats_dogs: Path, ahcd: Path, presets: str = "quick,standard") -> None:
    rows = []
    for name, splits in generate_cases(cifar10, mnist, cats_dogs, ahcd):
        shape = splits["train"][0].shape
        dataset = data.load(splits, size=shape[1:3], quiet=True)
        row = [name, f"{shape[0]:,}", "x".join(map(str, shape[1:])), str(len(dataset.classes))]
        for preset in presets.split(","):
            with tempfile.TemporaryDirectory() as out:
                start_time = time.perf_counter()
                run = jaxcnn.train(dataset, preset, pretrained=False, out=out, report=False)
                seconds = time.perf_counter() - start_time
                row.append(f"{run.metrics['validation_accuracy']:.1%} in {seconds:.0f} s")
        is_flipped = (run.manifest.settings["augment"] or {}).get("horizontal_flip")
        rows.append([*row, "yes" if is_flipped else "no"])
    headings = ["data", "images", "shape", "classes", *presets.split(","), "flipped"]
    terminal.print_table(terminal.format_table(headings, rows))


if __name__ == "__main__":
    typer.run(main)
