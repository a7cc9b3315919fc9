import json
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from tensorboardX.proto.event_pb2 import Event

import jaxcnn
from jaxcnn import data
from jaxcnn.errors import InputError
from jaxcnn.models import ConvNet
from jaxcnn.training import BatchSampler, DivergedError
from tests.support import LINEAR, MODEL, create_dataset, generate_stripes
from tests.training.helpers import CustomModel, fit


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(MODEL, out=tmp_path_factory.mktemp("run"), epochs=12, batch_size=8, learning_rate=0.01)


def test_fit_learns_and_writes_metrics(run):
    metrics = json.loads(Path(run.path, "metrics.json").read_text())
    assert metrics["test_accuracy"] == 1
    assert (metrics["validation_accuracy"], metrics["resumed_from_step"]) == (None, 0)
    assert metrics["images_per_second"] > 12 * 50 / metrics["train_seconds"]
    assert [row["step"] for row in run.history] == list(range(7, 85, 7))
    assert run.history[-1]["test_loss"] == pytest.approx(metrics["test_loss"], rel=1e-4)


def test_loaded_run_equals_trained_run(run):
    loaded = jaxcnn.load(run.path)
    chex.assert_trees_all_equal(loaded.variables, run.variables)
    assert (loaded.model, loaded.history, loaded.classes) == (MODEL, run.history, ("0", "1", "2"))


@pytest.mark.parametrize("count", [1, 13, 1500])
def test_evaluation_scores_every_example_once(run, count):
    images, labels = generate_stripes(count, seed=9)
    scores = jaxcnn.evaluate(run, {"test": (images, labels)})
    expected = jax.nn.log_softmax(jax.jit(MODEL.apply)(run.variables, images / np.float32(255)))
    np.testing.assert_allclose(scores.log_probabilities, expected, atol=1e-4)
    assert scores.confusion.sum() == scores.examples == count


def test_tensorboard_records_every_epoch(run):
    files = sorted(Path(run.path, "tensorboard").iterdir())
    for file, row in zip(files, run.history, strict=True):
        event = Event.FromString(file.read_bytes()[12:-4])  # a length and two checksums frame the record
        scalars = {value.tag: value.simple_value for value in event.summary.value}
        assert event.step == row["epoch"]
        assert (scalars["loss/train"], scalars["accuracy/test"]) == pytest.approx(
            (row["loss"], row["test_accuracy"])
        )


def test_fit_equals_a_loop_over_make_steps():
    splits, optimizer = create_dataset(), optax.sgd(0.1, momentum=0.9)
    run = fit(optimizer=optimizer, batch_size=16, seed=3)
    sampler = BatchSampler(50, batch_size=16, seed=3)
    init, train_step, _ = jaxcnn.make_steps(LINEAR, optimizer)
    state = init(jax.random.key(3), splits.train.images[:1])
    for step in range(8):
        indices, weights = sampler.sample_batches(range(step, step + 1))
        unpadded = indices[weights > 0]
        state, _ = jax.jit(train_step)(
            state, jaxcnn.Batch(splits.train.images[unpadded], splits.train.labels[unpadded])
        )
    chex.assert_trees_all_close(run.variables, state.variables, atol=1e-6)


def test_evaluate_rejects_different_preprocessing(run):
    with pytest.raises(InputError, match="crop"):
        jaxcnn.evaluate(run, data.load(generate_stripes(9), resize="crop", quiet=True))


def test_fit_writes_a_report():
    run = fit(report=True, learning_rate=0.1, epochs=8)
    assert "100.0" in Path(run.path, "report.html").read_text("utf-8")


def test_run_directories_are_numbered():
    paths = [Path(fit(epochs=1).path).relative_to(Path.cwd()).as_posix() for _ in range(2)]
    assert paths == ["runs/1", "runs/2"]


def test_gradient_accumulation_equals_a_larger_batch():
    options = {"splits": create_dataset(train=48), "optimizer": "sgd", "schedule": "linear", "clip_norm": 0.2}
    small, large = fit(batch_size=8, accumulate=2, **options), fit(batch_size=16, **options)
    chex.assert_trees_all_close(small.variables, large.variables, atol=1e-6)


def test_clip_norm_bounds_the_update():
    run = fit(optimizer="sgd", learning_rate=1.0, clip_norm=1e-3, batch_size=50, epochs=1)
    start = jaxcnn.make_steps(LINEAR).init(jax.random.key(0), generate_stripes(1)[0]).variables
    assert optax.tree.norm(optax.tree.sub(run.variables, start)) == pytest.approx(1e-3, rel=0.01)


