import shutil
from unittest import mock

import pytest

from jaxcnn import backend
from tests.training.helpers import fit_with_checkpoints


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    return fit_with_checkpoints(out=tmp_path_factory.mktemp("finished"))


@pytest.fixture
def existing_run(finished_run):
    """`finished_run`, with a copy in ./run that the test may modify."""
    shutil.copytree(finished_run.path, "run")
    return finished_run


@pytest.fixture
def compile_loop_spy():
    with mock.patch.object(backend, "compile_loop", wraps=backend.compile_loop) as spy:
        yield spy
