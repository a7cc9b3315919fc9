"""Cross-validation in place of a hold-out."""

import functools
import itertools
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxcnn
from jaxcnn.data.splitting import holdout
from jaxcnn.errors import InputError
from tests.support import LINEAR, create_dataset, create_random_weights, generate_color_stripes
from tests.training.helpers import SimulatedKill

pytestmark = pytest.mark.slow

fit = functools.partial(jaxcnn.fit, LINEAR, epochs=2, batch_size=8, folds=3, verbose=False)


@given(st.integers(0, 1000), st.integers(2, 6))
def test_folds_keep_groups_together_and_are_stratified(seed, count):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(40, dtype=np.uint64), rng.integers(1, 4, 40))
    labels = rng.choice(3, 40, p=(0.6, 0.3, 0.1))[groups]
    folds = holdout.assign_folds(labels, groups, count, seed)
    assert len(np.unique(np.c_[groups, folds], axis=0)) == 40
    assert all(np.ptp(np.bincount(folds[labels == label], minlength=count)) <= 3 for label in range(3))


def test_each_image_is_scored_by_the_member_that_did_not_train_on_it(compile_loop_spy):
    dataset = create_dataset()
    run = jaxcnn.load(fit(dataset, out="run").path)
    scores, _, folds = run.held_out["out_of_fold"]
    summary = run.metrics["folds"]["validation_accuracy"]
    assert (compile_loop_spy.call_count, set(summary), len(run.ensemble)) == (
        1,
        {"each", "mean", "interval"},
        3,
    )
    for fold, name in enumerate(run.manifest.members):
        member = jaxcnn.load(run.directory.get_member(name).path)
        held_out = dataset.train.take(folds == fold)
        assert not np.isin(held_out.digests, member.read_digests("train")).any()
        np.testing.assert_allclose(
            member.log_probabilities(held_out.images), scores.log_probabilities[folds == fold], atol=1e-5
        )
        assert summary["each"][fold] == member.metrics["validation_accuracy"]
    assert run.metrics["validation_accuracy"] == scores.accuracy
    assert "fold by fold" in (run.path / "report.html").read_text("utf-8")

    (run.path / "metrics.json").unlink()
    shutil.rmtree(member.path)
    chex.assert_trees_all_equal(fit(dataset, out="run", resume=True, report=False).ensemble, run.ensemble)


def fit_until_killed(epoch_count):
    epochs = itertools.count(1)

    def kill_when_due(_run):
        if next(epochs) == epoch_count:
            raise SimulatedKill

    with pytest.raises(SimulatedKill):
        fit(create_dataset(), out="run", on_epoch=kill_when_due)


def assign_folds_by_position(labels, groups, count, seed):
    """A different rule, with unequal folds."""
    return np.arange(len(labels)) ** 2 * count // len(labels) ** 2


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return fit(create_dataset(), out=tmp_path_factory.mktemp("folds"), report=False)


@pytest.mark.parametrize("started_count", [1, 2, 3])
def test_resume_keeps_started_folds_after_the_assignment_rule_changes(
    uninterrupted_run, monkeypatch, started_count
):
    fit_until_killed(2 * started_count)  # in the last epoch of a member
    monkeypatch.setattr(holdout, "assign_folds", assign_folds_by_position)
    run = fit(create_dataset(), out="run", resume=True, report=False)
    assert run.metrics["resumed_from_step"] == 10 * started_count - 5
    chex.assert_trees_all_equal(run.ensemble[:started_count], uninterrupted_run.ensemble[:started_count])

    folds, original_folds = (x.held_out["out_of_fold"].folds for x in (run, uninterrupted_run))
    is_started = original_folds < started_count
    np.testing.assert_array_equal(folds[is_started], original_folds[is_started])
    assert (len(folds), set(folds[~is_started])) == (50, set(range(started_count, 3)))
    assert np.array_equal(folds, original_folds) == (started_count > 1)  # one remaining fold is determined
    for fold, name in enumerate(run.manifest.members):
        trained_digests = jaxcnn.load(run.directory.get_member(name).path).read_digests("train")
        assert not np.isin(create_dataset().train.digests[folds == fold], trained_digests).any()


def test_resume_keeps_the_training_size_when_only_later_folds_change(uninterrupted_run, monkeypatch):
    fit_until_killed(2)
    original_folds = uninterrupted_run.held_out["out_of_fold"].folds
    folds = np.where((original_folds == 2) & (np.arange(50) < 25), 1, original_folds)
    monkeypatch.setattr(holdout, "assign_folds", lambda *_: folds)
    run = fit(create_dataset(), out="run", resume=True, report=False)
    chex.assert_trees_all_equal(run.ensemble[0], uninterrupted_run.ensemble[0])
    np.testing.assert_array_equal(run.held_out["out_of_fold"].folds, folds)


def test_resume_retrains_a_deleted_middle_member(uninterrupted_run):
    directory = shutil.copytree(uninterrupted_run.path, Path("run"))
    (directory / "metrics.json").unlink()
    shutil.rmtree(directory / "ensemble/fold-2")
    run = fit(create_dataset(), out="run", resume=True, report=False)
    chex.assert_trees_all_equal(run.ensemble, uninterrupted_run.ensemble)


def test_resume_rejects_a_changed_fold_count(uninterrupted_run):
    shutil.copytree(uninterrupted_run.path, "run")
    with pytest.raises(InputError, match="folds: was 3, is now 2"):
        fit(create_dataset(), out="run", resume=True, folds=2)


def test_linear_probe_uses_one_model_for_all_folds():
    run = jaxcnn.fine_tune(generate_color_stripes(45), create_random_weights(), folds=5, report=False)
    assert run.metrics["folds"]["validation_accuracy"]["each"] == [1] * 5
    assert (run.ensemble, run.manifest.splits["train"]["examples"]) == ((), 45)


def test_more_folds_than_images_are_rejected():
    with pytest.raises(InputError, match="9 folds need as many"):
        fit(create_dataset(6), folds=9)
