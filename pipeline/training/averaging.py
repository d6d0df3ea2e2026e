"""An exponential moving average of the weights at the ends of epochs."""

import numpy as np

from pipeline.model.checkpoints import State
from pipeline.model.kernels import swap_blending
from pipeline.model.table import VALUES
from pipeline.runtime.threads import parallel_starmap

SPAN_IDS = 1 << 17  # in one thread's task


class Average:
    """Swaps the averaged and the raw weights between epochs.

    Outside an epoch the model holds the average, so validation, checkpoints and exports see it.
    A training that continues another starts from that one's average, and averages afresh.
    """

    def __init__(self, state: State, decay: float) -> None:
        self.model, self.decay = state.model, decay
        self.dense = np.zeros_like(self.model.dense)
        state.add_dense("unaveraged_dense", self.dense, inherited=False)
        self.pairs = [
            (values, state.add_per_id(f"unaveraged_{part}", values.shape[1], inherited=False))
            for part, values in [(part, self.model.table.arrays[part]) for part in VALUES]
        ]

    def begin(self, epoch: int) -> None:
        if epoch:
            self._swap(1.0)

    def end(self, epoch: int) -> None:
        self._swap(min(self.decay, epoch / (epoch + 2)))  # the first epochs are soon forgotten

    def _swap(self, weight: float) -> None:
        """Set the model's weights aside, and blend them with those that were set aside."""
        table = self.model.table
        swap_blending(self.model.dense[None], self.dense[None], np.ones(1, bool), weight)
        spans = [slice(at, at + SPAN_IDS) for at in range(0, len(table), SPAN_IDS)]
        tasks = [(a[s], b[s], table.live[s], weight) for a, b in self.pairs for s in spans]
        parallel_starmap(swap_blending, tasks, table.factors.size)
