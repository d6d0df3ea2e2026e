"""Regression."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.features.records import Records
from pipeline.runtime.libraries import tf
from pipeline.training.objectives.base import Objective

OUTLIER_BITS = 7  # a gap of about a hundred times


class Squared(Objective):
    """L = (s - y)^2 / 2, in the labels' standard deviations, so that settings suit any scale."""

    own_metric = "rmse"

    @classmethod
    def start(cls, labels: dict[str, Any], config: Config) -> tuple[float, float]:
        super().start(labels, config)
        return labels["label_deviation"] or 1, labels["label_mean"]

    @classmethod
    def check_records(cls, records: Records, config: Config) -> None:
        """A code for "unknown", such as 9999999, would outweigh all other rows together."""
        splits = [split for split in records.report["splits"].values() if "magnitudes" in split]
        counts = sum((Counter(split["magnitudes"]) for split in splits), Counter())
        powers, total = sorted(map(int, counts)), counts.total()
        for usual, huge in () if config.data.label_range else pairwise(powers):
            rows = sum(counts[str(power)] for power in powers if power >= huge)
            if huge - usual >= OUTLIER_BITS and rows <= max(total / 200, 1) < total - rows:
                extreme = max(
                    (s[key] for s in splits for key in ("label_min", "label_max")), key=abs
                )
                raise UserError(
                    f"{config.data.label!r} is as far out as {extreme:,.10g} in {rows:,} of the "
                    f"rows, and within ±{2 ** (usual + 0.5):,.3g} in all others. Those would ruin "
                    "the model. Write `data.label_range: [LOW, HIGH]`: a row outside it is left out"
                )

    @staticmethod
    def link(logits: tf.Tensor, label_range: tuple[float, float]) -> tf.Tensor:
        return tf.clip_by_value(logits, *label_range)

    @staticmethod
    def row_losses(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (outputs - labels) ** 2

    @staticmethod
    def from_mean_loss(mean: float) -> float:
        return float(np.sqrt(mean))

    def dispersion(self, mean_loss: float) -> float:
        return max(2 * mean_loss, 1e-3)

    def loss(self, rows: Any, targets: dict[str, tf.Tensor]) -> tf.Tensor:
        errors = (self.score(rows) - targets["label"]) / self.model.head.calibration[0]
        return tf.reduce_sum(targets["weight"] * tf.square(errors)) / 2
