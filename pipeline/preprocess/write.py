"""Assigns rows to record files, keeping each group's rows together where that is needed."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from pipeline.features import records
from pipeline.features.records import SPLITS
from pipeline.features.schema import Schema
from pipeline.preprocess import shards, spill
from pipeline.preprocess.encoding import encode_rows
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.randomness import SHUFFLING, splitmix64
from pipeline.preprocess.record_file import RecordFile, WrittenFile

GROUP_ROWS = 1024  # a longer group is stored as several lists, which bounds a block's size
PARTITION_ROWS = 1 << 19  # target rows per partition, which is sorted in memory
ENCODE_CELLS = 1 << 22  # cells encoded per step, which bounds memory for wide schemas

PartitionKey = tuple[str, int]


def write_shard(
    shard: shards.Shard, job: PreprocessJob, schema: Schema, cutoffs: shards.Cutoffs | None
) -> list[WrittenFile]:
    """Write one record file for each split that has rows in the shard."""
    step = ENCODE_CELLS // schema.width
    opened: dict[int, RecordFile] = {}
    with ExitStack() as stack:
        for span in shards.load(shard):
            for start in range(0, len(span), step):
                table = span.slice(start, step)
                rows, splits = encode_rows(table, schema), shards.assign(table, shard, job, cutoffs)
                for split in np.flatnonzero(np.bincount(splits[splits >= 0])).tolist():
                    if split not in opened:
                        opened[split] = RecordFile(SPLITS[split], shard.number, job, schema, stack)
                    opened[split].add(rows, np.flatnonzero(splits == split))
        return [file.finish() for file in opened.values()]


def scatter_groups(
    shard: shards.Shard, job: PreprocessJob, cutoffs: shards.Cutoffs | None
) -> list[tuple[PartitionKey, int]]:
    """Spill the shard's rows again, each group to the partition that will hold all of it.

    A group's rows past `GROUP_ROWS` in this shard go to a partition of the shard's own, so no
    partition grows with one huge group.
    """
    count = -(-shard.total // PARTITION_ROWS)
    spilled = []
    for split, table in shards.by_split(shard, job, cutoffs):
        table, indices = _by_group(table)
        partitions = table["_group"].to_numpy() % count
        partitions[indices >= GROUP_ROWS] = count + shard.number
        for partition in np.unique(partitions).tolist():
            spilled.append(((split, partition), shard.number))
            spill.write(_path(*spilled[-1], job), table.filter(partitions == partition))
    return spilled


def gather_groups(
    scattered: list[list[tuple[PartitionKey, int]]],
) -> Iterable[tuple[PartitionKey, list[int]]]:
    """Return each partition with the shards that have rows for it."""
    gathered = defaultdict(list)
    for key, shard in chain.from_iterable(scattered):
        gathered[key].append(shard)
    return gathered.items()


def _path(key: PartitionKey, shard: int, job: PreprocessJob) -> str:
    return f"{job.scratch}/{key[0]}-{key[1]}/{shard}.arrow"


def write_partition(
    gathered: tuple[PartitionKey, list[int]], job: PreprocessJob, schema: Schema
) -> list[WrittenFile]:
    """Write a partition's record file. Blocks end only between lists."""
    key, shard_numbers = gathered
    split, partition = key
    table, indices = _by_group(spill.read_all([_path(key, n, job) for n in shard_numbers]))
    list_starts = np.flatnonzero(indices % GROUP_ROWS == 0)
    size = records.block_rows(schema)
    _, first_lists = np.unique(list_starts // size, return_index=True)
    bounds = np.append(list_starts[first_lists], len(table))
    step = max(ENCODE_CELLS // (schema.width * size), 1)
    with ExitStack() as stack:
        file = RecordFile(split, partition, job, schema, stack)
        for first in range(0, len(bounds) - 1, step):
            edges = bounds[first : first + step + 1]
            rows = encode_rows(table.slice(edges[0], edges[-1] - edges[0]), schema)
            for start, stop in pairwise(edges - edges[0]):
                file.write(records.take(rows, slice(start, stop)))
        return [file.finish()]


def _by_group(table: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Sort by group and shuffle within groups. Also returns each row's index in its group."""
    groups = table["_group"].to_numpy()
    order = np.lexsort((splitmix64(table["_row"].to_numpy(), SHUFFLING), groups))
    return table.take(order), np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
