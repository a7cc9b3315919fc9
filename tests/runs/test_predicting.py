"""How `predict` interprets arrays, and its memory use."""

import tracemalloc

import numpy as np
import pytest

import jaxcnn
from jaxcnn import data
from jaxcnn.errors import InputError
from tests.data.samples import generate_noise
from tests.support import LINEAR, create_dataset

pytestmark = pytest.mark.slow


def fit_on_noise(shape, class_count, out):
    classes = [f"c{index}" for index in range(class_count)]
    dataset = data.load((generate_noise(4, *shape), np.arange(4) % 2), classes=classes, quiet=True)
    return jaxcnn.fit(jaxcnn.models.ConvNet(class_count), dataset, epochs=1, out=out, report=False)


@pytest.fixture(scope="module")
def gray_run(tmp_path_factory):
    return fit_on_noise((8, 8, 1), 3, tmp_path_factory.mktemp("gray_run"))


@pytest.fixture(scope="module")
def color_run(tmp_path_factory):
    return fit_on_noise((8, 8, 3), 3, tmp_path_factory.mktemp("color_run"))


@pytest.mark.parametrize("size", [(8, 8), (20, 30)])
def test_channels_first_array_is_one_image(color_run, size):
    image = generate_noise(*size, 3)
    assert color_run.predict(image.transpose(2, 0, 1)) == color_run.predict([image])


@pytest.mark.parametrize("count", [1, 5, 300])
def test_each_flat_row_is_one_image(gray_run, count):
    images = generate_noise(count, 8, 8)
    rows, expected = images.reshape(count, 64), gray_run.predict(images[..., None])
    assert gray_run.predict(rows) == gray_run.predict(list(rows)) == expected
    assert len(gray_run.predict(rows[0])) == 1


def test_image_count_is_inferred_from_grayscale_shapes(gray_run):
    counts = {(8, 8): 1, (30, 40): 1, (100, 100): 1, (3, 8, 8): 3, (5, 20, 20): 5, (20, 20, 3): 1, (0, 64): 0}
    assert {shape: len(gray_run.predict(generate_noise(*shape))) for shape in counts} == counts


@pytest.mark.parametrize("shape", [(100, 64), (5, 784), (3, 20, 20)])
def test_ambiguous_shape_error_includes_both_fixes(gray_run, shape):
    with pytest.raises(InputError, match=r"\[array\] for one, or list\(array\)"):
        gray_run.predict(array := generate_noise(*shape))
    assert (len(gray_run.predict([array])), len(gray_run.predict(list(array)))) == (1, shape[0])


def test_top_k_matches_a_full_sort(color_run):
    images = generate_noise(20, 8, 8, 3)
    for count in (1, 2, 9):
        top_classes = [
            list(prediction.probabilities.items())
            for prediction in color_run.predict_each(images, top_k=count)
        ]
        assert top_classes == [prediction.get_top_classes(count) for prediction in color_run.predict(images)]


def test_predict_each_uses_constant_memory():
    run, peaks = fit_on_noise((4, 4, 1), 5000, "run"), []
    for count in (2048, 2048, 8192):  # the first compiles
        images = generate_noise(count, 4, 4, 1)
        tracemalloc.start()
        assert sum(1 for _ in run.predict_each(images, top_k=1)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_prediction_defaults_to_float32(monkeypatch):
    path = jaxcnn.fit(LINEAR, create_dataset(), epochs=1, report=False).path
    precisions, jit = [], jaxcnn.backend.jit

    def record_precision(*args, **options):
        precisions.append(options["precision"])
        return jit(*args, **options)

    monkeypatch.setattr("jaxcnn.backend.jit", record_precision)
    for options in ({}, {"precision": "mixed"}):
        jaxcnn.load(path, **options).predict(create_dataset().test.images)
    assert precisions == ["float32", "mixed"]
