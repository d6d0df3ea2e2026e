"""Prepares and joins side tables. Each is sorted by join key, and memory-mapped by workers.

`tables/NAME.arrow` has the columns `_key` and `_key/text`, then the side table's fields. Its last
row has only missing values, and is used for keys that match no other.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.config import DataConfig
from pipeline.errors import UserError
from pipeline.features.fingerprints import MISSING, as_tensor, fingerprint
from pipeline.features.kind import FieldKind
from pipeline.features.schema import columns_of
from pipeline.preprocess import rejects
from pipeline.preprocess.encoding import prepare_fields
from pipeline.reading import Block, Column, block_readers, cells, split_file
from pipeline.reading.dictionaries import dictionary_array, distinct_of, plain
from pipeline.runtime import files, listing
from pipeline.runtime.threads import prefetch_map

SENTINEL_KEY = 2**63 - 1  # sorts after every fingerprint


class PreparedTables(NamedTuple):
    """All of a config's side tables."""

    digest: str | None  # of the files that they were read from
    folder: str


def path_of(folder: str, name: str) -> str:
    return f"{folder}/tables/{name}.arrow"


def prepare(
    name: str, data: DataConfig, fields: Mapping[str, FieldKind], folder: str
) -> dict[str, Any]:
    """Write a side table into `folder`, and return its part of the data report."""
    settings, reading = data.tables[name], data.for_table(name)
    fields = {field: kind for field, kind in fields.items() if kind.table == name}
    columns = [Column("_key", settings.key, "text"), *columns_of(fields)]

    def prepared(block: Block) -> pa.Table:
        text = plain(block.table["_key"].combine_chunks())
        arrays = {name: plain(each) for name, each in prepare_fields(block.table, fields).items()}
        return pa.table({"_key": fingerprint(as_tensor(text)).numpy(), "_key/text": text} | arrays)

    def parse(numbered: tuple[int, tuple[str, Any]]) -> tuple[pa.Table, rejects.RowCounts]:
        number, (path, read) = numbered
        block = read()
        listed = f"{folder}/rejected/{name}-{number:05}.jsonl"
        table = prepared(block)
        block.reject(table["_key"].to_numpy() == MISSING, lambda _: f"{settings.key} is missing")
        return table.filter(block.good), rejects.count_rows(block, path, reading, listed)

    chunks = (
        c for path in listing.expand(settings.path) for c in split_file(path, reading, columns)
    )
    readers = ((c.path, read) for c in chunks for read in block_readers(c, reading, columns))
    parsed = list(prefetch_map(parse, enumerate(readers)))
    row_counts = [counts for _, counts in parsed]
    rejects.check(row_counts, f"data.tables.{name}", reading)
    if not sum(len(table) for table, _ in parsed):
        raise UserError(f"data.tables.{name} has no rows")
    table = pa.concat_tables(table for table, _ in parsed).sort_by("_key")
    repeats = np.flatnonzero(np.diff(table["_key"].to_numpy()) == 0)
    if len(repeats):
        raise UserError(
            f"data.tables.{name} has several rows with the {settings.key} "
            f"{table['_key/text'][int(repeats[0])].as_py()!r} ({len(repeats):,} duplicate rows in "
            "all). Keep one row for each key"
        )
    empty = Block(pa.table({column.source: [""] for column in columns}), np.zeros(1, int))
    last = prepared(cells.typed(empty, columns, reading)).set_column(0, "_key", [[SENTINEL_KEY]])
    with (
        files.writing(path_of(folder, name)) as stream,
        pa.ipc.new_file(stream, table.schema) as writer,
    ):
        writer.write_table(pa.concat_tables([table, last]).combine_chunks())
    return {"rows": len(table), "rejected": sum(counts.rejected for counts in row_counts)}


@lru_cache(maxsize=8)
def read(folder: str, name: str) -> pa.RecordBatch:
    return pa.ipc.open_file(files.read_mapped(path_of(folder, name))).get_batch(0)


def contains(table: pa.RecordBatch, keys: np.ndarray) -> np.ndarray:
    """Return whether a prepared table has each key. Its last row stands for the missing ones."""
    return find(table, keys) < len(table) - 1


def find(table: pa.RecordBatch, keys: np.ndarray) -> np.ndarray:
    """Return each fingerprint's row in the side table, or the last row if there is no match."""
    known, order = table["_key"].to_numpy(), np.argsort(keys)
    rows = np.empty(len(keys), int)
    rows[order] = np.searchsorted(known, keys[order])  # sorted queries are cache-friendly
    return np.where(known[rows] == keys, rows, len(known) - 1)


def join(rows: pa.Table, name: str, table: pa.RecordBatch) -> pa.Table:
    """Add the side table's fields, for the join keys in `_key/NAME`."""
    keys, indices = distinct_of(rows[f"_key/{name}"])
    found = find(table, keys.to_numpy())
    for field in table.schema.names[2:]:
        values, picks = distinct_of(table[field].take(found))
        narrow = picks.astype(np.min_scalar_type(len(values)))
        rows = rows.append_column(field, dictionary_array(values, narrow[indices]))
    return rows
