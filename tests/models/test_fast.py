import jax
import numpy as np
import pytest
from scipy import ndimage
from sklearn.decomposition import PCA

from jaxcnn.errors import InputError
from jaxcnn.models import FastNet
from jaxcnn.models.fast import Whitening

KEY = jax.random.key(0)


def test_stem_matches_scikit_learn_pca():
    random = np.random.default_rng(0)
    noise = random.standard_normal((200, 8, 8, 3)) * [1, 0.8, 0.6]
    images = (0.5 + ndimage.gaussian_filter(noise, (0, 0.5, 0.4, 0))).astype(np.float32)
    outputs = np.asarray(jax.jit(Whitening(2).init_with_output)(KEY, images)[0]).reshape(-1, 24)
    patches = images.reshape(200, 4, 2, 4, 2, 3).swapaxes(2, 3).reshape(-1, 12)
    expected = PCA(whiten=True).fit_transform(patches)[:, ::-1]
    np.testing.assert_allclose(np.abs(outputs[:, :12]), np.abs(expected), atol=0.03)
    np.testing.assert_allclose(outputs[:, 12:], -outputs[:, :12], atol=1e-5)


def test_init_has_identity_filters_frozen_stem_and_finite_logits():
    images = np.zeros((4, 5, 9, 1), np.float32)
    logits, variables = jax.jit(FastNet(3, (16,)).init_with_output)(KEY, images)
    assert logits.shape == (4, 3)
    assert np.isfinite(logits).all()
    assert "stem" not in variables["params"]
    kernel = np.asarray(variables["params"]["block1"]["conv1"]["kernel"])
    np.testing.assert_array_equal(kernel[1, 1, :, :8], np.eye(8))
    assert np.abs(kernel[..., :8]).sum() == 8
    assert kernel[..., 8:].all()


def test_images_smaller_than_stem_are_rejected():
    with pytest.raises(InputError, match="3x8 pixels are too small for the 4x4 stem"):
        jax.eval_shape(FastNet(stem_stride=4).init, KEY, np.zeros((1, 3, 8, 3), np.float32))
