"""Lazy Adam."""

from dataclasses import dataclass

import numpy as np

from fm_layers.optimizers.base import RowOptimizer, kernel

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7


@dataclass
class Adam(RowOptimizer):
    """g += l2 * count * t;   m, v <- moving means of g, g^2;   t -= rate * m' / sqrt(v')

    A row's moments, and the step count that corrects their bias, advance only when the row is
    in the batch. Kingma and Ba 2015, "Adam: A Method for Stochastic Optimization".
    """

    rate: float
    l2: float = 0.0

    def state_width(self, width: int) -> int:
        return 2 * width + 1

    def apply(
        self,
        table: np.ndarray,
        state: np.ndarray,
        rows: np.ndarray,
        gradients: np.ndarray,
        counts: np.ndarray,
    ) -> None:
        _update(table, state, rows, gradients, counts, self.rate, self.l2)


@kernel
def _update(
    table: np.ndarray,
    state: np.ndarray,
    rows: np.ndarray,
    gradients: np.ndarray,
    counts: np.ndarray,
    rate: float,
    l2: float,
) -> None:
    width = table.shape[1]
    for index, row in enumerate(rows):
        values, gradient = table[row], gradients[index]
        means, squares = state[row, :width], state[row, width:]
        state[row, -1] += 1
        steps = state[row, -1]
        step = np.float32(rate * np.sqrt(1 - BETA_2**steps) / (1 - BETA_1**steps))
        decay = np.float32(l2) * counts[index]
        for k in range(width):
            g = gradient[k] + decay * values[k]
            mean = means[k] + np.float32(1 - BETA_1) * (g - means[k])
            square = squares[k] + np.float32(1 - BETA_2) * (g * g - squares[k])
            # A dead unit's moments would decay into denormal numbers, which are very slow.
            means[k] = np.float32(0) if abs(mean) < np.float32(1e-20) else mean
            squares[k] = np.float32(0) if square < np.float32(1e-30) else square
            values[k] -= step * mean / (np.sqrt(square) + np.float32(EPSILON))
