"""Finds the times at which the validation and test splits start. Ties stay in one split."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from pipeline.errors import UserError
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.randomness import SPLITTING, splitmix64


@dataclass(frozen=True)
class Cutoffs:
    """The start times of the validation and test splits, overall or per user."""

    times: np.ndarray  # (2,), or (2, users)
    users: np.ndarray | None = None  # sorted fingerprints

    def splits(self, times: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """Return each row's index in `SPLITS`."""
        if self.users is None or groups is None:
            return np.searchsorted(self.times, times, side="right")
        return np.asarray((times >= self.times[:, np.searchsorted(self.users, groups)]).sum(axis=0))


def find(samples: list[list[tuple[np.ndarray, np.ndarray]]], job: PreprocessJob) -> Cutoffs | None:
    """Compute the cutoffs from samples of (times, groups).

    None means that the rows are split at random. An update needs that fallback, because the only
    time in a daily log is often its date.
    """
    if not any(samples):
        return None
    times, groups = map(np.concatenate, zip(*chain.from_iterable(samples), strict=True))
    if job.targets.positives_only:
        return _by_user(times, groups, job)
    return _overall(np.sort(times), job)


def _overall(times: np.ndarray, job: PreprocessJob) -> Cutoffs | None:
    cutoffs, end = [], np.inf
    for share in reversed(job.shares):
        earlier = times[times < end]
        if share and len(earlier):
            held_out = max(round(share * len(times)), 1)
            end = earlier[max(len(earlier) - held_out, 0)]
        cutoffs.append(float(end))
    # An update splits at random if ties leave under half of the intended training rows.
    if job.learn_all and np.mean(times < end) < (1 - sum(job.shares)) / 2:
        return None
    if times[0] >= end:
        raise UserError("data.time has too few distinct values to split by. Set data.split.by: row")
    return Cutoffs(np.array(cutoffs[::-1]))


def _by_user(times: np.ndarray, groups: np.ndarray, job: PreprocessJob) -> Cutoffs | None:
    """Hold out each user's latest rows, but never the earliest one."""
    order = np.lexsort((times, groups))
    users, starts, counts = np.unique(groups[order], return_index=True, return_counts=True)
    times = np.append(times[order], np.inf)  # index -1 means that nothing is held out
    # Stochastic rounding keeps the shares right on average for users with few rows.
    uniform = splitmix64(users, SPLITTING, job.data.split.seed) / 2.0**63
    held = (np.outer([sum(job.shares), job.shares[1]], counts) + uniform).astype(int)
    cutoffs = times[np.where(held > 0, starts + np.maximum(counts - held, 0), -1)]
    cutoffs[cutoffs <= times[starts]] = np.inf
    cutoffs[0] = cutoffs.min(axis=0)
    return Cutoffs(cutoffs, users) if np.isfinite(cutoffs).any() else None
