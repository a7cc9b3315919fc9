"""`jaxcnn train` under each preset, compared with the Keras tutorial for the same data.

    python dev.py --group peers python -m benchmarks.presets cifar10 DIRECTORY

Times are of whole commands, from a cold cache. With --keras-epochs N, Keras stops early, and its other epochs
are extrapolated at the rate of those after the first.
"""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.processes import run_python, time_command
from jaxcnn import terminal


def time_keras(name: str, directory: Path, epochs: int | None) -> float:
    flags = ["--epochs", epochs] if epochs else []
    seconds, _, stdout = run_python("-m", "benchmarks.keras_tutorial", name, directory, *flags)
    result = json.loads(stdout.splitlines()[-1])
    skipped_epochs = result["total_epochs"] - len(result["seconds"])
    return seconds + skipped_epochs * statistics.fmean(result["seconds"][1:])


def time_preset(directory: Path, preset: str, seed: int) -> tuple[float, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as temp_dir:
        run = Path(temp_dir, "run")
        flags = ["--no-pretrained", "--preset", preset, "--seed", seed, "--hold-out", 0, "--out", run]
        seconds = time_command("train", directory, *flags, JAXCNN_CACHE=f"{temp_dir}/cache")
        return seconds, json.loads((run / "metrics.json").read_text("utf-8"))


def main(
    name: Annotated[str, typer.Argument(metavar="cifar10|mnist|cats_dogs|arabic")],
    directory: Path,
    presets: str = "quick,standard,best",
    seeds: Annotated[int, typer.Option(help="Seeds per preset; best always uses one.")] = 3,
    keras_epochs: Annotated[int | None, typer.Option(min=2)] = None,
) -> None:
    keras_seconds = time_keras(name, directory, keras_epochs)
    rows = [["Keras", "", "", "", f"{keras_seconds:.0f}", "", ""]]
    for preset in presets.split(","):
        results = [time_preset(directory, preset, seed) for seed in range(1 if preset == "best" else seeds)]
        times, runs = zip(*results, strict=True)
        accuracies = [run["test_accuracy"] for run in runs]
        rows.append(
            [
                preset,
                f"{statistics.fmean(accuracies):.2%}",
                " ".join(f"{accuracy:.2%}" for accuracy in accuracies),
                runs[0]["views"],
                " ".join(f"{seconds:.0f}" for seconds in times),
                f"{statistics.fmean(run['train_seconds'] for run in runs):.0f}",
                f"{keras_seconds / statistics.fmean(times):.2f}x",
            ]
        )
    headings = [name, "test accuracy", "by seed", "views", "seconds", "training", "speedup"]
    terminal.print_table(terminal.format_table(headings, rows))


if __name__ == "__main__":
    typer.run(main)
