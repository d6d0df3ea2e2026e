"""The squared error."""

from __future__ import annotations

from typing import Any

from pipeline.runtime.libraries import tf
from pipeline.tasks.regression import Regression
from pipeline.training.objectives.base import Objective

MIN_VARIANCE = 1e-3  # of the label noise, so that a perfect fit does not remove all L2


class Squared(Objective):
    """L = (s - y)^2 / 2, in the labels' standard deviations, so that settings suit any scale."""

    task, own_metric, trainer = Regression, "rmse", "gibbs"

    def dispersion(self, mean_loss: float) -> float:
        return max(2 * mean_loss, MIN_VARIANCE)

    def loss(self, rows: Any, targets: dict[str, tf.Tensor]) -> tf.Tensor:
        errors = (self.score(rows) - targets["label"]) / self.model.head.calibration[0]
        return tf.reduce_sum(targets["weight"] * tf.square(errors)) / 2
