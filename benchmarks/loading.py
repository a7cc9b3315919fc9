"""Loading times of jaxcnn and of Keras's two directory loaders.

    python benchmarks/loading.py CATS_DOGS AHCD

Needs the `peers` group. Each result is the median of runs in fresh processes, with imports excluded and the
files in the operating system's cache. Measurements are interleaved, so that conditions are the same.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import typer

IMAGE_SIZE = (64, 64)
SPLITS = ("training_set", "test_set")


def prepare_jaxcnn_images(directory: Path) -> Callable[[], object]:
    from jaxcnn import data

    return lambda: data.load(directory, size=IMAGE_SIZE)


def prepare_jaxcnn_table(directory: Path) -> Callable[[], object]:
    from jaxcnn import data

    return lambda: data.load(directory)


def prepare_keras_generator(directory: Path) -> Callable[[], object]:
    from tensorflow.keras.preprocessing.image import ImageDataGenerator

    def iterate_once() -> None:
        for split in SPLITS:
            batches = ImageDataGenerator(rescale=1 / 255).flow_from_directory(directory / split, IMAGE_SIZE)
            for index in range(len(batches)):
                batches[index]

    return iterate_once


def prepare_keras_dataset(directory: Path) -> Callable[[], object]:
    import keras
    import tensorflow as tf

    tf.zeros(1)  # exclude TensorFlow's initialization from the timing

    def iterate_once() -> None:
        for split in SPLITS:
            for _ in keras.utils.image_dataset_from_directory(directory / split, image_size=IMAGE_SIZE):
                pass

    return iterate_once


def time_in_subprocess(prepare: Callable[[Path], Callable[[], object]], directory: Path, cache: str) -> float:
    script = f"import loading, sys; loading.time_load(loading.{prepare.__name__}, sys.argv[1])"
    environment = os.environ | {"JAXCNN_CACHE": cache, "PYTHONPATH": str(Path(__file__).parent)}
    result = subprocess.run(
        [sys.executable, "-c", script, directory], env=environment, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
    return float(result.stdout.split()[-1])


def time_load(prepare: Callable[[Path], Callable[[], object]], directory: str) -> None:
    load = prepare(Path(directory))
    start_time = time.perf_counter()
    load()
    print(time.perf_counter() - start_time)


def copy_every_tenth_image(directory: Path, destination: Path) -> None:
    for split in SPLITS:
        for file in sorted((directory / split).glob("*/*.jpg"))[::10]:
            (destination / file.relative_to(directory)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, destination / file.relative_to(directory))


def main(cats_dogs: Path, ahcd: Path, repeats: int = 5) -> None:
    times: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as subset:
        copy_every_tenth_image(cats_dogs, Path(subset))
        cases = {
            "first load": (prepare_jaxcnn_images, cats_dogs),
            "second load": (prepare_jaxcnn_images, cats_dogs),
            "first load of a tenth": (prepare_jaxcnn_images, Path(subset)),
            "first load with a hold-out": (prepare_jaxcnn_images, cats_dogs / SPLITS[0]),
            "second load with a hold-out": (prepare_jaxcnn_images, cats_dogs / SPLITS[0]),
            "flow_from_directory": (prepare_keras_generator, cats_dogs),
            "image_dataset_from_directory": (prepare_keras_dataset, cats_dogs),
            "AHCD's tables": (prepare_jaxcnn_table, ahcd),
        }
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as cache:
                for name, case in cases.items():
                    times.setdefault(name, []).append(time_in_subprocess(*case, cache))

    first_load = statistics.median(times["first load"])
    for name, runs in times.items():
        median = statistics.median(runs)
        time_range = f"({min(runs):.2f} to {max(runs):.2f})"
        print(f"{name:<30}{median:5.2f} s {time_range}{median / first_load:6.2f} x the first load")


if __name__ == "__main__":
    typer.run(main)
