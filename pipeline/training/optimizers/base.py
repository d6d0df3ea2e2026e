"""The interface of a sparse optimizer, and the defaults of gradient descent."""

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

# The default batch size leaves an epoch this many steps. Within `SMALL_BATCHES`, where the overhead
# of a step outweighs its work, fewer steps are accepted.
MIN_STEPS, SMALL_BATCH_STEPS, SMALL_BATCHES = 256, 64, (32, 128)
RANKING_BATCH_SIZE = 256  # fixed, because these losses compare the rows of a batch with each other
ROWS_PER_THREAD = 10_000  # a smaller log has learning rates that are too high for stale gradients
FLOATS_PER_THREAD = 40_000  # in a batch; with less work, threads mostly wait for the GIL
DENSE_WEIGHTS_PER_FLOAT = 50  # matrix products cost far less per weight than embedding lookups
MAX_FULL_BATCH_THREADS = 4  # gradients are `threads` steps stale, so more threads halve the batch
# With fixed L2, the rate is FIXED_L2_RATE / sqrt(row width), since all of a row's ids move its
# score at once. L2 is L2_SCALE / sqrt(rows), since it applies to every occurrence of an id.
FIXED_L2_RATE, MAX_FIXED_L2_RATE = 0.3, 0.1
L2_SCALE, MAX_L2 = 2, 0.02
# With learned L2, the rate is at least SMALL_LOG_RATE / sqrt(rows): a small log has few steps.
SMALL_LOG_RATE, MAX_LEARNED_L2_RATE = 20, 0.4
AVERAGE_DECAY = 0.8  # averages about five epochs, which smooths the noise of those high rates
INIT_SCALE = 0.25  # over sqrt(row width), so that the sum of a row's embeddings has a fixed size


