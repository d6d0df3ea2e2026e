"""AdaGrad with one accumulator per row."""

import numpy as np

from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS, load, prefetch, store, total, zeros
from pipeline.training.optimizers.base import Array, RowOptimizer

ANNEALING = 0.01  # the extra decay of the rate halves it when the accumulator reaches 100
GROUP_IDS = 64  # ids per pass of the kernel: enough to vectorize, and few enough to stay in cache


class AdaGrad(RowOptimizer):
    """Row-wise AdaGrad, for an embedding row t with the gradient g.

        G += mean(g^2);   r = rate / sqrt(start + G);   t = (t - r g) / (1 + r l2)

    One accumulator per row, not per parameter, nearly halves the memory. `start` damps the first
    steps of a rare id. L2 is a proximal step, which cannot overshoot zero however large it is.
    Learned regularization uses high rates, which suit rare ids, so r is then also divided by
    1 + (G / 100)^(1/4). A common id would otherwise fluctuate by more than its uncertainty.
    Duchi et al. 2011, "Adaptive Subgradient Methods".
    """

    learns_penalties = True

    @staticmethod
    def state_width(width: int) -> int:
        return 1

    def apply(self, values: Array, state: Array, ids: Array, gradients: Array, l2: Array) -> None:
        start = self.damping**2 if self.part == "factors" else self.damping
        annealing = ANNEALING if "factors" in (self.train.learned_penalties or ()) else 0.0
        _update((values, state, ids, gradients, l2), self.rate, start, annealing)

    def forget(self, state: Array, kept: float) -> None:
        state *= np.float32(kept)

    def convergence(self, state: Array, changes: Array) -> Array:
        growth = changes[:, 0]
        return (
            np.float32(self.step_amplification * self.rate)
            * growth
            / np.sqrt(1 + state[:, 0] + growth)
        )

    def squared_gradients(self, state: Array) -> Array:
        return state[:, 0]


@numba_kernel
def _update(arrays: tuple[Array, ...], rate: float, start: float, annealing: float) -> None:
    """Update groups of ids in three passes: accumulators, step sizes and parameters.

    Separate passes let the roots and divisions vectorize while the next group is prefetched.
    """
    table, state, ids, gradients, l2 = arrays
    one, width, last = np.float32(1), table.shape[1], len(ids) - 1
    narrow = width <= 2 * LINE_FLOATS  # wider rows are too large to prefetch a full group at once
    group = GROUP_IDS if narrow else GROUP_IDS // 4
    steps, shrinkages = np.empty(group, np.float32), np.empty(group, np.float32)
    for first in range(0, len(ids), group):
        count = min(group, len(ids) - first)
        for at in range(count):
            index, upcoming = np.uint64(first + at), ids[np.uint64(min(first + at + group, last))]
            prefetch(state, upcoming)
            if narrow:
                prefetch(table, upcoming)
            if width == 1:
                squares = gradients[index, 0] ** 2
            else:
                lines = zeros(LINE_FLOATS)
                for k in range(0, width, LINE_FLOATS):
                    lines = lines + load(gradients, index, k) * load(gradients, index, k)
                squares = total(lines) * (one / np.float32(width))
            row = np.uint32(ids[index])
            steps[at] = state[row, 0] = state[row, 0] + squares
        for at in range(count):
            slowdown = one + np.sqrt(np.sqrt(np.float32(annealing) * steps[at]))
            steps[at] = np.float32(rate) / (np.sqrt(np.float32(start) + steps[at]) * slowdown)
            shrinkages[at] = one / (one + steps[at] * l2[np.uint64(first + at)])
        for at in range(count):
            index = np.uint64(first + at)
            row, step, shrinkage = np.uint32(ids[index]), steps[at], shrinkages[at]
            if not narrow:
                prefetch(table, ids[min(first + at + group, last)])
            if width == 1:  # a vector load would touch the next cache line, and miss
                table[row, 0] = (table[row, 0] - gradients[index, 0] * step) * shrinkage
                continue
            for k in range(0, width, LINE_FLOATS):
                stepped = load(table, row, k) + load(gradients, index, k) * -step
                store(table, row, k, stepped * shrinkage)
