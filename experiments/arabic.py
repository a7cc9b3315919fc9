"""Expected test accuracy: 95.8% (mean of 3 seeds; published: 97%). 28 handwritten Arabic letters."""

from pathlib import Path
from typing import Any

import optax

import jaxcnn
from jaxcnn import models
from jaxcnn.cli import run_experiment

DOWNLOAD_INSTRUCTIONS = """This dataset cannot be downloaded automatically. It is the Arabic Handwritten
Characters Dataset: https://www.kaggle.com/datasets/mloey1/ahcd1. Pass its CSV directory as --data."""


def main(data: Path | None = None, epochs: int = 30, **run_options: Any) -> None:
    """Train on the Arabic Handwritten Characters Dataset."""
    if data is None:
        raise jaxcnn.JaxcnnError(DOWNLOAD_INSTRUCTIONS)
    # The files store each image transposed. Restoring the orientation lets the model classify new images.
    with jaxcnn.loading():
        dataset = jaxcnn.data.load(data, column_major=True, hold_out=0).centered()
    run = jaxcnn.fit(
        models.ArabicNet(num_classes=len(dataset.classes)),
        dataset,
        optimizer=optax.rmsprop(1e-3, decay=0.9, eps=1e-8, eps_in_sqrt=False),  # as Keras 2 defined it
        augment=jaxcnn.Augment(rotation=10, zoom=0.1, width_shift=0.1, height_shift=0.1),
        batch_size=100,
        drop_remainder=True,  # the tutorial's 134 steps per epoch
        epochs=epochs,
        **run_options,
    )
    jaxcnn.evaluate(run, dataset).show()


if __name__ == "__main__":
    run_experiment(main)
