"""The data and the calls that produced the runs in `format-2/`. Changing them invalidates those fixtures."""

from pathlib import Path

import jax
import numpy as np
from PIL import Image

import jaxcnn
from jaxcnn import data, models
from jaxcnn.models import Conv, ConvNet, Dense, Pool
from jaxcnn.pretrained_weights import Pretrained
from tests.support import MODEL, generate_color_stripes, write_directory

RUN_NAMES = ("linear-probe-folds", "linear-probe-hold-out", "multi-label", "unfinished")


def create_seeded_weights(model):
    """Weights from NumPy's frozen `RandomState` stream, so that their digest is equal on every machine."""
    random, shape = np.random.RandomState(0), (32, 32, 3)

    def sample_leaf(path, leaf):
        if path[-1].key == "kernel":
            return np.float32(random.uniform(-1, 1, leaf.shape) * np.sqrt(6 / np.prod(leaf.shape[:-1])))
        return np.full(leaf.shape, path[-1].key in ("scale", "var"), np.float32)

    variables = jax.tree.map_with_path(sample_leaf, models.trace_variable_shapes(model, shape))
    return Pretrained(model, variables, data.Preprocessing(shape), "mit", "seeded")


def write_multi_label_directory(directory):
    random, names = np.random.RandomState(0), np.array(["top", "middle", "bottom"])
    directory.mkdir(exist_ok=True)
    lines = ["file,tags"]
    for index, targets in enumerate(random.random_sample((60, 3)) < 0.5):
        pixels = random.randint(0, 200, (12, 12)) + 55 * targets[np.arange(12) // 4, None]
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index:02}.png")
        lines.append(f"{index:02}.png,{' '.join(names[targets])}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory


def write_data(run_name):
    if run_name == "multi-label":
        return write_multi_label_directory(Path("tagged"))
    if run_name == "unfinished":
        return write_directory("stripes", 60, size=12)
    return write_directory("colour-stripes", 75, size=32, generate=generate_color_stripes)


def train(run_name, source, **options):
    options |= {"precision": "float32", "report": False}
    if run_name == "linear-probe-folds":
        weights = create_seeded_weights(models.MobileNetV3(2, width=0.1))
        return jaxcnn.fine_tune(source, weights, folds=3, **options)
    if run_name == "linear-probe-hold-out":
        weights = create_seeded_weights(ConvNet(5, (Conv(4, stride=2, pool=Pool(3)),), (Dense(16),)))
        return jaxcnn.fine_tune(source, weights, **options)
    options |= {"batch_size": 16, "learning_rate": 0.02, "checkpoint_epochs": 1, "keep_checkpoints": 2}
    if run_name == "multi-label":
        return jaxcnn.fit(MODEL, data.load(source, multi_label=True), epochs=3, **options)
    return jaxcnn.fit(MODEL, data.load(source), epochs=5, schedule="cosine", mixup=0.2, **options)
