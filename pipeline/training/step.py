"""Taking training steps on several threads."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from pipeline.training.batch_runner import BatchRunner, SummingRunner
from pipeline.training.cluster import Cluster
from pipeline.training.objectives.base import Batch, Objective
from pipeline.training.updates import Updater


class Stepper:
    """Runs steps on several threads, with one result for one seed.

    The threads take turns at the model, always in the same order: apply my last update, fetch my
    next rows. They compute at the same time. A gradient is therefore `threads - 1` steps old when
    it is applied, as in lock-free SGD, but nothing depends on timing.
    """

    def __init__(
        self, updater: Updater, objective: Objective, threads: int, cluster: Cluster
    ) -> None:
        self.updater, self.cluster, model = updater, cluster, updater.model
        summed = model.head.needs_only_sums and not (
            objective.needs_slots or model.schema.vector_length
        )
        first = (SummingRunner if summed else BatchRunner)(model, objective, updater.priors)
        others = (
            type(first)(model, objective, updater.priors, first.gradients)
            for _ in range(threads - 1)
        )
        self.runners = [first, *others]

    def run(self, batch_at: Callable[[int], Batch | None], steps: int, seed: int) -> float:
        """Take `steps` steps and return the summed loss, each batch's from before its update."""
        count, losses, failed = len(self.runners), [], threading.Event()
        turns: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(count)]
        turns[0].put(None)

        def abandon() -> None:
            failed.set()
            for turn in turns:
                turn.put(None)

        def work(index: int) -> None:
            runner, pending = self.runners[index], None
            try:
                for step in range(index, steps + count, count):
                    if step < steps:
                        runner.load(batch_at(step), seed, step)
                    turns[index].get()
                    if failed.is_set():
                        return
                    if pending is not None:
                        update = self.cluster.combine(pending, self.updater.model.trainable)
                        if update is not pending:
                            self.updater.start(update.ids)
                        if len(update.ids):
                            self.updater.apply(update)
                        losses.append(float(update.dense[-1]))
                    if step < steps:
                        self.updater.start(runner.ids)
                        runner.fetch()
                    turns[(index + 1) % count].put(None)
                    pending = runner.compute() if step < steps else None
            except BaseException:
                abandon()
                raise

        with ThreadPoolExecutor(count) as pool:
            try:
                list(pool.map(work, range(count)))
            finally:  # on a second Ctrl-C, this keeps the threads from finishing the window
                abandon()
        return sum(losses)
