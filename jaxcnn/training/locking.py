"""Locks a run's directory, and prepares it to start, resume or replace a run."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator

import jax

from jaxcnn.backend import distributed
from jaxcnn.config import RunOptions
from jaxcnn.data.names import format_truncated_list
from jaxcnn.errors import InputError
from jaxcnn.runs import Manifest, RunDirectory, replacement
from jaxcnn.runs.manifest import compute_fingerprint, list_differences
from jaxcnn.runs.run_directory import EXAMPLES, PENDING_ARGUMENTS, remove_path
from jaxcnn.training.job import TrainingJob
from jaxcnn.training.loop import EnsembleMember

_TOKEN_FILE = ".hosts"


@contextlib.contextmanager
def lock_run_directory(job: TrainingJob, manifest: Manifest) -> Iterator[tuple[RunDirectory, RunDirectory]]:
    """Yield the output directory, and the one to train in, which differs while an old run is overwritten.

    The latter holds either the run to resume, or `manifest` and no checkpoint.
    """
    options = job.options
    for host, identity in enumerate(identities := distributed.all_gather(manifest.compute_identity())):
        if changes := list(list_differences(identities[0], identity)):
            raise InputError("\n  ".join([f"Host {host} was not given the same run as host 0:", *changes]))
    path = options.out or distributed.run_on_primary(lambda: str(RunDirectory.create_numbered()))
    directory = RunDirectory(path)
    with contextlib.ExitStack() as stack:

        def acquire_lock() -> None:
            directory.require_usable(reuse=True)  # not even a lock file goes into an unrelated directory
            stack.enter_context(directory.locked())
            directory.require_usable(reuse=options.resume or options.overwrite)

        def prepare_directory() -> bool:
            replacement.adopt_replacement(directory)  # in case a kill interrupted that
            working_directory = _find_resumable(directory, manifest) if options.resume else None
            working_directory = working_directory or _start_run(directory, manifest, job)
            remove_path(directory.path / PENDING_ARGUMENTS)
            return working_directory.path != directory.path

        distributed.run_on_primary(acquire_lock)
        _check_shared_between_hosts(directory)
        yield directory, directory.replacement if distributed.run_on_primary(prepare_directory) else directory


@contextlib.contextmanager
def lock_member_directory(
    directory: RunDirectory, ensemble: Manifest, job: TrainingJob
) -> Iterator[EnsembleMember]:
    """Yield one seed or fold of the locked run whose manifest is `ensemble`."""
    manifest = dataclasses.replace(
        ensemble,
        settings=ensemble.settings | {"seed": job.recipe.seed, "seeds": 1, "folds": 1},
        splits={name: compute_fingerprint(split) for name, split in job.dataset.splits.items()},
    )
    resuming_job = dataclasses.replace(job, options=RunOptions(directory.path, resume=True))
    with lock_run_directory(resuming_job, manifest) as (_, working_directory):
        yield EnsembleMember(job, working_directory, manifest)


def _find_resumable(directory: RunDirectory, manifest: Manifest) -> RunDirectory | None:
    """Return the directory that holds this run so far, or None if it has yet to start."""
    candidates = replacement.list_resumable(directory)
    matches = [
        path
        for path, saved in candidates
        if not any(list_differences(saved.compute_identity(), manifest.compute_identity()))
    ]
    if candidates and not matches:
        saved = max(candidates, key=lambda candidate: replacement.has_weights(candidate[0]))[1]
        command = saved.environment.get("command")
        changes = "\n  ".join(_describe_changes(saved, manifest))
        raise InputError(
            f"Cannot resume {directory}, because these have changed:\n  {changes}\n"
            "Undo the change, or train again with `overwrite=True` or another `out`, and every setting."
            + (f" The run was started by: {command}" if command else "")
        )
    if matches and matches[0].is_finished and not replacement.has_weights(matches[0]):
        raise InputError(
            f"{directory} has finished, but its checkpoints are gone. Restore them, or train again with "
            "`overwrite=True` or another `out`."
        )
    return matches[0] if matches else None


def _describe_changes(saved: Manifest, manifest: Manifest) -> list[str]:
    """Name the causes only: other classes or more images also change the model and every split."""
    class_changes = {
        "added": [name for name in manifest.classes if name not in saved.classes],
        "removed": [name for name in saved.classes if name not in manifest.classes],
    }
    if any(class_changes.values()):
        return [f"classes {verb}: {format_truncated_list(x)}" for verb, x in class_changes.items() if x]
    old_count, new_count = (sum(split["examples"] for split in x.splits.values()) for x in (saved, manifest))
    if old_count != new_count:
        return [f"images: were {old_count:,}, are now {new_count:,}"]
    return list(list_differences(saved.compute_identity(), manifest.compute_identity()))


def _start_run(directory: RunDirectory, manifest: Manifest, job: TrainingJob) -> RunDirectory:
    replacement.discard_replacement(directory)
    has_old_run = directory.is_finished or replacement.has_weights(directory)
    working_directory = directory.replacement if has_old_run else directory
    replacement.remove_run_files(working_directory)
    remove_path(working_directory.path / EXAMPLES)
    manifest.write(working_directory)
    working_directory.write_arrays(EXAMPLES, job.previously_trained.build_example_arrays(job.dataset))
    return working_directory


def _check_shared_between_hosts(directory: RunDirectory) -> None:
    if jax.process_count() == 1:
        return

    def write_token() -> str:
        directory.write(_TOKEN_FILE, (token := secrets.token_hex()).encode())
        return token

    token = distributed.run_on_primary(write_token)
    is_visible = distributed.all_gather(
        directory.has_file(_TOKEN_FILE) and (directory.path / _TOKEN_FILE).read_text() == token
    )
    if not all(is_visible):
        raise InputError(
            f"Host {is_visible.index(False)} does not see the run directory that host 0 writes. "
            "Give every host the same `out`, on a shared disk or in a gs:// bucket."
        )
