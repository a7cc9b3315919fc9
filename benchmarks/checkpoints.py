"""An upper bound on the checkpointing overhead in a tutorial's training time.

    python -m benchmarks.checkpoints cifar10 path/to/cifar-10-batches-bin

The difference between two runs is smaller than the timing noise, so each save is made synchronous
and timed. Saving asynchronously, as `fit` does, costs no more than that.
"""

import tempfile
import time
from unittest import mock

import typer

import jaxcnn
from benchmarks.frameworks import TUTORIALS
from jaxcnn import data
from jaxcnn.training.checkpointer import Checkpointer
from jaxcnn.training.state import LoopState


def main(tutorial: str, source: str, epochs: int = 4) -> None:
    case = {case.name: case for case in TUTORIALS}[tutorial]
    model = case.model
    dataset = data.load(source, size=model.input_shape[:2], hold_out=0)
    save, seconds = Checkpointer.save, []

    def save_and_time(checkpointer: Checkpointer, state: LoopState, *, wait: bool = True) -> None:
        start_time = time.perf_counter()
        save(checkpointer, state, wait=True)
        seconds.append(time.perf_counter() - start_time)

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Checkpointer, "save", save_and_time):
        settings = {"optimizer": case.optimizer, "batch_size": case.batch_size, "epochs": epochs}
        total = jaxcnn.fit(model, dataset, out=out, report=False, **settings).metrics["train_seconds"]
    print(f"{len(seconds)} saves took {sum(seconds):.2f} s of {total:.1f} s: {sum(seconds) / total:.1%}")


if __name__ == "__main__":
    typer.run(main)
