"""FTRL-Proximal."""

from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.config.search import SearchSpace
from pipeline.config.section import require
from pipeline.model.table import Table
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import AHEAD, prefetch
from pipeline.training.optimizers.base import Array, RowOptimizer


class FTRL(RowOptimizer):
    """Per-coordinate FTRL-Proximal, whose L1 term makes exact zeros.

        z += g - t (sqrt(q + g^2) - sqrt(q)) / alpha;   q += g^2
        t = 0 if |z| <= l1, else -(z - sign(z) l1) / (l2 + (beta + sqrt(q)) / alpha)

    z starts where that gives the row's starting value. From z = 0, random factors would be
    erased by their first update, and zero factors have no gradient to recover by.
    McMahan et al. 2013, "Ad Click Prediction: a View from the Trenches".
    """

    sparse = True

    @classmethod
    def check(cls, config: Config) -> None:
        train = config.train
        usual = train.learning_rate or train.l2 or train.table_l2 or train.linear_l2
        require(
            not (usual or train.decay < 1 or train.average),
            "FTRL takes its rates and penalties from train.ftrl.weights and train.ftrl.factors, "
            "and has no decay or average",
        )
        lacks_weight = train.ftrl.zero_factors_with_weight and config.model.linear != "weight"
        require(not lacks_weight, "zero_factors_with_weight needs `model.linear: weight`")

    @classmethod
    def rates(cls, config: Config, model: Any, rows: int, batch_size: int) -> dict[str, Any]:
        # It has no warm-up, so beta has to damp the first steps of a whole batch.
        beta = max(batch_size * model.row_width / 1500, 1.0)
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
    def figures(table: Table) -> dict[str, float]:
        return {"zero_row_share": 1 - len(table.nonzero_ids()) / len(table.live_ids())}

    @staticmethod
    def state_width(width: int) -> int:
        return 2 * width

    @property
    def rule(self) -> tuple[Any, ...]:
        rule = self.train.ftrl.factors if self.part == "factors" else self.train.ftrl.weights
        return rule.alpha, rule.beta, rule.l1, rule.l2

    def adopt(self, values: Array, state: Array, ids: Array) -> None:
        (alpha, beta, l1, l2), start = self.rule, values[ids]
        z, q = np.split(state[ids], 2, axis=1)
        giving = -start * (l2 + (beta + np.sqrt(q)) / alpha) - np.sign(start) * l1
        state[ids, : values.shape[1]] = np.where(start == 0, z.clip(-l1, l1), giving)

    def apply(self, values: Array, state: Array, ids: Array, gradients: Array, l2: Array) -> None:
        _update(values, state, ids, gradients, np.array(self.rule, np.float32))

    def convergence(self, state: Array, changes: Array) -> Array:
        (alpha, beta, _, _), width = self.rule, state.shape[1] // 2
        growth, before = (each[:, width:].sum(axis=1) / max(width, 1) for each in (changes, state))
        return np.asarray(
            self.step_amplification * alpha * growth / (beta + np.sqrt(before + growth))
        )

    def after_update(self, table: Table, ids: Array) -> None:
        # The state is kept, so the factors return when the weight does.
        if self.train.ftrl.zero_factors_with_weight:
            table.factors[ids[table.weights[ids, 0] == 0]] = 0


@numba_kernel
def _update(table: Array, state: Array, ids: Array, gradients: Array, settings: Array) -> None:
    alpha, beta, l1, l2 = settings
    width = table.shape[1]
    for index in range(len(ids)):
        row, later = np.uint32(ids[index]), ids[min(index + AHEAD, len(ids) - 1)]
        prefetch(table, later)
        prefetch(state, later)
        for k in range(width):
            g, second = gradients[index, k], np.uint64(width + k)
            before = state[row, second]
            q = state[row, second] = before + g * g
            z = state[row, k] + g - table[row, k] * (np.sqrt(q) - np.sqrt(before)) / alpha
            state[row, k] = z
            table[row, k] = (min(max(z, -l1), l1) - z) / (l2 + (beta + np.sqrt(q)) / alpha)