class RowOptimizer:
    """A sparse optimizer: unlike Keras's, it updates only the embedding rows in a batch.

    Args:
        train: the config's section, with its defaults filled in.
        part: what this instance updates: `weights`, `factors`, `bias` or `dense`.
        scale: a factor on the learning rate, for warm-up and decay.
        damping: how much to shrink the first steps. It is 1, or more for large, wide batches.

    Example:
        class SGD(RowOptimizer):
            def apply(self, values, state, ids, gradients, l2):
                values[ids] -= self.rate * (gradients + l2[:, None] * values[ids])
    """

    rate_divisor = 1  # the default learning rate is AdaGrad's divided by this
    rate_range = (0.01, 0.7)  # the learning rates that `xfm tune` searches
    learns_penalties = False  # whether it has `squared_gradients`, from which L2 is learned
    sparse = False  # whether the export leaves out ids whose parameters are all zero

    def __init__(self, train: TrainConfig, part: str, scale: float = 1, damping: float = 1) -> None:
        self.train, self.part, self.damping = train, part, damping
        rate = train.dense_learning_rate if part == "dense" else train.learning_rate
        self.rate = (rate or 0.0) * scale
        # A row's other ids move its score too, and their linear weights all move it the same way.
        self.step_amplification = 6 if part == "factors" else 50

    def apply(self, values: Array, state: Array, ids: Array, gradients: Array, l2: Array) -> None:
        """Take one step, in place.

        Args:
            values: the parameters, `(all ids, width)`.
            state: the optimizer's state, `(all ids, state_width(width))`.
            ids: the batch's distinct ids.
            gradients: summed over the batch, `(len(ids), width)`.
            l2: each id's L2 strength in this batch, `(len(ids),)`.
        """
        raise NotImplementedError

    def squared_gradients(self, state: Array) -> Array:
        """Return each id's sum of squared gradients so far, averaged over its parameters."""
        raise NotImplementedError

    def convergence(self, state: Array, changes: Array) -> Array:
        """Estimate how far one worker moved each id towards its optimum, to weight a merge.

        Args:
            state: the ids' optimizer state at the last merge.
            changes: the worker's changes to that state.

        Returns:
            For each id, step size times curvature times `step_amplification`. A value of 1 means
            half-way. The default means fully converged, so that the workers are averaged.
        """
        return np.full(len(state), 1e6, np.float32)

    def adopt(self, values: Array, state: Array, ids: Array) -> None:
        """Adjust the state of `ids` after initialization or a merge has set their values."""

    def forget(self, state: Array, kept: float) -> None:
        """Discount what earlier rows left in the state of all ids, to the share `kept`."""

    def after_update(self, table: Table, ids: Array) -> None:
        """Called on the factors' instance, whenever these ids' weights and factors have changed."""

    @staticmethod
    def state_width(width: int) -> int:
        """Return the floats of state, initially zero, for an id with `width` parameters."""
        return 0

    @staticmethod
    def extra_results(table: Table) -> dict[str, float]:
        """Return extra entries for the `train` section of the metrics."""
        return {}

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise ValueError if the config does not suit the optimizer."""

    @classmethod
    def learned_penalties(cls, config: Config) -> list[str]:
        """Return the parts whose L2 is learned: by default, those for which none is given."""
        train = config.train
        if train.learned_penalties is not None:
            return list(train.learned_penalties)
        given = {"weights": [train.linear_l2], "factors": [train.l2, train.table_l2]}
        can_learn = cls.learns_penalties and not config.objective.compares_rows
        return [part for part in given if can_learn and set(given[part]) == {None}]

    @classmethod
    def defaults(cls, config: Config, model: Model, rows: int) -> dict[str, Any]:
        """Return defaults by dotted config key, for a model that trains on `rows` rows."""
        entry = config.model.entry
        batch_size = config.train.batch_size or _default_batch_size(config, model, rows)
        floats = batch_size * len(model.head.fields) * (model.head.factor_width + 1)
        floats += batch_size * model.trainable // DENSE_WEIGHTS_PER_FLOAT
        threads = min(floats // FLOATS_PER_THREAD, rows // ROWS_PER_THREAD)
        usual = {
            "train.threads": int(np.clip(threads, 1, THREADS)),
            "model.init_scale": entry.init_scale,
            "train.batch_size": batch_size,
            "train.dense_learning_rate": entry.dense_learning_rate,
        }
        return usual | cls.rates(config, model, rows, batch_size)

    @classmethod
    def rates(cls, config: Config, model: Model, rows: int, batch_size: int) -> dict[str, Any]:
        """Return the default learning rate and regularization, by dotted config key."""
        learned = cls.learned_penalties(config)
        root_width = model.row_width**0.5
        if "factors" not in learned:
            rate = min(FIXED_L2_RATE / root_width, MAX_FIXED_L2_RATE) / cls.rate_divisor
            l2 = min(L2_SCALE / rows**0.5, MAX_L2)
            return {"train.learned_penalties": learned, "train.learning_rate": rate, "train.l2": l2}
        rate = max(config.model.entry.rate / root_width, SMALL_LOG_RATE / rows**0.5)
        return {
            "train.learned_penalties": learned,
            "train.learning_rate": min(rate, MAX_LEARNED_L2_RATE),
            "train.l2": 0.0,
            "train.average": AVERAGE_DECAY,
            "model.init_scale": INIT_SCALE / root_width,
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


def _default_batch_size(config: Config, model: Model, rows: int) -> int:
    """The largest power of two that leaves enough steps in an epoch, up to the model's limit."""
    if config.objective.compares_rows:
        return RANKING_BATCH_SIZE
    largest = max(rows / MIN_STEPS, np.clip(rows / SMALL_BATCH_STEPS, *SMALL_BATCHES))
    limit = model.step_limit
    if (config.train.threads or THREADS) > MAX_FULL_BATCH_THREADS:
        limit //= 2
    return int(min(2 ** int(np.log2(largest)), limit))
