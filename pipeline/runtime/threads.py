"""Thread pool helpers."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import starmap
from typing import TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each thread holds a chunk of input in memory, and more than 8 would mostly wait for the GIL.
THREADS = min(len(os.sched_getaffinity(0)), 8)
MIN_PARALLEL_ELEMENTS = 1 << 19  # for less work, starting threads costs more than it saves


def prefetch_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = THREADS
) -> Iterator[Result]:
    """Like `map`, but compute the next `threads` results in the background."""
    if isinstance(items, list) and len(items) == 1:
        yield function(items[0])
        return
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def parallel_starmap(
    function: Callable[..., Result], tasks: list[tuple], elements: int
) -> list[Result]:
    """Like `starmap`, but use threads if the tasks process enough array `elements` in total."""
    if elements < MIN_PARALLEL_ELEMENTS:
        return list(starmap(function, tasks))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, *zip(*tasks, strict=True)))


def one_blas_thread() -> AbstractContextManager[object]:
    """Limit BLAS to one thread, for work that is already parallel or has small matrices."""
    return threadpool_limits(1, "blas")
