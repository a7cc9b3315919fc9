import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxcnn
from jaxcnn import models
from jaxcnn.analysis import figures
from tests.analysis import networks


@pytest.mark.parametrize(
    ("name", "published"), [("cifar10", 167_562), ("mnist", 1_199_882), ("cats_dogs", 813_217)]
)
def test_parameter_counts_match_tutorials(name, published):
    summary = jaxcnn.summarize(models.create(name))
    assert summary.parameters == sum(layer.parameters for layer in summary.layers) == published


def test_layers_and_pooling_are_in_execution_order():
    assert [(row.kind, row.shape, row.flops) for row in jaxcnn.summarize(models.Cifar10Net()).layers] == [
        ("Conv", (30, 30, 32), 2 * 30 * 30 * 32 * 27),
        ("max pool", (15, 15, 32), 0),
        ("Conv", (13, 13, 64), 2 * 13 * 13 * 64 * 288),
        ("max pool", (6, 6, 64), 0),
        ("flatten", (2304,), 0),
        ("Dense", (64,), 2 * 2304 * 64),
        ("Dense", (10,), 2 * 64 * 10),
    ]


def test_grouped_convolution_flops_match_xla():
    model = nn.Conv(8, (3, 2), 2, "VALID", feature_group_count=2, use_bias=False)
    inputs = np.zeros((1, 9, 8, 4), np.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), inputs)
    cost = jax.jit(model.apply).lower(variables, inputs).cost_analysis()
    assert jaxcnn.summarize(model, (9, 8, 4)).flops == cost["flops"]


@pytest.mark.parametrize("block", [networks.Residual, nn.remat(networks.Residual, static_argnums=2)])
def test_nested_modules_and_batch_norm_are_counted(block):
    summary = jaxcnn.summarize(networks.ResNet(depth=1, block=block), (8, 8, 1))
    assert [(layer.name, layer.kind, layer.parameters) for layer in summary.layers] == [
        ("stem", "Conv", 40),
        ("block0/Conv_0", "Conv", 144),
        ("block0/BatchNorm_0", "BatchNorm", 8),
        ("", "global average pool", 0),
        ("head", "Dense", 15),
    ]
    assert (summary.parameters, summary.state) == (207, 8)


def test_shared_layer_counts_parameters_once_and_flops_twice():
    layers = {layer.name: layer for layer in jaxcnn.summarize(networks.Shared(), (4, 4, 1)).layers}
    assert [(layers[name].parameters, layers[name].flops) for name in ("conv", "conv#2", "")] == [
        (10, 288),
        (0, 288),
        (3, 0),
    ]


def test_deep_network_is_drawn_in_stages():
    summary = jaxcnn.summarize(networks.ResNet(depth=12))
    texts = [text.get_text() for text in figures.architecture(summary).axes[0].texts]
    assert {"25 layers", "16x16x4", f"{summary.parameters - 15:,} parameters"} <= set(texts)
