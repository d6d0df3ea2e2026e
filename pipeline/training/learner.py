"""What the training loop drives, and its usual form: gradient descent."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.config import Config
from pipeline.errors import Diverged
from pipeline.features.records import BlockPlace, Records, Rows, take
from pipeline.model import Model
from pipeline.training.averaging import Average
from pipeline.training.cluster import Cluster
from pipeline.training.implicit import SampledPairs, Softmax
from pipeline.training.objectives import Batch, Listwise, Logistic, Objective, Squared
from pipeline.training.settings import settled
from pipeline.training.step import Stepper
from pipeline.training.updates import Updater
from pipeline.training.windows import plan_windows, read_ahead

MIN_THREADED_BATCH = 32


class Stretch(NamedTuple):
    """Work after which a checkpoint can be taken."""

    rows: int
    loss: float  # summed, with weights that average 1


class HeldOut(NamedTuple):
    """Splits that were taken out of a log, and that have rows."""

    records: Records
    splits: list[str]


class Learner:
    """A checkpoint holds the model, `row_state` (a row per table row) and `other_state`."""

    def __init__(self, model: Model, config: Config, records: Records, cluster: Cluster) -> None:
        self.model, self.records, self.cluster = model, records, cluster
        self.config = settled(config, model, records)
        self.row_state: dict[str, np.ndarray] = {}
        self.other_state: dict[str, np.ndarray] = {}
        self.prepare()

    def prepare(self) -> None:
        raise NotImplementedError

    def epoch(self, epoch: int, skip: int) -> Iterator[Stretch]:
        """Train for an epoch, of which the first `skip` stretches are already done."""
        raise NotImplementedError


class GradientLearner(Learner):
    def prepare(self) -> None:
        config, cluster = self.config, self.cluster
        size = config.train.batch_size or 0
        own_size = size if config.train.ranks else -(-size // cluster.size)
        self.objective = objective_class(config)(self.model, config, self.records, own_size)
        self.updater = Updater(
            self.model, config, self.records.rows("train"), own_size * cluster.size
        )
        serial = self.objective.reads_model or size < MIN_THREADED_BATCH
        threads = 1 if serial else config.train.threads
        self.stepper = Stepper(
            self.updater,
            self.objective,
            threads,
            lambda update: cluster.combine(update, self.model.trainable),
        )
        self.average = Average(self.model, config.train.average) if config.train.average else None
        self._keep("{}_state", self.updater.state)
        self._keep("waiting_{}", self.average.waiting if self.average else {})
        self.other_state["steps"] = self.updater.steps
        if self.updater.train.table_l2:
            self.row_state["waiting_since"] = self.updater.paid_until

    def _keep(self, pattern: str, arrays: dict[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            kept = self.row_state if name in ("weights", "factors") else self.other_state
            kept[pattern.format(name)] = array

    def epoch(self, epoch: int, skip: int) -> Iterator[Stretch]:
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
        for split in held_out.splits:
            records = held_out.records
            for stretch in self._pass(records, records.blocks(split), epoch, 0, keep):
                if not math.isfinite(stretch.loss):
                    raise Diverged("training diverged on the held-out rows: the loss is no number")
                rows += stretch.rows
        return rows

    def _pass(
        self, records: Records, blocks: list[BlockPlace], epoch: int, skip: int, keep: float = 1
    ) -> Iterator[Stretch]:
        """`keep` is the share of negatives to learn: the loss expects them to be sampled."""
        cluster, seed = self.cluster, self.config.train.seed
        windows = plan_windows(blocks, seed, epoch)[skip:]
        own = [window[cluster.index :: cluster.size] for window in windows]
        read = zip(windows, read_ahead(records, own), strict=True)
        for number, (window, rows) in enumerate(read, skip):
            random = np.random.default_rng([seed, epoch, number, cluster.index, 1])
            if rows and keep < 1:
                rows = take(rows, (rows["label"] > 0) | (random.random(len(rows["label"])) < keep))
            yield Stretch(sum(block.rows for block in window), self._learn(rows, random))

    def _learn(self, window: Rows | None, random: np.random.Generator) -> float:
        plan = self.objective.plan(window, random) if window else []
        seed = int(random.integers(2**62))

        def batch_at(step: int) -> Batch | None:
            if window is None or step >= len(plan):
                return None
            return self.objective.batch(window, plan[step], (seed, step))

        return self.stepper.run(batch_at, max(self.cluster.share(len(plan))), seed)


def objective_class(config: Config) -> type[Objective]:
    objective = config.train.objective
    if config.data.implicit:
        return Softmax if objective == "softmax" else SampledPairs
    return {"logistic": Logistic, "squared": Squared}.get(objective, Listwise)
