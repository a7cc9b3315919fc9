import pytest
from safetensors.numpy import save

from tests.pretrained_weights.numpy_reference import create_example


@pytest.fixture(scope="session")
def weights_bytes():
    """The safetensors file of a random mobilenetv3_small_100."""
    return save(create_example("mobilenetv3_small_100")[0])