def test_early_stopping_uses_validation_and_restores_the_best_weights():
    images, labels = generate_stripes(30, seed=5)
    # Training can only lower accuracy on this validation split, and only raise it on the test split.
    splits = data.load(
        {
            "train": generate_stripes(60),
            "validation": (images, (labels + 1) % 3),
            "test": generate_stripes(30, 7),
        }
    )
    recorded = []
    options = {"epochs": 20, "patience": 2, "monitor": "loss", "learning_rate": 0.02, "batch_size": 8}
    run = fit(splits=splits, on_epoch=recorded.append, **options)
    assert (len(run.history), run.metrics["best_epoch"]) == (3, 1)
    assert run.metrics["validation_loss"] == pytest.approx(run.history[0]["validation_loss"], rel=1e-5)
    chex.assert_trees_all_equal(jaxcnn.load(run.path).variables, recorded[0].variables)


def test_keep_best_holds_out_validation_data_instead_of_using_the_test_split():
    run = fit(keep_best=True)
    sizes = {name: split["examples"] for name, split in run.manifest.splits.items()}
    assert (sizes["train"] + sizes["validation"], sizes["test"]) == (50, 13)
    assert "test_accuracy" not in run.history[0]


def test_on_epoch_is_called_every_epoch_and_can_stop_training():
    recorded = []
    run = fit(epochs=9, on_epoch=lambda run: recorded.append(len(run.history)) or len(recorded) == 3)
    assert recorded == [1, 2, 3]
    assert run.metrics["epochs"] == 3


def test_exception_in_on_epoch_saves_a_checkpoint():
    with pytest.raises(ZeroDivisionError):
        fit(out="run", on_epoch=lambda run: 1 / 0)
    assert len(jaxcnn.load("run").history) == 1


def test_divergence_keeps_the_last_finite_checkpoint():
    diverging_optimizer = optax.sgd(lambda count: jnp.where(count < 3, 0.1, jnp.nan))
    with pytest.raises(DivergedError, match="NaN"):
        fit(
            splits=create_dataset(test=0),
            out="run",
            optimizer=diverging_optimizer,
            epochs=5,
            batch_size=25,
            checkpoint_epochs=1,
        )
    chex.assert_tree_all_finite(jaxcnn.load("run").variables)
    assert len(jaxcnn.load("run").history) == 1


def test_custom_module_and_loss_train_and_load():
    def compute_squared_error(logits, labels):
        return ((logits - jax.nn.one_hot(labels, 3)) ** 2).sum(-1)

    run = fit(CustomModel(), loss=compute_squared_error, epochs=15, batch_size=10, learning_rate=0.02)
    assert run.metrics["test_accuracy"] == 1
    with pytest.raises(InputError, match="module"):
        jaxcnn.load(run.path)
    with pytest.raises(InputError, match="does not fit the weights"):
        jaxcnn.load(run.path, CustomModel(4))
    predictions = jaxcnn.load(run.path, CustomModel()).predict(generate_stripes(3, 4)[0])
    assert [prediction.label for prediction in predictions] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": ConvNet(10)}, "3 classes"),
        ({"model": ConvNet(2, head="sigmoid")}, "3 classes"),
        ({"loss": lambda logits, labels: logits.mean()}, "one value for each"),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"optimizer": "adman"}, "adam, adamw"),
        ({"optimizer": optax.adam}, "optax.adam"),
        ({"optimizer": optax.adam(0.1), "learning_rate": 0.1}, "its own learning rate"),
        ({"schedule": "steps"}, "cosine"),
        ({"accumulate": 100}, "`accumulate=100` exceeds"),
        ({"resume": True}, "(--|`)out"),
    ],
)
def test_invalid_settings_are_rejected_before_writing(options, message):
    with pytest.raises(InputError, match=message):
        fit(**options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("horizontal_flip", [True, False])
def test_alternate_mirror_flips_each_image_in_alternate_epochs(horizontal_flip):
    recorded = []

    class Spy(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            if train:
                jax.debug.callback(recorded.append, x, ordered=True)
            return nn.Dense(2)(x.mean((1, 2)))

    images = np.random.default_rng(0).integers(0, 256, (200, 4, 4, 1), np.uint8)
    images[:, 0, 0, 0], images[:, 0, 3, 0] = np.arange(200), 255  # identify the image and its right side
    splits = data.load((images, np.arange(200) % 2), hold_out=0)
    fit(Spy(), splits, epochs=3, batch_size=50, alternate_mirror=True, horizontal_flip=horizontal_flip)
    corners = np.concatenate(recorded).reshape(3, 200, 16)[..., [0, 3]]
    image_order = np.argsort(corners.min(axis=2), axis=1)
    is_mirrored = np.take_along_axis(corners[..., 0] > corners[..., 1], image_order, axis=1)
    if horizontal_flip:
        assert (is_mirrored[1:] != is_mirrored[:-1]).all()
        assert 70 < is_mirrored[0].sum() < 130
    else:
        assert not is_mirrored.any()
