"""Taking training steps on several threads."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from pipeline.training.lanes import Lane, SummingLane
from pipeline.training.objectives import Batch, Objective
from pipeline.training.updates import Update, Updater


class Stepper:
    """Runs steps on several threads, with one result for one seed.

    The lanes take turns at the model, always in the same order: apply my last update, fetch my
    next rows. They compute at the same time. A gradient is therefore `threads - 1` steps old when
    it is applied, as in lock-free SGD, but nothing depends on timing.
    """

    def __init__(
        self,
        updater: Updater,
        objective: Objective,
        threads: int,
        combine: Callable[[Update], Update],
    ) -> None:
        self.updater, self.combine = updater, combine
        model = updater.model
        kind = SummingLane if model.head.needs_only_sums and not objective.needs_slots else Lane
        first = kind(model, objective)
        self.lanes = [first, *(kind(model, objective, first.gradients) for _ in range(threads - 1))]

    def run(self, batch_at: Callable[[int], Batch | None], steps: int, seed: int) -> float:
        """Take `steps` steps and return the summed loss, each batch's from before its update."""
        count, losses, failed = len(self.lanes), [], threading.Event()
        turns: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(count)]
        turns[0].put(None)

        def work(index: int) -> None:
            lane, pending = self.lanes[index], None
            try:
                for step in range(index, steps + count, count):
                    if step < steps:
                        lane.load(batch_at(step), seed, step)
                    turns[index].get()
                    if failed.is_set():
                        return
                    if pending is not None:
                        update = self.combine(pending)
                        if update is not pending:
                            self.updater.start_rows(update.rows)
                        if len(update.rows):
                            self.updater.apply(update)
                        losses.append(float(update.dense[-1]))
                    if step < steps:
                        self.updater.start_rows(lane.rows)
                        lane.fetch()
                    turns[(index + 1) % count].put(None)
                    pending = lane.compute() if step < steps else None
            except BaseException:
                failed.set()
                for turn in turns:
                    turn.put(None)
                raise

        with ThreadPoolExecutor(count) as pool:
            list(pool.map(work, range(count)))
        return sum(losses)
