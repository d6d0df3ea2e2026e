"""What the training rows look like, in summaries that merge."""

from collections.abc import Iterable
from dataclasses import dataclass

import numba
import numpy as np
import pyarrow as pa

from pipeline.config import FieldConfig
from pipeline.features.encoder import MISSING
from pipeline.preprocess import shards, spill
from pipeline.preprocess.job import Job
from pipeline.reading.coded import distinct_of

SKETCH_SIZE = 8192


@dataclass(frozen=True)
class FieldProfile:
    """`keys` are the smallest fingerprints, a uniform sample of the distinct values.

    With `min_count` they are all kept. For a numeric field they are a sample of its cells.
    """

    keys: np.ndarray
    counts: np.ndarray
    limit: int | None
    rows: int
    missing: int
    lengths: np.ndarray  # how many rows have each number of values

    @property
    def complete(self) -> bool:
        return self.limit is None or len(self.keys) < self.limit

    @property
    def distinct(self) -> int:
        if self.complete:
            return len(self.keys)
        return round((len(self.keys) - 1) * 2.0**63 / self.keys[-1])


Profile = dict[str, FieldProfile]


def profile_shard(shard: shards.Shard, job: Job, cutoffs: shards.Cutoffs | None) -> list[Profile]:
    if shard.source != "train":
        return []
    profiles = []
    for table in shards.load(shard):
        training = shards.assign(table, shard, job, cutoffs) == 0
        sample = np.flatnonzero(training & shards.sampled(table, shard, job))
        profiles.append(
            {
                name: _profile(table[name], field, training, sample)
                for name, field in job.fields.items()
            }
        )
    return [merge_profiles(profiles)]


def _profile(
    cells: pa.ChunkedArray, field: FieldConfig, training: np.ndarray, sample: np.ndarray
) -> FieldProfile:
    values, indices = spill.distinct_of(cells)
    counts = _count(indices, training, len(values))
    rows, lengths = int(counts.sum()), np.zeros(1, np.int64)
    if field.type == "numeric":
        numbers = values.to_numpy()
        missing, drawn = int(counts[np.isnan(numbers)].sum()), numbers[indices[sample]]
        keys, counts = np.unique(drawn[~np.isnan(drawn)], return_counts=True)
        return FieldProfile(keys, counts, None, rows, missing, lengths)
    if field.type == "multi":
        keys, lengths, counts = _list_values(values, counts)
    else:
        keys = values.to_numpy()
    missing, present = counts[keys == MISSING].sum() + lengths[0], (keys != MISSING) & (counts > 0)
    limit = None if field.min_count else SKETCH_SIZE
    keys, counts = _tally(keys[present], counts[present], limit)
    return FieldProfile(keys, counts, limit, rows, int(missing), lengths)


def _list_values(lists: pa.Array, counts: np.ndarray) -> tuple[np.ndarray, ...]:
    """The values, how many rows have each number of them, and how many rows have each."""
    bag = spill.bag_of(lists)
    keys, numbers = distinct_of(pa.array(bag.fingerprints))
    pairs = np.sort(bag.rows << 32 | numbers)
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]  # a value counts once in a list
    sizes, used = np.bincount(pairs >> 32, minlength=len(lists)), counts > 0
    lengths = np.bincount(sizes[used], counts[used], minlength=1).astype(np.int64)
    return keys.to_numpy(), lengths, np.bincount(pairs & 0xFFFFFFFF, counts[pairs >> 32])


@numba.njit(cache=True, nogil=True)
def _count(indices: np.ndarray, counted: np.ndarray, size: int) -> np.ndarray:
    counts = np.zeros(size, np.int64)
    for row in range(len(indices)):
        counts[indices[row]] += counted[row]
    return counts


def _tally(
    keys: np.ndarray, counts: np.ndarray, limit: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The smallest `limit` distinct keys, each with the sum of its counts."""
    keys, places = np.unique(keys, return_inverse=True)
    # A copy, so that the whole array can be freed.
    return keys[:limit].copy(), np.bincount(places, counts)[:limit].astype(np.int64)


def merge_profiles(profiles: Iterable[Profile]) -> Profile:
    known = [profile for profile in profiles if profile]
    return {name: _merge([profile[name] for profile in known]) for name in (known or [{}])[0]}


def _merge(parts: list[FieldProfile]) -> FieldProfile:
    limit, keys = parts[0].limit, np.concatenate([part.keys for part in parts])
    keys, counts = _tally(keys, np.concatenate([part.counts for part in parts]), limit)
    lengths = np.zeros(max(len(part.lengths) for part in parts), np.int64)
    for part in parts:
        lengths[: len(part.lengths)] += part.lengths
    rows, missing = sum(part.rows for part in parts), sum(part.missing for part in parts)
    return FieldProfile(keys, counts, limit, rows, missing, lengths)
