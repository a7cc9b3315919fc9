import dataclasses
import shutil

import pytest

import jaxcnn
from jaxcnn import data
from jaxcnn.models import Conv, ConvNet, Pool
from tests import support
from tests.analysis import networks

FIT_OPTIONS = {"report": False, "verbose": False, "learning_rate": 0.03}


@pytest.fixture(scope="session")
def special_character_dataset():
    """Arrays with label noise, and class names that contain HTML, formulas and terminal escapes."""
    images, labels = support.generate_stripes(120)
    labels[::5] = (labels[::5] + 1) % 3
    splits = {"train": (images[:90], labels[:90]), "test": (images[90:], labels[90:])}
    dataset = data.load(splits, hold_out=0.2, quiet=True)
    return dataclasses.replace(dataset, classes=networks.SPECIAL_CHARACTER_NAMES)


@pytest.fixture(scope="session")
def _trained_runs_directory(tmp_path_factory, special_character_dataset):
    """Trains a `ConvNet` on arrays, and a custom module on a directory of images."""
    root = tmp_path_factory.mktemp("trained")
    model, flip = ConvNet(3, (Conv(4, pool=Pool()),)), jaxcnn.Augment(horizontal_flip=True)
    jaxcnn.fit(model, special_character_dataset, epochs=3, augment=flip, out=root / "ours", **FIT_OPTIONS)
    dataset = data.load(support.write_directory(root / "photos", 45), quiet=True)
    jaxcnn.fit(networks.create_sequential(), dataset, epochs=1, out=root / "theirs", **FIT_OPTIONS)
    return root


@pytest.fixture
def runs(_trained_runs_directory, tmp_path):
    """Copies both runs, and the image directory, into the working directory."""
    shutil.copytree(_trained_runs_directory, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def run(runs):
    return jaxcnn.load("ours")
