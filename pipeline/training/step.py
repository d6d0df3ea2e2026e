"""Taking training steps on several threads."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from pipeline.training.batch_runner import BatchRunner, Computed
from pipeline.training.objectives.base import Batch, Objective
from pipeline.training.updates import Updater

MAX_PARTITIONS = 4  # with more, the extra calls hold the GIL for longer than a turn takes


def partitions_for(threads: int) -> int:
    """The number of table partitions. Two threads seldom contend, so they need only one."""
    return min(threads, MAX_PARTITIONS) if threads > 2 else 1


class Stepper:
    """Runs steps on several threads, deterministically.

    The model is divided into the dense weights and the partitions of the embedding table. Threads
    take turns at each part in a fixed order: a thread applies its last gradients there, and fetches
    what its next batch needs. Meanwhile the others work on other parts, or compute. As in Hogwild,
    a gradient is `threads - 1` steps stale, but no result depends on timing or on the partitions.
    """

    def __init__(self, updater: Updater, objective: Objective, threads: int) -> None:
        self.updater, self.partitions = updater, partitions_for(threads)
        first = BatchRunner(updater, objective, self.partitions)
        others = (
            BatchRunner(updater, objective, self.partitions, first) for _ in range(threads - 1)
        )
        self.runners = [first, *others]

    def run(self, batch_at: Callable[[int], Batch], steps: Sequence[int], seed: int) -> float:
        """Take these steps and return the summed loss, each batch's from before its update."""
        count, updater = len(self.runners), self.updater
        losses = []
        failed = threading.Event()
        # For each thread, a queue for each partition and a last one for the dense weights.
        turns = [[SimpleQueue[None]() for _ in range(1 + self.partitions)] for _ in range(count)]

        def give_turns(index: int) -> None:
            for turn in turns[index]:
                turn.put(None)

        def visit(index: int, done: Computed | None, fetching: bool) -> None:
            """Take a turn at each part: apply the `done` gradients, and fetch the next rows."""
            runner = self.runners[index]
            own_turns, next_turns = turns[index], turns[(index + 1) % count]
            own_turns[-1].get()
            if done:
                step = updater.apply_dense(done.dense)
                losses.append(float(done.dense[-1]))
            runner.dense[:] = updater.model.dense
            next_turns[-1].put(None)
            for partition in range(self.partitions):
                own_turns[partition].get()
                if done:
                    updater.apply(done.partitions[partition], step)
                if fetching:
                    runner.fetch(partition)
                next_turns[partition].put(None)

        def work(index: int) -> None:
            runner, done = self.runners[index], None
            try:
                for at in range(index, len(steps) + count, count):
                    if failed.is_set():
                        return
                    fetching = at < len(steps)  # the last visit only applies gradients
                    if fetching:
                        runner.load(batch_at(steps[at]), seed, steps[at])
                    visit(index, done, fetching)
                    done = runner.compute() if fetching else None
            except BaseException:
                abort()
                raise

        def abort() -> None:
            failed.set()
            for index in range(count):
                give_turns(index)

        give_turns(0)
        if count == 1:
            work(0)
            return sum(losses)
        with ThreadPoolExecutor(count) as pool:
            try:
                list(pool.map(work, range(count)))
            finally:  # on a second Ctrl-C, this keeps the threads from finishing the window
                abort()
        return sum(losses)
