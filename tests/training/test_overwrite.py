"""Overwriting and resuming keep the existing run, user files, and checkpoints that cannot be read."""

import errno
import itertools
import shutil
from pathlib import Path

import chex
import orbax.checkpoint as ocp
import pytest

import jaxcnn
from jaxcnn.errors import InputError
from jaxcnn.runs import RunDirectory, checkpoints, replacement
from jaxcnn.training import DivergedError
from tests.support import create_dataset
from tests.training.helpers import SimulatedKill, list_checkpoint_steps, read_files
from tests.training.helpers import fit_with_checkpoints as fit

pytestmark = pytest.mark.slow


def fail_after_epoch_2(run):
    if len(run.history) == 2:
        raise ZeroDivisionError


def test_diverged_overwrite_keeps_the_existing_run(existing_run):
    before = read_files("run")
    with pytest.raises(DivergedError):
        jaxcnn.fine_tune(
            create_dataset(), "run", out="run", overwrite=True, optimizer="sgd", learning_rate=1e38
        )
    assert before.items() <= read_files("run").items()
    chex.assert_trees_all_equal(jaxcnn.load("run").variables, existing_run.variables)
    assert fit(resume=True).metrics["resumed_from_step"] == 28


def test_overwrite_of_the_starting_weights_can_be_resumed(existing_run, capsys):
    def fine_tune(**options):
        return jaxcnn.fine_tune(create_dataset(), "run", epochs=3, report=False, **{"out": "run"} | options)

    uninterrupted = fine_tune(out="uninterrupted")
    with pytest.raises(ZeroDivisionError):
        fine_tune(overwrite=True, on_epoch=fail_after_epoch_2)
    chex.assert_trees_all_equal(jaxcnn.load("run").variables, existing_run.variables)
    assert "This is the earlier run" in capsys.readouterr().err

    resumed = fine_tune(resume=True)
    assert (resumed.metrics["resumed_from_step"], Path(resumed.path)) == (4, Path("run").absolute())
    chex.assert_trees_all_equal(jaxcnn.load("run").variables, uninterrupted.variables)
    assert [path.name for path in Path("run").glob(".*")] == [".lock"]


def test_kill_at_any_point_of_adoption_keeps_the_new_run(existing_run, monkeypatch):
    new_run = fit(out="run/.replacement", epochs=1, seeds=2)
    shutil.move("run", "before")
    for kill_index in itertools.count():
        shutil.copytree("before", "run")
        countdown = itertools.count(kill_index, -1)

        def wrap_with_kill(function, countdown=countdown):
            def call_or_kill(*arguments):
                if next(countdown) == 0:
                    raise SimulatedKill
                function(*arguments)

            return call_or_kill

        with monkeypatch.context() as patch:
            for module, name in (
                (replacement, "remove_path"),
                (replacement, "_copy_tree"),
                (checkpoints, "_remove_checkpoint"),
            ):
                patch.setattr(module, name, wrap_with_kill(getattr(module, name)))
            try:
                replacement.adopt_replacement(RunDirectory("run"))
                break
            except SimulatedKill:
                pass
        chex.assert_trees_all_equal(jaxcnn.load("run").ensemble, new_run.ensemble)
        replacement.adopt_replacement(RunDirectory("run"))
        chex.assert_trees_all_equal(jaxcnn.load("run").ensemble, new_run.ensemble)
        assert not Path("run/checkpoints").exists()
        shutil.rmtree("run")
    assert kill_index > 20


def test_overwrite_keeps_user_files(existing_run):
    names = ["checkpoints/notes.txt", "checkpoints/2026/notes.txt", "checkpoints/14/notes.txt"]
    names += ["checkpoints/best/weights", "tensorboard/events.out.tfevents.1700000000.laptop"]
    names += ["ensemble/notes.txt", "ensemble/seed-0/notes.txt"]
    for file in (Path("run", name) for name in names):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    with pytest.raises(ZeroDivisionError):
        fit(overwrite=True, seed=1, on_epoch=fail_after_epoch_2)
    fit(overwrite=True, epochs=2, keep_checkpoints=1)
    assert [Path("run", name).read_text() for name in names] == ["mine"] * len(names)
    assert len(jaxcnn.load("run").history) == 2


def test_pruning_keeps_user_files_in_a_checkpoint():
    with pytest.raises(ZeroDivisionError):
        fit(on_epoch=fail_after_epoch_2)
    for step in (7, 21):
        Path(f"run/checkpoints/{step}").mkdir(exist_ok=True)
        Path(f"run/checkpoints/{step}/notes.txt").write_text("mine")
    assert fit(resume=True, keep_checkpoints=1).metrics["resumed_from_step"] == 14
    assert [path.name for step in (7, 21) for path in Path(f"run/checkpoints/{step}").iterdir()] == [
        "notes.txt"
    ] * 2


@pytest.mark.parametrize("seeds", [1, 2])
def test_finished_run_without_checkpoints_is_not_retrained(seeds):
    fit(epochs=1, seeds=seeds)
    for directory in list(Path("run").rglob("checkpoints")):
        shutil.rmtree(directory)
    before = read_files("run")
    with pytest.raises(InputError, match="checkpoints are gone"):
        fit(epochs=1, seeds=seeds, resume=True)
    assert read_files("run") == before


@pytest.mark.parametrize(
    "cause",
    [
        TimeoutError("timed out"),
        PermissionError(errno.EACCES, "Permission denied"),
        OSError(errno.EIO, "Input/output error"),
        MemoryError(),
        ValueError("PERMISSION_DENIED: Error reading local file"),
        ValueError("UNAVAILABLE: the server is busy"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_io_error_is_not_reported_as_corruption(existing_run, cause, wrapped, monkeypatch):
    def raise_cause(*_, **__):
        if wrapped:  # orbax wraps some of tensorstore's errors
            raise Exception("Encountered error while reading array") from cause
        raise cause

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", raise_cause)
    for attempt in (lambda: fit(resume=True), lambda: jaxcnn.load("run")):
        with pytest.raises(jaxcnn.JaxcnnError, match="try again") as raised:
            attempt()
        assert "overwrite" not in str(raised.value)
    assert list_checkpoint_steps() == [14, 21, 28]


@pytest.mark.parametrize("corruption", ["delete", "truncate", "zero"])
def test_corrupt_checkpoint_file_is_detected_or_unused(existing_run, corruption):
    epochs = set()
    for file, content in read_files("run/checkpoints/28/weights").items():
        file.unlink()
        if corruption != "delete":
            file.write_bytes(
                content[: len(content) // 2] if corruption == "truncate" else bytes(len(content))
            )
        epochs.add(len((run := jaxcnn.load("run")).history))
        if len(run.history) == 4:  # orbax keeps some files that it never reads
            chex.assert_trees_all_equal(run.variables, existing_run.variables)
        file.write_bytes(content)
    assert 3 in epochs
