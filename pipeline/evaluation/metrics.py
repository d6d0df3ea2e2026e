"""Exact metrics. One that is undefined on the given rows is None."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from pipeline.config import Config
from pipeline.config.limits import MAX_GRADE
from pipeline.evaluation.ranking import Lists
from pipeline.training.objectives.base import LIST_METRICS

HIGHER_IS_BETTER = ("auc", "gauc", "ndcg", "mrr", "recall")


class Scored(NamedTuple):
    """A split's rows, as the model saw them.

    `outputs` are logits under a binary objective, and otherwise scores. For implicit data they
    are each query's `LIST_METRICS`.
    """

    outputs: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    coverage: float | None = None  # the share of the catalogue that is in some query's list
    rows: int | None = None  # that those queries have


def lower_is_better(key: str) -> bool:
    return key.partition("@")[0] not in HIGHER_IS_BETTER


def gain(key: str, value: float, reference: float) -> float:
    """By how much `value` is better than `reference`."""
    return reference - value if lower_is_better(key) else value - reference


def measure(scored: Scored, config: Config) -> dict[str, float | None]:
    keys = map(config.train.metric_key, config.metrics)
    results = {"rows": len(scored.labels)} | {key: metric(key, scored, config) for key in keys}
    if config.data.implicit:
        results = {
            "users": results.pop("rows"),
            **results,
            "rows": scored.rows,
            "coverage": scored.coverage,
        }
    else:
        means = np.average(scores_and_labels(scored, config), axis=1, weights=scored.weights)
        results["mean_score"], results["mean_label"] = means.tolist()
    return results


def scores_and_labels(scored: Scored, config: Config) -> np.ndarray:
    """On one scale, as the two rows of a matrix."""
    binary = config.objective.binary
    return np.stack([expit(scored.outputs), scored.labels > 0] if binary else scored[:2])


def metric(key: str, scored: Scored, config: Config) -> float | None:
    outputs, labels, weights, groups = scored[:4]
    name, k, positive = key.partition("@")[0], config.train.k, labels > 0
    if config.data.implicit:
        return float(
            np.average(
                outputs[:, LIST_METRICS.index(key if key in LIST_METRICS else name)],
                weights=weights,
            )
        )
    if lower_is_better(name):
        losses = config.objective.row_losses(outputs, labels)
        return float(config.objective.from_mean_loss(np.average(losses, weights=weights)))
    if name == "auc":  # the AUC of each group, with all rows in one
        graded = len(np.unique(labels[positive])) > 1
        return None if graded else Lists(outputs, labels, weights, np.zeros(len(labels))).auc()
    assert groups is not None
    lists = Lists(outputs, labels, weights, groups)
    if name == "ndcg":
        return lists.ndcg(k) if labels.max() <= MAX_GRADE else None
    return lists.auc() if name == "gauc" else lists.mrr()


def difference_error(key: str, one: Scored, other: Scored, config: Config) -> float:
    """The standard error of the gap between two models' losses. 0 for a ranking metric."""
    if not lower_is_better(key):
        return 0.0
    objective, weights = config.objective, one.weights / one.weights.sum()
    first, second = (objective.row_losses(*scored[:2]) for scored in (one, other))
    error = np.linalg.norm(weights * (first - second - weights @ (first - second)))
    mean = weights @ second
    return float(objective.from_mean_loss(mean + error) - objective.from_mean_loss(mean))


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
