"""Draw the images in this directory: `python docs/images/draw.py`. The screenshot needs chromium on PATH."""

import io
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_sample_image

import jaxcnn
from jaxcnn import data, models
from jaxcnn.analysis import figures, filters, walkthrough
from jaxcnn.analysis.pictures import Panel, format_shape, to_image, to_pixels

OUTPUT_DIRECTORY = Path(__file__).parent
CHROMIUM = (
    "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --window-size=1100,1778"
)


def save_image(name: str, image: Figure | Image.Image) -> None:
    if isinstance(image, Figure):
        image.savefig(buffer := io.BytesIO(), dpi=90)
        image = Image.open(buffer)
    image = image.convert("RGB")
    if name.endswith(".png"):
        image = image.quantize(method=Image.Quantize.FASTOCTREE)  # a third of the size
    image.save(OUTPUT_DIRECTORY / name, optimize=True)


def draw_one_layer() -> None:
    image = np.asarray(to_image(load_sample_image("china.jpg")[:, :427], 160))
    save_image("planes.jpg", figures.gallery(walkthrough.build_plane_panels(image), width=1.6))
    save_image("kernels.jpg", figures.gallery(walkthrough.build_kernel_panels(image), width=1.6))

    square = np.pad(np.ones((4, 2)), ((1, 1), (2, 2)))
    convolved = filters.convolve(square, "sobel-vertical")
    activations = filters.relu(convolved)
    steps = {
        "image": square,
        "kernel": filters.KERNELS["sobel-vertical"],
        "convolution": convolved,
        "ReLU": activations,
        "max pool": filters.pool(activations),
        "average pool": filters.pool(activations, kind="average"),
    }
    panels = [Panel(to_pixels(x, -4, 4), (name, format_shape(x.shape)), x) for name, x in steps.items()]
    save_image("numbers.png", figures.gallery({"": panels}, width=1.6))


def draw_trained_model(directory: Path) -> None:
    digits = data.load("digits")
    blocks = (models.Conv(16, padding="same"), models.Conv(32, padding="same", pool=models.Pool()))
    run = jaxcnn.fit(
        models.ConvNet(10, blocks, (models.Dense(64, dropout=0.25),)),
        digits,
        epochs=12,
        augment=jaxcnn.Augment(rotation=10),
        out=directory / "digits",
        report=False,
    )
    save_image("network.png", figures.architecture(jaxcnn.summarize(run)))
    save_image("feature-maps.png", figures.feature_maps(run, digits.train.images[3], count=8))
    save_image("curves.png", figures.curves(run))

    flags = [f"--user-data-dir={directory / 'profile'}", f"--screenshot={directory / 'page.png'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    url = Path(jaxcnn.write_report(run, digits)).as_uri()
    subprocess.run([*CHROMIUM.split(), *flags, url], check=True, capture_output=True)
    save_image("report.png", Image.open(directory / "page.png"))


if __name__ == "__main__":
    draw_one_layer()
    with tempfile.TemporaryDirectory() as directory:
        draw_trained_model(Path(directory))
