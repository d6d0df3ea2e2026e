"""Applying a batch's gradients to the model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fm_layers.head import Head
from fm_layers.optimizers import FTRL, AdaGrad, Adam, RowOptimizer
from pipeline.config import Config
from pipeline.model import Model
from pipeline.training import kernels

ONE_ROW, ONCE = np.zeros(1, np.int32), np.ones(1, np.float32)
RATES = {"adagrad": 0.1, "adam": 0.003}
L2 = 0.002


class Update(NamedTuple):
    """What one batch asks for: gradients summed over each distinct row, and the dense part."""

    rows: np.ndarray
    counts: np.ndarray  # (rows, 1): weighted occurrences, for L2
    weights: np.ndarray
    factors: np.ndarray
    dense: np.ndarray  # gradients, then changes to the untrained variables, then the loss


def optimizers(config: Config, epoch: int = 0) -> dict[str, RowOptimizer]:
    """Dense weights always use Adam, except the bias, which is treated as a linear weight."""
    train, decay = config.train, config.train.decay**epoch
    dense = Adam((train.dense_learning_rate or config.model.entry.dense_learning_rate) * decay)
    if train.optimizer == "ftrl":
        weights, factors = (FTRL(**dict(rule)) for rule in (train.ftrl.weights, train.ftrl.factors))
        return {"weights": weights, "factors": factors, "bias": weights, "dense": dense}
    rate = (train.learning_rate or RATES[train.optimizer]) * decay
    plain = AdaGrad(rate) if train.optimizer == "adagrad" else Adam(rate)
    import os

    extra = {"start": float(os.environ["START"])} if "START" in os.environ else {}
    return {
        "weights": replace(plain, l2=train.linear_l2),
        "factors": replace(plain, l2=L2 if train.l2 is None else train.l2, **extra),
        "bias": plain,
        "dense": dense,
    }


def floats_per_row(config: Config, head: Head) -> int:
    """Numbers in memory for each table row, optimizer state included."""
    widths = {"weights": head.linear_width, "factors": head.factor_width}
    if config.train.uses_solver:
        return sum(widths.values())
    rules = optimizers(config)
    return sum(width + rules[name].state_width(width) for name, width in widths.items())


class Updater:
    """The optimizers and their state."""

    def __init__(self, model: Model, config: Config) -> None:
        self.model, self.config, self.rules = model, config, optimizers(config)
        self.init_scale = config.model.init_scale or config.model.entry.init_scale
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
        self.rules = optimizers(self.config, epoch)

    def adopt(self, rows: np.ndarray) -> None:
        """Take over rows that have just been given values from outside."""
        for name in ("weights", "factors"):
            self.rules[name].adopt(self.arrays[name], self.state[name], rows)

    def start_rows(self, rows: np.ndarray) -> None:
        """Rows get random factors when first used, so those never used add no noise."""
        model = self.model
        new = kernels.start_new_rows(
            model.live, model.factors, rows, self.init_scale, self.config.train.seed
        )
        self.rules["factors"].adopt(model.factors, self.state["factors"], new)
        self._zero_factors_with_weight(new)

    def apply(self, update: Update) -> None:
        model, counts = self.model, update.counts.ravel()
        self._apply("weights", update.rows, update.weights, counts)
        self._apply("factors", update.rows, update.factors, counts)
        self._zero_factors_with_weight(update.rows)
        self._apply("bias", ONE_ROW, update.dense[None, :1], ONCE)
        self._apply("dense", ONE_ROW, update.dense[None, 1 : model.trainable], ONCE)
        model.dense[model.trainable :] += update.dense[model.trainable : -1]

    def _apply(
        self, name: str, rows: np.ndarray, gradients: np.ndarray, counts: np.ndarray
    ) -> None:
        if gradients.size:
            self.rules[name].apply(self.arrays[name], self.state[name], rows, gradients, counts)

    def _zero_factors_with_weight(self, rows: np.ndarray) -> None:
        # FTRL's own state is kept, so the factors return when the weight does.
        if self.config.train.ftrl.zero_factors_with_weight:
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
