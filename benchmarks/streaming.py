"""A directory of 224 px images that exceeds memory: input throughput, and a run under a memory limit.

    python benchmarks/streaming.py generate DIRECTORY
    python benchmarks/streaming.py pipeline DIRECTORY
    python benchmarks/streaming.py train DIRECTORY

`train` is for Linux, where the kernel enforces the limit on the process's writable memory.
"""

import math
import multiprocessing
import resource
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import typer
from PIL import Image

from jaxcnn import data
from jaxcnn.parallel import count_cores, map_in_threads

IMAGE_SIZE, BATCH_SIZE = 224, 32

app = typer.Typer()


@app.command("generate")
def generate_images(directory: Path, images: int = 28_000) -> None:
    """Write JPEGs of smooth color and noise, half of them reddish and half bluish."""
    noise = np.random.default_rng(0).integers(0, 24, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)

    def write_image(index: int) -> None:
        colors = np.random.default_rng(index).integers(0, 180, (8, 8, 3), np.uint8)
        colors[..., 2 * (index % 2)] += 50
        background = Image.fromarray(colors).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
        pixels = np.asarray(background) + noise
        Image.fromarray(pixels).save(directory / ("red", "blue")[index % 2] / f"{index}.jpg", quality=85)

    for name in ("red", "blue"):
        (directory / name).mkdir(parents=True)
    list(map_in_threads(write_image, range(images)))


def decode_with_pillow(path: str) -> None:
    with Image.open(path) as image:
        image.load()


@app.command("pipeline")
def measure_pipeline(directory: Path, images: int = 8_000, repeats: int = 3) -> None:
    """Time shuffled batches through `data.fetch`, and Pillow alone with one process per core."""
    with multiprocessing.Pool(count_cores()) as pool:
        train = data.load(directory, size=IMAGE_SIZE, stream=True, hold_out=0).train
        order = np.random.default_rng(0).permutation(len(train))[: images // BATCH_SIZE * BATCH_SIZE]
        paths, requests = [train.names[row] for row in order], list(order.reshape(-1, BATCH_SIZE))
        workloads = {
            "Pillow": lambda: pool.map(decode_with_pillow, paths),
            "jaxcnn": lambda: sum(map(len, data.fetch(train.images, requests))),
        }
        rates: dict[str, list[float]] = {name: [] for name in workloads}
        for _ in range(1 + repeats):  # the first round is warm-up
            for name, workload in workloads.items():
                start_time = time.perf_counter()
                workload()
                rates[name].append(len(order) / (time.perf_counter() - start_time))
    jaxcnn_rate, pillow_rate = (statistics.median(rates[name][1:]) for name in ("jaxcnn", "Pillow"))
    print(f"jaxcnn: {jaxcnn_rate:,.0f} images/s, {jaxcnn_rate / pillow_rate:.0%} of Pillow's rate")
    print(f"Pillow on {count_cores()} cores: {pillow_rate:,.0f} images/s")


@app.command("train")
def train_under_memory_limit(directory: Path, limit_gb: float = 2, epochs: int = 2) -> None:
    """Train a small model with no option but the size, and sample the resident memory."""
    resource.setrlimit(resource.RLIMIT_DATA, (int(limit_gb * 1e9),) * 2)
    import jaxcnn
    from jaxcnn import models

    dataset = data.load(directory, size=IMAGE_SIZE)
    decoded_bytes = sum(math.prod(split.images.shape) for split in dataset.splits.values())
    print(f"{decoded_bytes / 1e9:.2f} GB of pixels, a limit of {limit_gb} GB")

    rss_samples, done = [], threading.Event()

    def sample_memory() -> None:
        while not done.wait(0.1):
            rss_samples.append(psutil.Process().memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    temp_dir = tempfile.TemporaryDirectory()
    model = models.ConvNet(2, convs=(models.Conv(8, kernel=8, stride=8), models.Conv(8, kernel=4, stride=4)))
    run = jaxcnn.fit(model, dataset, epochs=epochs, batch_size=BATCH_SIZE, out=temp_dir.name, report=False)
    done.set()
    peaks = " ".join(f"{part.max() / 1e6:.0f}" for part in np.array_split(rss_samples, 10))
    print(f"Peak resident MB in each tenth of the run: {peaks}")
    print(f"Validation accuracy: {run.metrics['validation_accuracy']:.1%}")


if __name__ == "__main__":
    app()
