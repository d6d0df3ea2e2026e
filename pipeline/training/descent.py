"""The usual learner: gradient descent."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pipeline.errors import Diverged
from pipeline.features.records import BlockRange, Records, Rows, take
from pipeline.training import strangers
from pipeline.training.averaging import Average
from pipeline.training.learner import HeldOut, Learner, WindowResult
from pipeline.training.merging import Merger
from pipeline.training.objectives.base import Batch
from pipeline.training.step import Stepper
from pipeline.training.updates import Updater
from pipeline.training.windows import plan_windows, read_ahead

ROUND_WINDOWS = 32  # of several workers, between two merges of everything


class GradientLearner(Learner):
    continues = True

    def prepare(self) -> None:
        config, model, workers = self.config, self.model, self.cluster.size
        size = config.train.batch_size or 0
        rows = self.records.rows("train")
        # The more workers there are, the more often they must merge in an epoch.
        enough_steps = 2 ** int(math.log2(max(rows / (workers * min(64 * workers, 400)), 32)))
        self.merge_steps = 16 if workers > 2 else 32 if model.head.tower else 128
        per_worker = size if config.train.ranks or workers == 1 else min(size, enough_steps)
        self.objective = config.objective(model, config, self.records, per_worker)
        self.updater = Updater(model, config, rows, per_worker, workers)
        self.merger = Merger(self.updater, self.cluster) if workers > 1 else None
        threads = 1 if self.objective.reads_model else config.train.threads or 1
        self.stepper = Stepper(self.updater, self.objective, threads)
        self.average = Average(model, config.train.average) if config.train.average else None
        self.state = self.updater.state | (self.average.state if self.average else {})
        self.totals = self.state["prior_totals"] = np.zeros(2)  # this epoch's rows and loss
        self.priors, self.splits = self.updater.priors, ["train"]
        self.count(self.records, "train")
        if self.merger:
            self.merger.find_busy(
                self.priors.today, self.merge_steps / self.updater.steps_per_epoch
            )

    def count(self, records: Records, split: str) -> None:
        """Tell the priors of rows that will be learned."""
        if self.priors.parts or self.merger:
            self.priors.count(records.stream(split), self.objective.mean_weight)

    def epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        self.updater.begin(epoch)
        if self.average and not skip:
            self.average.begin(epoch)
        if self.priors.parts:
            self.priors.begin()
            if not skip:
                self.priors.mark(self.updater.squared_gradients())
                self.totals[:] = 0
        blocks = [block for split in self.splits for block in self.records.blocks(split)]
        for result in self._pass(self.records, blocks, epoch, skip):
            self.totals += result
            yield result
        if self.priors.parts:
            dispersion = self.objective.dispersion(self.totals[1] / self.totals[0])
            self.priors.learn(self.priors.mark(self.updater.squared_gradients()), dispersion, epoch)
        if self.average:
            self.average.end(epoch)

    def next_day(self) -> None:
        self.priors.next_day()

    def epoch_figures(self) -> dict[str, Any]:
        return {"penalties": self.priors.figures()} if self.priors.parts else {}

    def learn_validation(self, first_epoch: int, epochs: int) -> None:
        """That many more epochs with the validation rows among the others; with none, one pass."""
        if not (epochs and self.average) or self.config.data.keep_negatives < 1:
            self.learn_once(HeldOut(self.records, ["validation"]), first_epoch)
            return
        self.count(self.records, "validation")
        self.splits = ["train", "validation"]
        for epoch in range(first_epoch, first_epoch + epochs):
            if not all(math.isfinite(window.loss) for window in self.epoch(epoch, 0)):
                raise Diverged("training diverged on the validation rows: the loss is no number")

    def learn_once(self, held_out: HeldOut, epoch: int = 0) -> int:
        """One pass over held-out rows, at that epoch's rates. Returns how many there were."""
        # Nothing averages these steps, so they are shorter where that is usual.
        self.updater.begin(epoch, scale=0.5 if self.average else 1)
        keep, rows = self.config.data.keep_negatives, 0
        records = held_out.records.under(self.model.schema)
        for split in held_out.splits:
            self.count(records, split)
            self.priors.begin()
            for result in self._pass(records, records.blocks(split), epoch, 0, keep):
                if not math.isfinite(result.loss):
                    raise Diverged("training diverged on the held-out rows: the loss is no number")
                rows += result.rows
        self.priors.note_today()
        return rows

    def _pass(
        self, records: Records, blocks: list[BlockRange], epoch: int, skip: int, keep: float = 1
    ) -> Iterator[WindowResult]:
        """`keep` is the share of negatives to learn: the loss expects them to be sampled."""
        cluster, seed = self.cluster, self.config.train.seed
        windows = plan_windows(blocks, seed, epoch, cluster.size)
        last, round_windows = len(windows) - 1, ROUND_WINDOWS if self.merger else 1
        windows, skip = windows[skip * round_windows :], skip * round_windows
        total, loss = 0, 0.0
        mine = [window[cluster.index :: cluster.size] for window in windows]
        read = zip(windows, read_ahead(records, mine), strict=True)
        for number, (window, rows) in enumerate(read, skip):
            random = np.random.default_rng([seed, epoch, number, cluster.index, 1])
            if rows and keep < 1:
                rows = take(rows, (rows["label"] > 0) | (random.random(len(rows["label"])) < keep))
            closing = number == last or (number + 1) % round_windows == 0
            count = sum(block.rows for block in window)
            total, loss = total + count, loss + self._learn(rows, random, count, closing)
            if closing:  # only now do the workers hold one model, which a checkpoint can store
                yield WindowResult(total, sum(cluster.all_gather(loss)))
                total, loss = 0, 0.0

    def _learn(
        self, window: Rows | None, random: np.random.Generator, count: int, closing: bool
    ) -> float:
        """`count` is the rows of all workers."""
        plan = self.objective.plan(window, random) if window else []
        seed = int(random.integers(2**62))

        def batch_at(step: int) -> Batch:
            assert window
            batch = self.objective.batch(window, plan[step], (seed, step))
            if (seed + step) % strangers.EVERY == 0:
                self.strangers.hide(batch.rows["ids"], seed + step, by_row=not self.objective.ranks)
            return batch

        if not self.merger:
            return self.stepper.run(batch_at, range(len(plan)), seed)
        between = self.merge_steps * self.objective.size * self.cluster.size
        loss, merges = 0.0, max(round(count / between), 1)
        for number, steps in enumerate(np.array_split(np.arange(len(plan)), merges), 1):
            loss += self.stepper.run(batch_at, steps.tolist(), seed)
            self.merger.merge(len(steps), everything=closing and number == merges)
        return loss
