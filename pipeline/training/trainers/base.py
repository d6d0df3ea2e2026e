"""The interface of a trainer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.errors import Diverged
from pipeline.training.id_dropout import IdDropout

if TYPE_CHECKING:
    from pipeline.config import Config
    from pipeline.config.search import SearchSpace
    from pipeline.features.records import Records
    from pipeline.features.schema import Schema
    from pipeline.model.checkpoints import State
    from pipeline.model.table import Table
    from pipeline.runtime.cluster import Cluster


class WindowResult(NamedTuple):
    """The result of one window of rows. A checkpoint can be taken after each window."""

    rows: int
    loss: float  # summed, with weights that average 1


class HeldOut(NamedTuple):
    """The non-empty splits that were held out of a training log."""

    records: Records
    splits: list[str]


class Trainer:
    """An algorithm that fits a model. Class members describe it to the config; instances train.

    Args:
        state: holds the model. `prepare` declares in it whatever else a checkpoint must hold.
        config: the config, with all defaults resolved.
        records: the preprocessed training data.
        cluster: the workers that train together.
    """

    calibrated = True  # if not, probabilities are recalibrated on the validation rows
    plain_fm_only = False
    takes_vectors = True
    can_continue = False  # whether it can continue a finished model, for a refit or an update
    replays = True  # whether an update gives it earlier rows too
    distributed = False

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise ValueError if the config does not suit the trainer."""

    @classmethod
    def architecture(cls, config: Config, schema: Schema) -> dict[str, Any]:
        """Return the fields of `Architecture` that this trainer overrides."""
        return {}

    @staticmethod
    def default_dim(usual: int, schema: Schema, rows: int) -> int:
        """Return the default `model.dim`, given the interaction's `usual` one."""
        return usual

    @classmethod
    def defaults(cls, config: Config, model: Any, rows: int) -> dict[str, Any]:
        """Return defaults by dotted config key, for a model that trains on `rows` rows."""
        return {}

    @classmethod
    def search(cls, space: SearchSpace) -> None:
        """Choose the hyperparameters that `xfm tune` varies."""

    @classmethod
    def floats_per_id(cls, config: Config, widths: tuple[int, int], workers: int) -> int:
        """Return the floats that training holds per id, given its weight and factor widths."""
        return sum(widths)

    @classmethod
    def extra_results(cls, config: Config, table: Table) -> dict[str, float]:
        """Return extra entries for the `train` section of the metrics."""
        return {}

    def __init__(self, state: State, config: Config, records: Records, cluster: Cluster) -> None:
        self.state, self.model, self.config = state, state.model, config
        self.records, self.cluster = records, cluster
        self.id_dropout = IdDropout(self.model.schema, records.retrains)
        self.min_epochs = 0  # before early stopping applies
        self.prepare()

    def prepare(self) -> None:
        """Set up training, and declare in `self.state` the arrays that checkpoints must hold."""
        raise NotImplementedError

    def epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        """Train for one epoch.

        Args:
            epoch: its number, from 0.
            skip: how many of its windows were finished before an interruption.

        Returns:
            An iterator that trains on one window for each result that it yields.
        """
        self.model.learned |= self.records.split_ids("train")
        return self._epoch(epoch, skip)

    def _epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        raise NotImplementedError

    def epoch_figures(self) -> dict[str, Any]:
        """Return extra entries for this epoch's history."""
        return {}

    def improve_best_epoch(self) -> dict[str, Any] | None:
        """Refine the model after early stopping. Returns new validation metrics, if it did."""
        return None

    def on_continue(self) -> None:
        """Called after the state of the model that it continues has been restored."""

    def refit(self, held_out: HeldOut, epoch: int = 0, joint_epochs: int = 0) -> None:
        """Learn held-out rows.

        Args:
            held_out: the splits to learn.
            epoch: the epoch number to continue from.
            joint_epochs: how many epochs it may take over the training and held-out rows
                together. With 0, it takes one pass over the held-out rows alone.
        """
        self.model.learned = self.model.learned.union(
            *map(held_out.records.split_ids, held_out.splits)
        )
        self._refit(held_out, epoch, joint_epochs)

    def _refit(self, held_out: HeldOut, epoch: int, joint_epochs: int) -> None:
        raise NotImplementedError


def exhaust(windows: Iterator[WindowResult]) -> None:
    """Run a pass to its end, and raise if it diverges."""
    if not all(math.isfinite(window.loss) for window in windows):
        raise Diverged("training diverged: the loss is not a number")
