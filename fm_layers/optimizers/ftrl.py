"""FTRL-Proximal."""

from dataclasses import dataclass

import numpy as np

from fm_layers.optimizers.base import RowOptimizer
from fm_layers.optimizers.compiled import AHEAD, kernel, prefetch


@dataclass
class FTRL(RowOptimizer):
    """Per-coordinate FTRL-Proximal, whose L1 term makes exact zeros.

        z += g - t (sqrt(q + g^2) - sqrt(q)) / alpha;   q += g^2
        t = 0 if |z| <= l1, else -(z - sign(z) l1) / (l2 + (beta + sqrt(q)) / alpha)

    z starts where that gives the row's starting value. From z = 0, random factors would be
    erased by their first update, and zero factors have no gradient to recover by.
    McMahan et al. 2013, "Ad Click Prediction: a View from the Trenches".
    """

    alpha: float
    beta: float
    l1: float
    l2: float

    def state_width(self, width: int) -> int:
        return 2 * width

    def adopt(self, table: np.ndarray, state: np.ndarray, rows: np.ndarray) -> None:
        start = table[rows]
        stiffness = self.l2 + self.beta / self.alpha
        state[rows, : table.shape[1]] = -start * stiffness - np.sign(start) * self.l1

    def apply(
        self,
        table: np.ndarray,
        state: np.ndarray,
        rows: np.ndarray,
        gradients: np.ndarray,
        counts: np.ndarray,
    ) -> None:
        settings = np.array([self.alpha, self.beta, self.l1, self.l2], np.float32)
        _update(table, state, rows, gradients, settings)


@kernel
def _update(
    table: np.ndarray,
    state: np.ndarray,
    rows: np.ndarray,
    gradients: np.ndarray,
    settings: np.ndarray,
) -> None:
    alpha, beta, l1, l2 = settings
    width = table.shape[1]
    for index in range(len(rows)):
        row, later = np.uint32(rows[index]), rows[min(index + AHEAD, len(rows) - 1)]
        prefetch(table, later)
        prefetch(state, later)
        for k in range(width):
            g, second = gradients[index, k], np.uint64(width + k)
            before = state[row, second]
            q = state[row, second] = before + g * g
            z = state[row, k] + g - table[row, k] * (np.sqrt(q) - np.sqrt(before)) / alpha
            state[row, k] = z
            table[row, k] = (min(max(z, -l1), l1) - z) / (l2 + (beta + np.sqrt(q)) / alpha)
