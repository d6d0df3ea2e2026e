"""The log loss of two classes."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.runtime.libraries import fm_layers, tf
from pipeline.training.objectives.base import Objective


class Logistic(Objective):
    """L = softplus(-y s), where y is +1 for a positive label and otherwise -1."""

    own_metric, binary = "logloss", True

    @classmethod
    def start(cls, labels: dict[str, Any], config: Config) -> tuple[float, float]:
        super().start(labels, config)
        odds = labels["positive_share"] / (1 - labels["positive_share"])
        return 1, np.log(odds * config.data.keep_negatives)

    @staticmethod
    def link(logits: tf.Tensor, label_range: tuple[float, float]) -> tf.Tensor:
        return tf.sigmoid(logits)

    @staticmethod
    def row_losses(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, np.where(labels > 0, -outputs, outputs))

    def prepare(self) -> None:
        if self.config.train.robust:
            from fm_layers.losses.robust import MARGIN_PRIMITIVES

            self.primitives = MARGIN_PRIMITIVES

    def loss(self, rows: Any, targets: dict[str, tf.Tensor]) -> tf.Tensor:
        # Sampling negatives raises the odds by 1 / keep. Adding that here, and only here, leaves
        # the model's own logit calibrated.
        logits = self.score(rows) - np.log(self.config.data.keep_negatives)
        errors = tf.where(targets["label"] > 0, -logits, logits)
        if robust := self.config.train.robust:
            errors += fm_layers.robust_margin(rows, robust.linear_radius, robust.pair_radius)
        return tf.reduce_sum(targets["weight"] * tf.nn.softplus(errors))
