"""Temporary Arrow files that carry rows from one step to the next."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from pipeline.reading import dictionaries
from pipeline.runtime import files

BATCH_ROWS = 1 << 17  # the unit of reading, so that a slice does not load the whole file


def write(path: str, table: pa.Table) -> None:
    with files.writing(path) as stream, pa.ipc.new_file(stream, table.schema) as writer:
        writer.write_table(table.combine_chunks(), max_chunksize=BATCH_ROWS)


def read(path: str, start: int = 0, stop: int | None = None) -> pa.Table:
    """Return rows `start` to `stop`, reading only the batches that hold them."""
    with pa.memory_map(path) if files.is_local(path) else files.open_file(path) as source:
        reader = pa.ipc.open_file(source)
        first = start // BATCH_ROWS
        end = reader.num_record_batches if stop is None else -(-stop // BATCH_ROWS)
        table = pa.Table.from_batches(map(reader.get_batch, range(first, end)), reader.schema)
    return table.slice(start - first * BATCH_ROWS, None if stop is None else stop - start)


def read_all(paths: Sequence[str]) -> pa.Table:
    return pa.concat_tables(map(read, paths))


def distinct_of(column: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Return a spilled column's values and each row's index, dictionary-encoded or not."""
    if pa.types.is_dictionary(column.type):
        return dictionaries.distinct_of(column)
    return column.combine_chunks(), np.arange(len(column))
