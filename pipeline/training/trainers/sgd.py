"""Minibatch gradient descent, with any objective and row optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.config.section import require
from pipeline.features.records import BlockRange, Records, Rows, take
from pipeline.runtime.threads import THREADS
from pipeline.training import id_dropout
from pipeline.training.objectives.base import Batch
from pipeline.training.trainers.base import HeldOut, Trainer, WindowResult, exhaust
from pipeline.training.windows import plan_windows, read_ahead

if TYPE_CHECKING:
    from pipeline.config import Config
    from pipeline.config.search import SearchSpace
    from pipeline.features.schema import Schema
    from pipeline.model.table import Table

WINDOWS_PER_FULL_MERGE = 32  # about 4,000,000 rows of a worker; merging every touched id is costly
REPLAY_EPOCHS = 2  # of an update that continues a model; more would overfit the replayed sample
LEARNED_L2_FLOATS = 6  # for each id: its counts, and its L2 and noise
REFIT_RATE_SCALE = 0.5  # rates that were chosen for averaged epochs are too high for a lone pass
# Steps between merges. More workers, or dense layers, drift apart sooner.
MERGE_STEPS, TOWER_MERGE_STEPS, MANY_WORKERS_MERGE_STEPS = 128, 32, 16
# More workers must merge more often in an epoch, so batches shrink until each worker takes this
# many steps for every worker, within these limits.
STEPS_PER_WORKER, MAX_REQUIRED_STEPS, MIN_WORKER_BATCH = 64, 400, 32


class SGD(Trainer):
    """The config's `RowOptimizer` supplies the update rule and the defaults."""

    can_continue = distributed = True

    @classmethod
    def check(cls, config: Config) -> None:
        config.optimizer.check(config)
        require(
            config.optimizer.learns_penalties or not config.train.learned_penalties,
            f"{config.train.optimizer} cannot learn its L2 strengths. Remove "
            "train.learned_penalties, and any learning rates and L2 that were tuned with it",
        )

    @classmethod
    def architecture(cls, config: Config, schema: Schema) -> dict[str, Any]:
        return {"sparse": config.optimizer.sparse}

    @classmethod
    def defaults(cls, config: Config, model: Any, rows: int) -> dict[str, Any]:
        return dict(config.optimizer.defaults(config, model, rows))

    @classmethod
    def search(cls, space: SearchSpace) -> None:
        space.config.optimizer.search(space)

    @classmethod
    def extra_results(cls, config: Config, table: Table) -> dict[str, float]:
        return dict(config.optimizer.extra_results(table))

    @classmethod
    def floats_per_id(cls, config: Config, widths: tuple[int, int], workers: int) -> int:
        train = config.train
        if train.average is None:
            is_averaged = "factors" in config.optimizer.learned_penalties(config)
        else:
            is_averaged = train.average > 0
        trained = sum(width + config.optimizer.state_width(width) for width in widths)
        average = sum(widths) if is_averaged else 0
        merging = trained + 2 if workers > 1 else 0  # each row as it was at the last merge
        lazy_l2 = 2 if train.table_l2 else 0  # an int64 step number
        counters = LEARNED_L2_FLOATS + (train.threads or THREADS) + lazy_l2
        return int(trained + average + merging + counters)

    def prepare(self) -> None:
        # These import TensorFlow, which is too slow to load just to check a config.
        from pipeline.training.averaging import Average
        from pipeline.training.merging import Merger
        from pipeline.training.step import Stepper
        from pipeline.training.updates import Updater

        config, model, workers = self.config, self.model, self.cluster.size
        size, rows = config.train.batch_size or 0, self.records.rows("train")
        self.merge_steps = TOWER_MERGE_STEPS if model.head.tower else MERGE_STEPS
        if workers > 2:
            self.merge_steps = MANY_WORKERS_MERGE_STEPS
        if workers > 1 and not config.objective.compares_rows:
            steps = min(STEPS_PER_WORKER * workers, MAX_REQUIRED_STEPS)
            largest = max(rows / (workers * steps), MIN_WORKER_BATCH)
            size = min(size, 2 ** int(math.log2(largest)))
        self.objective = config.objective(model, config, self.records, size)
        self.updater = Updater(self.state, config, rows, size, workers)
        self.merger = Merger(self.updater, self.cluster) if workers > 1 else None
        threads = 1 if self.objective.reads_model else config.train.threads or 1
        self.stepper = Stepper(self.updater, self.objective, threads)
        self.average = Average(self.state, config.train.average) if config.train.average else None
        self.totals = self.state.add("prior_totals", np.zeros(2))  # this epoch's rows and loss
        self.learned_l2 = self.updater.learned_l2
        self.splits = ["train"]  # those that an epoch covers
        self._count(self.records.unseen, "train")
        if self.merger:
            share = self.merge_steps / self.updater.steps_per_epoch
            self.merger.find_frequent_ids(self.learned_l2.new_counts, share)

    def _count(self, records: Records, split: str) -> None:
        """Count the ids of rows that will be learned."""
        if self.learned_l2.parts or self.merger:
            self.learned_l2.count(records.stream(split), self.objective.mean_weight)

    def _epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        l2 = self.learned_l2
        self.updater.begin(epoch)
        if self.average and not skip:
            self.average.begin(epoch)
        if l2.parts:
            l2.fill_by_id()
            if not skip:
                l2.new_squares(self.updater.squared_gradients())
                self.totals[:] = 0
        # Later epochs leave out a replay, so early stopping chooses how much the new rows weigh.
        unseen = self.records.unseen
        records = unseen if epoch >= REPLAY_EPOCHS and unseen.rows("train") else self.records
        blocks = [block for split in self.splits for block in records.blocks(split)]
        for result in self._pass(records, blocks, epoch, skip):
            self.totals += result
            yield result
        if l2.parts and (share := unseen.rows("train") / records.rows("train")):
            # Ids were counted in the unseen rows alone, so only those rows' gradients count.
            squares = l2.new_squares(self.updater.squared_gradients())
            dispersion = self.objective.dispersion(self.totals[1] / self.totals[0])
            l2.learn({part: share * each for part, each in squares.items()}, dispersion, epoch)
        if self.average:
            self.average.end(epoch)

    def on_continue(self) -> None:
        self.learned_l2.on_continue()
        if self.records.retention < 1:
            self.updater.forget(self.records.retention)

    def epoch_figures(self) -> dict[str, Any]:
        return {"penalties": self.learned_l2.extra_results()} if self.learned_l2.parts else {}

    def _refit(self, held_out: HeldOut, epoch: int, joint_epochs: int) -> None:
        """Take joint epochs if the weights are averaged, else one pass over the held-out rows."""
        records = held_out.records.under(self.model.schema)
        keep = self.config.data.keep_negatives
        if joint_epochs and self.average and keep == 1:
            for split in held_out.splits:
                self._count(records, split)
            self.splits = ["train", *held_out.splits]
            for number in range(epoch, epoch + joint_epochs):
                exhaust(self._epoch(number, 0))
            return
        self.updater.begin(epoch, scale=REFIT_RATE_SCALE if self.average else 1)
        for split in held_out.splits:
            self._count(records, split)
            self.learned_l2.fill_by_id()
            exhaust(self._pass(records, records.blocks(split), epoch, 0, keep))
        self.learned_l2.store_counts()

    def _pass(
        self, records: Records, blocks: list[BlockRange], epoch: int, skip: int, keep: float = 1
    ) -> Iterator[WindowResult]:
        """Train once on the blocks. `keep` downsamples negatives that preprocessing did not."""
        cluster, seed = self.cluster, self.config.train.seed
        windows = plan_windows(blocks, seed, epoch, cluster.size)
        last = len(windows) - 1
        windows_per_result = WINDOWS_PER_FULL_MERGE if self.merger else 1
        first = skip * windows_per_result
        windows = windows[first:]
        total, loss = 0, 0.0
        own_blocks = [window[cluster.index :: cluster.size] for window in windows]
        read = zip(windows, read_ahead(records, own_blocks), strict=True)
        for number, (window, rows) in enumerate(read, first):
            random = np.random.default_rng([seed, epoch, number, cluster.index, 1])
            if rows and keep < 1:
                rows = take(rows, (rows["label"] > 0) | (random.random(len(rows["label"])) < keep))
            full_merge = number == last or (number + 1) % windows_per_result == 0
            count = sum(block.rows for block in window)
            total += count
            loss += self._learn(rows, random, count, full_merge)
            if full_merge:  # only now do the workers hold one model, which a checkpoint can store
                yield WindowResult(total, sum(cluster.all_gather(loss)))
                total, loss = 0, 0.0

    def _learn(
        self, window: Rows | None, random: np.random.Generator, count: int, full_merge: bool
    ) -> float:
        """Train on a window and return its summed loss. `count` is its rows on all workers."""
        plan = self.objective.plan(window, random) if window else []
        seed = int(random.integers(2**62))

        def batch_at(step: int) -> Batch:
            assert window
            batch = self.objective.batch(window, plan[step], (seed, step))
            if (seed + step) % id_dropout.BATCH_PERIOD == 0:
                self.id_dropout.apply(
                    batch.rows["ids"], seed + step, by_row=not self.objective.compares_rows
                )
            return batch

        if not self.merger:
            return self.stepper.run(batch_at, range(len(plan)), seed)
        rows_per_merge = self.merge_steps * self.objective.size * self.cluster.size
        merges = max(round(count / rows_per_merge), 1)
        loss = 0.0
        for number, steps in enumerate(np.array_split(np.arange(len(plan)), merges), 1):
            loss += self.stepper.run(batch_at, steps.tolist(), seed)
            self.merger.merge(len(steps), everything=full_merge and number == merges)
        return loss
