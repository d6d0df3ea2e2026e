"""The usual learner: gradient descent."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.errors import Diverged
from pipeline.features.records import BlockRange, Records, Rows, take
from pipeline.training import strangers
from pipeline.training.averaging import Average
from pipeline.training.learner import Learner, WindowResult
from pipeline.training.objectives.base import Batch
from pipeline.training.step import Stepper
from pipeline.training.updates import Updater
from pipeline.training.windows import plan_windows, read_ahead

MIN_THREADED_BATCH = 32


class HeldOut(NamedTuple):
    """Splits that were taken out of a log, and that have rows."""

    records: Records
    splits: list[str]


class GradientLearner(Learner):
    def prepare(self) -> None:
        config, model, workers = self.config, self.model, self.cluster.size
        size = config.train.batch_size or 0
        per_worker = size if config.train.ranks else -(-size // workers)
        self.objective = config.objective(model, config, self.records, per_worker)
        self.updater = Updater(model, config, self.records.rows("train"), per_worker * workers)
        serial = self.objective.reads_model or size < MIN_THREADED_BATCH
        threads = 1 if serial else config.train.threads
        self.stepper = Stepper(self.updater, self.objective, threads, self.cluster)
        self.average = Average(model, config.train.average) if config.train.average else None
        self.state = self.updater.state | (self.average.state if self.average else {})

    def epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        self.updater.begin(epoch)
        if self.average and not skip:
            self.average.begin(epoch)
        yield from self._pass(self.records, self.records.blocks("train"), epoch, skip)
        if self.average:
            self.average.end(epoch)

    def learn_once(self, held_out: HeldOut, epoch: int = 0) -> int:
        """One pass over held-out rows, at that epoch's rates. Returns how many there were."""
        self.updater.begin(epoch)
        keep, rows = self.config.data.keep_negatives, 0
        records = held_out.records.under(self.model.schema)
        for split in held_out.splits:
            for result in self._pass(records, records.blocks(split), epoch, 0, keep):
                if not math.isfinite(result.loss):
                    raise Diverged("training diverged on the held-out rows: the loss is no number")
                rows += result.rows
        return rows

    def _pass(
        self, records: Records, blocks: list[BlockRange], epoch: int, skip: int, keep: float = 1
    ) -> Iterator[WindowResult]:
        """`keep` is the share of negatives to learn: the loss expects them to be sampled."""
        cluster, seed = self.cluster, self.config.train.seed
        windows = plan_windows(blocks, seed, epoch)[skip:]
        mine = [window[cluster.index :: cluster.size] for window in windows]
        read = zip(windows, read_ahead(records, mine), strict=True)
        for number, (window, rows) in enumerate(read, skip):
            random = np.random.default_rng([seed, epoch, number, cluster.index, 1])
            if rows and keep < 1:
                rows = take(rows, (rows["label"] > 0) | (random.random(len(rows["label"])) < keep))
            yield WindowResult(sum(block.rows for block in window), self._learn(rows, random))

    def _learn(self, window: Rows | None, random: np.random.Generator) -> float:
        plan = self.objective.plan(window, random) if window else []
        seed = int(random.integers(2**62))

        def batch_at(step: int) -> Batch | None:
            if window is None or step >= len(plan):
                return None
            batch = self.objective.batch(window, plan[step], (seed, step))
            if (seed + step) % strangers.EVERY == 0:
                self.strangers.hide(batch.ids, seed + step, by_row=not self.objective.ranks)
            return batch

        return self.stepper.run(batch_at, max(self.cluster.all_gather(len(plan))), seed)
