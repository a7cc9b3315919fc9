"""Multi-label data in cells, columns and arrays, and single labels that contain separators."""

import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxcnn import data
from jaxcnn.data.splitting import holdout
from jaxcnn.errors import InputError
from tests.data.samples import generate_noise, save_image, write_images

LABEL_SETS = [{"rust"}, {"scab"}, {"healthy"}, {"rust", "scab"}]


def write_label_table(rows, header=("tags",), delimiter=",", repeats=3):
    rows = [row if isinstance(row, tuple) else (row,) for row in rows] * repeats
    for number in range(len(rows)):
        save_image(f"set/images/{number}.png", generate_noise(4, 4, seed=number))
    with Path("set/labels.csv").open("w", newline="") as file:
        has_integer_labels = ((f"images/{number}.png", *row) for number, row in enumerate(rows))
        csv.writer(file, delimiter=delimiter).writerows([("file", *header), *has_integer_labels])
    return "set"


def load_quietly(source, **options):
    return data.load(source, **{"hold_out": 0, "quiet": True} | options)


def get_label_sets(dataset, split="train"):
    assert dataset.multi_label
    return [set(np.compress(row, dataset.classes).tolist()) for row in getattr(dataset, split).labels]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("separator", [" ", "|", ";", ",", ", ", " | ", "  "])
def test_label_separator_is_inferred(separator, delimiter):
    cells = [
        separator.join(sorted(labels)) for labels in [*LABEL_SETS, *LABEL_SETS[-1:] * 4]
    ]  # most rows contain a separator
    assert get_label_sets(load_quietly(write_label_table(cells, delimiter=delimiter)))[:4] == LABEL_SETS


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["mono", "poly", "mono cracked", "cracked poly"], "mono/poly/mono+cracked/poly+cracked"),
        (["cloudy", "clear wood", "clear wood lake", "haze wood lake", "haze wood"], None),
        (["cat", "golden retriever", "cat golden retriever"], "cat/golden retriever/cat+golden retriever"),
        (["No Finding", "Mass", "Mass|Lung Opacity"], "No Finding/Mass/Mass+Lung Opacity"),
        (["['a b', 'c']", "['c']", "[]"], "a b+c/c/"),
        (["1,0", "1", "0,1,2", "2"], "1+0/1/0+1+2/2"),
        (["16 0", "0", "16", "7 0", "7"], None),
        (["[1, 0, 1]", "[1, 0, 0]", "[0, 1, 0]"], "0+2/0/1"),
        (["a", "b", "a b", ""], None),
    ],
)
def test_multi_label_cell_formats(cells, expected):
    expected = [cell.split("+") for cell in expected.split("/")] if expected else map(str.split, cells)
    assert get_label_sets(load_quietly(write_label_table(cells)))[: len(cells)] == [
        set(labels) - {""} for labels in expected
    ]


@pytest.mark.parametrize(
    "cells",
    [
        ["golden retriever", "labrador retriever", "poodle"],
        ["dog", "hot dog", "cat"],
        ["hot dog", "not hot dog"],
        ["mask", "no mask"],
        ["apple healthy", "apple scab", "pear healthy", "pear scab"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
        ["terrier", "toy terrier", "toy poodle", "fox terrier", "bull terrier", "water poodle"],
    ],
)
def test_class_names_with_separators_are_not_split(cells):
    assert set(load_quietly(write_label_table(cells)).classes) == set(cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["sea", "lion", "sea lion", "cat", "dog"],
        ["helmet", "no helmet", "vest", "no vest"],
        ["rust", "rust,scab", "healthy"],
        ["a|b", "c|d", "a|d"],
    ],
)
def test_ambiguous_cells_require_multi_label(cells):
    with pytest.raises(InputError, match="`multi_label=True` or `multi_label=False`"):
        load_quietly(write_label_table(cells))
    assert set(load_quietly("set", multi_label=False).classes) == set(cells)
    assert max(map(len, get_label_sets(load_quietly("set", multi_label=True)))) == 2


def test_directory_names_are_single_label_by_default():
    write_images("leaves", {"rust": 2, "scab": 2, "rust scab": 2})
    assert load_quietly("leaves").classes == ("rust", "rust scab", "scab")
    assert load_quietly("leaves", multi_label=True).classes == ("rust", "scab")


@pytest.mark.parametrize(("false_value", "true_value"), [(0, 1), ("0.0", "1.0"), (-1, 1), ("FALSE", "TRUE")])
def test_boolean_label_columns(false_value, true_value):
    names = ("scab", "rust", "healthy", "unseen")
    dataset = load_quietly(
        write_label_table(
            [tuple(true_value if name in labels else false_value for name in names) for labels in LABEL_SETS],
            names,
        )
    )
    assert (get_label_sets(dataset)[:4], set(dataset.classes)) == (LABEL_SETS, set(names))


