"""Checkpoints, resumption and the run directory's lock, within one process."""

import shutil
import signal
from pathlib import Path

import chex
import jax
import optax
import pytest

import jaxcnn
from jaxcnn import data
from jaxcnn.errors import InputError
from jaxcnn.models import ConvNet, Dense
from jaxcnn.training import Interrupted, compiled_step
from tests.support import create_dataset, generate_stripes, run_python
from tests.training.helpers import fit_with_checkpoints as fit
from tests.training.helpers import get_history_without_times, list_checkpoint_steps, read_files

pytestmark = pytest.mark.slow


def test_sigint_saves_in_mid_epoch_and_resume_is_bit_identical(monkeypatch):
    options = {
        "schedule": "cosine",
        "warmup_epochs": 1,
        "accumulate": 2,
        "average_decay": 0.9,
        "keep_best": True,
        "mixup": 0.2,
        "cutmix": 1,
    }
    options |= {
        "augment": jaxcnn.Augment(rotation=10, erasing=0.5),
        "model": ConvNet(3, dense=(Dense(8, dropout=0.2),)),
    }
    uninterrupted = fit(out="uninterrupted", **options)

    monkeypatch.setattr(compiled_step, "_SYNC_SECONDS", 0)  # synchronize after every step
    train_epoch = compiled_step.CompiledTrainStep.train_epoch
    handler = signal.getsignal(signal.SIGINT)

    def interrupt_at_step_9(*args, **kwargs):
        for result in train_epoch(*args, **kwargs):
            if result.steps.stop == 9:
                signal.raise_signal(signal.SIGINT)
            yield result

    monkeypatch.setattr(compiled_step.CompiledTrainStep, "train_epoch", interrupt_at_step_9)
    with pytest.raises(Interrupted) as interrupt:
        fit(resume=True, **options)
    assert isinstance(interrupt.value, KeyboardInterrupt)  # SystemExit would end a notebook's kernel
    assert signal.getsignal(signal.SIGINT) is handler

    resumed = fit(resume=True, **options)
    assert resumed.metrics["resumed_from_step"] == 9
    chex.assert_trees_all_equal(resumed.variables, uninterrupted.variables)
    assert get_history_without_times(resumed) == get_history_without_times(uninterrupted)


def test_only_the_newest_checkpoints_are_kept(finished_run):
    assert list_checkpoint_steps(finished_run.path) == [14, 21, 28]


def test_checkpoint_minutes_saves_within_an_epoch():
    fit(epochs=1, checkpoint_minutes=0, keep_checkpoints=9)
    assert list_checkpoint_steps()[0] == 1


def test_resume_of_a_finished_run_does_not_train(existing_run):
    resumed = fit(resume=True)
    chex.assert_trees_all_equal(resumed.variables, existing_run.variables)
    assert resumed.history == existing_run.history
    assert resumed.metrics["train_seconds"] == existing_run.metrics["train_seconds"]


def create_relabeled_dataset():
    images, labels = generate_stripes(50)
    return data.load({"train": (images, labels[::-1]), "test": generate_stripes(13, 2)})


def create_renamed_dataset():
    return data.load(
        {name: (s.images, [f"c{n}" for n in s.labels]) for name, s in create_dataset().splits.items()}
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"epochs": 5}, "epochs: was 4, is now 5"),
        (lambda: {"seed": 1, "batch_size": 4}, "batch_size: was 8, is now 4\n  seed"),
        (lambda: {"optimizer": optax.adam(1e-3)}, "optimizer"),
        (lambda: {"model": ConvNet(3, dense=(Dense(2),))}, "model dense"),
        (lambda: {"splits": create_dataset(seed=1)}, "data train: the images or their labels differ"),
        (lambda: {"splits": create_relabeled_dataset()}, "data train: the images or their labels differ"),
        (lambda: {"splits": create_renamed_dataset()}, "classes added: c0, c1, c2"),
        (lambda: {"splits": create_dataset().centered()}, "preprocessing mean"),
    ],
)
def test_resume_names_the_changed_setting_and_modifies_nothing(existing_run, change, message):
    before = read_files("run")
    with pytest.raises(InputError, match=message):
        fit(resume=True, **change())
    assert read_files("run") == before


