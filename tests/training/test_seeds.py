"""Several seeds in one run."""

import functools
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax

import jaxcnn
from jaxcnn import show_result
from jaxcnn.analysis.report import write_report
from jaxcnn.errors import InputError
from jaxcnn.tasks.intervals import compute_mean_interval
from tests.support import create_dataset, generate_stripes
from tests.training import helpers

fit = functools.partial(helpers.fit, seed=5, seeds=3, checkpoint_epochs=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(out=tmp_path_factory.mktemp("seeds"))


def test_each_member_equals_a_single_run_with_its_seed(run):
    single_run, member = fit(seed=6, seeds=1), jaxcnn.load(Path(run.path, "ensemble/seed-6"))
    chex.assert_trees_all_equal(single_run.variables, member.variables, run.ensemble[1])
    assert run.metrics["seeds"]["test_accuracy"]["each"][1] == single_run.metrics["test_accuracy"]


def test_step_is_compiled_once(compile_loop_spy):
    assert len(fit().ensemble) == 3
    assert compile_loop_spy.call_count == 1


def test_saved_ensemble_predicts_from_the_mean_logits(run):
    loaded, (images, _) = jaxcnn.load(run.path), generate_stripes(7, seed=9)
    logits = [run.model.apply(variables, images / np.float32(255)) for variables in run.ensemble]
    expected = log_softmax(np.mean(logits, axis=0), axis=1)
    np.testing.assert_allclose(loaded.log_probabilities(images), expected, atol=1e-5)
    assert jaxcnn.evaluate(loaded, create_dataset()).loss == pytest.approx(run.metrics["test_loss"])


def test_mean_interval_matches_students_t():
    values = [0.70, 0.72, 0.715]
    assert compute_mean_interval(values) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_result_and_report_describe_the_ensemble(run, capsys):
    show_result(run)
    stdout = " ".join(capsys.readouterr().out.split())
    assert f"mean {run.metrics['seeds']['test_accuracy']['mean']:.2%}, 95% interval" in stdout
    assert "an ensemble of 3 seeds" in stdout
    assert "an ensemble of 3 seeds" in Path(write_report(run, create_dataset())).read_text("utf-8")


def test_ensemble_interrupted_in_its_second_seed_resumes_exactly(run):
    shutil.copytree(run.path, "run")
    for directory in ("run/ensemble/seed-7", "run/ensemble/seed-6/checkpoints/4"):
        shutil.rmtree(directory)
    for metrics in Path("run").rglob("metrics.json"):
        metrics.unlink()
    with pytest.raises(InputError, match="not finished all its members"):
        jaxcnn.load("run")
    with pytest.raises(InputError, match="seeds"):
        fit(out="run", resume=True, seeds=2)
    resumed = fit(out="run", resume=True)
    assert resumed.metrics["resumed_from_step"] == 4 + 2
    chex.assert_trees_all_equal(resumed.ensemble, run.ensemble)


def test_overwrite_removes_every_member(run):
    shutil.copytree(run.path, "run")
    assert fit(out="run", overwrite=True, seeds=1).ensemble == ()
    assert not Path("run/ensemble").exists()
