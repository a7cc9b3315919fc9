import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from jaxcnn import data
from jaxcnn.errors import InputError
from tests.data.samples import (
    generate_noise,
    generate_smooth_image,
    get_class_names,
    save_image,
    write_images,
)


def test_directory_name_is_the_label():
    written = write_images("set", {"cat": 3, "dog": 2, "dog/puppies/small": 2}, shape=(6, 9, 3))
    dataset = data.load("set", hold_out=0)
    assert get_class_names(dataset) == ["cat"] * 3 + ["dog"] * 4
    assert_array_equal(dataset.train.images, [written[name] for name in dataset.train.names])
    assert dataset.train.labels.dtype == np.int32


def test_system_files_and_documents_are_ignored(capsys):
    write_images("set", {"a": 2, "b": 2, ".ipynb_checkpoints": 1, "a/.ipynb_checkpoints": 1, "__MACOSX/a": 1})
    for name in [".DS_Store", "a/._0.png", "a/Thumbs.db", "a/notes.txt", "notes/readme.txt", "b/BMW.txt"]:
        Path("set", name).parent.mkdir(exist_ok=True)
        Path("set", name).write_text("BM is not an image")
    Path("set/empty").mkdir()
    dataset = data.load("set", hold_out=0)
    assert (dataset.classes, len(dataset.train), capsys.readouterr().err) == (("a", "b"), 4, "")


def test_format_is_detected_from_content():
    names = {"1.JPG": "JPEG", "2.Jpeg": "JPEG", "3.jpg": "PNG", "4.bmp": "BMP", "5.webp": "WEBP"}
    names |= {"6.tif": "TIFF", "7.gif": "GIF", "8": "PNG", "9.download": "JPEG"}
    for number, (name, image_format) in enumerate(names.items()):
        save_image(
            f"set/{number % 2}/{name}", np.full((8, 8, 3), (200, 100, 50), np.uint8), format=image_format
        )
    images = data.load("set", hold_out=0, quiet=True).train.images
    assert_allclose(images, np.full((9, 8, 8, 3), (200, 100, 50)), atol=3)


@pytest.mark.parametrize(
    "directories",
    [
        {"train": "train/{}", "validation": "val/{}", "test": "test/{}"},
        {"train": "training_set/{}", "test": "test_set/{}"},
        {"train": "Train/{}", "validation": "Valid/{}"},
        {"train": "seg_train/seg_train/{}", "test": "seg_test/seg_test/{}"},
        {"train": "archive/pets/train/{}", "test": "archive/pets/test/{}"},
        {"train": "{}/train", "test": "{}/test"},
    ],
    ids=lambda directories: directories["train"],
)
def test_split_directories_are_not_classes(directories):
    counts = {split: 2 + number for number, split in enumerate(directories)}
    write_images(
        "set", {directories[split].format(name): counts[split] for split in directories for name in "ab"}
    )
    dataset = data.load("set")
    assert dataset.classes == ("a", "b")
    assert {name: len(split) // 2 for name, split in dataset.splits.items()} == counts


def test_class_names_may_contain_split_words():
    write_images("set", {"bus": 2, "train": 2, "test tube": 2})
    assert data.load("set").classes == ("bus", "test tube", "train")


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        (["bus", "car", "train/steam"], "split, or a class"),
        (["train/a", "training/a", "test/a"], "look like the train split"),
        (["train", "test"], "have no labels"),
        (["."], "have no labels"),
        (["only"], "one class, 'only'"),
        (["train/a", "train/b", "test/a", "test/fox"], "'fox'"),
        (["val/a", "test/a"], "no training split"),
        ([], "no data"),
    ],
)
def test_invalid_layout_raises(directories, message):
    Path("set").mkdir()
    write_images("set", dict.fromkeys(directories, 2))
    with pytest.raises(InputError, match=message):
        data.load("set")


def test_excluded_images_are_reported(capsys):
    write_images("set", {"train/a": 3, "train/b": 3, "train": 1, "test": 2, "extra/a": 1})
    assert data.load("set").test is None
    warnings = capsys.readouterr().err
    assert all(
        part in warnings for part in ["1 image in no class directory", "no class directories", "extra"]
    )


def test_class_indices_are_stable_when_a_class_is_missing():
    write_images("set", {"train/a": 2, "train/b": 2, "train/c": 2, "test/c": 2})
    write_images("later", {"test/c": 1}, shape=(20, 30))
    trained = data.load("set")
    assert trained.test.labels.tolist() == [2, 2]
    run_options = {"preprocessing": trained.preprocessing, "classes": trained.classes}
    later = data.load("later", **run_options)
    assert (len(later.train), later.test.labels.tolist(), later.test.images.shape) == (0, [2], (1, 8, 8, 3))
    assert data.load("set/train", **run_options).validation is None
    assert data.load("set/train", test="later").test.labels.tolist() == [2]
    with pytest.raises(InputError, match="cannot be changed"):
        data.load("later", size=4, **run_options)


def test_class_names_are_nfc_in_natural_order():
    names = ["1", "2", "10", "<b>", "=1+1", "a b", "café", "Zebra", "猫"]
    write_images("set", {f"train/{name}": 2 for name in names})
    write_images("set", {f"test/{unicodedata.normalize('NFD', 'café')}": 1})
    dataset = data.load("set")
    assert dataset.classes == tuple(names)
    assert get_class_names(dataset, "test") == ["café"]


