"""Finds the rows of a new log that an earlier one already had, by their identities.

Rows with the same `data.key` are the same event. Without a key, an identity is a hash of a row's
content, and a log with few distinct rows repeats those by chance. Equal rows then count as the same
events only where chance cannot explain them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import chdtr

from pipeline.preprocess.randomness import ROW_HASHING, splitmix64
from pipeline.preprocess.row_hashes import HASH_MULTIPLIER

RUN_ROWS = 32  # new rows never repeat so many varied rows in order; a power of two, for doubling
SIGMAS = 3
CHANCE_MARGIN = 2  # a log's traffic changes, so rows may recur more often than its own counts say
MAX_COPY_DISTANCE = 0.25  # a chi-square per distinct row; that of independent files is 1
COPY_P_VALUE = 1e-9  # thousands of pairs of files are tested each night
COMPARED_IDENTITIES = 2000  # of two files, which is ample for that p-value
# Corrections change few labels, or change them in one direction, so the odds ratio between the old
# and the new labels is huge. That of labels drawn again for the same features is under 10.
MIN_ODDS_RATIO = 20

Pairs = tuple[np.ndarray, np.ndarray]  # positions in the new rows, and in the earlier ones


@dataclass(frozen=True)
class Identities:
    """Rows in the order of their log."""

    hashes: np.ndarray
    labels: np.ndarray
    files: np.ndarray  # each row's input file
    has_key: np.ndarray

    @cached_property
    def distinct(self) -> pd.Index:
        return pd.Index(pd.unique(self.hashes))

    @cached_property
    def runs(self) -> pd.Series:
        """The first position of each run of `RUN_ROWS` varied rows, indexed by the run's hash."""
        hashes = self.hashes
        for width in 2 ** np.arange(int(np.log2(RUN_ROWS))):
            hashes = splitmix64(hashes[:-width] * HASH_MULTIPLIER + hashes[width:], ROW_HASHING)
        # A sorted log has the same runs of equal rows every day.
        changes = np.cumsum(np.diff(self.hashes, prepend=0) != 0)
        starts = np.flatnonzero(changes[RUN_ROWS - 1 :] - changes[: len(hashes)] >= RUN_ROWS // 2)
        runs = pd.Series(starts, hashes[starts])
        return runs[~runs.index.duplicated()]

    @cached_property
    def by_file(self) -> dict[int, tuple[int, pd.Series]]:
        """Each file's number of rows, and the counts of its smallest hashes with their labels."""
        # Without the labels, a log that has each user equally often every day would be a copy.
        found, labelled = {}, self.hashes + self.labels.astype(np.float32).view(np.int32)
        for file, rows in pd.Series(labelled).groupby(self.files):
            hashes, counts = np.unique(rows, return_counts=True)
            found[file] = len(rows), pd.Series(counts, hashes).iloc[:COMPARED_IDENTITIES]
        return found


def match(new: Identities, old: Identities, is_open: np.ndarray, has_time: bool) -> Pairs:
    """Pair the new rows that `is_open` marks with the earlier rows that are the same events."""
    old_open, new_open = new.distinct.get_indexer(old.hashes) >= 0, is_open.copy()
    found = [(np.zeros(0, int), np.zeros(0, int))]

    def add(pairs: Pairs) -> None:
        is_new = new_open[pairs[0]] & old_open[pairs[1]]
        found.append((pairs[0][is_new], pairs[1][is_new]))
        new_open[found[-1][0]] = old_open[found[-1][1]] = False

    if old_open.any():
        add(_by_hash(new, old, new_open & new.has_key, old_open))
        new_open &= ~new.has_key
    if old_open.any() and new_open.any():
        add(_in_same_order(new, old))
        if (has_time or np.ptp(old.labels)) and _exceeds_chance(new, old, new_open, old_open):
            add(_by_hash(new, old, new_open, old_open))
        for copy, original in _reordered_copies(new, old):
            in_files = new_open & (new.files == copy), old_open & (old.files == original)
            add(_by_hash(new, old, *in_files))
    ours, theirs = map(np.concatenate, zip(*found, strict=True))
    # With no time, a log may list the same users every day, with that day's labels.
    if not (has_time or are_corrections(old.labels, theirs, new.labels[ours])):
        return ours[new.has_key[ours]], theirs[new.has_key[ours]]
    return ours, theirs


def are_corrections(labels: np.ndarray, positions: np.ndarray, new_labels: np.ndarray) -> bool:
    """Return whether new labels at those positions look like corrections, and not like others."""
    if not len(positions):
        return True
    before = labels[positions.min() : positions.max() + 1]
    after = before.copy()
    after[positions - positions.min()] = new_labels
    middle = np.median(before)
    was, now = (
        each > middle if middle < before.max() else each >= middle for each in (before, after)
    )
    low, gained, lost, high = np.bincount(2 * was + now, minlength=4).astype(float)
    keeps_both_classes = np.ptp(now.astype(int)) >= np.ptp(was.astype(int))
    return bool(keeps_both_classes and low * high >= MIN_ODDS_RATIO * gained * lost)


def _by_hash(new: Identities, old: Identities, ours: np.ndarray, theirs: np.ndarray) -> Pairs:
    """Pair the rows of two masks one to one, first those whose labels agree too."""
    sides = [
        pd.DataFrame({"hash": rows.hashes[mask], "label": rows.labels[mask]}, np.flatnonzero(mask))
        for rows, mask in ((new, ours), (old, theirs))
    ]
    found = []
    for keys in (["hash", "label"], ["hash"]):
        left, right = (s.assign(nth=s.groupby(keys).cumcount()).reset_index() for s in sides)
        found.append(left.merge(right, on=[*keys, "nth"])[["index_x", "index_y"]].to_numpy(int))
        sides = [side.drop(paired) for side, paired in zip(sides, found[-1].T, strict=True)]
    pairs = np.concatenate(found)
    return pairs[:, 0], pairs[:, 1]


def _in_same_order(new: Identities, old: Identities) -> Pairs:
    """Pair the rows of every run that both logs have."""
    found = new.runs.index.get_indexer(old.runs.index)
    ours, theirs = new.runs.to_numpy()[found[found >= 0]], old.runs.to_numpy()[found >= 0]
    partners = np.full(len(new.hashes), -1)
    for step in range(RUN_ROWS):
        partners[ours + step] = theirs + step
    partners, positions = np.unique(partners, return_index=True)
    return positions[partners >= 0], partners[partners >= 0]


def _exceeds_chance(new: Identities, old: Identities, ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Return whether too many new rows equal a row that the earlier log had just once.

    By Good-Turing, a fresh row does so with the probability 2 n2 / n, where n2 of the earlier
    log's n rows occur twice.
    """
    hashes, counts = np.unique(old.hashes, return_counts=True)
    unique = np.intersect1d(hashes[counts == 1], old.hashes[theirs])
    expected = 2 * np.count_nonzero(counts == 2) / len(old.hashes) * ours.sum()
    observed = pd.Index(new.hashes[ours]).isin(unique).sum()
    return bool(observed > CHANCE_MARGIN * expected + SIGMAS * expected**0.5)


def _reordered_copies(new: Identities, old: Identities) -> Iterator[tuple[int, int]]:
    """Yield the pairs of files whose rows have counts far closer than Poisson noise allows."""
    for ours, (rows, counts) in new.by_file.items():
        for theirs, (old_rows, old_counts) in old.by_file.items():
            if abs(rows - old_rows) <= MAX_COPY_DISTANCE * rows:
                one, other = (
                    e.iloc[:COMPARED_IDENTITIES] for e in counts.align(old_counts, fill_value=0)
                )
                distance = float(((one - other) ** 2 / (one + other)).sum())
                is_close = distance < MAX_COPY_DISTANCE * len(one)
                if is_close and chdtr(len(one), distance) < COPY_P_VALUE:
                    yield ours, theirs
