"""The catalogue: each item of the training rows, with the fields of its last row."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from pipeline.features.catalogue import Catalogue
from pipeline.features.fingerprints import MISSING
from pipeline.features.schema import Schema
from pipeline.preprocess import shards
from pipeline.preprocess.encoding import encode_table
from pipeline.preprocess.job import Job


def shard_items(
    shard: shards.Shard, job: Job, cutoffs: shards.Cutoffs | None
) -> list[pa.Table | None]:
    fields = [name for name, field in job.fields.items() if field.side == "item"]
    tables = []
    for split, table in shards.by_split(shard, job, cutoffs):
        if split == "train" or (job.learn_all and shard.source == "train"):
            table = table.select(["_row", "_item", "_item/text", *fields])
            table = table.filter(table["_item"].to_numpy() != MISSING)
            tables.append(
                table.append_column("_count", [np.full(len(table), int(split == "train"))])
            )
    return [merge_items(tables)]


def merge_items(tables: Iterable[pa.Table | None]) -> pa.Table | None:
    """One row per item, sorted by its fingerprint."""
    known = [table for table in tables if table is not None]
    if not known:
        return None
    table = pa.concat_tables(known).sort_by([("_item", "ascending"), ("_row", "descending")])
    _, firsts = np.unique(table["_item"].to_numpy(), return_index=True)
    counts = np.add.reduceat(table["_count"].to_numpy(), firsts)
    return table.take(firsts).drop_columns("_count").append_column("_count", [counts])


def save_catalogue(table: pa.Table, job: Job, schema: Schema) -> None:
    keys, counts = table["_item"].to_numpy(), np.maximum(table["_count"].to_numpy(), 1)
    rows = encode_table(table, schema.side("item"))
    Catalogue(table["_item/text"].to_pylist(), keys, counts, rows).save(job.staging)
