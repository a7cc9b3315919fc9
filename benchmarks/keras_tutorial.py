"""A tutorial's whole script in Keras: read the files, train, and score the test split.

    python -m benchmarks.keras_tutorial cifar10 DIRECTORY [--epochs N]

Its last line is JSON, with the test accuracy and the seconds that each epoch took.
"""

import gzip
import json
import re
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
import typer

from benchmarks.frameworks.keras_workloads import build_keras_model
from jaxcnn import models

Generator = tf.keras.preprocessing.image.ImageDataGenerator


def load_cifar10(directory: Path) -> dict[str, Any]:
    def read_split(pattern: str) -> tuple[np.ndarray, np.ndarray]:
        files = sorted(directory.glob(pattern))
        rows = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, 3073)
        return rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1) / np.float32(255), rows[:, 0]

    images, labels = read_split("data_batch_*.bin")
    return {"x": images, "y": labels, "validation_data": read_split("test_batch.bin")}


def load_mnist(directory: Path) -> dict[str, Any]:
    def read_split(split: str) -> tuple[np.ndarray, np.ndarray]:
        images, labels = (
            np.frombuffer(gzip.decompress((directory / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8)
            for name in ("images-idx3", "labels-idx1")
        )
        return images[16:].reshape(-1, 28, 28, 1) / np.float32(255), labels[8:]

    images, labels = read_split("train")
    return {"x": images, "y": labels, "validation_data": read_split("t10k")}


def load_cats_dogs(directory: Path) -> dict[str, Any]:
    def iterate_split(split: str, **augmentation: Any) -> Any:
        generator = Generator(rescale=1 / 255, **augmentation)
        return generator.flow_from_directory(directory / split, (64, 64), class_mode="binary")

    training = iterate_split("training_set", shear_range=0.2, zoom_range=0.2, horizontal_flip=True)
    return {"x": training, "validation_data": iterate_split("test_set")}


def load_arabic(directory: Path) -> dict[str, Any]:
    def read_split(split: str) -> tuple[np.ndarray, np.ndarray]:
        images, labels = (
            pd.read_csv(next(directory.glob(f"csv{split}{kind}*")), header=None).to_numpy()
            for kind in ("Images", "Label")
        )
        return images.reshape(-1, 32, 32, 1).astype(np.float32) / 255, labels[:, 0] - 1

    (images, labels), (test_images, test_labels) = read_split("Train"), read_split("Test")
    generator = Generator(rotation_range=10, zoom_range=0.1, width_shift_range=0.1, height_shift_range=0.1)
    mean = images.mean(axis=0)
    return {
        "x": generator.flow(images - mean, labels, batch_size=100),
        "validation_data": (test_images - mean, test_labels),
    }


TUTORIALS = {
    "cifar10": (load_cifar10, "adam", 10),
    "mnist": (load_mnist, "sgd", 6),
    "cats_dogs": (load_cats_dogs, "adam", 25),
    "arabic": (load_arabic, "rmsprop", 30),
}


def main(name: str, directory: Path, epochs: int | None = None) -> None:
    load_data, optimizer, total_epochs = TUTORIALS[name]
    model = build_keras_model(models.create(name), optimizer)
    arguments, timestamps = load_data(directory), []
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: timestamps.append(time.perf_counter()))
    timestamps.append(time.perf_counter())
    history = model.fit(**arguments, epochs=epochs or total_epochs, callbacks=[callback], verbose=0).history
    accuracy = next(scores[-1] for key, scores in history.items() if re.fullmatch("val.*accuracy", key))
    seconds = np.diff(timestamps).tolist()
    print(json.dumps({"accuracy": accuracy, "total_epochs": total_epochs, "seconds": seconds}))


if __name__ == "__main__":
    typer.run(main)
