"""Transfer learning from an earlier run: linear probes, fine-tuning and embeddings."""

import chex
import flax.linen as nn
import numpy as np
import pytest

import jaxcnn
from jaxcnn import data
from jaxcnn.errors import InputError
from tests.support import LINEAR, MODEL, create_dataset, generate_stripes


@pytest.fixture(scope="module")
def base_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("base") / "run"
    return jaxcnn.fit(MODEL, create_dataset().centered(), epochs=8, learning_rate=0.02, out=out, report=False)


def create_binary_dataset(size=8):
    splits = {"train": generate_stripes(60, 3, size), "test": generate_stripes(15, 4, size)}
    return data.load({name: (x, (y == 1).astype(int)) for name, (x, y) in splits.items()}, quiet=True)


def get_backbone(run):
    params = {name: tree for name, tree in run.variables["params"].items() if name != "head"}
    return run.variables | {"params": params}


def test_small_dataset_gets_a_linear_probe_on_the_unchanged_backbone(base_run, capsys):
    jaxcnn.fine_tune(create_binary_dataset(), base_run.path, out="run")
    stderr = capsys.readouterr().err
    assert "Fitting a linear probe on the frozen backbone" in stderr
    assert "Saved the run in" in stderr
    assert "Warning" not in stderr
    run = jaxcnn.load("run")
    chex.assert_trees_all_equal(get_backbone(run), get_backbone(base_run))
    assert (run.classes, run.metrics["test_accuracy"], run.history) == (("0", "1"), 1, [])
    assert run.preprocessing.mean == base_run.preprocessing.mean
    assert run.directory.has_file("report.html")
    resumed = jaxcnn.fine_tune(create_binary_dataset(), base_run, out="run", resume=True, report=False)
    chex.assert_trees_all_equal(resumed.variables, run.variables)


def test_fine_tuning_updates_params_but_not_batch_stats_and_resume_checks_the_weights(base_run):
    options = {"epochs": 2, "out": "run", "report": False}
    run = jaxcnn.fine_tune(create_binary_dataset(), base_run, **options)
    chex.assert_trees_all_equal(run.variables["batch_stats"], base_run.variables["batch_stats"])
    before, after = (x.variables["params"]["block1"]["conv"]["kernel"] for x in (base_run, run))
    assert 0 < np.linalg.norm(after - before) < 0.05 * np.linalg.norm(before)
    assert run.history[0]["test_accuracy"] == 1
    with pytest.raises(InputError, match="starting weights"):
        jaxcnn.fine_tune(create_binary_dataset(), run, resume=True, **options)


def test_previously_trained_images_are_excluded_from_validation(base_run, capsys):
    old, new = generate_stripes(50), generate_stripes(6, seed=8)
    mixed = tuple(np.concatenate([seen[:9], unseen]) for seen, unseen in zip(old, new, strict=True))
    dataset = data.load({"train": generate_stripes(30, seed=9), "validation": mixed}, quiet=True)
    run = jaxcnn.fine_tune(dataset, base_run, report=False)
    assert run.manifest.splits["validation"]["examples"] == 6
    jaxcnn.evaluate(run, old)
    assert "trained on 50 of these 50" in capsys.readouterr().err


def test_invalid_arguments_are_rejected_before_writing(base_run, tmp_path):
    class ScaledLogits(nn.Module):
        @nn.compact
        def __call__(self, x):
            return 2 * nn.Dense(2)(x.mean((1, 2)))

    for dataset, options, message in [
        (create_binary_dataset(), {"frozen": True, "epochs": 3}, "`epochs` does not apply"),
        (create_binary_dataset(12), {}, "mean image"),
        (create_binary_dataset(), {"model": LINEAR}, "do not fit"),
        (create_binary_dataset(), {"model": ScaledLogits()}, r"must end in an nn\.Dense"),
    ]:
        with pytest.raises(InputError, match=message):
            jaxcnn.fine_tune(dataset, base_run, **options)
    with pytest.raises(InputError, match="need pretrained weights"):
        jaxcnn.fit(LINEAR, create_dataset(), frozen=True)
    assert not list(tmp_path.iterdir())


def test_embeddings_are_the_input_of_the_head(base_run):
    images, head = generate_stripes(5, seed=7)[0], base_run.variables["params"]["head"]
    logits = base_run.embed(images) @ head["kernel"] + head["bias"]
    np.testing.assert_allclose(nn.log_softmax(logits), base_run.log_probabilities(images), atol=1e-5)
    assert base_run.embed(list(images), layer="block1").shape == (5, 4)
    with pytest.raises(InputError, match="Choose from block1"):
        base_run.embed(images, layer="block9")
