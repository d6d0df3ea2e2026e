"""What the training rows look like, in summaries that merge."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config import FieldConfig
from pipeline.features.encoder import MISSING
from pipeline.preprocess import shards
from pipeline.preprocess.job import Job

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
    table = shards.load(shard)
    training = shards.assign(table, shard, job, cutoffs) == 0
    numeric = [name for name, field in job.fields.items() if field.type == "numeric"]
    sample = shards.sample(table.select(["_row", *numeric]).filter(training), shard.total, job)
    return [
        {
            name: _profile(
                table[name].filter(training), field, sample[name] if name in numeric else None
            )
            for name, field in job.fields.items()
        }
    ]


def _profile(
    cells: pa.ChunkedArray, field: FieldConfig, sample: pa.ChunkedArray | None
) -> FieldProfile:
    rows, lengths = len(cells), np.zeros(1, np.int64)
    if sample is not None:
        numbers = sample.to_numpy()
        keys, counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)
        return FieldProfile(
            keys, counts, None, rows, int(np.isnan(cells.to_numpy()).sum()), lengths
        )
    if field.type == "multi":
        lengths = np.bincount(pc.list_value_length(cells).to_numpy(), minlength=1)
        cells = pc.list_flatten(cells)
    keys, counts = np.unique(cells.to_numpy(), return_counts=True)
    missing, present = int(counts[keys == MISSING].sum() + lengths[0]), keys != MISSING
    limit = None if field.min_count else SKETCH_SIZE
    # Copies, so that the whole arrays can be freed.
    keys, counts = keys[present][:limit].copy(), counts[present][:limit].copy()
    return FieldProfile(keys, counts, limit, rows, missing, lengths)


def merge_profiles(profiles: Iterable[Profile]) -> Profile:
    known = [profile for profile in profiles if profile]
    return {name: _merge([profile[name] for profile in known]) for name in (known or [{}])[0]}


def _merge(parts: list[FieldProfile]) -> FieldProfile:
    keys, places = np.unique(np.concatenate([part.keys for part in parts]), return_inverse=True)
    counts = np.bincount(places, np.concatenate([part.counts for part in parts])).astype(np.int64)
    lengths = np.zeros(max(len(part.lengths) for part in parts), np.int64)
    for part in parts:
        lengths[: len(part.lengths)] += part.lengths
    limit = parts[0].limit
    rows, missing = sum(part.rows for part in parts), sum(part.missing for part in parts)
    return FieldProfile(keys[:limit].copy(), counts[:limit].copy(), limit, rows, missing, lengths)
