"""What a trainer is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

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
    """A window of rows is the work after which a checkpoint can be taken."""

    rows: int
    loss: float  # summed, with weights that average 1


class HeldOut(NamedTuple):
    """Splits that were taken out of a log, and that have rows."""

    records: Records
    splits: list[str]


class Trainer:
    """A way to fit a model. The class describes it to the config; an instance does the work.

    Args:
        state: holds the model. `prepare` declares in it whatever else a checkpoint must hold.
        config: with a value for every setting.
        records: what is being learned.
        cluster: the workers.
    """

    calibrated = True  # if not, probabilities are recalibrated on the validation rows
    plain_fm_only = False
    takes_vectors = True
    can_continue = False  # whether it can go on from a finished model: to refit, or to update
    distributed = False

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise ValueError if the config does not suit the trainer."""

    @classmethod
    def architecture(cls, config: Config, schema: Schema) -> dict[str, Any]:
        """The keys of `Architecture` in which its models differ from what the config says."""
        return {}

    @staticmethod
    def default_dim(usual: int, schema: Schema, rows: int) -> int:
        return usual

    @classmethod
    def defaults(cls, config: Config, model: Any, rows: int) -> dict[str, Any]:
        """By dotted key, values for settings that the config may have left unset."""
        return {}

    @classmethod
    def search(cls, space: SearchSpace) -> None:
        """Choose the hyperparameters that `xfm tune` varies."""

    @classmethod
    def floats_per_id(cls, config: Config, widths: tuple[int, int], workers: int) -> int:
        """Memory for each table row, from the widths of its weights and its factors."""
        return sum(widths)

    @classmethod
    def figures(cls, config: Config, table: Table) -> dict[str, float]:
        """What it adds to the metrics under `train`."""
        return {}

    def __init__(self, state: State, config: Config, records: Records, cluster: Cluster) -> None:
        self.state, self.model, self.config = state, state.model, config
        self.records, self.cluster = records, cluster
        self.id_dropout = IdDropout(self.model.schema)
        self.prepare()

    def prepare(self) -> None:
        raise NotImplementedError

    def epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        """Train for an epoch, of which the first `skip` windows are already done."""
        self.model.learned |= self.records.split_ids("train")
        return self._epoch(epoch, skip)

    def _epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        raise NotImplementedError

    def epoch_figures(self) -> dict[str, Any]:
        """What it adds to an epoch's part of the history."""
        return {}

    def improve_best_epoch(self) -> dict[str, Any] | None:
        """A last step after early stopping. Returns the validation metrics, if it took one."""
        return None

    def on_continue(self) -> None:
        """Called once it has the state of the model that it continues."""

    def refit(self, held_out: HeldOut, epoch: int = 0, joint_epochs: int = 0) -> None:
        """Learn held-out rows, going on from that epoch.

        With `joint_epochs` it may take that many over them and the training rows together.
        """
        self.model.learned = self.model.learned.union(
            *map(held_out.records.split_ids, held_out.splits)
        )
        self._refit(held_out, epoch, joint_epochs)

    def _refit(self, held_out: HeldOut, epoch: int, joint_epochs: int) -> None:
        raise NotImplementedError
