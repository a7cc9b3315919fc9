"""Thread-pool versions of `map` and of iteration."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], threads: int | None = None
) -> Iterator[Result]:
    """Yield `function(task)` in order, with a bounded queue. `tasks` is iterated in the caller's thread."""
    pending: deque[Future[Result]] = deque()
    max_pending = threads or 2 * count_cores()
    with ThreadPoolExecutor(threads or count_cores()) as pool:
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > max_pending:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def prefetch[Result](items: Generator[Result], count: int) -> Generator[Result]:
    """Yield `items`, which another thread produces up to `count` ahead. No item may be None."""
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(next, items, None) for _ in range(count))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
        items.close()
