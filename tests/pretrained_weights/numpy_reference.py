"""timm's forward passes in NumPy, independent of jaxcnn. `test_against_timm.py` compares them with timm.

Each layer creates its random tensors when it is called, with timm's names and PyTorch's layouts.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

CLASS_COUNT = 7

# One row for each block: kernel size, stride, expanded channels, squeeze channels and output channels.
MOBILENET_SMALL = [
    [(3, 2, 16, 8, 16)],
    [(3, 2, 72, 0, 24), (3, 1, 88, 0, 24)],
    [(5, 2, 96, 24, 40), (5, 1, 240, 64, 40), (5, 1, 240, 64, 40)],
    [(5, 1, 120, 32, 48), (5, 1, 144, 40, 48)],
    [(5, 2, 288, 72, 96), (5, 1, 576, 144, 96), (5, 1, 576, 144, 96)],
]
MOBILENET_LARGE = [
    [(3, 1, 16, 0, 16)],
    [(3, 2, 64, 0, 24), (3, 1, 72, 0, 24)],
    [(5, 2, 72, 24, 40), (5, 1, 120, 32, 40), (5, 1, 120, 32, 40)],
    [(3, 2, 240, 0, 80), (3, 1, 200, 0, 80), (3, 1, 184, 0, 80), (3, 1, 184, 0, 80)],
    [(3, 1, 480, 120, 112), (3, 1, 672, 168, 112)],
    [(5, 2, 672, 168, 160), (5, 1, 960, 240, 160), (5, 1, 960, 240, 160)],
]
EFFICIENTNET_B0 = [
    [(3, 1, 32, 8, 16)],
    [(3, 2, 96, 4, 24), (3, 1, 144, 6, 24)],
    [(5, 2, 144, 6, 40), (5, 1, 240, 10, 40)],
    [(3, 2, 240, 10, 80), *[(3, 1, 480, 20, 80)] * 2],
    [(5, 1, 480, 20, 112), *[(5, 1, 672, 28, 112)] * 2],
    [(5, 2, 672, 28, 192), *[(5, 1, 1152, 48, 192)] * 3],
    [(3, 1, 1152, 48, 320)],
]


def relu(x):
    return np.maximum(x, 0)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def silu(x):
    return x * sigmoid(x)


def hard_sigmoid(x):
    return np.clip(x + 3, 0, 6) / 6


def hard_swish(x):
    return x * hard_sigmoid(x)


def average_pool(x):
    return x.mean(axis=(1, 2), keepdims=True)


class Layers:
    """Layers on NHWC arrays. `tensors` is the state dict of those that have been called."""

    def __init__(self):
        self.tensors, self.rng = {}, np.random.default_rng(0)

    def add_tensor(self, name, shape, center=0.0, radius=0.3):
        uniform = 2 * self.rng.random(shape, np.float32) - 1
        self.tensors[name] = np.asarray(center + radius * uniform, np.float32)
        return self.tensors[name]

    def add_weight(self, name, *shape):
        return self.add_tensor(f"{name}.weight", shape, radius=math.sqrt(3 / math.prod(shape[1:])))

    def linear(self, x, name, channels):
        return x @ self.add_weight(name, channels, x.shape[-1]).T + self.add_tensor(f"{name}.bias", channels)

    def conv(self, x, name, channels, size=1, stride=1, padding=0, bias=True, depthwise=False):
        weight = self.add_weight(name, channels, 1 if depthwise else x.shape[-1], size, size)
        padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
        windows = sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]
        y = (
            (windows * weight[:, 0]).sum((-2, -1))
            if depthwise
            else np.tensordot(windows, weight.transpose(1, 2, 3, 0), 3)
        )
        return y + self.add_tensor(f"{name}.bias", channels) if bias else y

    def affine(self, x, name):
        return x * self.add_tensor(f"{name}.weight", x.shape[-1], 1) + self.add_tensor(
            f"{name}.bias", x.shape[-1]
        )

    def layer_norm(self, x, name):
        return self.affine((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6), name)

    def conv_batch_norm(self, x, conv_name, name, channels, size=1, stride=1, depthwise=False):
        x = self.conv(x, conv_name, channels, size, stride, size // 2, bias=False, depthwise=depthwise)
        # Statistics near those of the batch keep the logits dependent on the input.
        mean = self.add_tensor(f"{name}.running_mean", channels, x.mean((0, 1, 2)), 0.1)
        variance = self.add_tensor(f"{name}.running_var", channels, x.var((0, 1, 2)) + 0.1, 0.05)
        self.tensors[f"{name}.num_batches_tracked"] = np.array(1)
        return self.affine((x - mean) / np.sqrt(variance + 1e-5), name)


def run_convnext(layers, x, channels, depths, mlp_layer):
    x = layers.layer_norm(layers.conv(x, "stem.0", channels, 4, 4), "stem.1")
    for stage, depth in enumerate(depths):
        if stage:
            channels *= 2
            x = layers.layer_norm(x, f"stages.{stage}.downsample.0")
            x = layers.conv(x, f"stages.{stage}.downsample.1", channels, 2, 2)
        for name in (f"stages.{stage}.blocks.{index}" for index in range(depth)):
            y = layers.conv(x, f"{name}.conv_dw", channels, 7, padding=3, depthwise=True)
            y = gelu(mlp_layer(layers.layer_norm(y, f"{name}.norm"), f"{name}.mlp.fc1", 4 * channels))
            x = x + mlp_layer(y, f"{name}.mlp.fc2", channels) * layers.add_tensor(f"{name}.gamma", channels)
    return layers.linear(layers.layer_norm(average_pool(x), "head.norm"), "head.fc", CLASS_COUNT)


def run_stages(layers, x, stages, activations, squeeze_activation, gate):
    for stage, (blocks, activation) in enumerate(zip(stages, activations, strict=True)):
        for index, (size, stride, expanded, squeezed, channels) in enumerate(blocks):
            name, y = f"blocks.{stage}.{index}", x
            if stage:
                y = activation(layers.conv_batch_norm(y, f"{name}.conv_pw", f"{name}.bn1", expanded))
            depthwise_norm, projection, projection_norm = (
                f"{name}.{layer}"
                for layer in (("bn2", "conv_pwl", "bn3") if stage else ("bn1", "conv_pw", "bn2"))
            )
            y = layers.conv_batch_norm(y, f"{name}.conv_dw", depthwise_norm, expanded, size, stride, True)
            y = activation(y)
            if squeezed:
                summary = squeeze_activation(layers.conv(average_pool(y), f"{name}.se.conv_reduce", squeezed))
                y = y * gate(layers.conv(summary, f"{name}.se.conv_expand", expanded))
            y = layers.conv_batch_norm(y, projection, projection_norm, channels)
            x = x + y if stride == 1 and x.shape == y.shape else y
    return x


def run_mobilenet(layers, x, stages, last_channels, feature_count):
    x = hard_swish(layers.conv_batch_norm(x, "conv_stem", "bn1", 16, 3, 2))
    x = run_stages(layers, x, stages, [relu] * (len(stages) - 3) + [hard_swish] * 3, relu, hard_sigmoid)
    name = f"blocks.{len(stages)}.0"
    x = hard_swish(layers.conv_batch_norm(x, f"{name}.conv", f"{name}.bn1", last_channels))
    x = hard_swish(layers.conv(average_pool(x), "conv_head", feature_count))
    return layers.linear(x, "classifier", CLASS_COUNT)


def run_efficientnet(layers, x):
    x = silu(layers.conv_batch_norm(x, "conv_stem", "bn1", 32, 3, 2))
    x = run_stages(layers, x, EFFICIENTNET_B0, [silu] * 7, silu, sigmoid)
    x = silu(layers.conv_batch_norm(x, "conv_head", "bn2", 1280))
    return layers.linear(average_pool(x), "classifier", CLASS_COUNT)


FORWARD_PASSES = {
    "convnext_atto": lambda layers, x: run_convnext(layers, x, 40, (2, 2, 6, 2), layers.conv),
    "convnext_tiny": lambda layers, x: run_convnext(layers, x, 96, (3, 3, 9, 3), layers.linear),
    "efficientnet_b0": run_efficientnet,
    "mobilenetv3_small_100": lambda layers, x: run_mobilenet(layers, x, MOBILENET_SMALL, 576, 1024),
    "mobilenetv3_large_100": lambda layers, x: run_mobilenet(layers, x, MOBILENET_LARGE, 960, 1280),
}


def create_example(architecture):
    """A random state dict, inputs of shape (2, 64, 64, 3), and their logits of shape (2, CLASS_COUNT)."""
    layers, inputs = Layers(), np.random.default_rng(1).standard_normal((2, 64, 64, 3), np.float32)
    logits = FORWARD_PASSES[architecture](layers, inputs.astype(np.float64))
    return layers.tensors, inputs, logits[:, 0, 0]
