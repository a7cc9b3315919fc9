"""Keeps a call's arguments in its output directory until the manifest replaces them.

Downloading, decoding and a preset's probes all precede the manifest. A run that is killed during them
must still resume with its own settings.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxcnn.backend import distributed
from jaxcnn.config import RunOptions, get_settings
from jaxcnn.errors import InputError, JaxcnnError
from jaxcnn.runs import RunDirectory
from jaxcnn.runs.run_directory import LOCK, PENDING_ARGUMENTS, remove_if_empty, remove_path

_NOT_SERIALIZABLE = {"not_serializable": True}


@contextlib.contextmanager
def persist_arguments(arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `arguments`, on top of those of a killed call that is being resumed, and keep them on disk.

    A call that is rejected leaves nothing behind.
    """
    if not arguments.get("out"):
        yield dict(arguments)
        return
    distributed.require_connected()
    directory, resume = RunDirectory(arguments["out"]), bool(arguments.get("resume"))

    def read_directory() -> tuple[bool, dict[str, Any]]:
        has_arguments = resume and directory.has_file(PENDING_ARGUMENTS)
        return directory.path.exists(), directory.read_json(PENDING_ARGUMENTS) if has_arguments else {}

    directory_existed, saved = distributed.run_on_primary(read_directory)
    merged = {name: value for name, value in arguments.items() if value is not None or name not in saved}
    data_options = {**saved.get("data_options", {}), **(arguments.get("data_options") or {})}
    merged = saved | merged | {"data_options": data_options}
    if missing := [name for name, value in merged.items() if value is not None and _is_placeholder(value)]:
        raise InputError(f"The run was started with your own `{missing[0]}`. Pass it again to resume.")
    is_written = distributed.run_on_primary(lambda: _write_arguments(directory, merged))
    try:
        yield merged
    except (JaxcnnError, TypeError):
        if is_written and distributed.is_primary() and not directory.is_run:
            if saved:
                directory.write_json(PENDING_ARGUMENTS, saved)
            else:
                for name in (PENDING_ARGUMENTS, LOCK):
                    remove_path(directory.path / name)
            if not directory_existed:
                remove_if_empty(directory.path)
        raise


def _write_arguments(directory: RunDirectory, arguments: Mapping[str, Any]) -> bool:
    directory.require_usable(reuse=bool(arguments.get("resume") or arguments.get("overwrite")))
    if directory.is_run:
        return False
    settings = {name: value for name, value in arguments.items() if name not in get_settings(RunOptions)}
    with directory.locked():
        directory.write_json(PENDING_ARGUMENTS, _to_json(settings))
    return True


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, dict) and (
        value.keys() == _NOT_SERIALIZABLE.keys() or any(map(_is_placeholder, value.values()))
    )


def _to_json(value: Any) -> Any:
    match value:
        case dict():
            return {name: _to_json(item) for name, item in value.items()}
        case list() | tuple() if _NOT_SERIALIZABLE not in (items := list(map(_to_json, value))):
            return items
        case np.generic():
            return _to_json(value.item())
        case os.PathLike():
            return os.fspath(value)
        case float() if not np.isfinite(value):
            return _NOT_SERIALIZABLE
        case None | int() | float() | str():
            return value
    return _NOT_SERIALIZABLE
