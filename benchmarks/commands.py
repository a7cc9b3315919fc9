"""Time every feature from the command line and from Python, on small and large inputs and a custom module.

    python dev.py --group peers python -m benchmarks.commands CIFAR10 CATS_DOGS

A command's time includes Python's start-up. A Python call's time excludes imports, and includes compilation.
"""

import importlib.util
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import typer

from benchmarks.processes import measure_medians, run_python, time_command

KERAS_PREDICT_SCRIPT = """
import sys, keras, numpy as np
model = keras.saving.load_model(sys.argv[1], compile=False)
image = keras.utils.img_to_array(keras.utils.load_img(sys.argv[2], target_size=model.input_shape[1:3]))
print(model.predict(image[None] / 255, verbose=0))
"""
KERAS_SAVE_SCRIPT = """
import sys
from benchmarks.frameworks.keras_workloads import build_keras_model
from jaxcnn import models
build_keras_model(models.create("cats_dogs"), "adam").save(sys.argv[1])
"""
TIMING_TEMPLATE = """
import time, jaxcnn
from jaxcnn import data, models
from benchmarks.frameworks.custom_models import Separable
jaxcnn.fit, jaxcnn.export
start_time = time.perf_counter()
{}
print(time.perf_counter() - start_time)
"""


def time_python_call(call: str) -> float:
    return float(run_python("-c", TIMING_TEMPLATE.format(call)).stdout.split()[-1])


def compare_interfaces(title: str, arguments: list[Any], call: str) -> None:
    seconds = time_command(*arguments), time_python_call(call)
    print("{:40} command {:6.1f} s   Python {:6.1f} s".format(title, *seconds), flush=True)


def time_training(run: str, source: str, size: int, flags: list[str], model: str, rounds: int) -> None:
    """Print training times, and leave a trained run at `run`."""
    time_command("inspect", source, "--size", size)  # warm the cache for both interfaces
    command = ["train", source, *flags, "--size", size, "--epochs", 1, "--hold-out", 0, "--overwrite"]
    dataset = f"data.load({source!r}, size={size}, hold_out=0)"
    call = f"jaxcnn.fit({model}, {dataset}, epochs=1, schedule='cosine', overwrite=True, out={run!r})"
    timers = {
        "command": lambda: time_command(*command, "--out", run),
        "Python": lambda: time_python_call(call),
    }
    results: dict[str, list[list[float]]] = {interface: [] for interface in timers}
    for _ in range(rounds):
        for interface, timer in timers.items():
            seconds = timer()
            metrics = json.loads(Path(run, "metrics.json").read_text())
            results[interface].append([seconds, metrics["train_seconds"], metrics["images_per_second"]])
    for interface, rows in results.items():
        total, training, rate = map(statistics.median, zip(*rows, strict=True))
        print(f"train {model}, {interface}: {total:.1f} s, {training:.1f} s training, {rate:,.0f} images/s")


def time_run_commands(run: str, source: str, cats_dogs: Path, flags: list[str], load_call: str) -> None:
    image = find_test_image(cats_dogs)
    splits = [str(cats_dogs / "training_set"), str(cats_dogs / "test_set")]
    for title, arguments, call in [
        ("evaluate", ["evaluate", run, source], f"jaxcnn.evaluate({load_call}, {source!r})"),
        ("predict one image", ["predict", run, image], f"{load_call}.predict({image!r})"),
        ("predict 10,000 images", ["predict", run, *splits], f"{load_call}.predict({splits!r})"),
        ("report", ["report", run], f"jaxcnn.write_report({load_call})"),
        ("export", ["export", run, f"{run}.jax"], f"jaxcnn.export({load_call}, '{run}2.jax')"),
    ]:
        compare_interfaces(f"  {title}", [*arguments, *flags], call)


def compare_with_keras(run: str, cifar10: Path, cats_dogs: Path, directory: str) -> None:
    run_python("-c", KERAS_SAVE_SCRIPT, keras_path := f"{directory}/cats_dogs.keras")
    image = find_test_image(cats_dogs)
    seconds, keras_seconds = measure_medians(
        lambda: time_command("predict", run, image),
        lambda: run_python("-c", KERAS_PREDICT_SCRIPT, keras_path, image).seconds,
    )
    print(f"predict one image: {seconds:.2f} s, Keras {keras_seconds:.2f} s ({seconds / keras_seconds:.2f}x)")
    megabytes, keras_megabytes = (
        run_python("-m", *arguments, "--epochs", 1).peak_megabytes
        for arguments in (
            ["experiments.cifar10", "--data", cifar10, "--out", f"{directory}/memory"],
            ["benchmarks.keras_tutorial", "cifar10", cifar10],
        )
    )
    print(f"peak memory of the CIFAR-10 experiment: {megabytes:,.0f} MB, Keras {keras_megabytes:,.0f} MB")


def find_test_image(cats_dogs: Path) -> str:
    return str(next((cats_dogs / "test_set").rglob("*.jpg")))


def main(cifar10: Path, cats_dogs: Path, rounds: int = 3) -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JAXCNN_CACHE"] = f"{directory}/cache"
        print(f"inspect 10,000 images, from a cold cache: {time_command('inspect', cats_dogs):.1f} s")
        for name, source, size in (("cifar10", str(cifar10), 32), ("cats_dogs", str(cats_dogs), 64)):
            run = f"{directory}/{name}"
            time_training(run, source, size, ["--model", name], f"models.create({name!r})", rounds)
            time_run_commands(run, source, cats_dogs, [], f"jaxcnn.load({run!r})")
        run, flags = f"{directory}/custom", ["--module", "benchmarks.frameworks.custom_models:Separable"]
        time_training(run, str(cats_dogs), 44, flags, "Separable(2)", 1)
        time_run_commands(run, str(cats_dogs), cats_dogs, flags, f"jaxcnn.load({run!r}, Separable(2))")
        compare_interfaces("summary", ["summary", "resnet50"], "jaxcnn.summarize(models.create('resnet50'))")
        (help_seconds,) = measure_medians(lambda: time_command("--help"))
        print(f"--help {help_seconds:.2f} s, models {time_command('models'):.1f} s")
        if importlib.util.find_spec("keras"):
            compare_with_keras(f"{directory}/cats_dogs", cifar10, cats_dogs, directory)


if __name__ == "__main__":
    typer.run(main)
