"""With the same weights and batches, jaxcnn and Keras take the same steps. Needs the `peers` group."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxcnn
from jaxcnn import models

keras = pytest.importorskip("keras")

from benchmarks.frameworks.keras_workloads import build_keras_model  # noqa: E402


def list_keras_weights(params):
    layers = sorted(params, key=lambda name: (name == "head", name))
    weights = [params[name].get("conv", params[name]) for name in layers]
    return [np.asarray(layer[name]) for layer in weights for name in ("kernel", "bias")]


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "rmsprop"])
@pytest.mark.parametrize("name", ["cifar10", "cifar10_deep", "mnist", "cats_dogs", "arabic"])
def test_logits_and_three_steps_match_keras(name, optimizer):
    model = models.create(name)
    without_dropout = {
        part: tuple(dataclasses.replace(layer, dropout=0) for layer in getattr(model, part))
        for part in ("convs", "dense")
    }
    model = model.clone(**without_dropout)
    random = np.random.default_rng(0)
    images = random.random((3, 8, *model.input_shape), np.float32)
    labels = random.integers(0, model.num_classes, (3, 8))

    init, train_step, _ = jaxcnn.make_steps(model, optimizer)
    state = jax.jit(init)(jax.random.key(0), images[0])
    keras_model, initial_weights = build_keras_model(model, optimizer), list_keras_weights(state.params)
    keras_model.set_weights(initial_weights)
    logits = jaxcnn.jit(model.apply)(state.variables, images[0])
    np.testing.assert_allclose(logits, keras_model(images[0]), atol=1e-5)

    train_step = jaxcnn.jit(train_step)
    for batch in map(jaxcnn.Batch, images, labels):
        state, totals = train_step(state, batch)
        keras_model.reset_metrics()
        np.testing.assert_allclose(
            totals.loss, keras_model.train_on_batch(batch.images, batch.labels)[0], rtol=1e-4
        )
    for actual, expected, initial in zip(
        list_keras_weights(state.params), keras_model.get_weights(), initial_weights, strict=True
    ):
        # Relative to the norm of the update, since rounding can flip the sign of a few ReLU inputs.
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected - initial)
