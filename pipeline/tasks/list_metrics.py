"""Metrics of ordered lists, for all groups at once."""

import numpy as np
from scipy.special import gammaln

from pipeline.config.limits import MAX_GRADE
from pipeline.tasks.metrics import Estimate, Metric, Predictions, weighted_mean


class Lists:
    """Rows sorted by group, then by falling score.

    Rows with equal scores get the mean result of all their orders. A label above 0 is relevant.
    Groups on which a metric is undefined are left out of it.
    """

    def __init__(self, rows: Predictions, groups: np.ndarray | None) -> None:
        scores, labels, weights = rows.outputs, rows.labels, rows.weights
        groups = np.zeros(len(labels)) if groups is None else groups
        order = np.argsort(-scores)
        order = self.order = order[np.argsort(groups[order], kind="stable")]
        scores, groups = scores[order], groups[order]
        self.labels, self.weights, self.relevant = labels[order], weights[order], labels[order] > 0
        new_group = np.append(True, groups[1:] != groups[:-1])
        new_tie = new_group | np.append(True, scores[1:] != scores[:-1])
        self.group, self.group_starts = np.cumsum(new_group) - 1, np.flatnonzero(new_group)
        self.tie, self.tie_starts = np.cumsum(new_tie) - 1, np.flatnonzero(new_tie)
        self.position = np.arange(len(order)) - self.group_starts[self.group]

    def auc(self) -> Estimate | None:
        """Each group's AUC, averaged by the groups' total weights."""
        positive, negative = self.weights * self.relevant, self.weights * ~self.relevant
        ahead = self._before_tie(positive) + self._in_tie(positive) / 2
        pairs = self._by_group(positive) * self._by_group(negative)
        return _mean(self._by_group(negative * ahead), pairs, self._by_group(self.weights))

    def auc_influence(self, auc: float) -> np.ndarray:
        """DeLong's, for a single list: by the share of the other class that each row beats."""
        positive, negative = self.weights * self.relevant, self.weights * ~self.relevant
        positive, negative = positive / positive.sum(), negative / negative.sum()
        above = (self._before_tie(each) + self._in_tie(each) / 2 for each in (positive, negative))
        influence = np.empty(len(self.order))
        influence[self.order] = negative * (next(above) - auc) + positive * (1 - next(above) - auc)
        return influence

    def ndcg(self, k: int) -> Estimate | None:
        if self.labels.max() > MAX_GRADE:
            return None
        gains = 2.0 ** np.maximum(self.labels, 0) - 1
        discounts = (self.position < k) / np.log2(self.position + 2)
        tied_gains = self._in_tie(gains) / self._in_tie(np.ones(len(gains)))
        ideal = gains[np.lexsort((-gains, self.group))]
        return _mean(
            self._by_group(tied_gains * discounts),
            self._by_group(ideal * discounts),
            self._mean_weights(),
        )

    def mrr(self) -> Estimate | None:
        size, hits = self._in_tie(np.ones(len(self.tie))), self._in_tie(self.relevant)
        later = size - 1 - (np.arange(len(size)) - self.tie_starts[self.tie])
        possible = (self._before_tie(self.relevant) == 0) & (hits > 0) & (later >= hits - 1)
        size, hits, later = size[possible], hits[possible], later[possible]
        first_here = np.zeros(len(possible))
        first_here[possible] = np.exp(_log_choose(later, hits - 1) - _log_choose(size, hits))
        defined = self._by_group(self.relevant) > 0
        return _mean(
            self._by_group(first_here / (self.position + 1)), defined, self._mean_weights()
        )

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.group, values)

    def _mean_weights(self) -> np.ndarray:
        return self._by_group(self.weights) / np.bincount(self.group)

    def _in_tie(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.tie, values)[self.tie]

    def _before_tie(self, values: np.ndarray) -> np.ndarray:
        """For each row, the sum over the rows of its group that score higher."""
        before = np.cumsum(values) - values
        return before[self.tie_starts[self.tie]] - before[self.group_starts[self.group]]


def _pooled_auc(rows: Predictions) -> Estimate | None:
    is_graded = len(np.unique(rows.labels[rows.labels > 0])) > 1
    if is_graded or not (auc := (lists := Lists(rows, None)).auc()):
        return None
    return Estimate(auc.value, lambda: lists.auc_influence(auc.value))


AUC = Metric("auc", _pooled_auc)


def group_metrics(k: int) -> dict[str, Metric]:
    """By the names that a config gives them."""
    return {
        "gauc": Metric("gauc", lambda rows: Lists(rows, rows.groups).auc()),
        "ndcg": Metric(f"ndcg@{k}", lambda rows: Lists(rows, rows.groups).ndcg(k)),
        "mrr": Metric("mrr", lambda rows: Lists(rows, rows.groups).mrr()),
    }


def _mean(amounts: np.ndarray, totals: np.ndarray, weights: np.ndarray) -> Estimate | None:
    defined = (totals > 0) & (weights > 0)
    if not defined.any():
        return None
    return weighted_mean(amounts / np.where(defined, totals, 1), weights * defined)


def _log_choose(count: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return gammaln(count + 1) - gammaln(chosen + 1) - gammaln(count - chosen + 1)
