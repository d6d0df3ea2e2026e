"""Taking training steps on several threads."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from pipeline.training.batch_runner import BatchRunner, Computed
from pipeline.training.objectives.base import Batch, Objective
from pipeline.training.updates import Updater


def shards_for(threads: int) -> int:
    """Two threads seldom meet at the table. Beyond four shards, the calls that each one costs hold
    the interpreter for longer than a turn at a shard takes."""
    return min(threads, 4) if threads > 2 else 1


class Stepper:
    """Runs steps on several threads, with one result for one seed.

    The model is in parts: the dense weights, and shards of the table. At each part the threads take
    turns, always in the same order: apply my last update, fetch what I need next. So they are at
    different parts, or compute, at the same time. A gradient is `threads - 1` steps old when it is
    applied, as in lock-free SGD, but nothing depends on timing or on the number of shards.
    """

    def __init__(self, updater: Updater, objective: Objective, threads: int) -> None:
        self.updater, self.shards = updater, shards_for(threads)
        first = BatchRunner(updater, objective, self.shards)
        others = (BatchRunner(updater, objective, self.shards, first) for _ in range(threads - 1))
        self.runners = [first, *others]

    def run(self, batch_at: Callable[[int], Batch], steps: Sequence[int], seed: int) -> float:
        """Take these steps and return the summed loss, each batch's from before its update."""
        count, updater, losses, failed = len(self.runners), self.updater, [], threading.Event()
        turns = [[SimpleQueue[None]() for _ in range(1 + self.shards)] for _ in range(count)]

        def pass_on(index: int) -> None:
            for turn in turns[index]:
                turn.put(None)

        def visit(index: int, done: Computed | None, fetching: bool) -> None:
            runner, mine, next_ones = self.runners[index], turns[index], turns[(index + 1) % count]
            mine[-1].get()
            if done:
                step = updater.apply_dense(done.dense)
                losses.append(float(done.dense[-1]))
            runner.dense[:] = updater.model.dense
            next_ones[-1].put(None)
            for shard in range(self.shards):
                mine[shard].get()
                if done:
                    updater.apply(done.shards[shard], step)
                if fetching:
                    runner.fetch(shard)
                next_ones[shard].put(None)

        def work(index: int) -> None:
            runner, done = self.runners[index], None
            try:
                for at in range(index, len(steps) + count, count):
                    if failed.is_set():
                        return
                    if fetching := at < len(steps):
                        runner.load(batch_at(steps[at]), seed, steps[at])
                    visit(index, done, fetching)
                    done = runner.compute() if fetching else None
            except BaseException:
                abandon()
                raise

        def abandon() -> None:
            failed.set()
            for index in range(count):
                pass_on(index)

        pass_on(0)
        if count == 1:
            work(0)
            return sum(losses)
        with ThreadPoolExecutor(count) as pool:
            try:
                list(pool.map(work, range(count)))
            finally:  # on a second Ctrl-C, this keeps the threads from finishing the window
                abandon()
        return sum(losses)
