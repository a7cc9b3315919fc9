"""CRC-32 checksums that detect accidental corruption of cache files."""

import functools
import zlib
from pathlib import Path

from jaxcnn import parallel

_BLOCK_BYTES = 1 << 26  # per thread task
_READ_BYTES = 1 << 20


def compute_file_checksums(path: Path) -> list[int]:
    """Return the CRC-32 of each 64 MiB block of the file, computed on all cores in constant memory.

    One load opens an entry more than once, so a multi-block file is read once per process unless its inode,
    size or timestamps change.
    """
    status = path.stat()
    if status.st_size <= _BLOCK_BYTES:
        return [_compute_block_checksum(path, 0)]
    version = status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    return list(_compute_block_checksums(path, status.st_size, version))


@functools.lru_cache
def _compute_block_checksums(path: Path, size: int, version: tuple[int, ...]) -> tuple[int, ...]:
    """`version` only keys the memoization."""
    offsets = range(0, size, _BLOCK_BYTES)
    return tuple(parallel.map_in_threads(functools.partial(_compute_block_checksum, path), offsets))


def _compute_block_checksum(path: Path, offset: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        file.seek(offset)
        while chunk := file.read(min(_READ_BYTES, offset + _BLOCK_BYTES - file.tell())):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
