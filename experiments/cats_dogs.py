"""Expected test accuracy: 79.9% (mean of 2 seeds; published: 80.5%). Cats and dogs, with augmentation."""

from pathlib import Path
from typing import Any

import jaxcnn
from jaxcnn import models, terminal
from jaxcnn.cli import run_experiment

DOWNLOAD_INSTRUCTIONS = """This dataset cannot be downloaded automatically. It is part of Dogs vs. Cats:
https://www.kaggle.com/c/dogs-vs-cats/data. Pass as --data a directory with training_set/ and test_set/,
each with a subdirectory per class, and with the images to classify in single_prediction/."""


def main(
    data: Path | None = None, epochs: int = 25, augment: bool = True, average: bool = True, **run_options: Any
) -> None:
    """Train on images of cats and dogs. With --no-augment the model overfits.

    With --no-average it ends, as the tutorial does, on the last step's weights rather than a moving average.
    """
    if data is None:
        raise jaxcnn.JaxcnnError(DOWNLOAD_INSTRUCTIONS)
    with jaxcnn.loading():
        dataset = jaxcnn.data.load(data, size=64, channels=3, resize="stretch", hold_out=0)
    run = jaxcnn.fit(
        models.CatsDogsNet(num_classes=len(dataset.classes)),
        dataset,
        optimizer="adam",
        augment=jaxcnn.Augment(shear=0.2, zoom=0.2, horizontal_flip=True) if augment else None,
        average_decay=0.999 if average else None,  # else accuracy varies by 2 points between epochs
        batch_size=32,
        epochs=epochs,
        **run_options,
    )
    jaxcnn.evaluate(run, dataset).show()

    if (directory := data / "single_prediction").is_dir():
        for prediction in run.predict(directory):
            probability = max(prediction.probabilities.values())
            terminal.print_line(f"{prediction.file}: {prediction.label} ({probability:.0%})")


if __name__ == "__main__":
    run_experiment(main)
