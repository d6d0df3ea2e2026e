"""Side tables, prepared once and sorted by key. Every worker maps the file, and searches it.

`tables/NAME.arrow` has `_key`, `_key/text` and the table's fields. Its last row is all missing.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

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
from pipeline.reading.dictionaries import coded, distinct_of, plain
from pipeline.runtime import files, listing
from pipeline.runtime.threads import prefetch_map

LAST_KEY = 2**63 - 1


def prepare(
    name: str, data: DataConfig, fields: Mapping[str, FieldKind], folder: str
) -> dict[str, Any]:
    """Write the table into `folder`, and return its part of the data report."""
    settings, reading = data.tables[name], data.for_table(name)
    fields = {field: kind for field, kind in fields.items() if kind.table == name}
    columns = [Column("_key", settings.key, "text"), *columns_of(fields)]

    def prepared(block: Block) -> pa.Table:
        text = plain(block.table["_key"].combine_chunks())
        arrays = {name: plain(each) for name, each in prepare_fields(block.table, fields).items()}
        return pa.table({"_key": fingerprint(as_tensor(text)).numpy(), "_key/text": text} | arrays)

    def parse(numbered: tuple[int, tuple[str, Any]]) -> tuple[pa.Table, rejects.RowCounts]:
        number, (path, read) = numbered
        block, listed = read(), f"{folder}/rejected/{name}-{number:05}.jsonl"
        table = prepared(block)
        block.reject(table["_key"].to_numpy() == MISSING, lambda _: f"{settings.key} is missing")
        return table.filter(block.good), rejects.count_rows(block, path, reading, listed)

    chunks = (
        c for path in listing.expand(settings.path) for c in split_file(path, reading, columns)
    )
    readers = ((c.path, read) for c in chunks for read in block_readers(c, reading, columns))
    parsed = list(prefetch_map(parse, enumerate(readers)))
    rejects.check(accounts := [account for _, account in parsed], f"data.tables.{name}", reading)
    if not sum(len(table) for table, _ in parsed):
        raise UserError(f"data.tables.{name} has no rows")
    table = pa.concat_tables(table for table, _ in parsed).sort_by("_key")
    if len(repeats := np.flatnonzero(np.diff(table["_key"].to_numpy()) == 0)):
        raise UserError(
            f"data.tables.{name} has several rows with the {settings.key} "
            f"{table['_key/text'][int(repeats[0])].as_py()!r}, and {len(repeats):,} such rows too "
            "many in all. A key must have one row"
        )
    empty = Block(pa.table({column.source: [""] for column in columns}), np.zeros(1, int))
    last = prepared(cells.typed(empty, columns, reading)).set_column(0, "_key", [[LAST_KEY]])
    with (
        files.writing(f"{folder}/tables/{name}.arrow") as stream,
        pa.ipc.new_file(stream, table.schema) as writer,
    ):
        writer.write_table(pa.concat_tables([table, last]).combine_chunks())
    return {"rows": len(table), "rejected": sum(account.rejected for account in accounts)}


@lru_cache(maxsize=8)
def read(folder: str, name: str) -> pa.RecordBatch:
    return pa.ipc.open_file(files.mapped(f"{folder}/tables/{name}.arrow")).get_batch(0)


def find(table: pa.RecordBatch, keys: np.ndarray) -> np.ndarray:
    """Each fingerprint's row, which is the last if it has none."""
    known, order = table["_key"].to_numpy(), np.argsort(keys)
    rows = np.empty(len(keys), int)
    rows[order] = np.searchsorted(known, keys[order])  # in order, the search stays in the cache
    return np.where(known[rows] == keys, rows, len(known) - 1)


def join(rows: pa.Table, name: str, table: pa.RecordBatch) -> tuple[pa.Table, int]:
    """Prepared rows with the table's fields for `_key/NAME`, and how many found no row there."""
    keys, indices = distinct_of(rows[f"_key/{name}"])
    found, rows = find(table, keys.to_numpy()), rows.drop_columns(f"_key/{name}")
    for field in table.schema.names[2:]:
        values, picks = distinct_of(table[field].take(found))
        narrow = picks.astype(np.min_scalar_type(len(values)))
        rows = rows.append_column(field, coded(values, narrow[indices]))
    return rows, int(np.count_nonzero((found == len(table) - 1)[indices]))
