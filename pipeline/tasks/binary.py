"""Binary classification: clicks and conversions."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit, logit

from pipeline.features.records import Targets
from pipeline.runtime.libraries import tf
from pipeline.tasks.base import LabelledFiles, LabelStatistics, Task
from pipeline.tasks.metrics import LOG_LOSS, Metric, Predictions

if TYPE_CHECKING:
    from pipeline.config import Config
    from pipeline.model.model import Model

MIN_CLASS_ROWS = 10  # the usual rule of thumb for estimating a single rate
MAX_LOGIT = 30  # stands for a probability that float32 has rounded to 0 or 1


class Binary(Task):
    """A label above 0 is positive, and a score is its probability."""

    targets = Targets(binary=True)

    @staticmethod
    def link(logits: tf.Tensor, label_range: tuple[float, float]) -> tf.Tensor:
        return tf.sigmoid(logits)

    @classmethod
    def start(cls, labels: LabelStatistics, config: Config) -> tuple[float, float]:
        super().start(labels, config)
        odds = labels["positive_share"] / (1 - labels["positive_share"])
        return 1, np.log(odds * config.data.keep_negatives)

    def constant_output(self, labels: LabelStatistics) -> float:
        return self.start(labels, self.config)[1]

    def available_metrics(self) -> dict[str, Metric]:
        """Errors of numbers are left out, since the outputs are logits."""
        known = super().available_metrics()
        return {"logloss": LOG_LOSS} | {n: known[n] for n in known.keys() - {"rmse", "mae", "r2"}}

    def scores_and_labels(self, predictions: Predictions) -> np.ndarray:
        return np.stack([expit(predictions.outputs), predictions.labels > 0])

    def outputs(self, model: Model, logits: np.ndarray) -> np.ndarray:
        return logits

    def residual_variance(self, scores: np.ndarray) -> np.ndarray:
        return scores * (1 - scores)

    def lack_of_evidence(self, predictions: Predictions) -> str | None:
        counts = np.bincount(predictions.labels > 0, minlength=2)
        if counts.min() >= MIN_CLASS_ROWS:
            return None
        rare = ("negatives", "positives")[counts.argmin()]
        return f"the {counts.sum():,} held-out rows have only {counts.min()} {rare}"

    def predict_files(self, files: LabelledFiles) -> Predictions:
        served = files.scores()
        return replace(served, outputs=logit(served.outputs).clip(-MAX_LOGIT, MAX_LOGIT))

    def calibration(self, rows: Predictions) -> tuple[float, float]:
        """Platt scaling."""
        from sklearn.linear_model import LogisticRegression

        positive = rows.labels > 0
        if positive.all() or not positive.any():
            return 1.0, 0.0
        weights = rows.weights / rows.weights.mean()
        fitted = LogisticRegression(C=100).fit(rows.outputs[:, None], positive, weights)
        return float(fitted.coef_[0, 0]), float(fitted.intercept_[0])
