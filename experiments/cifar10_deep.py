"""Expected test accuracy: 71.4% (seed 0; published: 71.28%). CIFAR-10 with three convolutions."""

from typing import Any

import jaxcnn
from jaxcnn import models
from jaxcnn.cli import run_experiment


def main(data: str = "cifar10", epochs: int = 10, **run_options: Any) -> None:
    """Train on CIFAR-10. --data is a directory of its binary batches; by default they are downloaded."""
    with jaxcnn.loading():
        dataset = jaxcnn.data.load(data, hold_out=0)
    model = models.Cifar10DeepNet(num_classes=len(dataset.classes))
    run = jaxcnn.fit(model, dataset, optimizer="adam", batch_size=32, epochs=epochs, **run_options)
    jaxcnn.evaluate(run, dataset).show()


if __name__ == "__main__":
    run_experiment(main)
