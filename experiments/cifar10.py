"""Expected test accuracy: 69.7% (seed 0; published: 69.18%). CIFAR-10 with two convolutions."""

from typing import Any, Literal

import jaxcnn
from jaxcnn import models
from jaxcnn.cli import run_experiment


def main(
    data: str = "cifar10",
    model: Literal["cifar10", "dense"] = "cifar10",
    epochs: int = 10,
    **run_options: Any,
) -> None:
    """Train on CIFAR-10. --data is a directory of its binary batches; by default they are downloaded.

    --model dense trains the tutorial's baseline without convolutions (expected test accuracy: 47.4%).
    """
    with jaxcnn.loading():
        dataset = jaxcnn.data.load(data, hold_out=0)
    network = models.create(model, num_classes=len(dataset.classes))
    run = jaxcnn.fit(network, dataset, optimizer="adam", batch_size=32, epochs=epochs, **run_options)
    jaxcnn.evaluate(run, dataset).show()


if __name__ == "__main__":
    run_experiment(main)
