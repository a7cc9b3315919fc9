"""Overwriting a run. The old run stays until the new one has finished, and the user's files always stay.

The new run trains in `RUN/.replacement`. It counts as the run once it has metrics, and is deleted only after
it has been copied to `RUN`, so a kill at any point leaves one of the two readable.
"""

import re
from collections.abc import Iterator

from etils import epath

from jaxcnn import terminal
from jaxcnn.runs import run_directory as files
from jaxcnn.runs.checkpoints import Checkpoints
from jaxcnn.runs.manifest import Manifest
from jaxcnn.runs.run_directory import MANIFEST, RunDirectory, remove_path, translate_save_errors

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d{6}")
_MEMBER_DIRECTORY = re.compile(r"(seed|fold)-\d+")


def resolve_directory(directory: RunDirectory) -> RunDirectory:
    """Return the finished replacement of `directory` if there is one, and otherwise `directory`."""
    if directory.replacement.is_finished:
        return directory.replacement
    if has_weights(directory.replacement):
        terminal.log_warning(
            f"This is the earlier run in {directory}, since the one that overwrites it has not finished. "
            f"Finish that with `resume=True`, or open it as {directory.replacement}."
        )
    return directory


def has_weights(directory: RunDirectory) -> bool:
    return directory.has_file(MANIFEST) and (
        bool(Checkpoints(directory).list_steps()) or any(map(has_weights, _list_members(directory)))
    )


def list_resumable(directory: RunDirectory) -> list[tuple[RunDirectory, Manifest]]:
    """Return the runs in `directory` that can be resumed, with their manifests, newest first."""
    candidates = [candidate for candidate in (directory.replacement, directory) if candidate.is_run]
    return [
        (run, Manifest.read(run)) for run in candidates if run.has_file(files.EXAMPLES) or has_weights(run)
    ]


def adopt_replacement(directory: RunDirectory) -> None:
    """Replace the run in `directory` by its replacement, if that has finished. The caller holds the lock."""
    if directory.replacement.is_finished:
        if directory.has_file(
            files.OPERATING_POINTS
        ):  # the new run selects its thresholds for the same targets
            content = (directory.path / files.OPERATING_POINTS).read_bytes()
            directory.write(files.REPLACED_OPERATING_POINTS, content)
        remove_run_files(directory)
        with translate_save_errors(directory):
            _copy_tree(directory.replacement.path, directory.path)
        discard_replacement(directory)


def discard_replacement(directory: RunDirectory) -> None:
    with translate_save_errors(directory):
        remove_path(directory.replacement.path / MANIFEST)  # first, so that a partial deletion is not a run
        remove_path(directory.replacement.path)


def remove_run_files(directory: RunDirectory) -> None:
    """Remove only the files that training wrote. The manifest stays until the next run overwrites it."""
    with translate_save_errors(directory):
        for name in (*files.RESULTS, files.SCAN_RESULTS):
            remove_path(directory.path / name)
        for events in _list_matching(directory.path / files.TENSORBOARD, _EVENT_FILE):
            remove_path(events)
        Checkpoints(directory).clear()
        for member in _list_members(directory):
            remove_run_files(member)
            for name in (files.EXAMPLES, MANIFEST, files.LOCK):
                remove_path(member.path / name)
            files.remove_if_empty(member.path)
        for name in (files.TENSORBOARD, files.ENSEMBLE):
            files.remove_if_empty(directory.path / name)


def _list_members(directory: RunDirectory) -> Iterator[RunDirectory]:
    return map(RunDirectory, _list_matching(directory.path / files.ENSEMBLE, _MEMBER_DIRECTORY))


def _list_matching(directory: epath.Path, pattern: re.Pattern[str]) -> list[epath.Path]:
    entries = directory.iterdir() if directory.is_dir() else []
    return [entry for entry in entries if pattern.fullmatch(entry.name)]


def _copy_tree(source: epath.Path, target: epath.Path) -> None:
    for entry in source.iterdir():
        if entry.is_dir():
            (target / entry.name).mkdir(exist_ok=True)
            _copy_tree(entry, target / entry.name)
        elif entry.name == MANIFEST:  # atomically, since finishing an interrupted copy needs it
            RunDirectory(target).write(MANIFEST, entry.read_bytes())
        else:
            entry.copy(target / entry.name, overwrite=True)
