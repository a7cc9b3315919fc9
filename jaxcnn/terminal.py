"""Terminal output. Results go to stdout, all else to stderr, and users' text is never read as markup."""

import contextlib
import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_message_rewriters: list[Callable[[str], str]] = [str]
_MIN_LOG_INTERVAL_SECONDS = 10.0
_UNSAFE_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}
_DIRECTION_OVERRIDES = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def escape_control_characters(text: object) -> str:
    """Return `text` on one line, with control characters escaped so that the terminal ignores them."""
    if (text := str(text)).isprintable():
        return text
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in _UNSAFE_CATEGORIES or character in _DIRECTION_OVERRIDES
        else character
        for character in text
    )


@contextlib.contextmanager
def rewrite_messages(rewrite: Callable[[str], str]) -> Iterator[None]:
    """Within this context, pass every logged or printed message through `rewrite`."""
    _message_rewriters.append(rewrite)
    try:
        yield
    finally:
        _message_rewriters.pop()


def rewrite_message(message: str) -> str:
    """Apply the function of the innermost `rewrite_messages` context to `message`."""
    return _message_rewriters[-1](message)


def format_message(message: str) -> str:
    """Return `message` as it is shown: rewritten, and with its control characters escaped."""
    return "\n".join(map(escape_control_characters, rewrite_message(message).split("\n")))


def log_info(message: str) -> None:
    """Print `message` to stderr."""
    stderr.print(format_message(message))


def log_warning(message: str) -> None:
    log_info(f"Warning: {message}")


def print_message(message: str) -> None:
    """Print a result that may name parameters to stdout."""
    stdout.print(format_message(message))


def print_line(text: object) -> None:
    """Print `text`, such as a path, to stdout, with its control characters escaped."""
    stdout.print(escape_control_characters(text))


def format_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> str:
    """Return a borderless table, with the first `text_columns` left-aligned and the rest right-aligned.

    Rich's tables wrap in a narrow window, which splits numbers, and take seconds for 10,000 rows.
    """
    lines = [headings, *rows]
    widths = measure_columns(zip(*lines, strict=True))
    return "\n".join(format_row(line, widths, text_columns=text_columns) for line in lines)


def measure_columns(columns: Iterable[Iterable[object]]) -> list[int]:
    """Return the display width of each column."""
    return [max(cell_len(escape_control_characters(cell)) for cell in column) for column in columns]


def format_row(cells: Sequence[object], widths: Sequence[int], *, text_columns: int) -> str:
    """Return one line of `format_table`, for columns of the given `widths`."""
    aligned = []
    for index, (cell, width) in enumerate(zip(map(escape_control_characters, cells), widths, strict=True)):
        padding = " " * (width - cell_len(cell))
        aligned.append(cell + padding if index < text_columns else padding + cell)
    return " ".join(aligned).rstrip()


def print_table(table: str) -> None:
    """Print a table, with its headings in bold, and a blank line."""
    headings, _, rows = table.partition("\n")
    stdout.out(headings, style="bold")
    stdout.out(rows + "\n")


def print_lines(lines: Iterator[str]) -> None:
    """Like `print_table`, but print each of `lines` as soon as it is generated."""
    stdout.out(next(lines).rstrip("\n"), style="bold")
    for line in lines:
        stdout.file.write(line)  # printing with Rich would take longer than predicting
    stdout.out("")


def print_utf8(lines: Iterable[str]) -> None:
    """Write `lines` to stdout as UTF-8, regardless of the locale."""
    for line in lines:
        sys.stdout.buffer.write(line.encode())
    sys.stdout.flush()


class _LoggedProgress(Progress):
    """Logs a line periodically instead of drawing a bar, for a pipe or a log file."""

    def __init__(self) -> None:
        super().__init__(disable=True)
        self._start_time = self._log_time = time.monotonic()

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        self.update(task_id, advance=advance)

    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        now, task = time.monotonic(), self.tasks[task_id]
        if now - self._log_time >= max(_MIN_LOG_INTERVAL_SECONDS, (now - self._start_time) / 20):
            self._log_time = now
            total = f" of {task.total:,.0f} ({task.percentage:.0f}%)" if task.total else ""
            log_info(f"{task.description}: {task.completed:,.0f}{total}")


def create_progress_bar(*, show: bool = True) -> Progress:
    """Return a bar that is erased when it is done or, if stderr is not a terminal, periodic log lines."""
    if show and not (stderr.is_terminal or stderr.is_jupyter):
        return _LoggedProgress()
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=stderr,
        transient=True,
        refresh_per_second=4,
        disable=not show,
    )
