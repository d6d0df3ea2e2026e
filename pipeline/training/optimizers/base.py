"""What an optimizer is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from pipeline.config import Config, TrainConfig
    from pipeline.config.variants import SearchSpace
    from pipeline.model.model import Model
    from pipeline.model.table import Table

Array = np.ndarray
Arrays = tuple[Array, ...]

MIN_STEPS = 256  # in an epoch, which sets the batch size of a small data set
MIN_BATCH, LIST_BATCH, SUMMED_BATCH = 32, 256, 2048


class Optimizer:
    """A way to fit a model, as the config, the metrics and the export see it.

    Write a `RowOptimizer` or a `Solver`, and name it as `module:Class` or in `config/registry.py`.
    """

    calibrated = True  # if not, probabilities are recalibrated on the validation rows
    plain_fm_only = False
    sparse = False  # the export leaves out ids whose numbers are all zero
    factor_encoding: str | None = None  # how the export stores factors, whatever its precision

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise ValueError if the config does not suit the optimizer."""

    @staticmethod
    def interaction(layer: str | None, dim: int) -> tuple[str | None, int]:
        """The layer and `dim` that hold what it learns, for those of the config."""
        return layer, dim

    @classmethod
    def defaults(cls, config: Config, model: Model, rows: int) -> dict[str, Any]:
        """By dotted key, values for settings that the config may have left unset."""
        return {}

    @classmethod
    def search(cls, space: SearchSpace) -> None:
        """Choose the settings that `xfm tune` varies."""

    @staticmethod
    def state_width(width: int) -> int:
        """How many numbers of state, all zero at first, an id with `width` numbers needs."""
        return 0

    @staticmethod
    def figures(table: Table) -> dict[str, float]:
        """What it adds to the metrics under `train`."""
        return {}


class RowOptimizer(Optimizer):
    """Gradient descent that touches only the ids in a batch. Keras's visits a whole table.

    Args:
        train: the config's section, with its defaults filled in.
        part: what this instance updates: `weights`, `factors`, `bias` or `dense`.
        scale: of the rate, for warm-up and decay.
        damping: at least 1, and more for large batches of wide rows.

    Example:
        class SGD(RowOptimizer):
            def apply(self, values, state, ids, gradients, uses):
                values[ids] -= self.rate * (gradients + self.l2 * uses[:, None] * values[ids])
    """

    rate_divisor, rate_range = 1, (0.01, 0.7)  # the default rate is AdaGrad's over the first
    shrinks_small_logs = False

    def __init__(self, train: TrainConfig, part: str, scale: float = 1, damping: float = 1) -> None:
        self.train, self.part, self.damping = train, part, damping
        rate = train.dense_learning_rate if part == "dense" else train.learning_rate
        self.rate = (rate or 0.0) * scale
        # The factors are given whole penalties in place of `uses`.
        self.l2 = {"weights": train.linear_l2, "factors": 1.0}.get(part, 0.0)

    def apply(self, values: Array, state: Array, ids: Array, gradients: Array, uses: Array) -> None:
        """Update each of the distinct `ids`, from its gradient summed over the batch."""
        raise NotImplementedError

    def adopt(self, values: Array, state: Array, ids: Array) -> None:
        """Prepare the state of `ids`, which have just been given their starting values."""

    def after_update(self, table: Table, ids: Array) -> None:
        """Called on the factors' instance, whenever these ids' weights and factors have changed."""

    @classmethod
    def defaults(cls, config: Config, model: Model, rows: int) -> dict[str, Any]:
        entry, train = config.model.entry, config.train
        wanted = 2 ** int(np.log2(max(rows / MIN_STEPS, MIN_BATCH)))
        limit = (
            SUMMED_BATCH if model.head.needs_only_sums and not train.robust else model.batch_limit
        )
        batch_size = train.batch_size or (LIST_BATCH if train.ranks else int(min(wanted, limit)))
        return cls.rates(config, model.head.field_count, rows, batch_size) | {
            "model.init_scale": entry.init_scale,
            "train.batch_size": batch_size,
            "train.dense_learning_rate": entry.dense_learning_rate,
        }

    @classmethod
    def rates(cls, config: Config, fields: int, rows: int, batch_size: int) -> dict[str, float]:
        """All of a row's fields move its score at once, so more fields need smaller steps. L2 is
        paid on every occurrence, so more rows need less of it. A small log also needs its rare
        features shrunk, unless they were learned before."""
        train = config.train
        shrinks = cls.shrinks_small_logs and not (
            train.continue_from or train.init_from or train.ranks
        )
        small_log_l2 = config.model.entry.small_log_table_l2 if shrinks else 0
        return {
            "train.table_l2": float(np.interp(rows, [100_000, 200_000], [small_log_l2, 0])),
            "train.learning_rate": min(0.3 / fields**0.5, 0.1) / cls.rate_divisor,
            "train.l2": min(2 / rows**0.5, 0.02),
        }

    @classmethod
    def search(cls, space: SearchSpace) -> None:
        space.number("train.learning_rate", *cls.rate_range)
        space.number("train.linear_l2", 1e-5, 0.1)
        space.choice("train.average", {"0": 0.0, "0.8": 0.8})
        if space.has_factors:
            space.number("train.l2", 1e-4, 0.1)
            space.number("train.table_l2", 0.03, 30)
            space.number("model.init_scale", 0.003, 0.2)
