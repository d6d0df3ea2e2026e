"""AdaGrad with one accumulator per row."""

import numpy as np

from pipeline.runtime.libraries import compiled
from pipeline.runtime.simd import AHEAD, LINE_FLOATS, load, prefetch, store
from pipeline.training.optimizers.base import Array, RowOptimizer


class AdaGrad(RowOptimizer):
    """G += mean(g^2);   r = rate / sqrt(start + G);   t = (t - r g) / (1 + r l2 count)

    One accumulator per row, not per number, nearly halves the memory. `start` damps the first
    steps of a rare feature. L2 is a proximal step, which cannot overshoot zero however large.
    Duchi et al. 2011, "Adaptive Subgradient Methods".
    """

    shrinks_small_logs = True

    @staticmethod
    def state_width(width: int) -> int:
        return 1

    def apply(self, values: Array, state: Array, ids: Array, gradients: Array, uses: Array) -> None:
        start = self.damping**2 if self.part == "factors" else self.damping
        _update((values, state, ids, gradients, uses), self.rate, self.l2, start)


@compiled
def _update(arrays: tuple[Array, ...], rate: float, l2: float, start: float) -> None:
    table, state, ids, gradients, uses = arrays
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
        keep = np.float32(1) / (np.float32(1) + step * np.float32(l2) * uses[index])
        if width == 1:  # a whole line would reach into the next one, which is not in the cache
            table[row, 0] = (table[row, 0] - gradients[index, 0] * step) * keep
            continue
        for k in range(0, width, LINE_FLOATS):
            store(table, row, k, (load(table, row, k) + load(gradients, index, k) * -step) * keep)
