"""Working ahead on other threads."""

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

# Each holds a chunk of input, and more would mostly wait for the interpreter.
THREADS = min(len(os.sched_getaffinity(0)), 8)


def prefetch_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = THREADS
) -> Iterator[Result]:
    """`map`, with the next `threads` results in the making while the caller uses one."""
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
    function: Callable[..., Result], tasks: list[tuple], numbers: int
) -> list[Result]:
    """`starmap`, on several threads if it goes over enough `numbers` to be worth starting them."""
    if numbers < 1 << 19:
        return list(starmap(function, tasks))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, *zip(*tasks, strict=True)))


def one_blas_thread() -> AbstractContextManager[object]:
    """For work whose own threads fill the cores, or whose matrices are small."""
    return threadpool_limits(1, "blas")
