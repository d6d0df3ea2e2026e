"""The one answer to "is model A worse than model B?": a paired test on the same held-out rows."""

import numpy as np
from scipy.special import ndtr, stdtrit

from pipeline.tasks.metrics import Metric, Predictions


class Comparison:
    """A candidate beside a reference. Their values are NaN where the metric is undefined."""

    def __init__(self, metric: Metric, candidate: Predictions, reference: Predictions) -> None:
        if candidate.keys is not None and reference.keys is not None:
            _, ours, theirs = np.intersect1d(candidate.keys, reference.keys, return_indices=True)
            candidate, reference = candidate.take(ours), reference.take(theirs)
        self.metric, self._groups = metric, candidate.groups
        estimates = [len(each.labels) and metric.estimate(each) for each in (candidate, reference)]
        self._estimates = [estimate for estimate in estimates if estimate]
        self.is_defined = len(self._estimates) == 2
        self.candidate, self.reference = (each.value if each else np.nan for each in estimates)
        self.gain = metric.gain(self.candidate, self.reference)

    def noise(self, sigmas: float) -> float:
        """The gap that sampling explains: that many standard errors, by Student's t."""
        if not (sigmas and self.is_defined):
            return 0.0
        ours, theirs = (estimate.influence() for estimate in self._estimates)
        gaps = ours - theirs
        error = np.linalg.norm(gaps)
        if self._groups is not None and len(self._groups) == len(gaps):
            # One user's or query's rows err together.
            by_group = np.bincount(np.unique(self._groups, return_inverse=True)[1], gaps)
            error = max(error, np.linalg.norm(by_group))
        return float(error * stdtrit(len(gaps) - 1, ndtr(sigmas))) if len(gaps) > 1 else np.inf

    def is_worse(self, sigmas: float, tolerance: float = 0.0) -> bool:
        """Whether the candidate is behind by more than both the noise and `tolerance`."""
        if not self.is_defined or self.gain >= -tolerance:
            return False
        return not self.gain >= -self.noise(sigmas)  # a loss of NaN is worse too

    def describe(self, rows: str, reference: str) -> str:
        return (
            f"{self.metric.name} on {rows} is {self.candidate:.4f}, and {reference} has "
            f"{self.reference:.4f}"
        )
