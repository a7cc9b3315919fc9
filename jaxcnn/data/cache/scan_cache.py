"""Scan a large dataset only once: hosts shard the scan, and a run saves its results.

This module depends on neither hosts nor runs. The caller supplies both through `distribute_scan`.
"""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from jaxcnn import storage
from jaxcnn.data.cache import cache_entries

Arrays = dict[str, np.ndarray]


class ProcessGroup(NamedTuple):
    """This host's `rank` among `size` hosts. `all_gather` takes bytes, and returns those of every host."""

    rank: int
    size: int
    all_gather: Callable[[bytes], list[bytes]]


class _ScanContext(NamedTuple):
    process_group: ProcessGroup | None = None
    saved_results: Mapping[str, np.ndarray] = {}
    new_results: Arrays | None = None


_context = ContextVar("scan_context", default=_ScanContext())  # noqa: B039 (it is immutable)


@contextlib.contextmanager
def distribute_scan(
    process_group: ProcessGroup | None = None, saved_results: Mapping[str, np.ndarray] | None = None
) -> Iterator[Arrays]:
    """Shard the scans in this context, and yield the dict that collects their results.

    Args:
        process_group: the hosts, all of which must load the same data.
        saved_results: an earlier `Dataset.scan_results`, which replaces the scans that it covers.
    """
    new_results: Arrays = {}
    token = _context.set(_ScanContext(process_group, saved_results or {}, new_results))
    try:
        yield new_results
    finally:
        _context.reset(token)


def collect_results() -> contextlib.AbstractContextManager[Arrays]:
    """Return a context like the enclosing one that collects only its own results."""
    return distribute_scan(_context.get().process_group, _context.get().saved_results)


def record_result(key: str, arrays: Mapping[str, np.ndarray]) -> None:
    if (results := _context.get().new_results) is not None:
        results.update({f"{key}/{name}": array for name, array in arrays.items()})


def get_result(key: str) -> Arrays | None:
    results, prefix = {**_context.get().saved_results, **(_context.get().new_results or {})}, f"{key}/"
    return {name.removeprefix(prefix): results[name] for name in results if name.startswith(prefix)} or None


def compute_sharded(
    key: str, row_count: int, compute: Callable[[range], Arrays], *, is_missing: bool, is_local: bool = False
) -> Arrays | None:
    """Return `compute(range(row_count))`, of which each host computes one shard.

    Returns None if there is one host, if the result `is_missing` on no host, if any host's scan `is_local`
    because it must read every row anyway, or if `key`, which identifies the data, differs between hosts.
    """
    if (group := _context.get().process_group) is None or row_count < group.size:
        return None
    missing, present = f"{key} True".encode(), f"{key} False".encode()
    statuses = set(group.all_gather(b"local" if is_local else missing if is_missing else present))
    if missing not in statuses or not statuses <= {missing, present}:
        return None
    shard = compute(range(row_count * group.rank // group.size, row_count * (group.rank + 1) // group.size))
    np.savez(buffer := io.BytesIO(), **shard)  # type: ignore[arg-type]
    shards = [np.load(io.BytesIO(content)) for content in group.all_gather(buffer.getvalue())]
    return {name: np.concatenate([arrays[name] for arrays in shards]) for name in shard}


def get_or_scan(
    description: str, state: str, row_count: int, compute: Callable[[range], np.ndarray]
) -> np.ndarray:
    """Return `compute(range(row_count))` from the saved results, from the cache, or by a sharded scan."""
    key = storage.compute_key(description, get_portable_state(state))
    saved = get_result(key)
    is_missing = saved is None and not cache_entries.has_array(description, state)
    result = compute_sharded(key, row_count, lambda x: {"rows": compute(x)}, is_missing=is_missing) or saved
    rows = cache_entries.get_or_compute_array(
        description, state, lambda: result["rows"] if result else compute(range(row_count))
    )
    record_result(key, {"rows": rows})
    return rows


def get_portable_state(state: str) -> str:
    """Return the part of an `EncodedImages.state` that is the same on every machine."""
    return state.rpartition(":")[2]
