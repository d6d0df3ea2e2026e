"""A moving average of the models at the ends of epochs."""

from typing import Any

import numpy as np

from pipeline.model.model import Model
from pipeline.model.table import VALUES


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
        """The model's numbers go to wait, and are replaced by this share of those that waited."""
        table = self.model.table
        self._swap_part(self.model.dense, self.state["waiting_dense"], slice(None), weight)
        for name in VALUES:
            for ids in table.live_ids_in_pieces(name):
                self._swap_part(table.arrays[name], table.arrays[f"waiting_{name}"], ids, weight)

    @staticmethod
    def _swap_part(current: np.ndarray, waiting: np.ndarray, part: Any, weight: float) -> None:
        leaving = current[part].copy()
        current[part] = weight * waiting[part] + (1 - weight) * leaving
        waiting[part] = leaving
