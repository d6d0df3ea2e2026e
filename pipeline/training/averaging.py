"""A moving average of the models at the ends of epochs."""

import numpy as np

from pipeline.model.kernels import swap_blending
from pipeline.model.model import Model
from pipeline.model.table import VALUES
from pipeline.runtime.threads import together

SPAN_IDS = 1 << 17


class Average:
    """Between epochs the model holds the average, and the weights in training wait here.

    During an epoch it is the other way round. So validation, checkpoints and exports see the
    average without knowing of it.
    """

    def __init__(self, model: Model, weight: float) -> None:
        self.model, self.weight = model, weight
        self.state = {"waiting_dense": np.zeros_like(model.dense)}
        for name in VALUES:
            model.table.add(f"waiting_{name}", model.table.arrays[name].shape[1])

    def begin(self, epoch: int) -> None:
        # A run that continues another starts from that one's average, and averages afresh.
        if epoch:
            self._swap(1.0)

    def end(self, epoch: int) -> None:
        self._swap(min(self.weight, epoch / (epoch + 2)))

    def _swap(self, weight: float) -> None:
        """The model's numbers go to wait, and are blended with those that waited."""
        table, dense = self.model.table, (self.model.dense, self.state["waiting_dense"])
        swap_blending(*(part[None] for part in dense), np.ones(1, bool), weight)
        spans = [slice(at, at + SPAN_IDS) for at in range(0, len(table), SPAN_IDS)]
        pairs = [(table.arrays[name], table.arrays[f"waiting_{name}"]) for name in VALUES]
        tasks = [(one[s], other[s], table.live[s], weight) for one, other in pairs for s in spans]
        together(swap_blending, tasks, table.factors.size)
