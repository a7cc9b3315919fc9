import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy import signal

from jaxcnn import models
from jaxcnn.errors import InputError
from jaxcnn.models import Conv, ConvNet, Dense, Pool

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)


def trace_shapes(model, shape):
    return jax.eval_shape(model.init_with_output, KEY, np.zeros((2, *shape), np.float32))


@pytest.mark.parametrize(
    ("conv", "size"),
    [
        (Conv(1), (9, 11)),
        (Conv(1, kernel=5, stride=2), (4, 5)),
        (Conv(1, padding="same", stride=2), (6, 7)),
        (Conv(1, kernel=5, padding=3), (13, 15)),
        (Conv(1, pool=Pool()), (4, 5)),
        (Conv(1, pool=Pool(3, stride=1, kind="average")), (7, 9)),
    ],
)
def test_block_output_size(conv, size):
    _, variables = trace_shapes(ConvNet(2, convs=[conv]), (11, 13, 1))
    assert variables["params"]["head"]["kernel"].shape[0] == size[0] * size[1]


@pytest.mark.parametrize(("kind", "reduce"), [("max", np.max), ("average", np.mean)])
def test_block_matches_scipy_reference(kind, reduce):
    model = ConvNet(3, convs=(Conv(1, pool=Pool(kind=kind)),))
    x = np.random.default_rng(0).normal(size=(1, 7, 8, 1)).astype(np.float32)
    params = model.init(KEY, x)["params"]
    kernel = params["block1"]["conv"]["kernel"][..., 0, 0]
    features = np.maximum(signal.correlate2d(x[0, ..., 0], kernel, "valid"), 0)
    pooled = reduce(features[:4].reshape(2, 2, 3, 2), axis=(1, 3))
    expected = pooled.ravel() @ params["head"]["kernel"]
    np.testing.assert_allclose(model.apply({"params": params}, x)[0], expected, atol=1e-5)


def test_training_crops_only_unused_pixels():
    model = ConvNet(3, (Conv(2, pool=Pool()), Conv(2, stride=2, pool=Pool(3, stride=2))))
    x = np.random.default_rng(0).normal(size=(2, 31, 25, 1)).astype(np.float32)
    variables, apply = jax.jit(model.init)(KEY, x), jax.jit(model.apply, static_argnums=2)
    np.testing.assert_allclose(apply(variables, x, True), apply(variables, x, False), atol=1e-6)


def test_small_input_error_names_layer_and_sizes():
    with pytest.raises(InputError, match="3x3 convolution in block3 has an input of 2x2"):
        trace_shapes(models.Cifar10DeepNet(), (16, 16, 3))
    with pytest.raises(InputError, match="2x2 max pool in block2 has an input of 1x5"):
        trace_shapes(models.Cifar10Net(), (8, 16, 3))


@pytest.mark.parametrize(
    "build",
    [
        lambda: Conv(0),
        lambda: Conv(8, padding="full"),
        lambda: Conv(8, padding=-1),
        lambda: Dense(8, dropout=1),
        lambda: Pool(kind="min"),
        lambda: Pool(stride=0),
        lambda: models.CatsDogsNet(num_classes=3),
        lambda: models.create("alexnet"),
        lambda: models.ResNet(depth=19),
        lambda: models.VGG(design="mnist"),
        lambda: models.WideResNet(depth=27),
    ],
)
def test_invalid_settings_are_rejected(build):
    with pytest.raises(InputError):
        build()


def test_error_names_field_and_value():
    with pytest.raises(InputError, match=r"`Pool\.stride` must be a positive integer; got 0"):
        Pool(stride=0)


def test_custom_module_with_builtin_name_is_not_rebuilt():
    class ConvNet(nn.Module):
        num_classes: int = 2

    assert models.from_json(models.to_json(ConvNet())) is None


def test_models_work_under_jit_grad_jvp_and_vmap():
    model = ConvNet(3, (Conv(4, pool=Pool(), batch_norm=True, dropout=0.5),), (Dense(5),))
    x, direction = np.random.default_rng(0).normal(size=(2, 4, 8, 8, 2)).astype(np.float32)
    variables = jax.jit(model.init)(KEY, x)

    def compute_logits(x):
        return model.apply(variables, x)

    chex.assert_trees_all_close(jax.jit(jax.vmap(compute_logits))(x), jax.jit(compute_logits)(x), atol=1e-5)
    gradient = jax.jit(jax.grad(lambda x: compute_logits(x).sum()))(x)
    _, tangent = jax.jit(lambda x: jax.jvp(compute_logits, (x,), (direction,)))(x)
    assert abs(tangent.sum()) > 1e-3
    np.testing.assert_allclose(tangent.sum(), np.vdot(gradient, direction), rtol=1e-4)
