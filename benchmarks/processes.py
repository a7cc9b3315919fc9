"""Time a Python subprocess, start-up included."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class ProcessResult(NamedTuple):
    seconds: float
    peak_megabytes: float
    stdout: str


def run_python(*arguments: Any, cwd: Path | None = None, **environment: str) -> ProcessResult:
    """Run Python with `arguments` and extra `environment` variables. If it fails, exit with its stderr."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=cwd, env=os.environ | environment, stdout=stdout, stderr=stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(stderr.read())
        return ProcessResult(seconds, usage.ru_maxrss / 1024, stdout.read())


def time_command(*arguments: Any, **options: Any) -> float:
    """Return the seconds that `jaxcnn ARGUMENTS` takes. `options` are passed to `run_python`."""
    return run_python("-m", "jaxcnn", *arguments, **options).seconds


def measure_medians(*timers: Callable[[], float], rounds: int = 5) -> list[float]:
    """Call `timers` in interleaved rounds, and return the median of each."""
    results = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*results, strict=True)]
