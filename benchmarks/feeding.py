"""Input pipeline throughput, device idle time, and the cost of resuming on a very large dataset.

    python -m benchmarks.feeding idle IMAGES [--hosts 2]
    python -m benchmarks.feeding cores IMAGES
    python -m benchmarks.feeding records DIRECTORY

IMAGES is a directory that `generate` has filled with JPEGs of ImageNet's typical size.
"""

import contextlib
import functools
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import typer
from PIL import Image
from sklearn.datasets import load_sample_images

import jaxcnn
from benchmarks import processes
from jaxcnn import data, parallel

IMAGE_SIZE, BATCH_SIZE = 224, 128

app = typer.Typer()


@app.command("generate")
def generate_images(image_root: Path, count: int = 4096) -> None:
    """Write random 500 x 375 px crops of two sample photographs."""
    sources = list(map(Image.fromarray, load_sample_images().images))
    rng = np.random.default_rng(0)
    for image_index in range(count):
        (directory := image_root / str(image_index % 2)).mkdir(parents=True, exist_ok=True)
        left, top = rng.integers(0, (140, 52)).tolist()
        crop = sources[image_index % 2].crop((left, top, left + 500, top + 375))
        crop.save(directory / f"{image_index}.jpg", quality=92)


def load_streamed(image_root: Path) -> data.Dataset:
    return data.load(image_root, size=IMAGE_SIZE, stream=True, hold_out=0, quiet=True)


def measure_read_rate(dataset: data.Dataset, steps: int, crop: float | None = None) -> float:
    """Return the batches per second that this host reads and transfers, without training."""
    from jaxcnn import backend, training
    from jaxcnn.training.batches import iterate_chunks

    sampler = training.BatchSampler(len(dataset.train), BATCH_SIZE, 0, crop=crop)
    with contextlib.closing(iterate_chunks(dataset.train, sampler, 0, 1000, backend.Placement())) as chunks:
        for _ in range(8):  # drain the prefetch buffer
            first_step = next(chunks).steps.stop
        backend.distributed.all_gather(None)
        step_count, start_time = 0, time.perf_counter()
        while step_count < steps:
            step_count = next(chunks).steps.stop - first_step
        return step_count / (time.perf_counter() - start_time)


