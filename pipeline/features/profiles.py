"""What a field's training cells look like, in a summary that merges."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
from numpy.polynomial.polynomial import polyadd

SKETCH_SIZE = 8192
UNIT_MAGNITUDE = 64


@dataclass(frozen=True)
class FieldProfile:
    """`keys` are the `limit` smallest, each with its count. Of fingerprints, that is a uniform
    sample of the distinct values."""

    keys: np.ndarray
    counts: np.ndarray
    limit: int | None
    rows: int
    missing: int
    lengths: np.ndarray  # of lists: how many rows have each number of values
    magnitudes: np.ndarray  # of their weights; for vectors, the sums that give their moments

    @classmethod
    def of(
        cls,
        keys: np.ndarray,
        counts: np.ndarray,
        absent: np.ndarray,
        limit: int | None = SKETCH_SIZE,
    ) -> Self:
        kept, totals = ~absent & (counts > 0), (int(counts.sum()), int(counts[absent].sum()))
        return cls(
            *tally(keys[kept], counts[kept], limit), limit, *totals, np.zeros(1), np.zeros(1)
        )

    def sketched(self) -> Self:
        keys, counts = (part[:SKETCH_SIZE].copy() for part in (self.keys, self.counts))
        return replace(self, keys=keys, counts=counts, limit=SKETCH_SIZE)

    @property
    def complete(self) -> bool:
        return self.limit is None or len(self.keys) < self.limit

    @property
    def distinct(self) -> int:
        if self.complete:
            return len(self.keys)
        return round((len(self.keys) - 1) * 2.0**63 / self.keys[-1])


def magnitudes(numbers: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
    """How many numbers are nearest to each power of two, zeros aside. 1 is at `UNIT_MAGNITUDE`."""
    powers = np.log2(np.abs(numbers[kept := numbers != 0])).round() + UNIT_MAGNITUDE
    bins = powers.clip(0, 2 * UNIT_MAGNITUDE).astype(int)
    return np.bincount(bins, None if counts is None else counts[kept], 2 * UNIT_MAGNITUDE + 1)


def tally(keys: np.ndarray, counts: np.ndarray, limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The smallest `limit` distinct keys, each with the sum of its counts."""
    keys, indices = np.unique(keys, return_inverse=True)
    # A copy, so that the whole array can be freed.
    return keys[:limit].copy(), np.bincount(indices, counts)[:limit].astype(np.int64)


def merge(parts: Sequence[FieldProfile]) -> FieldProfile:
    keys = np.concatenate([part.keys for part in parts])
    keys, counts = tally(keys, np.concatenate([part.counts for part in parts]), parts[0].limit)
    rows, missing = sum(part.rows for part in parts), sum(part.missing for part in parts)
    lengths = reduce(polyadd, (part.lengths for part in parts))  # adds arrays of unequal lengths
    weights = np.sum([part.magnitudes for part in parts], axis=0)
    return FieldProfile(keys, counts, parts[0].limit, rows, missing, lengths, weights)
