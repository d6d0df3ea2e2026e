"""A moving average of the models at the ends of epochs."""

import numpy as np

from pipeline.model import Model

FLOATS_AT_ONCE = 1 << 22


class Average:
    """Between epochs the model holds the average, and the weights in training wait here.

    During an epoch it is the other way round. So validation, checkpoints and exports see the
    average without knowing of it.
    """

    def __init__(self, model: Model, weight: float) -> None:
        self.model, self.weight = model, weight
        self.waiting = {
            name: np.zeros(getattr(model, name).shape, np.float32)
            for name in ("weights", "factors", "dense")
        }

    def begin(self, epoch: int) -> None:
        # A run that continues another starts from that one's average, and averages afresh.
        if epoch:
            self._swap(1.0)

    def end(self, epoch: int) -> None:
        self._swap(min(self.weight, epoch / (epoch + 2)))

    def _swap(self, share: float) -> None:
        """The model's numbers go to wait, and are replaced by this share of those that waited."""
        live = np.flatnonzero(self.model.live)
        for name, waiting in self.waiting.items():
            current = getattr(self.model, name)
            rows = np.arange(len(current)) if name == "dense" else live
            for part in np.array_split(rows, 1 + len(rows) * current[0].size // FLOATS_AT_ONCE):
                leaving = current[part]
                current[part] = share * waiting[part] + (1 - share) * leaving
                waiting[part] = leaving
