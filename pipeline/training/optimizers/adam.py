"""Lazy Adam."""

import numpy as np

from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import PREFETCH_DISTANCE, prefetch
from pipeline.training.optimizers.base import Array, RowOptimizer

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7  # Keras's defaults


class Adam(RowOptimizer):
    """Lazy Adam, for a parameter t with the gradient g.

        g += l2 * t;   m, v <- moving averages of g, g^2;   t -= rate * m' / sqrt(v')

    A row's moments, and the step count that corrects their bias, advance only when the row is
    in the batch. Kingma and Ba 2015, "Adam: A Method for Stochastic Optimization".
    """

    rate_divisor, rate_range = 30, (3e-4, 0.05)

    @staticmethod
    def state_width(width: int) -> int:
        return 2 * width + 1

    def apply(self, values: Array, state: Array, ids: Array, gradients: Array, l2: Array) -> None:
        _update((values, state, ids, gradients, l2), self.rate)


@numba_kernel
def _update(arrays: tuple[Array, ...], rate: float) -> None:
    """A row of `state` holds m, then v, then the step count."""
    table, state, ids, gradients, l2 = arrays
    width = table.shape[1]
    for index in range(len(ids)):
        row, later = np.uint32(ids[index]), ids[min(index + PREFETCH_DISTANCE, len(ids) - 1)]
        prefetch(table, later)
        prefetch(state, later)
        steps = state[row, 2 * width] + 1
        state[row, 2 * width] = steps
        step = np.float32(rate * np.sqrt(1 - BETA_2**steps) / (1 - BETA_1**steps))
        decay = l2[index]
        for k in range(width):
            second = np.uint64(width + k)
            g = gradients[index, k] + decay * table[row, k]
            mean = state[row, k] + np.float32(1 - BETA_1) * (g - state[row, k])
            square = state[row, second] + np.float32(1 - BETA_2) * (g * g - state[row, second])
            # A dead unit's moments would decay into denormal numbers, which are very slow.
            state[row, k] = np.float32(0) if abs(mean) < np.float32(1e-20) else mean
            state[row, second] = np.float32(0) if square < np.float32(1e-30) else square
            table[row, k] -= step * mean / (np.sqrt(square) + np.float32(EPSILON))
