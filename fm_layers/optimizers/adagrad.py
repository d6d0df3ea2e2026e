"""AdaGrad with one accumulator per row."""

from dataclasses import dataclass

import numpy as np

from fm_layers.optimizers.base import RowOptimizer
from fm_layers.optimizers.compiled import AHEAD, LANES, kernel, load, prefetch, store


@dataclass
class AdaGrad(RowOptimizer):
    """G += mean(g^2);   r = rate / sqrt(start + G);   t = (t - r g) / (1 + r l2 count)

    One accumulator per row, not per number, nearly halves the memory. `start` damps the first
    steps of a rare feature. L2 is a proximal step, which cannot overshoot zero however large.
    Duchi et al. 2011, "Adaptive Subgradient Methods".
    """

    rate: float
    l2: float = 0.0
    start: float = 1.0

    def state_width(self, width: int) -> int:
        return 1

    def apply(
        self,
        table: np.ndarray,
        state: np.ndarray,
        rows: np.ndarray,
        gradients: np.ndarray,
        counts: np.ndarray,
    ) -> None:
        _update(table, state, rows, gradients, counts, self.rate, self.l2, self.start)


@kernel
def _update(
    table: np.ndarray,
    state: np.ndarray,
    rows: np.ndarray,
    gradients: np.ndarray,
    counts: np.ndarray,
    rate: float,
    l2: float,
    start: float,
) -> None:
    width = table.shape[1]
    for index in range(len(rows)):
        row, later = np.uint32(rows[index]), rows[min(index + AHEAD, len(rows) - 1)]
        prefetch(table, later)
        prefetch(state, later)
        squares = np.float32(0)
        for k in range(width):
            squares += gradients[index, k] * gradients[index, k]
        state[row, 0] += squares / np.float32(width)
        step = np.float32(rate) / np.sqrt(np.float32(start) + state[row, 0])
        keep = np.float32(1) / (np.float32(1) + step * np.float32(l2) * counts[index])
        if width == 1:  # a whole line would reach into the next one, which is not in the cache
            table[row, 0] = (table[row, 0] - gradients[index, 0] * step) * keep
            continue
        for k in range(0, width, LANES):
            store(table, row, k, (load(table, row, k) + load(gradients, index, k) * -step) * keep)
