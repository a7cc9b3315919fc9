"""Defers SIGINT and SIGTERM until a checkpoint has been saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupted(KeyboardInterrupt):
    """SIGINT stopped a run, after a checkpoint was saved. A notebook handles it like any other interrupt."""


class Terminated(SystemExit):
    """SIGTERM stopped a run, after a checkpoint was saved. The exit status is that of the signal."""


@contextlib.contextmanager
def collect_signals() -> Iterator[list[int]]:
    """Yield a list that receives the signal numbers. A second SIGINT raises `KeyboardInterrupt` at once."""
    received: list[int] = []

    def record_signal(number: int, _frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, record_signal) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def create_exception(signal_number: int) -> BaseException:
    return Interrupted() if signal_number == signal.SIGINT else Terminated(128 + signal_number)
