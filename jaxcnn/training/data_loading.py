"""Shares the scan of a data set between hosts, and with an earlier attempt at the same run."""

import contextlib
import os
from collections.abc import Iterator

import jax
import numpy as np

from jaxcnn.backend import distributed
from jaxcnn.data.cache import scan_cache
from jaxcnn.runs import RunDirectory
from jaxcnn.runs.run_directory import SCAN_RESULTS


@contextlib.contextmanager
def loading(run: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """A context manager for `jaxcnn.data.load` on every host. `train` and `fine_tune` enter it themselves.

    The hosts divide the scan of a large data set, and an error on one host is raised on all of them.

    Args:
        run: the directory of a run that is being resumed, whose saved scan results are reused.
    """
    distributed.require_connected()
    group = scan_cache.ProcessGroup(jax.process_index(), jax.process_count(), distributed.exchange_bytes)
    with distributed.propagate_errors():
        scan_results: dict[str, np.ndarray] = {}
        for directory in [] if run is None else [RunDirectory(run), RunDirectory(run).replacement]:
            if directory.is_run and directory.has_file(SCAN_RESULTS):
                scan_results |= directory.read_arrays(SCAN_RESULTS)
        with scan_cache.distribute_scan(group if group.size > 1 else None, scan_results):
            yield
