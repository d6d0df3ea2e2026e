"""`sample.arrow`: a uniform sample of the log's rows, as they are before joins and encoding.

The checks of an update use it to try another side table, and to look at each file and day.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.features.records import Records, Rows
from pipeline.features.schema import Schema
from pipeline.preprocess import shards, side_tables, spill
from pipeline.preprocess.encoding import encode_rows, with_crosses
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.randomness import SAMPLING, splitmix64
from pipeline.reading.dictionaries import plain_table
from pipeline.runtime import files

FILE_NAME = "sample.arrow"
MAX_ROWS = 100_000  # a day in a month of logs then has 3,000, which shows a 2% rate gone to zero
MAX_CELLS = 1 << 22  # caps rows times width, so wide logs get a smaller sample


def is_needed(job: PreprocessJob) -> bool:
    has_days = job.learn_all and job.data.time
    return bool(job.data.tables or has_days or sum(f.split == "train" for f in job.inputs) > 1)


def sample_shard(
    shard: shards.Shard, job: PreprocessJob, schema: Schema
) -> tuple[pa.Table | None, None]:
    """Sample a shard's rows. Under a split by group, whole groups are sampled, for ranking."""
    share, tables = min(MAX_ROWS, MAX_CELLS / schema.width) / shard.total, []
    by = "_group" if job.data.group and job.data.split_by == "group" else "_row"
    joined = [name for name, kind in job.fields.items() if kind.table or kind.parts]
    for table in shards.load(shard) if shard.source == "train" else ():
        chosen = splitmix64(table[by].to_numpy(), SAMPLING) < share * 2.0**63
        texts = [name for name in table.column_names if name.endswith("/text")]
        tables.append(plain_table(table.drop_columns(joined + texts).filter(chosen)))
    return merge(tables), None


def merge(tables: Iterable[pa.Table | None]) -> pa.Table | None:
    known = [table for table in tables if table is not None]
    return pa.concat_tables(known) if known else None


def save(table: pa.Table | None, job: PreprocessJob) -> None:
    if table is not None:
        spill.write(f"{job.staging}/{FILE_NAME}", table.sort_by("_row"))


@dataclass(frozen=True)
class LogSample:
    """The stored sample: the log's prepared fields, `_file`, and `_key/NAME` per side table."""

    table: pa.Table

    @classmethod
    def of(cls, records: Records) -> "LogSample | None":
        path = f"{records.folder}/{FILE_NAME}"
        return cls(table) if files.exists(path) and len(table := spill.read(path)) else None

    def joined(self, folder: str) -> pa.Table:
        """Return the rows with the fields of the side tables that are prepared in `folder`."""
        table = self.table
        for name in (name[5:] for name in table.column_names if name.startswith("_key/")):
            table = side_tables.join(table, name, side_tables.read(folder, name))
        return table

    def has_row_in(self, folder: str, name: str) -> np.ndarray:
        """Return whether that side table has each row's join key."""
        keys = self.table[f"_key/{name}"].to_numpy()
        return side_tables.contains(side_tables.read(folder, name), keys)


def encode(table: pa.Table, schema: Schema) -> Rows:
    """Encode joined rows, giving each a weight."""
    rows = encode_rows(with_crosses(table, schema.settings, schema.crossed_boundaries), schema)
    return {"weight": np.ones(len(table), np.float32)} | rows
