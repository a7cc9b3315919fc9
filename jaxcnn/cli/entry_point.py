"""Run a Typer app as a process. A user error becomes a short message and exit status 1."""

import atexit
import functools
import gc
import re
import sys
from typing import Any, NoReturn

import typer

from jaxcnn import terminal
from jaxcnn.backend import allocator
from jaxcnn.cli.messages import replace_parameters_with_flags
from jaxcnn.errors import JaxcnnError

_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|Out of memory|can't start new thread")  # from XLA and Python
_GC_THRESHOLD = 100_000  # importing and tracing allocate millions of objects, and free few


def create_app(**options: Any) -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **options)


def run_app(app: typer.Typer, name: str | None = None) -> None:
    allocator.use_single_arena()
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # skips the final garbage collection, which takes a second
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with terminal.rewrite_messages(functools.partial(replace_parameters_with_flags, app)):
        try:
            app(prog_name=name)
        except (JaxcnnError, OSError) as error:
            _exit_with_error(str(error))
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
                raise
            reason = str(error).partition("\n")[0][:200] or "an allocation failed"
            _exit_with_error(f"Out of memory ({reason}). Use a smaller `batch_size`, `size` or model.")


def _exit_with_error(message: str) -> NoReturn:
    terminal.log_info(f"Error: {message}")
    sys.exit(1)
