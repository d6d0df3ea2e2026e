"""FTRL-Proximal."""

from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.config.search import SearchSpace
from pipeline.config.section import require
from pipeline.model.table import Table
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import PREFETCH_DISTANCE, prefetch
from pipeline.training.optimizers.base import Array, RowOptimizer

# FTRL has no warm-up, so beta damps the first steps of batches with more values than this.
UNDAMPED_BATCH_VALUES = 1500


class FTRL(RowOptimizer):
    """Per-coordinate FTRL-Proximal, whose L1 term makes exact zeros.

        z += g - t (sqrt(q + g^2) - sqrt(q)) / alpha;   q += g^2
        t = 0 if |z| <= l1, else -(z - sign(z) l1) / (l2 + (beta + sqrt(q)) / alpha)

    z is initialized so that t equals the row's initial value. From z = 0, the first update would
    erase the random factors, and factors that are all zero get no gradient.
    McMahan et al. 2013, "Ad Click Prediction: a View from the Trenches".
    """

    sparse = True

    @classmethod
    def check(cls, config: Config) -> None:
        train = config.train
        sgd_settings = train.learning_rate or train.l2 or train.table_l2 or train.linear_l2
        require(
            not (sgd_settings or train.decay < 1 or train.average),
            "FTRL takes its learning rates and regularization from train.ftrl.weights and "
            "train.ftrl.factors. Remove train.learning_rate, l2, table_l2, linear_l2, decay and "
            "average",
        )
        lacks_weight = train.ftrl.zero_factors_with_weight and config.model.linear != "weight"
        require(not lacks_weight, "zero_factors_with_weight needs `model.linear: weight`")

    @classmethod
    def rates(cls, config: Config, model: Any, rows: int, batch_size: int) -> dict[str, Any]:
        beta = max(batch_size * model.row_width / UNDAMPED_BATCH_VALUES, 1.0)
        return {"train.ftrl.weights.beta": beta**0.5, "train.ftrl.factors.beta": beta}

    @classmethod
    def search(cls, space: SearchSpace) -> None:
        for part in ("weights", "factors"):
            space.number(f"train.ftrl.{part}.alpha", 0.01, 0.5)
            space.number(f"train.ftrl.{part}.l2", 0.1, 100)
        space.number("train.ftrl.weights.l1", 0.05, 5)
        if space.has_factors:
            space.number("model.init_scale", 0.003, 0.2)

    @staticmethod
    def extra_results(table: Table) -> dict[str, float]:
        return {"zero_row_share": 1 - len(table.nonzero_ids()) / len(table.live_ids())}

    @staticmethod
    def state_width(width: int) -> int:
        return 2 * width

    @property
    def hyperparameters(self) -> tuple[Any, ...]:
        part = self.train.ftrl.factors if self.part == "factors" else self.train.ftrl.weights
        return part.alpha, part.beta, part.l1, part.l2

    def adopt(self, values: Array, state: Array, ids: Array) -> None:
        alpha, beta, l1, l2 = self.hyperparameters
        start = values[ids]
        z, q = np.split(state[ids], 2, axis=1)
        matching_z = -start * (l2 + (beta + np.sqrt(q)) / alpha) - np.sign(start) * l1
        state[ids, : values.shape[1]] = np.where(start == 0, z.clip(-l1, l1), matching_z)

    def apply(self, values: Array, state: Array, ids: Array, gradients: Array, l2: Array) -> None:
        _update(values, state, ids, gradients, np.array(self.hyperparameters, np.float32))

    def convergence(self, state: Array, changes: Array) -> Array:
        alpha, beta, _, _ = self.hyperparameters
        width = state.shape[1] // 2
        growth = changes[:, width:].sum(axis=1) / max(width, 1)
        before = state[:, width:].sum(axis=1) / max(width, 1)
        return np.asarray(
            self.step_amplification * alpha * growth / (beta + np.sqrt(before + growth))
        )

    def after_update(self, table: Table, ids: Array) -> None:
        # The state is kept, so the factors return when the weight does.
        if self.train.ftrl.zero_factors_with_weight:
            table.factors[ids[table.weights[ids, 0] == 0]] = 0


@numba_kernel
def _update(table: Array, state: Array, ids: Array, gradients: Array, settings: Array) -> None:
    """A row of `state` holds z and then q."""
    alpha, beta, l1, l2 = settings
    width = table.shape[1]
    for index in range(len(ids)):
        row, later = np.uint32(ids[index]), ids[min(index + PREFETCH_DISTANCE, len(ids) - 1)]
        prefetch(table, later)
        prefetch(state, later)
        for k in range(width):
            g, second = gradients[index, k], np.uint64(width + k)
            before = state[row, second]
            q = state[row, second] = before + g * g
            z = state[row, k] + g - table[row, k] * (np.sqrt(q) - np.sqrt(before)) / alpha
            state[row, k] = z
            table[row, k] = (min(max(z, -l1), l1) - z) / (l2 + (beta + np.sqrt(q)) / alpha)
