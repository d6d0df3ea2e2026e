"""AdaGrad with one accumulator per row."""

import numpy as np

from pipeline.runtime.libraries import compiled
from pipeline.runtime.simd import AHEAD, LINE_FLOATS, load, prefetch, store
from pipeline.training.optimizers.base import Array, RowOptimizer

COOLING = 0.01


class AdaGrad(RowOptimizer):
    """G += mean(g^2);   r = rate / sqrt(start + G);   t = (t - r g) / (1 + r l2)

    One accumulator per row, not per number, nearly halves the memory. `start` damps the first
    steps of a rare feature. L2 is a proximal step, which cannot overshoot zero however large.
    Under learned penalties, which let rare features take long steps, r is also divided by
    1 + (G / 100)^(1/4): a common feature would otherwise jump about by more than its uncertainty.
    Duchi et al. 2011, "Adaptive Subgradient Methods".
    """

    learns_penalties = True

    @staticmethod
    def state_width(width: int) -> int:
        return 1

    def apply(self, values: Array, state: Array, ids: Array, gradients: Array, l2: Array) -> None:
        start = self.damping**2 if self.part == "factors" else self.damping
        cooling = COOLING if "factors" in (self.train.learned_penalties or ()) else 0.0
        _update((values, state, ids, gradients, l2), self.rate, start, cooling)

    def squared_gradients(self, state: Array) -> Array:
        return state[:, 0]


@compiled
def _update(arrays: tuple[Array, ...], rate: float, start: float, cooling: float) -> None:
    table, state, ids, gradients, l2 = arrays
    width = table.shape[1]
    for index in range(len(ids)):
        row, later = np.uint32(ids[index]), ids[min(index + AHEAD, len(ids) - 1)]
        prefetch(table, later)
        prefetch(state, later)
        squares = np.float32(0)
        for k in range(width):
            squares += gradients[index, k] * gradients[index, k]
        state[row, 0] += squares / np.float32(width)
        step = np.float32(rate) / np.sqrt(np.float32(start) + state[row, 0])
        step /= np.float32(1) + np.sqrt(np.sqrt(np.float32(cooling) * state[row, 0]))
        keep = np.float32(1) / (np.float32(1) + step * l2[index])
        if width == 1:  # a whole line would reach into the next one, which is not in the cache
            table[row, 0] = (table[row, 0] - gradients[index, 0] * step) * keep
            continue
        for k in range(0, width, LINE_FLOATS):
            store(table, row, k, (load(table, row, k) + load(gradients, index, k) * -step) * keep)
