"""The memory of `jaxcnn predict` on 100,000 images of a 5,000-class run, and its output latency.

    python -m benchmarks.predict_many

The images are noise, and the run is barely trained: neither changes the memory. Linux only.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import typer
from PIL import Image

import jaxcnn

MAX_MEGABYTES, MAX_GROWTH = 1500, 1.1


def read_peak_megabytes(process: subprocess.Popen) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1024


def main(images: int = 100_000, classes: int = 5000) -> None:
    """Print the time and the peak memory at each tenth of the rows, and fail if it is high or grows."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        run, image_directory = Path(directory, "run"), Path(directory, "images")
        examples = rng.integers(256, size=(2 * classes, 32, 32, 3), dtype=np.uint8)
        dataset = jaxcnn.data.load((examples, np.arange(len(examples)) % classes), hold_out=0, quiet=True)
        jaxcnn.train(dataset, "quick", pretrained=False, epochs=1, out=run, report=False, verbose=False)
        image_directory.mkdir()
        for index in range(images):
            Image.fromarray(examples[index % len(examples)]).save(image_directory / f"{index}.jpg")

        command = [sys.executable, "-m", "jaxcnn", "predict", run, image_directory, "--csv"]
        start_time, peaks = time.monotonic(), []
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            for row_count, _ in enumerate(process.stdout):
                if row_count in (1, *range(images // 10, images + 1, images // 10)):
                    peaks.append(read_peak_megabytes(process))
                    seconds = time.monotonic() - start_time
                    print(f"{row_count:7,} rows after {seconds:5.1f} s, peak {peaks[-1]:.0f} MB")
    is_bounded = peaks[-1] < min(MAX_MEGABYTES, MAX_GROWTH * peaks[2])
    raise typer.Exit(0 if process.returncode == 0 and row_count == images and is_bounded else 1)


if __name__ == "__main__":
    typer.run(main)
