import jax
import numpy as np
import optax
import pytest

from jaxcnn.training.muon import create_muon, create_muonw

KERNEL_AXES = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)


@pytest.mark.parametrize("shape", [(3, 3, 24, 64), (3, 3, 1, 32), (1, 1, 8, 8), (3, 3, 4, 1)], ids=str)
@pytest.mark.parametrize("rank", [0, 1, 3, 1000])
def test_kernel_updates_match_optax_in_float64(shape, rank):
    random = np.random.default_rng(rank)
    kernel = random.normal(size=shape)
    kernel *= np.sqrt(shape[3]) / np.linalg.norm(kernel)
    gradients = random.normal(size=(3, *shape[:3], rank)) @ random.normal(size=(rank, shape[3]))

    def compute_updates(optimizer, dtype):
        def apply_update(state, gradient):
            return optimizer.update(gradient, state, kernel.astype(dtype))[::-1]

        state = optimizer.init(kernel.astype(dtype))
        return np.asarray(jax.lax.scan(apply_update, state, gradients.astype(dtype))[1])

    with jax.enable_x64():
        reference = optax.contrib.scale_by_muon(ns_steps=3, beta=0.6, weight_dimension_numbers=KERNEL_AXES)
        expected = -0.1 * compute_updates(reference, np.float64)
    assert (
        np.linalg.norm(compute_updates(create_muon(0.1), np.float32) - expected)
        <= 1e-4 * np.linalg.norm(expected) + 1e-5
    )


def test_muonw_decays_everything_but_kernels():
    params = {"kernel": np.eye(4, dtype=np.float32)[None, None], "bias": np.ones(4, np.float32)}
    optimizer = create_muonw(0.1)
    updates, _ = optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
    np.testing.assert_allclose(updates["kernel"], 0, atol=1e-7)
    np.testing.assert_allclose(updates["bias"], -0.004, rtol=1e-6)