def test_resume_compares_custom_code_by_its_outputs():
    def create_custom_code(rate=0.1, drop=0.5, decay=0.1, power=2, noise=0.1):
        return {
            "optimizer": optax.adamw(optax.piecewise_constant_schedule(rate, {20: drop}), weight_decay=decay),
            "loss": lambda logits, labels: (abs(logits - jax.nn.one_hot(labels, 3)) ** power).sum(-1),
            "augment": lambda key, images: images + noise * jax.random.normal(key, images.shape),
        }

    fit(**create_custom_code())
    assert fit(resume=True, **create_custom_code()).metrics["resumed_from_step"] == 28
    for name, change in [
        ("optimizer", "drop"),
        ("optimizer", "decay"),
        ("loss", "power"),
        ("augment", "noise"),
    ]:
        with pytest.raises(InputError, match=f"changed:\n  {name}: it gives other results[^\n]*\nUndo"):
            fit(resume=True, **create_custom_code(**{change: 0.3}))


def test_existing_run_is_replaced_only_with_overwrite(existing_run):
    Path("run/notes.txt").write_text("mine")
    before = read_files("run")
    with pytest.raises(InputError, match="already holds a run"):
        fit()
    with pytest.raises(InputError, match="3 classes"):
        fit(ConvNet(5), overwrite=True)
    assert read_files("run") == before
    fit(overwrite=True, epochs=1)
    assert (list_checkpoint_steps(), len(list(Path("run/tensorboard").iterdir()))) == ([7], 1)
    assert Path("run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["metrics.json", "run.json"])
def test_unrelated_directory_is_not_modified(name):
    Path("run").mkdir()
    Path("run", name).write_text("{}")
    with pytest.raises(InputError, match="is not a run"):
        fit(overwrite=True)
    assert read_files("run") == {Path("run", name): b"{}"}


def test_concurrent_fit_is_rejected():
    def start_second_fit(_run):
        with pytest.raises(InputError, match="Another command is writing"):
            fit(overwrite=True)

    assert len(fit(epochs=1, on_epoch=start_second_fit).history) == 1


CORRUPTIONS = {
    "edited record": lambda directory: [
        path.write_bytes(content.replace(b'"epoch": 1', b'"epoch": 9'))
        for path, content in read_files(directory / "record").items()
    ],
    "emptied files": lambda directory: [path.write_bytes(b"") for path in read_files(directory)],
    "lost record": lambda directory: shutil.rmtree(directory / "record"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_checkpoint_falls_back_to_the_previous_one(existing_run, corruption, capsys):
    CORRUPTIONS[corruption](Path("run/checkpoints/28"))
    assert len(jaxcnn.load("run").history) == 3
    assert "checkpoint at step 28 is corrupt" in capsys.readouterr().err
    assert fit(resume=True).metrics["resumed_from_step"] == 21
    chex.assert_trees_all_equal(jaxcnn.load("run").variables, existing_run.variables)


def test_resume_fails_if_every_checkpoint_is_corrupt(existing_run):
    for step in list_checkpoint_steps():
        CORRUPTIONS["emptied files"](Path(f"run/checkpoints/{step}"))
    with pytest.raises(InputError, match="Every checkpoint"):
        fit(resume=True)


def test_failed_save_raises_and_keeps_the_last_checkpoint(finished_run):
    pytest.importorskip("resource")
    out, _ = run_python(
        """
        import resource, time
        from pathlib import Path
        from jaxcnn.runs import SaveError
        from tests.training.helpers import fit_with_checkpoints as fit

        def limit_file_size(run):
            if len(run.history) == 2:
                while not Path("run/checkpoints/7").exists():
                    time.sleep(0.01)
                resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))

        try:
            fit(on_epoch=limit_file_size, keep_checkpoints=1)
        except SaveError as error:
            print(error)
        """
    )
    assert "Could not save a checkpoint" in out
    resumed = fit(resume=True)
    assert resumed.metrics["resumed_from_step"] == 7
    chex.assert_trees_all_equal(resumed.variables, finished_run.variables)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["14", "21", "28"]


def test_unwritable_output_directory_raises():
    Path("file").touch()
    with pytest.raises(jaxcnn.JaxcnnError, match="Could not write"):
        fit(out="file/run")
