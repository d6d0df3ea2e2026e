"""What an optimizer is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.runtime.threads import THREADS

if TYPE_CHECKING:
    from pipeline.config import Config, TrainConfig
    from pipeline.config.search import SearchSpace
    from pipeline.model.model import Model
    from pipeline.model.table import Table

Array = np.ndarray
Arrays = tuple[Array, ...]

MIN_STEPS, FEWEST_STEPS = 256, 64  # in an epoch; the second for batches up to `SMALL_BATCHES`
SMALL_BATCHES, LIST_BATCH = (32, 128), 256
THREAD_ROWS = (
    10_000  # in the log for each thread. A smaller one has rates too high for old gradients
)
THREAD_WORK = (
    40_000  # numbers in a batch for each thread. With fewer, they wait for the interpreter
)


class RowOptimizer:
    """Gradient descent that touches only the ids in a batch. Keras's visits a whole table.

    Args:
        train: the config's section, with its defaults filled in.
        part: what this instance updates: `weights`, `factors`, `bias` or `dense`.
        scale: of the rate, for warm-up and decay.
        damping: at least 1, and more for large batches of wide rows.

    Example:
        class SGD(RowOptimizer):
            def apply(self, values, state, ids, gradients, l2):
                values[ids] -= self.rate * (gradients + l2[:, None] * values[ids])
    """

    rate_divisor, rate_range = 1, (0.01, 0.7)  # the default rate is AdaGrad's over the first
    learns_penalties = False  # whether it has `squared_gradients`, from which L2 is learned
    sparse = False  # the export leaves out ids whose numbers are all zero

    def __init__(self, train: TrainConfig, part: str, scale: float = 1, damping: float = 1) -> None:
        self.train, self.part, self.damping = train, part, damping
        rate = train.dense_learning_rate if part == "dense" else train.learning_rate
        self.rate = (rate or 0.0) * scale
        # A row's other values move its score too, and their weights all do so in one direction.
        self.step_amplification = 6 if part == "factors" else 50

    def apply(self, values: Array, state: Array, ids: Array, gradients: Array, l2: Array) -> None:
        """Update each of the distinct `ids`, from its gradient and its penalty in this batch."""
        raise NotImplementedError

    def squared_gradients(self, state: Array) -> Array:
        """Each id's sum over all steps so far, as a mean over its numbers."""
        raise NotImplementedError

    def convergence(self, state: Array, changes: Array) -> Array:
        """From ids' state and its `changes` on one worker, how far they went: the step times
        the curvature, from squared gradients, times `step_amplification`. At 1 they are half-way
        to their optimum. By default they are there, and workers are averaged."""
        return np.full(len(state), 1e6, np.float32)

    def adopt(self, values: Array, state: Array, ids: Array) -> None:
        """Suit the state of `ids` to values that they were given: at the start, or by a merge."""

    def after_update(self, table: Table, ids: Array) -> None:
        """Called on the factors' instance, whenever these ids' weights and factors have changed."""

    @staticmethod
    def state_width(width: int) -> int:
        """How many numbers of state, all zero at first, an id with `width` numbers needs."""
        return 0

    @staticmethod
    def figures(table: Table) -> dict[str, float]:
        """What it adds to the metrics under `train`."""
        return {}

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise ValueError if the config does not suit the optimizer."""

    @classmethod
    def learned_penalties(cls, config: Config) -> list[str]:
        """The parts whose L2 is learned: by default, those for which none is given."""
        train = config.train
        if train.learned_penalties is not None:
            return list(train.learned_penalties)
        given = {"weights": [train.linear_l2], "factors": [train.l2, train.table_l2]}
        can_learn = cls.learns_penalties and not config.objective.compares_rows
        return [part for part in given if can_learn and set(given[part]) == {None}]

    @classmethod
    def defaults(cls, config: Config, model: Model, rows: int) -> dict[str, Any]:
        """By dotted key, values for settings that the config may have left unset."""
        entry, train = config.model.entry, config.train
        wanted = 2 ** int(
            np.log2(max(rows / MIN_STEPS, np.clip(rows / FEWEST_STEPS, *SMALL_BATCHES)))
        )
        # Gradients are as many steps old as there are threads, so more threads take smaller steps.
        limit = model.step_limit // (2 if (train.threads or THREADS) > 4 else 1)
        batch_size = train.batch_size or (
            LIST_BATCH if config.objective.compares_rows else int(min(wanted, limit))
        )
        work = batch_size * len(model.head.fields) * (model.head.factor_width + 1)
        work += batch_size * model.trainable // 50
        usual = {
            "train.threads": int(
                np.clip(min(work // THREAD_WORK, rows // THREAD_ROWS), 1, THREADS)
            ),
            "model.init_scale": entry.init_scale,
            "train.batch_size": batch_size,
            "train.dense_learning_rate": entry.dense_learning_rate,
        }
        return usual | cls.rates(config, model, rows, batch_size)

    @classmethod
    def rates(cls, config: Config, model: Model, rows: int, batch_size: int) -> dict[str, Any]:
        """All of a row's values move its score at once, so wider rows need smaller steps, unless
        the log is so small that it has few. Where no penalty is learned, L2 is paid on every
        occurrence, so more rows need less of it."""
        learned, root = cls.learned_penalties(config), model.row_width**0.5
        if "factors" not in learned:
            rate, l2 = min(0.3 / root, 0.1) / cls.rate_divisor, min(2 / rows**0.5, 0.02)
            return {"train.learned_penalties": learned, "train.learning_rate": rate, "train.l2": l2}
        return {
            "train.learned_penalties": learned,
            "train.learning_rate": min(max(config.model.entry.rate / root, 20 / rows**0.5), 0.4),
            "train.l2": 0.0,
            "train.average": 0.8,
            "model.init_scale": 0.25 / root,
        }

    @classmethod
    def search(cls, space: SearchSpace) -> None:
        """Choose the hyperparameters that `xfm tune` varies."""
        space.number("train.learning_rate", *cls.rate_range)
        space.choice("train.average", {"0": 0.0, "0.8": 0.8})
        if space.has_factors:
            space.number("model.init_scale", 0.003, 0.2)
        space.number("train.linear_l2", 1e-5, 0.1)
        if space.has_factors:
            space.number("train.l2", 1e-4, 0.1)
            space.number("train.table_l2", 0.03, 30)
