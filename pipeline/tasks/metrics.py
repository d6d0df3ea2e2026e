"""Predictions, and the metrics that are computed from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray


@dataclass(frozen=True)
class Predictions:
    """A model's outputs on labelled rows, or for retrieval, the results of its queries."""

    outputs: Array  # logits for binary labels, and otherwise scores
    labels: Array
    weights: Array
    groups: Array | None = None
    keys: Array | None = None  # what pairs two models' entries, if not their order
    extras: dict[str, Any] = field(default_factory=dict)  # reported beside the metrics

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Array)}

    def take(self, picks: Array) -> "Predictions":
        picked: dict[str, Any] = {name: part[picks] for name, part in self.arrays.items()}
        return replace(self, **picked)


def joined(parts: Sequence[Predictions]) -> Predictions:
    """Several splits' predictions as one, to be paired by their order."""
    names = parts[0].arrays.keys() - {"keys"}
    arrays: dict[str, Any] = {n: np.concatenate([part.arrays[n] for part in parts]) for n in names}
    return Predictions(**arrays)


class Estimate(NamedTuple):
    """A metric's value, and its influence function: each row's or list's part in its error."""

    value: float
    influence: Callable[[], Array]


@dataclass(frozen=True)
class Metric:
    """A measure of predictions.

    Args:
        name: its key in the results.
        estimate: computes it, or gives None where it is undefined, as AUC is for one class.
        higher_is_better: False for a loss.
    """

    name: str
    estimate: Callable[[Predictions], Estimate | None]
    higher_is_better: bool = True

    def __call__(self, predictions: Predictions) -> float | None:
        estimate = self.estimate(predictions)
        return estimate.value if estimate else None

    def gain(self, value: float, reference: float) -> float:
        """By how much `value` is better than `reference`."""
        return value - reference if self.higher_is_better else reference - value


def weighted_mean(values: Array, weights: Array) -> Estimate:
    mean = float(np.average(values, weights=weights))
    return Estimate(mean, lambda: weights * (values - mean) / weights.sum())


def mean_loss(
    name: str,
    row_losses: Callable[[Array, Array], Array],
    transform: Callable[[float], float] = float,
) -> Metric:
    """The mean of `row_losses(outputs, labels)`, with `transform` applied to it."""

    def estimate(rows: Predictions) -> Estimate:
        mean, influence = weighted_mean(row_losses(rows.outputs, rows.labels), rows.weights)
        step = 1e-6 * abs(mean) or 1e-12
        slope = (transform(mean + step) - transform(mean)) / step
        return Estimate(float(transform(mean)), lambda: slope * influence())

    return Metric(name, estimate, higher_is_better=False)


def _r2(rows: Predictions) -> Estimate | None:
    deviations = rows.labels - np.average(rows.labels, weights=rows.weights)
    if not (variance := np.average(deviations**2, weights=rows.weights)):
        return None
    return weighted_mean(1 - (rows.outputs - rows.labels) ** 2 / variance, rows.weights)


RMSE = mean_loss("rmse", lambda scores, labels: (scores - labels) ** 2, np.sqrt)
MAE = mean_loss("mae", lambda scores, labels: np.abs(scores - labels))
R2 = Metric("r2", _r2)
LOG_LOSS = mean_loss("logloss", lambda logits, y: np.logaddexp(0, np.where(y > 0, -logits, logits)))
