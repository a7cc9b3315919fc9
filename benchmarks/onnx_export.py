"""Exported files in onnxruntime: their latency against timm's, and their agreement with `predict`.

python dev.py --group peers python -m benchmarks.onnx_export speed
python -m benchmarks.onnx_export agreement RUN IMAGES
"""

import functools
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import typer
from PIL import Image, ImageOps

import jaxcnn
from jaxcnn import terminal
from jaxcnn.training.overrides import parse_overrides
from jaxcnn.training.resolution import build_probe_job
from jaxcnn.training.runner import run_job

NUM_CLASSES, BATCH_SIZES, SECONDS_PER_ROUND = 10, (1, 16), 0.25
TIMM_NAMES = {
    "resnet18": "resnet18",
    "mobilenetv3_large": "mobilenetv3_large_100",
    "efficientnet_b0": "efficientnet_b0",
    "convnext_tiny": "convnext_tiny",
}

app = typer.Typer()


def create_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows other sessions
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def export_from_jaxcnn(name: str, pooling: str, directory: Path) -> onnxruntime.InferenceSession:
    images = np.random.default_rng(0).integers(0, 256, (NUM_CLASSES, 224, 224, 3), np.uint8)
    dataset = jaxcnn.data.load((images, np.arange(NUM_CLASSES)), hold_out=0, quiet=True)
    overrides = parse_overrides({"out": directory / pooling, "report": False, "verbose": False})
    overrides = replace(overrides, backbone_fields={"pooling": pooling})
    run = run_job(build_probe_job(dataset, jaxcnn.pretrained(name), overrides))
    return create_session(jaxcnn.export(run, directory / f"{pooling}.onnx")[0])


def export_from_timm(name: str, directory: Path) -> onnxruntime.InferenceSession:
    import timm
    import torch

    model = timm.create_model(TIMM_NAMES[name], num_classes=NUM_CLASSES, exportable=True).eval()
    batch = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(
        model, (torch.zeros(2, 3, 224, 224),), directory / "timm.onnx", dynamic_shapes=batch, verbose=False
    )
    return create_session(directory / "timm.onnx")


def measure_milliseconds(session: onnxruntime.InferenceSession, images: np.ndarray) -> float:
    run = functools.partial(session.run, None, {session.get_inputs()[0].name: images})
    times: list[float] = []
    while sum(times) < SECONDS_PER_ROUND:
        start_time = time.perf_counter()
        run()
        times.append(time.perf_counter() - start_time)
    return 1000 * min(times)


@app.command("speed")
def compare_latency(models: str = ",".join(TIMM_NAMES), rounds: int = 5) -> None:
    """Time both exports. timm's takes normalized floats, and that preprocessing is not counted."""
    rows = []
    for name in models.split(","):
        with tempfile.TemporaryDirectory() as directory:
            sessions = [export_from_timm(name, Path(directory))]
            sessions += [export_from_jaxcnn(name, pooling, Path(directory)) for pooling in ("last", "stages")]
        for batch_size in BATCH_SIZES:
            pixels = np.random.default_rng(0).integers(0, 256, (batch_size, 224, 224, 3), np.uint8)
            floats = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) / np.float32(255))
            times = [
                list(map(measure_milliseconds, sessions, (floats, pixels, pixels))) for _ in range(rounds)
            ]
            timm_ms, last_ms, stages_ms = np.median(times, axis=0)
            ratios = f"{last_ms / timm_ms:.2f}", f"{stages_ms / timm_ms:.2f}"
            rows.append([name, batch_size, f"{timm_ms:.1f}", f"{last_ms:.1f}", *ratios])
    headings = ["", "batch", "timm, ms", "jaxcnn, ms", "ratio", "with the default head"]
    terminal.print_table(terminal.format_table(headings, rows))


@app.command("agreement")
def measure_agreement(run_path: Path, image_directory: Path, count: int = 100) -> None:
    """Print quantiles of the largest difference per image between the export's and `predict`'s outputs."""
    run, files = jaxcnn.load(run_path), jaxcnn.data.find_images(image_directory)
    files = files[:: max(len(files) // count, 1)][:count]
    with tempfile.TemporaryDirectory() as directory:
        session = create_session(jaxcnn.export(run, Path(directory, "model.onnx"))[0])
    decoded = [np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("RGB")) for file in files]
    resized = np.broadcast_to(pixels := run.preprocessing.read(files), (*pixels.shape[:3], 3))
    for title, onnx_inputs, predict_inputs in [
        ("at the run's size", list(resized), files),
        ("at their own size, against predict on the same pixels", decoded, decoded),
        ("at their own size, against predict on the files", decoded, files),
    ]:
        actual = np.concatenate([session.run(None, {"images": image[None]})[0] for image in onnx_inputs])
        expected = [list(prediction.probabilities.values()) for prediction in run.predict(predict_inputs)]
        quantiles = np.quantile(np.abs(actual - expected).max(axis=1), [0.5, 0.95, 1])
        print("{}: median {:.2g}, 95th percentile {:.2g}, max {:.2g}".format(title, *quantiles))


if __name__ == "__main__":
    app()
