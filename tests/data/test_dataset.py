import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxcnn import data
from jaxcnn.data.splitting import holdout, near_duplicates
from jaxcnn.errors import InputError
from tests.data.samples import generate_noise, write_images


def generate_examples(*counts):
    return generate_noise(sum(counts), 4, 4), np.repeat(np.arange(len(counts)), counts)


@given(
    counts=st.lists(st.integers(2, 40), min_size=2, max_size=5),
    fraction=st.floats(0.05, 0.95),
    seed=st.integers(0, 99),
)
def test_hold_out_is_stratified(counts, fraction, seed):
    dataset = data.load(generate_examples(*counts), hold_out=fraction, seed=seed, quiet=True)
    held_counts = dataset.count_classes(dataset.validation)
    assert_array_equal(held_counts + dataset.count_classes(dataset.train), counts)
    assert_allclose(held_counts, np.clip(fraction * np.array(counts), 1, np.array(counts) - 1), atol=0.501)


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(0, 30)), min_size=1, max_size=40)
)
def test_hold_out_keeps_groups_whole_and_every_class_in_train(examples):
    labels, digests, groups = np.array(examples).T
    mask = holdout.select_hold_out(labels, digests, groups, 0.3, seed=0)
    assert set(digests[mask]).isdisjoint(digests[~mask])
    assert set(groups[mask]).isdisjoint(groups[~mask])
    assert set(labels[~mask]) == set(labels)


def test_hold_out_depends_on_seed_but_not_example_order():
    def get_held_out_digests(images, labels, seed):
        return set(data.load((images, labels), seed=seed).validation.digests)

    images, labels = generate_examples(20, 20)
    assert (
        get_held_out_digests(images, labels, 1)
        == get_held_out_digests(images[::-1], labels[::-1], 1)
        != get_held_out_digests(images, labels, 2)
    )


def test_default_hold_out_applies_only_without_test_split():
    source = generate_examples(10, 10)
    assert len(data.load(source).validation) == 4
    assert data.load(source, hold_out=0).validation is None
    assert data.load(source, test=source, quiet=True).validation is None


def test_single_image_classes_load_without_validation(capsys):
    dataset = data.load(generate_examples(1, 1))
    assert (len(dataset.train), dataset.validation) == (2, None)
    assert "No image can be held out" in capsys.readouterr().err
    with pytest.raises(InputError, match="No image can be held out"):
        dataset.with_validation(0.2, 0)


def test_centering_uses_training_mean():
    dataset = data.load(generate_examples(10, 10), test=(generate_noise(5, 4, 4) // 4, [0] * 5)).centered()
    for variant in (dataset, dataset.with_validation(0.3, 0)):
        assert_allclose(variant.preprocessing.normalize(variant.train.images).mean(axis=0), 0, atol=1e-6)
        assert variant.preprocessing.normalize(variant.test.images).mean() < -0.3


def test_class_weights_match_sklearn(capsys):
    from sklearn.utils.class_weight import compute_class_weight

    images, labels = generate_examples(30, 3, 7)
    weights = data.load((images, labels), hold_out=0).class_weights()
    assert weights.dtype == np.float32
    assert_allclose(weights, compute_class_weight("balanced", classes=np.arange(3), y=labels), rtol=1e-6)
    assert "0 has 30 training images and 1 has 3" in capsys.readouterr().err


def test_train_test_overlap_is_reported(capsys):
    images, labels = generate_examples(3, 3)
    source = {"x_train": images[:5], "y_train": labels[:5], "x_test": images[[5, 2]], "y_test": [1, 0]}
    data.load(source, quiet=True)
    assert capsys.readouterr().err == ""
    data.load(source)
    assert "x_train[2] = x_test[1]" in capsys.readouterr().err


def test_similar_class_names_are_reported():
    problems = data.inspect(
        (generate_noise(10, 4, 4), ["cat", "Cat.", "a", "A", "dog"] * 2), hold_out=0
    ).problems
    assert [problem.examples for problem in problems] == [(("cat", "Cat."),)]


def test_groups_are_computed_once_per_split(monkeypatch):
    write_images("set", {"a": 3, "b": 3})
    dataset = data.load("set", group=r"(\d)\.png", hold_out=0)
    expected = dataset.find_groups(dataset.train)
    assert len(set(expected.tolist())) == 3
    monkeypatch.delattr(near_duplicates, "find_groups")
    assert_array_equal(dataset.find_groups(dataset.train), expected)


def test_take_keeps_fields_aligned():
    train = data.load(generate_examples(3, 3), hold_out=0).train
    subset = train.take(np.array([4, 0, 4]))
    assert (subset.names, subset.labels.tolist()) == (["images[4]", "images[0]", "images[4]"], [1, 0, 1])
    assert_array_equal(subset.images, train.images[[4, 0, 4]])
    assert subset.digests[0] == subset.digests[2] == train.digests[4] != subset.digests[1]
