"""AdaGrad with one accumulator per row."""

import numpy as np

from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS, load, prefetch, store, total, zeros
from pipeline.training.optimizers.base import Array, RowOptimizer

COOLING, GROUP = 0.01, 64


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
def _update(arrays: tuple[Array, ...], rate: float, start: float, cooling: float) -> None:
    """A few ids at a time, in three passes: the roots and divisions then vectorise, and meanwhile
    the next ids' rows arrive."""
    table, state, ids, gradients, l2 = arrays
    one, width, last = np.float32(1), table.shape[1], len(ids) - 1
    narrow = width <= 2 * LINE_FLOATS  # a group of wider rows is too much to ask for at once
    group = GROUP if narrow else GROUP // 4
    steps, keeps = np.empty(group, np.float32), np.empty(group, np.float32)
    for first in range(0, len(ids), group):
        count = min(group, len(ids) - first)
        for at in range(count):
            index, later = np.uint64(first + at), ids[np.uint64(min(first + at + group, last))]
            prefetch(state, later)
            if narrow:
                prefetch(table, later)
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
            cooled = one + np.sqrt(np.sqrt(np.float32(cooling) * steps[at]))
            steps[at] = np.float32(rate) / (np.sqrt(np.float32(start) + steps[at]) * cooled)
            keeps[at] = one / (one + steps[at] * l2[np.uint64(first + at)])
        for at in range(count):
            index = np.uint64(first + at)
            row, step, keep = np.uint32(ids[index]), steps[at], keeps[at]
            if not narrow:
                prefetch(table, ids[min(first + at + group, last)])
            if width == 1:  # a whole line would reach into the next one, which is not in the cache
                table[row, 0] = (table[row, 0] - gradients[index, 0] * step) * keep
                continue
            for k in range(0, width, LINE_FLOATS):
                store(
                    table, row, k, (load(table, row, k) + load(gradients, index, k) * -step) * keep
                )
