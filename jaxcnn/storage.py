"""Local files: atomic writes, and what the caches have in common."""

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import platformdirs

TEMPORARY_PREFIX = ".unfinished-"


def write_atomically(contents: Mapping[Path, bytes], *, sync: bool = True) -> None:
    """Write each file completely or not at all, and replace none until all are written.

    `sync` also covers a power failure. A cache with checksums does not need it.
    """
    temporary_paths = {path: path.with_name(TEMPORARY_PREFIX + secrets.token_hex(8)) for path in contents}
    with contextlib.ExitStack() as cleanup:
        for path, temporary_path in temporary_paths.items():
            cleanup.callback(temporary_path.unlink, missing_ok=True)
            with temporary_path.open("xb") as file:
                file.write(contents[path])
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)


def get_cache_directory() -> Path:
    """Return `JAXCNN_CACHE`, or else the platform's cache directory for jaxcnn."""
    return (
        Path(os.environ.get("JAXCNN_CACHE") or platformdirs.user_cache_dir("jaxcnn")).expanduser().absolute()
    )


def compute_key(*parts: object) -> str:
    """Return a hash, of 24 hexadecimal digits, of JSON-serializable `parts`."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


class CacheItem(NamedTuple):
    """`remove` deletes the item, unless it is in use, and returns the bytes that this freed."""

    last_used: float
    size: int
    remove: Callable[[], int]


def evict_least_recently_used(items: Iterable[CacheItem], capacity: int) -> int:
    """Remove `items`, oldest first, until the rest fit in `capacity` bytes. Return the bytes freed."""
    items = sorted(items, key=lambda item: item.last_used)
    excess, freed = sum(item.size for item in items) - capacity, 0
    for item in items:
        if freed < excess:
            freed += item.remove()
    return freed
