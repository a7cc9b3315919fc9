import shutil

import pytest

import jaxcnn
from tests.evaluation.noisy_stripes import fit_linear_model
from tests.support import (
    generate_color_stripes,
    write_directory,
)


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    return fit_linear_model(out=tmp_path_factory.mktemp("trained_run"))


@pytest.fixture
def run(trained_run):
    return jaxcnn.load(shutil.copytree(trained_run.path, "run"))


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    return write_directory(
        tmp_path_factory.mktemp("image_directory"), 150, size=32, generate=generate_color_stripes
    )
