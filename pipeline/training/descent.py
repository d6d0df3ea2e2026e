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
from pipeline.training.objectives.base import Batch
from pipeline.training.step import Stepper
from pipeline.training.updates import Updater
from pipeline.training.windows import plan_windows, read_ahead

MIN_THREADED_BATCH = 32


class GradientLearner(Learner):
    continues = True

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
        self.totals = self.state["prior_totals"] = np.zeros(2)  # this epoch's rows and loss
        self.priors, self.splits = self.updater.priors, ["train"]
        self.count(self.records, "train")

    def count(self, records: Records, split: str) -> None:
        """Tell the priors of rows that will be learned."""
        if self.priors.parts:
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
                self.strangers.hide(batch.rows["ids"], seed + step, by_row=not self.objective.ranks)
            return batch

        return self.stepper.run(batch_at, max(self.cluster.all_gather(len(plan))), seed)
