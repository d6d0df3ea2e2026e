"""The log loss of two classes."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.runtime.libraries import fm_layers, tf
from pipeline.tasks.binary import Binary
from pipeline.training.objectives.base import Objective


class Logistic(Objective):
    """L = softplus(-y s), where y is +1 for a positive label and otherwise -1."""

    task, own_metric, loss_is_own_metric = Binary, "logloss", True

    def prepare(self) -> None:
        if self.config.train.robust:
            from fm_layers.losses.robust import MARGIN_PRIMITIVES

            self.primitives = MARGIN_PRIMITIVES

    def loss(self, rows: Any, targets: dict[str, tf.Tensor]) -> tf.Tensor:
        # Negative downsampling raises the odds by 1 / keep. Adding that offset only in the loss
        # leaves the model's own logit calibrated.
        logits = self.score(rows) - np.log(self.config.data.keep_negatives)
        errors = tf.where(targets["label"] > 0, -logits, logits)
        if robust := self.config.train.robust:
            errors += fm_layers.robust_margin(rows, robust.linear_radius, robust.pair_radius)
        return tf.reduce_sum(targets["weight"] * tf.nn.softplus(errors))
