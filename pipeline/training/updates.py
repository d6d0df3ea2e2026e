"""Applying a batch's gradients to the model."""

from typing import NamedTuple

import numpy as np

from fm_layers.head import Head
from fm_layers.optimizers import FTRL, AdaGrad, Adam, RowOptimizer
from pipeline.config import Config, TrainConfig
from pipeline.model import Model
from pipeline.training import kernels

ONE_ROW, ONCE = np.zeros(1, np.int32), np.ones(1, np.float32)
WARMUP_STEPS = 200


class Update(NamedTuple):
    """What one batch asks for: gradients summed over each distinct row, and the dense part."""

    rows: np.ndarray
    counts: np.ndarray  # (rows, 1): weighted occurrences, for L2
    weights: np.ndarray
    factors: np.ndarray
    dense: np.ndarray  # gradients, then changes to the untrained variables, then the loss


def optimizers(
    train: TrainConfig, share: float = 1.0, damping: float = 1.0
) -> dict[str, RowOptimizer]:
    """Dense weights always use Adam, except the bias, which is treated as a linear weight.

    The factors' L2 is 1, because `Updater` passes whole penalties in place of counts.
    """
    dense = Adam((train.dense_learning_rate or 0.0) * share)
    if train.optimizer == "ftrl":
        linear, pairs = (FTRL(**dict(rule)) for rule in (train.ftrl.weights, train.ftrl.factors))
        return {"weights": linear, "factors": pairs, "bias": linear, "dense": dense}
    rate = (train.learning_rate or 0.0) * share
    if train.optimizer == "adam":
        weights, factors, bias = Adam(rate, train.linear_l2), Adam(rate, 1.0), Adam(rate)
        return {"weights": weights, "factors": factors, "bias": bias, "dense": dense}
    return {
        "weights": AdaGrad(rate, train.linear_l2, start=damping),
        "factors": AdaGrad(rate, 1.0, start=damping**2),
        "bias": AdaGrad(rate, start=damping),
        "dense": dense,
    }


def floats_per_row(config: Config, head: Head) -> int:
    """Numbers in memory for each table row, optimizer state included."""
    widths = {"weights": head.linear_width, "factors": head.factor_width}
    if config.train.uses_solver:
        return sum(widths.values())
    rules = optimizers(config.train)
    copies = 2 if config.train.average else 1
    return sum(copies * width + rules[name].state_width(width) for name, width in widths.items())


class Updater:
    """The optimizers and their state."""

    def __init__(self, model: Model, config: Config, rows: int, batch_size: int) -> None:
        self.model = model
        self.train = config.train
        self.rules = optimizers(self.train)
        self.init_scale = config.model.init_scale
        self.epoch, self.steps = 0, np.zeros(1, np.int64)
        # A large batch of wide rows needs smaller steps until the accumulators have grown.
        self.damping = max(batch_size * model.head.field_count / 5000, 1.0)
        self.steps_per_epoch = -(-rows // batch_size)
        self.paid_until = np.zeros((len(model.live), 1), np.int64)
        assert model.variables[0] is model.head.bias
        self.arrays = {
            "weights": model.weights,
            "factors": model.factors,
            "bias": model.dense[None, :1],
            "dense": model.dense[None, 1 : model.trainable],
        }
        self.state = {
            name: np.zeros((len(array), self.rules[name].state_width(array.shape[1])), np.float32)
            for name, array in self.arrays.items()
        }

    def begin(self, epoch: int) -> None:
        self.epoch = epoch
        self._set_rates()

    def _set_rates(self) -> None:
        # An adaptive optimizer's first steps are its largest, and every common feature of a
        # batch takes one in the same direction. Starting gently keeps them from overshooting.
        warm = min((int(self.steps[0]) + 1) / WARMUP_STEPS, 1)
        self.rules = optimizers(self.train, warm * self.train.decay**self.epoch, self.damping)

    def adopt(self, rows: np.ndarray) -> None:
        """Take over rows that have just been given values from outside."""
        for name in ("weights", "factors"):
            self.rules[name].adopt(self.arrays[name], self.state[name], rows)

    def start_rows(self, rows: np.ndarray) -> None:
        """Rows get random factors when first used, so those never used add no noise."""
        model = self.model
        new = kernels.start_new_rows(
            model.live, model.factors, rows, self.init_scale, self.train.seed
        )
        self.rules["factors"].adopt(model.factors, self.state["factors"], new)
        self._zero_factors_with_weight(new)

    def apply(self, update: Update) -> None:
        model, counts = self.model, update.counts.ravel()
        if self.steps[0] < WARMUP_STEPS:
            self._set_rates()
        self.steps += 1
        self._apply("weights", update.rows, update.weights, counts)
        self._apply(
            "factors", update.rows, update.factors, self._factor_penalties(update.rows, counts)
        )
        self._zero_factors_with_weight(update.rows)
        self._apply("bias", ONE_ROW, update.dense[None, :1], ONCE)
        self._apply("dense", ONE_ROW, update.dense[None, 1 : model.trainable], ONCE)
        model.dense[model.trainable :] += update.dense[model.trainable : -1]

    def _factor_penalties(self, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        penalties = counts * np.float32(self.train.l2 or 0)
        if self.train.table_l2:
            # Every row owes its share on every step, and pays when it is next in a batch.
            waited = (self.steps - self.paid_until[rows, 0]) / self.steps_per_epoch
            penalties += self.train.table_l2 * np.minimum(waited, 1) * (counts > 0)
            self.paid_until[rows] = self.steps
        return penalties

    def _apply(
        self, name: str, rows: np.ndarray, gradients: np.ndarray, counts: np.ndarray
    ) -> None:
        if gradients.size:
            self.rules[name].apply(self.arrays[name], self.state[name], rows, gradients, counts)

    def _zero_factors_with_weight(self, rows: np.ndarray) -> None:
        # FTRL's own state is kept, so the factors return when the weight does.
        if self.train.ftrl.zero_factors_with_weight:
            self.model.factors[rows[self.model.weights[rows, 0] == 0]] = 0


def merge(updates: list[Update], trainable: int) -> Update:
    """The update of one batch made of several workers' batches."""
    rows, places = np.unique(
        np.concatenate([update.rows for update in updates]), return_inverse=True
    )
    sums = []
    for parts in zip(*(update[1:4] for update in updates), strict=True):
        sums.append(np.empty((len(rows), parts[0].shape[1]), np.float32))
        kernels.sum_by_place(np.concatenate(parts), places.astype(np.int32), sums[-1])
    dense = np.sum([update.dense for update in updates], axis=0)
    dense[trainable:-1] /= max(sum(len(update.rows) > 0 for update in updates), 1)
    return Update(rows, sums[0], sums[1], sums[2], dense)
