"""Expected test accuracy: 94.2% (one seed). CIFAR-10 in minimal training time, on a CPU, GPU or TPU."""

from typing import Any

import jax

import jaxcnn
from jaxcnn import terminal
from jaxcnn.cli import run_experiment
from jaxcnn.runs import RunDirectory


def main(
    data: str = "cifar10", epochs: int | None = None, batch_size: int | None = None, **run_options: Any
) -> None:
    """Train on CIFAR-10. --data is a directory of its binary batches; else they are downloaded."""
    with jaxcnn.loading():
        dataset = jaxcnn.data.load(data, hold_out=0)
    if jax.default_backend() != "cpu":  # the preset's small batches would leave an accelerator idle
        batch_size = batch_size or 1000
    settings: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "watch": 500} | run_options
    is_resuming = run_options.get("resume") and RunDirectory(run_options.get("out", "")).is_run
    if not is_resuming:  # a resumed run keeps its saved schedule
        settings |= {"epochs": epochs or 8, "resolutions": (1,)}
    run = jaxcnn.train(dataset, "best", pretrained=False, augment=True, mirror=True, **settings)
    jaxcnn.show_result(run)
    terminal.stdout.print(f"training took {run.metrics['train_seconds']:.1f} s, compiling included")


if __name__ == "__main__":
    run_experiment(main)
