"""Mergeable summaries of a field's training cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
from numpy.polynomial.polynomial import polyadd

SKETCH_SIZE = 8192  # estimates a distinct count to about 1 / sqrt(8192), or 1%
UNIT_MAGNITUDE = 64  # the bin of 2**0 in a log2 histogram that spans 2**-64 to 2**64


@dataclass(frozen=True)
class FieldProfile:
    """A field's row counts, and its `limit` smallest keys with the count of each.

    For fingerprints this is a K-minimum-values sketch: a uniform sample of the distinct values.
    """

    keys: np.ndarray
    counts: np.ndarray
    limit: int | None
    rows: int
    missing: int
    lengths: np.ndarray  # for lists: a histogram of their lengths
    magnitudes: np.ndarray  # for lists: a log2 histogram of weights; for vectors: moment sums

    @classmethod
    def of(
        cls,
        keys: np.ndarray,
        counts: np.ndarray,
        absent: np.ndarray,
        limit: int | None = SKETCH_SIZE,
    ) -> Self:
        kept = ~absent & (counts > 0)
        rows, missing = int(counts.sum()), int(counts[absent].sum())
        keys, counts = tally(keys[kept], counts[kept], limit)
        return cls(keys, counts, limit, rows, missing, np.zeros(1), np.zeros(1))

    def sketched(self) -> Self:
        """Return a copy with only the `SKETCH_SIZE` smallest keys."""
        keys, counts = (part[:SKETCH_SIZE].copy() for part in (self.keys, self.counts))
        return replace(self, keys=keys, counts=counts, limit=SKETCH_SIZE)

    @property
    def complete(self) -> bool:
        return self.limit is None or len(self.keys) < self.limit

    @property
    def distinct(self) -> int:
        """The number of distinct values, which is an estimate unless the profile is `complete`."""
        if self.complete:
            return len(self.keys)
        return round((len(self.keys) - 1) * 2.0**63 / self.keys[-1])


def magnitudes(numbers: np.ndarray, counts: np.ndarray | None = None) -> np.ndarray:
    """Return a log2 histogram of the nonzero absolute values, with 1 at `UNIT_MAGNITUDE`."""
    kept = numbers != 0
    powers = np.log2(np.abs(numbers[kept])).round() + UNIT_MAGNITUDE
    bins = powers.clip(0, 2 * UNIT_MAGNITUDE).astype(int)
    return np.bincount(bins, None if counts is None else counts[kept], 2 * UNIT_MAGNITUDE + 1)


def tally(keys: np.ndarray, counts: np.ndarray, limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the `limit` smallest distinct keys, each with the sum of its counts."""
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
