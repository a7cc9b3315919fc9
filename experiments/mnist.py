"""Expected test accuracy: 98.1% (seed 0; published: 97.84%). MNIST with dropout and plain SGD."""

from typing import Any

import jaxcnn
from jaxcnn import models
from jaxcnn.cli import run_experiment


def main(data: str = "mnist", epochs: int = 6, **run_options: Any) -> None:
    """Train on MNIST. --data is a directory of its four IDX files; by default they are downloaded."""
    with jaxcnn.loading():
        dataset = jaxcnn.data.load(data, hold_out=0)
    model = models.MnistNet(num_classes=len(dataset.classes))
    run = jaxcnn.fit(model, dataset, optimizer="sgd", batch_size=32, epochs=epochs, **run_options)
    jaxcnn.evaluate(jaxcnn.load(run.path), dataset).show()  # the tutorial evaluates the reloaded model


if __name__ == "__main__":
    run_experiment(main)
