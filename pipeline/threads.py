"""Working ahead on other threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each holds a chunk of input, and more would mostly wait for the interpreter.
THREADS = min(os.cpu_count() or 1, 8)


def ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int = THREADS
) -> Iterator[Result]:
    """`map`, with the next `threads` results in the making while the caller uses one."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def one_thread_per_op() -> None:
    """Our own threads fill the cores. TensorFlow's would only make them wait, and would make
    sums depend on the machine. A program that has already chosen, or run an op, is left alone."""
    import tensorflow as tf

    if not tf.config.threading.get_intra_op_parallelism_threads():
        with suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)
    # This has XLA run a step on the thread that asks. A version without the flag would abort.
    if tf.__version__.startswith("2.22."):
        os.environ.setdefault(
            "XLA_FLAGS", "--xla_cpu_scheduler_type=CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
        )
