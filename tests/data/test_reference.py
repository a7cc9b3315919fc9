"""Public datasets. Skipped unless JAXCNN_REFERENCE_DATA is set to their directory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcnn import data
from tests.data.samples import get_reference_directory


def test_pngsuite_matches_libpng():
    files = data.find_images([get_reference_directory("formats/pngsuite")])
    tf = pytest.importorskip("tensorflow")
    assert len(files) == 161
    for file in files:
        content = file.read_bytes()
        has_alpha = content[25] in (4, 6) or b"tRNS" in content  # otherwise TensorFlow's alpha is wrong
        samples = tf.io.decode_png(content, channels=4 if has_alpha else 3).numpy()
        alpha = samples[..., 3:] / 255 if has_alpha else 1
        expected = samples[..., :3] * alpha + 255 * (1 - alpha)
        assert_allclose(
            data.Preprocessing(expected.shape).read([file])[0], expected, atol=2, err_msg=file.name
        )


def test_exif_orientations_decode_identically():
    files = data.find_images([get_reference_directory("formats/exif-orientation")])
    images = data.Preprocessing((60, 90, 3)).read(files).astype(int)
    assert len(files) == 9
    assert np.abs(images - images[0]).mean(axis=(1, 2, 3)).max() < 3  # each file shows a different digit
    assert np.abs(images - images[0, :, ::-1]).mean(axis=(1, 2, 3)).min() > 20


@pytest.mark.parametrize(
    ("name", "train", "test", "classes"),
    [
        ("cifar-10-batches-bin", 50_000, 10_000, 10),
        ("mnist", 60_000, 10_000, 10),
        ("ahcd", 13_440, 3_360, 28),
    ],
)
def test_published_counts(name, train, test, classes):
    dataset = data.load(get_reference_directory(name))
    assert (len(dataset.train), len(dataset.test), len(dataset.classes)) == (train, test, classes)


def test_ahcd_is_transposed():
    rows = np.loadtxt(get_reference_directory("ahcd/csvTestImages 3360x1024.csv"), delimiter=",")
    assert_array_equal(
        data.load(get_reference_directory("ahcd")).test.images[..., 0],
        [row.reshape(32, 32).T for row in rows],
    )


def test_cats_dogs_duplicate_is_detected():
    problems = {
        problem.kind: problem.message
        for problem in data.inspect(get_reference_directory("cats_dogs"), size=64).problems
    }
    assert all(name in problems["duplicates"] for name in ("dog.2027.jpg", "dog.3082.jpg"))
