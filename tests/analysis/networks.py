"""Custom modules, and in-memory runs that need no call to `fit`."""

import flax.linen as nn
import jax
import numpy as np

from jaxcnn import data, models, training
from jaxcnn.runs import Manifest, Run, RunDirectory
from jaxcnn.tasks import SingleLabel

SPECIAL_CHARACTER_NAMES = ("<b>$\\frac$</b>", "=1+1\x1b[31m", "_ألف猫" + "long" * 20)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        y = nn.BatchNorm(use_running_average=not train)(nn.Conv(x.shape[-1], (3, 3), use_bias=False)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    num_classes: int = 3
    depth: int = 2
    block: type = Residual

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Conv(4, (3, 3), 2, name="stem")(x)
        for index in range(self.depth):
            x = self.block(name=f"block{index}")(x, train)
        return nn.Dense(self.num_classes, name="head")(x.mean(axis=(1, 2)))


class Shared(nn.Module):
    """Uses `setup`, a helper method, a parameter of its own, and one layer twice."""

    def setup(self):
        self.conv, self.head = nn.Conv(1, (3, 3)), nn.Dense(3)
        self.scale = self.param("scale", nn.initializers.ones, (3,))

    def compute_features(self, x):
        return self.conv(nn.relu(self.conv(x)))

    def __call__(self, x):
        return self.head(self.compute_features(x).reshape(len(x), -1)) * self.scale


def create_sequential(num_classes=3):
    return nn.Sequential([nn.Conv(8, (3, 3)), nn.relu, lambda x: x.max(axis=(1, 2)), nn.Dense(num_classes)])


def create_run(model, shape=(8, 8, 1), classes=("a", "b", "c"), variables=None):
    if variables is None:
        rng = np.random.default_rng(0)
        init, images = training.make_steps(model).init, np.zeros((1, *shape), np.uint8)
        variables = jax.tree_util.tree_map_with_path(
            lambda path, x: rng.uniform(0.5 if path[-1].key == "var" else -1, 1, x.shape).astype(x.dtype),
            jax.eval_shape(init, jax.random.key(0), images).variables,
        )
    preprocessing = data.Preprocessing(shape).to_json()
    manifest = Manifest(models.to_json(model), list(classes), preprocessing, {}, {"views": "none"}, None, {})
    return Run(RunDirectory("unsaved"), manifest, model, SingleLabel(), variables, [])
