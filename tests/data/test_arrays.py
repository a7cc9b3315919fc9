"""Arrays in memory, `.npz`, IDX files, CIFAR batches and digits."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxcnn import data
from jaxcnn.errors import InputError
from tests.data.samples import cifar_bytes, generate_noise, get_class_names, idx_bytes, write_mnist

IMAGES, LABELS = generate_noise(6, 5, 7, 3), np.array([0, 1, 2, 2, 1, 0])


@given(
    channels=st.sampled_from([1, 3]),
    scale=st.sampled_from([("uint8", 1), ("int64", 1), ("float32", 1), ("float16", 255), ("float64", 255)]),
    layout=st.sampled_from([np.asarray, np.squeeze, lambda images: images.transpose(0, 3, 1, 2), list]),
    labels=st.sampled_from(
        [
            LABELS,
            LABELS[:, None],
            LABELS * 1.0,
            np.eye(3)[LABELS],
            LABELS.astype(str),
            LABELS.astype("S"),
            [*LABELS],
        ]
    ),
)
def test_dtypes_and_layouts_read_identically(channels, scale, layout, labels):
    images, (dtype, divisor) = IMAGES[..., :channels], scale
    dataset = data.load((layout((images / divisor).astype(dtype)), labels), hold_out=0)
    assert_array_equal(dataset.train.images, images)
    assert_array_equal(dataset.train.labels, LABELS)
    assert (dataset.classes, dataset.origin) == (("0", "1", "2"), None)


def test_in_memory_splits():
    train, test = (IMAGES, LABELS), (IMAGES[1:3] / 255, LABELS[1:3])
    for dataset in (
        data.load((train, test)),
        data.load({"train": train, "test": test}),
        data.load(train, test=test),
    ):
        assert_array_equal(dataset.test.images, IMAGES[1:3])
        assert (len(dataset.train), dataset.test.labels.tolist()) == (6, [1, 2])


def test_integer_labels_index_non_numeric_classes():
    assert get_class_names(data.load((IMAGES, LABELS), classes="zyx", hold_out=0)) == list("zyxxyz")
    with pytest.raises(InputError, match="'0'"):
        data.load((IMAGES, LABELS), classes=["1", "2", "3"])


@pytest.mark.parametrize(
    "key_formats", [("x_{}", "y_{}"), ("{}_images", "{}_labels")], ids=["Keras", "MedMNIST"]
)
def test_npz_and_npy(key_formats):
    parts = {"train": slice(0, 3), "val": slice(3, 5), "test": slice(5, 6)}
    arrays = {
        name.format(split): array[rows]
        for split, rows in parts.items()
        for name, array in zip(key_formats, (IMAGES, LABELS[:, None]), strict=True)
    }
    np.savez_compressed("a.npz", **arrays)
    Path("set").mkdir()
    for name, array in arrays.items():
        np.save(f"set/{name}.npy", array)
    for source in ("a.npz", "set"):
        splits = data.load(source).splits.values()
        assert_array_equal(np.concatenate([split.images for split in splits]), IMAGES)
        assert [split.labels.tolist() for split in splits] == [[0, 1, 2], [2, 1], [0]]


def test_12_bit_arrays_use_training_intensity_range():
    images_12_bit = np.array([100, 2100, 4100], np.uint16).reshape(3, 1, 1)
    dataset = data.load((images_12_bit, [0, 1, 1]), test=(images_12_bit[:2], [0, 1]))
    assert (dataset.preprocessing.intensity, dataset.test.images.ravel().tolist()) == ((100, 4100), [0, 128])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((np.where(np.arange(6)[:, None, None, None] == 4, np.nan, IMAGES), LABELS), "image 4 holds NaN"),
        ((IMAGES / 127.5 - 1, LABELS), "neither 0-1 nor 0-255"),
        ((IMAGES / 240, LABELS), "neither 0-1 nor 0-255"),
        ((IMAGES * 4.0, LABELS), "neither 0-1 nor 0-255"),
        ((generate_noise(6, 8, 8, 8), LABELS), r"shape \(6, 8, 8, 8\)"),
        (([generate_noise(4, 4), generate_noise(5, 5)], [0, 1]), "differ in size"),
        ((IMAGES, LABELS[:5]), "6 images but 5 labels"),
        ((IMAGES[:0], LABELS[:0]), "no images"),
        ((IMAGES, LABELS / 2), "label 1 is '0.5'"),
        ((IMAGES, [0, 1, np.nan, 0, 1, 1]), "label 2 is 'nan'"),
        ((IMAGES, np.full((6, 3), 0.5)), "neither one-hot nor multi-hot"),
        ((generate_noise(100_001, 1, 1), np.arange(100_001)), "limit is 100,000"),
        ({"arr_0": IMAGES, "arr_1": LABELS}, "x_train"),
        ({"x_train": IMAGES}, "has no labels"),
        (IMAGES, r"\(images, labels\)"),
        ("no/such/file.csv", "no file or directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_arrays_raise(source, message):
    with pytest.raises(InputError, match=message):
        data.load(source)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"size": 0}, "positive"),
        ({"size": 20_000}, "4096"),
        ({"channels": 2}, "not 2"),
        ({"resize": "zoom"}, "stretch, crop, pad"),
        ({"hold_out": 20}, "between 0 and 1"),
        ({"intensity": (5, 5)}, "low to high"),
        ({"group": "patient"}, "names no column"),
    ],
)
def test_invalid_options_raise(option, message):
    with pytest.raises(InputError, match=message):
        data.load((IMAGES, LABELS), **option)


def test_pickles_and_corrupt_archives_raise():
    np.savez("a.npz", x=IMAGES, y=np.array([{}] * 6))
    with pytest.raises(InputError, match="pickled"):
        data.load("a.npz")
    Path("a.npz").write_bytes(Path("a.npz").read_bytes()[:300])
    with pytest.raises(InputError, match=r"Cannot read .*a\.npz"):
        data.load("a.npz")
    Path("data_batch_1").touch()
    with pytest.raises(InputError, match="binary version"):
        data.load(".")


def test_plain_and_gzipped_idx_files():
    written = write_mnist("set")
    for name in ("train-images-idx3-ubyte", "t10k-labels-idx1-ubyte"):
        Path("set", name).write_bytes(gzip.decompress(Path("set", f"{name}.gz").read_bytes()))
    for name, split in data.load("set").splits.items():
        assert_array_equal(split.images[..., 0], written[name][0])
        assert_array_equal(split.labels, written[name][1])
    Path("set/t10k-labels-idx1-ubyte").write_bytes(idx_bytes(np.zeros(20))[:-1])
    with pytest.raises(InputError, match="t10k-labels-idx1-ubyte is truncated"):
        data.load("set")


def test_cifar_batches():
    images = generate_noise(6, 32, 32, 3)
    for name, rows in [
        ("data_batch_1", slice(0, 2)),
        ("data_batch_2", slice(2, 5)),
        ("test_batch", slice(5, 6)),
    ]:
        Path(f"{name}.bin").write_bytes(cifar_bytes(images[rows], LABELS[rows] + 3))
    dataset = data.load(".")
    assert_array_equal(np.concatenate([dataset.train.images, dataset.test.images]), images)
    assert get_class_names(dataset) == ["cat", "deer", "dog", "dog", "deer"]
    assert dataset.train.names[2] == "data_batch_2.bin[0]"
    for content, message in [(bytes(3000), "truncated"), (cifar_bytes(images[:1], [10]), "label 10")]:
        Path("test_batch.bin").write_bytes(content)
        with pytest.raises(InputError, match=f"test_batch.bin .*{message}"):
            data.load(".")


def test_digits_match_sklearn_with_fixed_test_split():
    from sklearn.datasets import load_digits

    original, dataset = load_digits(), data.load("digits", seed=7)
    rows = [int(name[7:-1]) for name in [*dataset.train.names, *dataset.test.names]]
    assert sorted(rows) == list(range(1797))
    images = np.concatenate([dataset.train.images, dataset.test.images])[..., 0]
    assert_array_equal(images, np.round(original.images[rows] / 16 * 255))
    assert_array_equal(np.r_[dataset.train.labels, dataset.test.labels], original.target[rows])
    assert dataset.test.names == data.load("digits").test.names


def test_loading_digits_avoids_slow_imports():
    slow_imports = {
        "jax",
        "tensorflow_datasets",
        "grain",
        "sklearn",
        "pyarrow",
        "matplotlib",
        "scipy",
        "simplejpeg",
    }
    script = "import sys; from jaxcnn import data; data.load('digits'); print(*sys.modules)"
    assert slow_imports.isdisjoint(subprocess.check_output([sys.executable, "-c", script], text=True).split())