def test_boolean_label_columns_among_metadata():
    write_label_table([(1, 1, "north"), (0, 1, "south"), (0, 0, "east")], ("a", "b", "site"))
    with pytest.raises(InputError, match="`label_column`"):
        load_quietly("set")
    for options in ({"label_column": "a,b"}, {"label_column": ["a", 3]}, {"multi_label": True}):
        assert get_label_sets(load_quietly("set", **options))[:3] == [{"a", "b"}, {"b"}, set()]
    with pytest.raises(InputError, match="'site' must contain only 0 and 1"):
        load_quietly("set", label_column="a,site")


def test_pixel_table_with_multi_hot_columns():
    header = ["a", "b", *(f"pixel{number}" for number in range(16))]
    rows = np.c_[[[1, 1], [0, 1], [1, 0]], generate_noise(3, 16)]
    np.savetxt("pixels.csv", rows, "%d", ",", header=",".join(header), comments="")
    assert get_label_sets(load_quietly("pixels.csv")) == [{"a", "b"}, {"b"}, {"a"}]


def test_medmnist_multi_hot_arrays():
    multi_hot = np.uint8([[1, 1, 0], [0, 0, 0], [0, 1, 0], [1, 0, 0]])
    images = generate_noise(7, 4, 4)
    np.savez(
        "chest.npz",
        train_images=images[:4],
        train_labels=multi_hot,
        test_images=images[4:],
        test_labels=np.eye(3),
    )
    dataset = load_quietly("chest.npz", classes=("x", "y", "z"))
    np.testing.assert_array_equal(dataset.train.labels, multi_hot)
    assert get_label_sets(dataset, "test") == [{"x"}, {"y"}, {"z"}]
    assert data.inspect("chest.npz", hold_out=0).to_json()["splits"]["train"]["counts"] == {
        "0": 2,
        "1": 2,
        "2": 0,
    }
    assert get_label_sets(load_quietly((images[:3], [["a", "b"], [], ["b"]]))) == [{"a", "b"}, set(), {"b"}]


def test_all_zero_one_hot_row_requires_multi_label():
    source = generate_noise(3, 4, 4), np.uint8([[1, 0], [0, 0], [0, 1]])
    with pytest.raises(InputError, match=r"row 1 .* `multi_label=True`"):
        load_quietly(source)
    assert get_label_sets(load_quietly(source, multi_label=True)) == [{"0"}, set(), {"1"}]


def test_empty_single_label_cell_raises():
    with pytest.raises(InputError, match=r"2\.png is empty"):
        load_quietly(write_label_table(["golden retriever", "poodle", ""]))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("size", ["0.25", "0.5", "1"] * 10),
        ("Age", [str(20 + number % 30) for number in range(90)]),
        ("value", [str(1000 + 37 * number % 701) for number in [*range(50), 0]]),
        ("length", [f"{number}.5 mm" for number in [*range(40), 0]]),
    ],
)
def test_continuous_labels_raise(header, cells):
    with pytest.raises(InputError, match="regression"):
        load_quietly(write_label_table(cells, (header,), repeats=1))


def test_numeric_class_ids_are_not_continuous():
    assert (
        len(
            load_quietly(
                write_label_table([str(number) for number in [*range(40), 0]], ("species",), repeats=1)
            ).classes
        )
        == 40
    )
    assert (
        len(
            load_quietly(
                write_label_table([str(number) for number in range(30)], ("age",)), multi_label=False
            ).classes
        )
        == 30
    )


def test_multi_label_data_with_test_split_gets_validation_split():
    multi_hot = np.random.default_rng(0).random((110, 3)) < 0.4
    images = generate_noise(110, 4, 4)
    dataset = load_quietly(
        {"train": (images[:100], multi_hot[:100]), "test": (images[100:], multi_hot[100:])}, hold_out=None
    )
    assert 7 <= len(dataset.validation) <= 14


@given(st.integers(0, 2**32 - 1))
def test_holdout_is_stratified_and_keeps_every_label_in_train(seed):
    multi_hot = np.random.default_rng(seed).random((400, 5)) < [0.6, 0.3, 0.1, 0.02, 0.004]
    is_validation = holdout.select_hold_out(multi_hot, np.arange(400), None, 0.2, seed)
    assert (multi_hot[~is_validation].any(axis=0) == multi_hot.any(axis=0)).all()
    np.testing.assert_allclose(multi_hot[is_validation].sum(axis=0), 0.2 * multi_hot.sum(axis=0), atol=2)


def test_non_boolean_cell_error_names_line():
    with pytest.raises(InputError, match="line 21: the column 'b' must contain only 0 and 1, not 'yes'"):
        load_quietly(write_label_table([(1, 1), (0, 1)] * 9 + [(1, 0), (1, "yes")], ("a", "b"), repeats=1))


def test_full_width_digits_are_normalized():
    assert load_quietly(write_label_table(["1", "2", "\N{FULLWIDTH DIGIT ONE}"])).classes == ("1", "2")
