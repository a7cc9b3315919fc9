import os
import time
from pathlib import Path

from jaxcnn import storage
from jaxcnn.runs import RunDirectory


def test_temporary_files_of_killed_writes_are_ignored_and_then_removed():
    directory = RunDirectory("run")
    Path("run").mkdir()
    stale, recent, unrelated = (
        Path("run", storage.TEMPORARY_PREFIX + name) for name in ("a" * 16, "b" * 16, "notes")
    )
    for path in (stale, recent, unrelated):
        path.write_text("partial")
    for path in (stale, unrelated):
        os.utime(path, (time.time() - 3600,) * 2)
    directory.require_usable(reuse=False)
    directory.write("metrics.json", b"{}")
    assert set(Path("run").iterdir()) == {recent, unrelated, Path("run/metrics.json")}
