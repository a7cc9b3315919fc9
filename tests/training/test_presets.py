"""The presets' rules and the flip probe's decision rule, without training."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from jaxcnn import Recipe, data
from jaxcnn.errors import InputError
from jaxcnn.training import presets
from jaxcnn.transfer import flip_probe

SIZES = st.integers(8, 224)


@settings(max_examples=12)
@given(st.tuples(SIZES, SIZES, st.sampled_from([1, 3])), st.integers(2, 1000), st.integers(50, 50_000))
def test_every_preset_gives_a_valid_model_and_recipe_in_order_of_cost(shape, classes, per_class):
    example_count, costs = min(classes * per_class, 100_000), []
    train = data.Split(None, np.zeros(example_count, np.int32), [])
    dataset = data.Dataset(train, None, None, tuple(map(str, range(classes))), data.Preprocessing(shape))
    for preset in presets.PRESETS.values():
        model = preset.build_model(dataset)
        recipe = presets.add_augmentation(preset.build_recipe(dataset, {}, model), shape, mirror=False)
        epochs = recipe.epochs
        images = jax.ShapeDtypeStruct((2, *shape), np.float32)
        assert jax.eval_shape(model.init_with_output, jax.random.key(0), images)[0].shape == (2, classes)
        assert epochs * example_count / recipe.batch_size >= 60
        assert not recipe.augment.horizontal_flip
        assert recipe.views in ("shifts", "none")
        costs.append(epochs * presets._count_multiply_adds(model, shape))
    assert costs[0] < costs[1] < costs[2]


def test_unknown_preset_is_rejected():
    with pytest.raises(InputError, match="quick, standard, best"):
        presets.get_preset("fast")


@pytest.mark.parametrize(
    ("epochs", "expected"), [(1, [1]), (3, [0.5, 1, 1]), (4, [0.5, 0.5, 1, 1])], ids=["one", "odd", "even"]
)
def test_last_epoch_uses_full_resolution(epochs, expected):
    assert (
        list(map(Recipe(epochs=epochs, resolutions=(0.5, 1)).get_image_scale, range(1, epochs + 1)))
        == expected
    )


@pytest.mark.parametrize("seed", range(5))
def test_flip_probe_detects_one_swapped_pair_among_40_classes(seed):
    labels = np.arange(800) % 40
    image_noise, *view_noise = np.random.default_rng(seed).normal(0, 0.7, (3, 800, 40))

    def compute_probabilities(predicted, view):
        return softmax(4 * np.eye(40)[predicted] + image_noise + view_noise[view], axis=1)

    assert flip_probe.are_predictions_invariant(
        compute_probabilities(labels, 0), compute_probabilities(labels, 1), labels
    )
    swapped = np.where(labels < 2, 1 - labels, labels)
    assert not flip_probe.are_predictions_invariant(
        compute_probabilities(labels, 0), compute_probabilities(swapped, 1), labels
    )


def test_flip_probe_at_chance_disallows_flips():
    labels = (np.arange(500) % 10 == 0).astype(int)  # the majority-class baseline is 90%
    majority_class = np.tile([0.9, 0.1], (500, 1))
    assert not flip_probe.are_predictions_invariant(majority_class, majority_class, labels)


def build_standard_recipe(example_count, **settings):
    images = np.broadcast_to(np.uint8(0), (example_count, 32, 32, 3))
    split = data.Split(images, np.arange(example_count) % 10, [""] * example_count)
    dataset = data.Dataset(split, None, None, tuple("0123456789"), data.Preprocessing((32, 32, 3)))
    standard = presets.PRESETS["standard"]
    return standard.build_recipe(dataset, settings, standard.build_model(dataset))


def test_progressive_resizing_needs_a_large_run():
    assert build_standard_recipe(200, epochs=50).resolutions == (1.0,)
    assert build_standard_recipe(5000, epochs=30).resolutions == (0.75, 1)


def test_only_long_runs_use_weight_decay():
    assert [build_standard_recipe(example_count).optimizer for example_count in (200, 100_000)] == [
        "muon",
        "muonw",
    ]
    assert (
        build_standard_recipe(200, optimizer="muonw").learning_rate
        == build_standard_recipe(200).learning_rate
    )
