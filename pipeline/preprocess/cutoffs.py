"""The times at which the validation rows and the test rows start. Equal times stay together."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from pipeline.errors import UserError
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.randomness import SPLITTING, splitmix64


@dataclass(frozen=True)
class Cutoffs:
    times: np.ndarray  # (2,), or (2, users)
    users: np.ndarray | None = None  # sorted fingerprints

    def splits(self, times: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        if self.users is None or groups is None:
            return np.searchsorted(self.times, times, side="right")
        return np.asarray((times >= self.times[:, np.searchsorted(self.users, groups)]).sum(axis=0))


def find(samples: list[list[tuple[np.ndarray, np.ndarray]]], job: PreprocessJob) -> Cutoffs | None:
    """From times and their groups. None stands for rows at random: a day's log, which an update
    learns, often has only its date for a time."""
    times, groups = map(np.concatenate, zip(*chain.from_iterable(samples), strict=True))
    return (
        _by_user(times, groups, job)
        if job.targets.positives_only
        else _overall(np.sort(times), job)
    )


def _overall(times: np.ndarray, job: PreprocessJob) -> Cutoffs | None:
    cutoffs, end = [], np.inf
    for share in reversed(job.shares):
        earlier = times[times < end]
        if share and len(earlier):
            end = earlier[max(len(earlier) - max(round(share * len(times)), 1), 0)]
        cutoffs.append(float(end))
    if job.learn_all and np.mean(times < end) < (1 - sum(job.shares)) / 2:
        return None
    if times[0] >= end:
        raise UserError("data.time has too few distinct values to split by. Set data.split.by: row")
    return Cutoffs(np.array(cutoffs[::-1]))


def _by_user(times: np.ndarray, groups: np.ndarray, job: PreprocessJob) -> Cutoffs | None:
    """Each user's latest rows are held out, and never the earliest."""
    order = np.lexsort((times, groups))
    users, starts, counts = np.unique(groups[order], return_index=True, return_counts=True)
    times, chance = (
        np.append(times[order], np.inf),
        splitmix64(users, SPLITTING, job.data.split.seed) / 2.0**63,
    )
    held = (np.outer([sum(job.shares), job.shares[1]], counts) + chance).astype(int)
    cutoffs = times[np.where(held > 0, starts + np.maximum(counts - held, 0), -1)]
    cutoffs[cutoffs <= times[starts]] = np.inf
    cutoffs[0] = cutoffs.min(axis=0)
    return Cutoffs(cutoffs, users) if np.isfinite(cutoffs).any() else None
