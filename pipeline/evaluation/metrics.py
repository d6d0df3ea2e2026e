"""Exact metrics. One that is undefined on the given rows is None."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from pipeline.config import Config
from pipeline.evaluation.ranking import Lists

MAX_GRADE = 31
LOWER_IS_BETTER = ("logloss", "rmse")


class Scored(NamedTuple):
    """A split's rows, as the model saw them.

    `outputs` are logits under the logistic objective, the chosen item's rank in the catalogue
    for implicit data, and otherwise scores.
    """

    outputs: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None


def gain(metric: str, value: float, reference: float) -> float:
    """By how much `value` is better than `reference`."""
    return reference - value if metric in LOWER_IS_BETTER else value - reference


def measure(scored: Scored, config: Config) -> dict[str, float | None]:
    found: dict[str, float | None] = {"rows": len(scored.labels)}
    for name in config.metrics:
        key = config.train.metric_key(name)
        found[key] = metric(key, scored, config)
    if not config.data.implicit:
        logistic = config.train.objective == "logistic"
        scores = expit(scored.outputs) if logistic else scored.outputs
        labels = scored.labels > 0 if logistic else scored.labels
        found["mean_score"] = float(np.average(scores, weights=scored.weights))
        found["mean_label"] = float(np.average(labels, weights=scored.weights))
    return found


def metric(key: str, scored: Scored, config: Config) -> float | None:
    outputs, labels, weights, groups = scored
    name, k, positive = key.partition("@")[0], config.train.k, labels > 0
    if config.data.implicit:
        hits = outputs <= k
        per_row = {"ndcg": hits / np.log2(1 + outputs), "recall": hits, "mrr": 1 / outputs}[name]
        return float(np.average(per_row, weights=weights))
    if name in LOWER_IS_BETTER:
        mean = float(np.average(_row_losses(name, scored), weights=weights))
        return mean**0.5 if name == "rmse" else mean
    if name == "auc":  # the AUC of each group, with all rows in one
        graded = len(np.unique(labels[positive])) > 1
        return None if graded else Lists(outputs, labels, weights, np.zeros(len(labels))).auc()
    assert groups is not None
    lists = Lists(outputs, labels, weights, groups)
    if name == "ndcg":
        return lists.ndcg(k) if labels.max() <= MAX_GRADE else None
    return lists.auc() if name == "gauc" else lists.mrr()


def difference_error(key: str, one: Scored, other: Scored) -> float:
    """The standard error of the gap between two models' losses. 0 for a ranking metric."""
    if key not in LOWER_IS_BETTER:
        return 0.0
    shares = one.weights / one.weights.sum()
    losses = [_row_losses(key, scored) for scored in (one, other)]
    gaps = losses[0] - losses[1]
    error = float(np.linalg.norm(shares * (gaps - shares @ gaps)))
    roots = sum(np.sqrt(shares @ own) for own in losses)
    return error / max(roots, 1e-30) if key == "rmse" else error


def _row_losses(name: str, scored: Scored) -> np.ndarray:
    if name == "rmse":
        return (scored.outputs - scored.labels) ** 2
    return np.logaddexp(0, np.where(scored.labels > 0, -scored.outputs, scored.outputs))


def fit_calibration(scored: Scored) -> tuple[float, float]:
    """Platt scaling: the scale and offset of the logits that give the least log loss."""
    from sklearn.linear_model import LogisticRegression

    positive = scored.labels > 0
    if positive.all() or not positive.any():
        return 1.0, 0.0
    fitted = LogisticRegression(C=100).fit(
        scored.outputs[:, None], positive, scored.weights / scored.weights.mean()
    )
    return float(fitted.coef_[0, 0]), float(fitted.intercept_[0])
