"""An exponential moving average of the weights at the ends of epochs."""

import numpy as np

from pipeline.model.checkpoints import State
from pipeline.model.kernels import swap_and_blend
from pipeline.model.table import VALUES
from pipeline.runtime.threads import parallel_starmap

IDS_PER_TASK = 1 << 17  # large enough that handing a task to a thread costs little


class Average:
    """Swaps the averaged and the raw weights between epochs.

    Outside an epoch the model holds the average, so validation, checkpoints and exports see it.
    A training that continues another starts from that one's average, and averages afresh.
    """

    def __init__(self, state: State, decay: float) -> None:
        self.model, self.decay = state.model, decay
        self.dense = np.zeros_like(self.model.dense)
        state.add_dense("unaveraged_dense", self.dense, inherited=False)
        self.pairs = []  # each array of the embedding table, and the copy that it is swapped with
        for part in VALUES:
            values = self.model.table.arrays[part]
            copy = state.add_per_id(f"unaveraged_{part}", values.shape[1], inherited=False)
            self.pairs.append((values, copy))

    def begin(self, epoch: int) -> None:
        """Put the raw weights back into the model."""
        if epoch:
            self._swap(1.0)

    def end(self, epoch: int) -> None:
        """Update the average, and put it into the model."""
        # The decay warms up, so that the poor first epochs soon leave the average.
        self._swap(min(self.decay, epoch / (epoch + 2)))

    def _swap(self, weight: float) -> None:
        """Set the model's weights aside, and blend them with those that were set aside."""
        table = self.model.table
        swap_and_blend(self.model.dense[None], self.dense[None], np.ones(1, bool), weight)
        spans = [slice(at, at + IDS_PER_TASK) for at in range(0, len(table), IDS_PER_TASK)]
        tasks = [(a[s], b[s], table.live[s], weight) for a, b in self.pairs for s in spans]
        parallel_starmap(swap_and_blend, tasks, table.factors.size)
