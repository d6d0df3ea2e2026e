"""The one answer to "is model A worse than model B?": a paired test on the same held-out rows."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr, stdtrit

from pipeline.tasks.metrics import Estimate, Metric, Predictions

LINEAR_STEP = 1e-4  # finite-difference step from the reference's scores to the candidate's


class Comparison:
    """A paired comparison of a candidate model with a reference model, on one metric.

    Attributes:
        candidate, reference: their values of the metric, or NaN where it is undefined.
        gain: by how much the candidate is better.
    """

    def __init__(self, metric: Metric, candidate: Predictions, reference: Predictions) -> None:
        if candidate.keys is not None and reference.keys is not None:
            _, ours, theirs = np.intersect1d(candidate.keys, reference.keys, return_indices=True)
            candidate, reference = candidate.take(ours), reference.take(theirs)
        self.metric, self._rows = metric, (candidate, reference)
        self._ours, self._theirs = (
            metric.estimate(rows) if len(rows.labels) else None for rows in self._rows
        )
        self.candidate = self._ours.value if self._ours else np.nan
        self.reference = self._theirs.value if self._theirs else np.nan
        self.gain = metric.gain(self.candidate, self.reference)

    def margin_of_error(self, sigmas: float) -> float:
        """Return the margin of error of `gain` at `sigmas` standard errors, with a t correction."""
        return self._margin(self._ours, sigmas)

    def is_worse(self, sigmas: float, tolerance: float = 0.0) -> bool:
        """Whether the candidate is behind by more than both the noise and `tolerance`."""
        if not (self._ours and self._theirs) or self.gain >= -tolerance:
            return False
        margin = self.margin_of_error(sigmas)
        if not self.metric.higher_is_better:
            margin = min(margin, self._label_margin(sigmas))
        return not self.gain >= -margin  # a loss of NaN is worse too

    def describe(self, rows: str, reference: str) -> str:
        """Both values in a sentence, given what to call the rows and the reference."""
        return (
            f"{self.metric.name} on {rows} is {self.candidate:.4f}, and {reference} has "
            f"{self.reference:.4f}"
        )

    def _label_margin(self, sigmas: float) -> float:
        """Return the margin of error with the loss linearized at the reference, as in a score test.

        A few extreme predictions inflate the loss's standard error as much as the loss, so the
        plain test would never find them significant. Linearizing drops their quadratic term from
        the standard error, and leaves the part that comes from noise in the labels.
        """
        candidate, reference = self._rows
        nearby = reference.outputs + LINEAR_STEP * (candidate.outputs - reference.outputs)
        estimate = self.metric.estimate(replace(reference, outputs=nearby))
        return self._margin(estimate, sigmas) / LINEAR_STEP

    def _margin(self, ours: Estimate | None, sigmas: float) -> float:
        if not (sigmas and ours and self._theirs):
            return 0.0
        gaps, groups = ours.influence() - self._theirs.influence(), self._rows[0].groups
        if len(gaps) < 2:
            return np.inf
        error = np.linalg.norm(gaps)
        if groups is not None and len(groups) == len(gaps):
            # Cluster-robust standard error: one user's or query's rows are correlated.
            by_group = np.bincount(np.unique(groups, return_inverse=True)[1], gaps)
            error = max(error, np.linalg.norm(by_group))
        return float(error * stdtrit(len(gaps) - 1, ndtr(sigmas)))  # Student's t, for few rows
