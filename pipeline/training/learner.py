"""What the training loop drives."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.config.loading import changed
from pipeline.training.strangers import Strangers

if TYPE_CHECKING:
    from pipeline.config import Config
    from pipeline.features.records import Records
    from pipeline.model.model import Model
    from pipeline.training.cluster import Cluster


OFF_UNLESS_SET = ("train.average", "train.table_l2", "train.linear_l2")


class WindowResult(NamedTuple):
    """A window of rows is the work after which a checkpoint can be taken."""

    rows: int
    loss: float  # summed, with weights that average 1


class HeldOut(NamedTuple):
    """Splits that were taken out of a log, and that have rows."""

    records: Records
    splits: list[str]


class Learner:
    """A checkpoint holds the model, with any state in its table, and the arrays in `state`."""

    continues = False  # whether it can go on from a finished model, with the last three methods

    def __init__(self, model: Model, config: Config, records: Records, cluster: Cluster) -> None:
        self.model, self.records, self.cluster = model, records, cluster
        self.config = settled(config, model, records)
        self.state: dict[str, np.ndarray] = {}
        self.strangers = Strangers(model.schema)
        self.prepare()

    def prepare(self) -> None:
        raise NotImplementedError

    def epoch_figures(self) -> dict[str, Any]:
        """What it adds to an epoch's part of the history."""
        return {}

    def epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        """Train for an epoch, of which the first `skip` windows are already done."""
        raise NotImplementedError

    def next_day(self) -> None:
        """Called once it has the state of the model that it continues."""

    def learn_validation(self, first_epoch: int, epochs: int) -> None:
        """With up to that many more epochs."""
        self.learn_once(HeldOut(self.records, ["validation"]), first_epoch)

    def learn_once(self, held_out: HeldOut, epoch: int = 0) -> int:
        """Returns how many rows there were."""
        raise NotImplementedError


def settled(config: Config, model: Model, records: Records) -> Config:
    """`config` with a value for every key that training reads. Values that it has are kept."""
    entry, layer = config.model.entry, model.head.interaction
    rows = records.rows("train")
    defaults: dict[str, Any] = {"train.learned_penalties": []} | dict.fromkeys(OFF_UNLESS_SET, 0.0)
    defaults |= {
        "train.epochs": int(np.clip(20_000_000 / rows, 20, 100)),
        # An epoch of a small log is short, and its validation noisy.
        "train.patience": int(np.clip((2_000_000 / rows) ** 0.5, 2, 15)),
        "model.dim": config.optimizer.default_dim(entry.dim, model.schema, rows),
        "train.monitor": config.objective.own_metric,
        "train.sampler.kind": config.objective.default_sampler,
        "train.threads": 1,
    } | config.optimizer.defaults(config, model, rows)
    unset = {key: defaults[key] for key in defaults if not _is_set(config, key)}
    options = {key: layer.get_config()[key] for key in entry.options} if layer else {}
    lists = {key: list(value) for key, value in options.items() if isinstance(value, tuple)}
    return changed(config, unset | {"model.options": options | lists | config.model.options})


def _is_set(config: Config, dotted: str) -> bool:
    return reduce(getattr, dotted.split("."), config) is not None
