"""Regression."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.runtime.libraries import tf
from pipeline.training.objectives.base import Objective


class Squared(Objective):
    """L = (s - y)^2 / 2, in the labels' standard deviations, so that settings suit any scale."""

    own_metric = "rmse"

    @classmethod
    def start(cls, labels: dict[str, Any], config: Config) -> tuple[float, float]:
        super().start(labels, config)
        return labels["label_deviation"] or 1, labels["label_mean"]

    @staticmethod
    def link(logits: tf.Tensor, label_range: tuple[float, float]) -> tf.Tensor:
        return tf.clip_by_value(logits, *label_range)

    @staticmethod
    def row_losses(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (outputs - labels) ** 2

    @staticmethod
    def from_mean_loss(mean: float) -> float:
        return float(np.sqrt(mean))

    def loss(self, rows: Any, targets: dict[str, tf.Tensor]) -> tf.Tensor:
        errors = (self.score(rows) - targets["label"]) / self.model.head.calibration[0]
        return tf.reduce_sum(targets["weight"] * tf.square(errors)) / 2
