"""Encoding spilled rows and writing them as records."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from pipeline.features import encoder, records
from pipeline.features.records import SPLITS, Rows
from pipeline.features.schema import Field, Schema
from pipeline.preprocess import shards, spill
from pipeline.preprocess.job import Job

GROUP_ROWS = 1024  # a longer group is stored as several lists
PARTITION_ROWS = 1 << 19
CELLS_AT_ONCE = 1 << 20

PartitionKey = tuple[str, int]


@dataclass(frozen=True)
class Written:
    """One record file, and the sums that describe its labels."""

    split: str
    name: str
    index: list[list[int]]
    checksum: int
    weight: float
    label_sum: float
    label_squares: float
    positive_weight: float
    label_range: tuple[float, float]
    binary: bool


def split_shard(
    shard: shards.Shard, job: Job, cutoffs: shards.Cutoffs | None
) -> Iterator[tuple[str, pa.Table]]:
    table = shards.load(shard)
    splits = shards.assign(table, shard, job, cutoffs)
    for number, split in enumerate(SPLITS):
        if (own := splits == number).any():
            yield split, table.filter(own)


def write_shard(
    shard: shards.Shard, job: Job, schema: Schema, cutoffs: shards.Cutoffs | None
) -> Iterator[Written]:
    for split, table in split_shard(shard, job, cutoffs):
        starts = np.arange(0, len(table), records.block_rows(schema))
        yield _write(table, starts, split, shard.number, job, schema)


def scatter_groups(
    shard: shards.Shard, job: Job, cutoffs: shards.Cutoffs | None
) -> Iterator[tuple[PartitionKey, str]]:
    """Spill the shard's rows again, each group to the partition that will hold all of it.

    A group's rows past `GROUP_ROWS` in this shard go to a partition of the shard's own, so no
    partition grows with one huge group.
    """
    count = -(-shard.total // PARTITION_ROWS)
    for split, table in split_shard(shard, job, cutoffs):
        table, places = _by_group(table)
        partitions = table["_group"].to_numpy() % count
        partitions[places >= GROUP_ROWS] = count + shard.number
        for partition in np.unique(partitions).tolist():
            path = f"{job.scratch}/{split}-{partition}/{shard.number}.arrow"
            spill.write(path, table.filter(partitions == partition))
            yield (split, partition), path


def write_partition(found: tuple[PartitionKey, Iterable[str]], job: Job, schema: Schema) -> Written:
    (split, partition), paths = found
    table, places = _by_group(spill.read_all(sorted(set(paths))))
    list_starts = np.flatnonzero(places % GROUP_ROWS == 0)
    _, first_lists = np.unique(list_starts // records.block_rows(schema), return_index=True)
    return _write(table, list_starts[first_lists], split, partition, job, schema)


def _by_group(table: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """The table with each group's rows together, in random order, and each row's place there."""
    groups = table["_group"].to_numpy()
    order = np.lexsort((shards.scramble(table["_row"].to_numpy(), shards.MIXING), groups))
    return table.take(order), np.arange(len(order)) - np.searchsorted(groups[order], groups[order])


def _write(
    table: pa.Table, starts: np.ndarray, split: str, number: int, job: Job, schema: Schema
) -> Written:
    name = f"{split}-{number:05}.tfrecord"
    blocks = _encoded_blocks(table, [*starts.tolist(), len(table)], schema)
    index, checksum = records.write(f"{job.staging}/{name}", blocks, schema, job.data.layout)
    labels = table["_label"].to_numpy().astype(float)
    weights = table["_weight"].to_numpy().astype(float) if job.data.weight else np.ones(len(table))
    sums = [float((weights * term).sum()) for term in (1, labels, labels**2, labels > 0)]
    extremes, binary = (labels.min(), labels.max()), bool(np.isin(labels, (-1, 0, 1)).all())
    return Written(
        split, name, index, checksum, sums[0], sums[1], sums[2], sums[3], extremes, binary
    )


def _encoded_blocks(table: pa.Table, bounds: list[int], schema: Schema) -> Iterator[Rows]:
    step = max(CELLS_AT_ONCE // (len(schema.slot_fields) * records.block_rows(schema)), 1)
    for first in range(0, len(bounds) - 1, step):
        own = np.array(bounds[first : first + step + 1])
        part = table.slice(own[0], own[-1] - own[0])
        rows = encode_table(part, schema.fields)
        for name in ("label", "weight", "group", "item"):
            if f"_{name}" in part.column_names:
                rows[name] = part[f"_{name}"].to_numpy()
        for start, stop in pairwise(own - own[0]):
            yield records.take(rows, slice(start, stop))


def encode_table(table: pa.Table, fields: list[Field]) -> Rows:
    """Run the encoder's second half on spilled rows."""
    prepared: list[tf.Tensor | encoder.Bag] = []
    for run in encoder.runs(fields):
        name = run[0].name
        if run[0].kind == "multi":
            lists = table[name], table[f"{name}/weights"]
            parts = pc.list_value_length(lists[0]), *map(pc.list_flatten, lists)
            prepared.append(encoder.Bag(*(tf.constant(part.to_numpy()) for part in parts)))
        else:
            prepared.append(tf.constant(np.stack([table[field.name].to_numpy() for field in run])))
    ids, values = encoder.place(fields, prepared)
    return {"ids": ids.numpy()} | ({} if values is None else {"values": values.numpy()})