@app.command("host", hidden=True)
def run_host(image_root: Path, out: Path, address: str, hosts: int, host_id: int) -> None:
    import flax.linen as nn
    import jax

    from jaxcnn import backend

    if hosts > 1:
        jaxcnn.connect(address, hosts, host_id)
    with jaxcnn.loading():
        dataset = load_streamed(image_root)
    seconds = max(backend.distributed.all_gather(1 / measure_read_rate(dataset, 96)))
    busy_intervals = []

    def simulate_step(_: object) -> np.ndarray:
        time.sleep(seconds)
        return np.zeros((), np.float32)

    def time_step(step: Callable[..., object], *arguments: object) -> object:
        """Collectives within a step count as busy time."""
        start_time, carry = time.perf_counter(), jax.block_until_ready(step(*arguments))
        busy_intervals.append((start_time, time.perf_counter()))
        return carry

    compile_loop = backend.compile_loop
    backend.compile_loop = lambda *args, **kwargs: functools.partial(time_step, compile_loop(*args, **kwargs))

    class SleepingModel(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            corner = jax.lax.stop_gradient(x[:, 0, 0])
            zero = jax.pure_callback(simulate_step, jax.ShapeDtypeStruct((), np.float32), corner.sum())
            return nn.Dense(2)(corner + zero)

    model, epochs, steps = SleepingModel(), 6, len(dataset.train) // BATCH_SIZE
    jaxcnn.fit(model, dataset, epochs=epochs, batch_size=BATCH_SIZE, out=out, report=False, verbose=False)
    starts, ends = np.array(busy_intervals[-(epochs - 1) * steps :]).T
    idle_fractions = backend.distributed.all_gather(1 - (ends - starts).sum() / (ends[-1] - starts[0]))
    # One host's delay keeps the others waiting within their steps, so the sum is the bound.
    idle_time = f"{max(idle_fractions):.1%} on a host, and at most {sum(idle_fractions):.1%}"
    print(f"a step of {seconds * 1000:.0f} ms: idle {idle_time}")


@app.command("idle")
def measure_idle_time(image_root: Path, hosts: int = 1) -> None:
    """Run `fit` with a step that sleeps for its batch's read time. The first epoch is warm-up."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as out, ThreadPoolExecutor(hosts) as pool:
        command = "-m", "benchmarks.feeding", "host", image_root, out, address, hosts
        first, *_ = pool.map(lambda host_id: processes.run_python(*command, host_id), range(hosts))
    print(first.stdout.splitlines()[-1])


@app.command("cores")
def estimate_core_count(image_root: Path, target_rate: int = 20_000) -> None:
    """Time random resized crops to 224 px, and estimate the cores for a rate, assuming linear scaling."""
    dataset, count = load_streamed(image_root), parallel.count_cores()
    for workers in (0, count):
        os.environ["JAXCNN_DECODE_WORKERS"] = str(workers)
        rate = BATCH_SIZE * measure_read_rate(dataset, 40, crop=0.08) / count
        print(f"{workers} workers: {rate:,.0f} images/s per core, so {target_rate / rate:.0f} cores")


def write_records(directory: Path, count: int, shards: int = 64) -> None:
    """Write TFRecords of small JPEGs in 100 classes, as tfds prepares them, but without checksums."""
    import tensorflow_datasets as tfds

    (dataset_directory := directory / "million/1.0.0").mkdir(parents=True)
    records, rng = [], np.random.default_rng(0)
    for image_index in range(5000):
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(buffer := io.BytesIO(), "jpeg")
        example = tfds.proto.tf_example_pb2.Example()
        example.features.feature["image"].bytes_list.value.append(buffer.getvalue())
        example.features.feature["label"].int64_list.value.append(image_index % 100)
        record = example.SerializeToString()
        records.append(len(record).to_bytes(8, "little") + bytes(4) + record + bytes(4))
    for shard in range(shards):
        content = b"".join(records[index] for index in rng.integers(0, len(records), count // shards))
        (dataset_directory / f"million-train.tfrecord-{shard:05}-of-{shards:05}").write_bytes(content)
    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=100)}
    split = tfds.core.SplitInfo("train", [count // shards] * shards, 0)
    tfds.folder_dataset.write_metadata(
        data_dir=dataset_directory,
        features=tfds.features.FeaturesDict(features),
        split_infos=[split],
        check_data=False,
    )


@app.command("records")
def measure_resumption(directory: Path, count: int = 1_000_000, seconds: int = 15) -> None:
    """Start a run, stop it, and resume it with an empty cache. Each run trains for `seconds`."""
    if not directory.exists():
        write_records(directory, count)
    with tempfile.TemporaryDirectory() as temp_dir:
        flags = ["--data-dir", directory, "--stream", "--hold-out=0", "--model=cifar10", "--batch-size=128"]
        checkpoint_flags = ["--out", f"{temp_dir}/run", "--resume", "--checkpoint-minutes", 0.001]
        checkpoints = Path(temp_dir, "run/checkpoints")
        for title in ("first", "resumed"):
            saved = set(checkpoints.glob("*"))
            start_time, resident_megabytes = time.perf_counter(), []
            process = subprocess.Popen(
                [sys.executable, "-m", "jaxcnn", "train", "million", *map(str, flags + checkpoint_flags)],
                env=os.environ | {"JAXCNN_CACHE": f"{temp_dir}/{title}"},
            )
            while set(checkpoints.glob("*")) <= saved and process.poll() is None:
                time.sleep(0.1)
            latency = time.perf_counter() - start_time
            for _ in range(5):
                time.sleep(seconds / 5)
                resident_megabytes.append(round(psutil.Process(process.pid).memory_info().rss / 1e6))
            process.send_signal(signal.SIGTERM)
            process.wait()
            print(
                f"{title}: first checkpoint after {latency:.0f} s, then {resident_megabytes} MB", flush=True
            )


if __name__ == "__main__":
    app()
