"""Input size limits, and the memory limit of this process."""

import sys
from contextlib import suppress
from pathlib import Path

from jaxcnn.errors import InputError

MAX_PIXELS = 175_000_000  # in one image file; just under Pillow's decompression bomb limit
MAX_SIDE = 4096  # of the model's input
MAX_CLASSES = 100_000
MAX_LABEL_VALUES = 2_000_000_000  # images times labels, in one multi-label split
MAX_COLUMNS = 1_000_000


def require_within_limit(limit: int, count: int, unit: str, location: object) -> None:
    if count > limit:
        raise InputError(f"{location} has {count:,} {unit}; the limit is {limit:,}.")


def get_memory_limit() -> int:
    """Return the minimum, in bytes, of the physical memory, the cgroup limits and the `ulimit` limits."""
    import psutil

    limits = [psutil.virtual_memory().total]
    if sys.platform == "linux":
        import resource

        limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        limits += _read_cgroup_limits()
    return min(limit for limit in limits if limit > 0)


def _read_cgroup_limits() -> list[int]:
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for level in (group, *group.parents):
                for file in (level / "memory.max", "memory" / level / "memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):  # absent, or "max"
                        limits.append(int(("/sys/fs/cgroup" / file).read_bytes()))
    return limits