def test_unreadable_files_raise_unless_skipped(capsys):
    written = write_images("set", {"a": 2, "b": 2})
    truncated = save_image("set/a/half.jpg", generate_noise(64, 64, 3))
    truncated.write_bytes(truncated.read_bytes()[:1500])
    Path("set/b/zero.png").touch()
    Path("set/b/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    for _ in ("first", "cached"):
        with pytest.raises(
            InputError, match=r"(?s)3 unreadable.*half.jpg.*phone.HEIC.*zero.png.*skip.unreadable"
        ):
            data.load("set", size=8)
    for stream in (False, True):
        dataset = data.load("set", size=8, skip_unreadable=True, hold_out=0, stream=stream)
        assert "Skipped 3 unreadable images" in capsys.readouterr().err
        assert get_class_names(dataset) == ["a", "a", "b", "b"]
        assert_array_equal(dataset.train.images, [written[name] for name in dataset.train.names])


def test_symlinks_are_followed_without_cycles():
    write_images(".", {"set/a": 2, "elsewhere": 2})
    Path("set/b").symlink_to("../elsewhere")
    Path("set/a/up").symlink_to("..")
    assert get_class_names(data.load("set", hold_out=0)) == ["a", "a", "b", "b"]


def test_one_color_image_makes_dataset_rgb():
    write_images("set", {"a": 150, "b": 150}, shape=(2, 2))
    assert data.load("set").preprocessing.shape == (2, 2, 1)
    save_image("set/a/1.png", generate_noise(2, 2, 3))
    assert_array_equal(data.load("set", hold_out=0).train.images[1], generate_noise(2, 2, 3))
    assert data.load("set", channels=1).preprocessing.shape == (2, 2, 1)


def test_downsampling_keeps_aspect_ratio_and_warns(capsys):
    for number in range(4):
        save_image(f"set/{number % 2}/{number}.jpg", generate_smooth_image(300, 600, seed=number))
    assert data.load("set", hold_out=0).preprocessing.shape == (64, 128, 3)
    assert "300 x 600 px are downsampled 5 times" in capsys.readouterr().err
    assert data.load("set", size=(100, 200), hold_out=0).train.images.shape == (4, 100, 200, 3)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("uint16", 0, 4095), ("float32", -2, 6), ("int32", -1000, 3000)]
)
def test_intensity_range_comes_from_training_split(dtype, low, high):
    def make_ramp(end):
        return np.linspace(low, end, 16).reshape(4, 4).astype(dtype)

    save_image("set/train/a/0.tif", make_ramp(high))
    save_image("set/train/b/0.tif", make_ramp((low + high) / 2))
    save_image("set/test/a/0.tif", make_ramp(3 * high))
    dataset = data.load("set")
    assert dataset.preprocessing.intensity == (low, high)
    assert_allclose(dataset.train.images.max(axis=(1, 2, 3)), [255, 127.5], atol=0.5)
    assert_array_equal(dataset.preprocessing.read(dataset.train.names), dataset.train.images)


def test_16_bit_image_among_8_bit_images_uses_full_range():
    write_images("set", {"b": 2}, shape=(8, 8))
    save_image("set/a/deep.png", Image.fromarray(np.full((8, 8), 257 * 40, np.uint16)))
    assert_array_equal(data.load("set", hold_out=0).train.images[0], 40)


def test_path_groups_do_not_span_splits():
    write_images("set", {f"{name}/patient{number}": 2 for name in "ab" for number in range(5)})
    dataset = data.load("set", group=r"patient(\d+)")
    train, validation = (
        {Path(name).parent.name for name in split.names} for split in dataset.splits.values()
    )
    assert (len(train), len(validation), train & validation) == (4, 1, set())
    for pattern, message in [("slide", "matches nothing"), ("(", "not a regular expression")]:
        with pytest.raises(InputError, match=message):
            data.load("set", group=pattern)


def test_origin_reloads_from_another_working_directory(monkeypatch):
    write_images(".", {"set/a": 6, "set/b": 6, "other/a": 1})
    first = data.load("set", test="other", size=(4, 6), resize="crop").centered().with_validation(0.3, seed=5)
    monkeypatch.chdir("other")
    reloaded = data.load(**json.loads(json.dumps(first.origin)))
    assert reloaded.preprocessing == first.preprocessing
    assert [split.names for split in reloaded.splits.values()] == [
        split.names for split in first.splits.values()
    ]


def test_digests_are_independent_of_location():
    write_images("set", {"a": 5, "b": 5})
    shutil.copytree("set", "moved")
    assert_array_equal(
        data.load("set").validation.digests, data.load("moved", stream=True).validation.digests
    )


def test_find_images_preserves_argument_order():
    write_images(".", {"z": 11, "a": 1, "z/.hidden": 1})
    assert data.find_images(["z", "a/0.png"]) == [*(Path(f"z/{n}.png") for n in range(11)), Path("a/0.png")]
    with pytest.raises(InputError, match="no file or directory nowhere"):
        data.find_images(["nowhere"])
