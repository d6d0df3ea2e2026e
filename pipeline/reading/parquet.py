"""Read Parquet files. Nested values are named by paths such as `device.model`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.reading.block import Block, Column, inner_name, locate
from pipeline.runtime import files

# These bound the memory of a batch: by rows, and by list items in its largest column.
BATCH_ROWS, BATCH_VALUES = 1 << 17, 1 << 24


class Leaf(NamedTuple):
    """One column of a flattened table."""

    name: str
    stored: str  # the Parquet column path that holds it
    cells: pa.Array


def leaves(table: pa.Table | pa.RecordBatch, sources: Sequence[str] | None) -> list[Leaf]:
    """Flatten nested columns. A map yields the keys in `sources`, or itself if that is None."""

    def flatten_column(name: str, stored: str, cells: pa.Array) -> Iterator[Leaf]:
        kind = cells.type
        if pa.types.is_struct(kind):
            for field, inner in zip(kind, cells.flatten(), strict=True):
                named = inner_name(name, field.name, kind.num_fields)
                yield from flatten_column(named, f"{stored}.{field.name}", inner)
        elif pa.types.is_map(kind) and sources is None:
            yield Leaf(name, stored, cells)
        elif pa.types.is_map(kind):
            for source in (each for each in sources or () if each.startswith(f"{name}.")):
                key = pa.scalar(source.removeprefix(f"{name}.")).cast(kind.key_type)
                yield Leaf(source, stored, pc.map_lookup(cells, key, "last"))
        elif pa.types.is_nested(kind) and pa.types.is_struct(kind.value_type):
            ends = np.append(0, np.cumsum(pc.list_value_length(cells).fill_null(0)))
            for leaf in flatten_column(name, stored, cells.flatten()):
                yield Leaf(leaf.name, stored, pa.LargeListArray.from_arrays(ends, leaf.cells))
        else:
            yield Leaf(name, stored, cells)

    arrays = (c.combine_chunks() if isinstance(c, pa.ChunkedArray) else c for c in table.columns)
    named = zip(table.schema.names, arrays, strict=True)
    return [leaf for name, cells in named for leaf in flatten_column(name, name, cells)]


def leaves_of(path: str, sources: Sequence[str]) -> list[Leaf]:
    """Return a file's flattened columns, with no rows."""
    return leaves(pq.read_schema(files.open_file(path)).empty_table(), sources)


def blocks(path: str, group: int, line: int, columns: Sequence[Column]) -> Iterator[Block]:
    """Read one row group in blocks. `line` is the number of its first row."""
    sources = [column.source for column in columns]
    with files.open_file(path) as source:
        known = leaves(pq.read_schema(source).empty_table(), sources)
        positions = locate(columns, [leaf.name for leaf in known], path)
        wanted = {name: known[at] for name, at in positions.items()}
        flat = {column.path for column in pq.read_metadata(source).schema}
        texts = {
            leaf.stored for leaf in known if leaf.cells.type in (pa.string(), pa.large_string())
        }
        file = pq.ParquetFile(source, read_dictionary=list(texts & flat))
        stored = sorted({leaf.stored for leaf in wanted.values()})
        for batch in file.iter_batches(
            _batch_rows(file, group), [group], stored, use_threads=False
        ):
            cells = {leaf.name: leaf.cells for leaf in leaves(batch, sources)}
            table = pa.table({name: cells[leaf.name] for name, leaf in wanted.items()})
            yield Block(table, line + np.arange(len(batch)))
            line += len(batch)


def _batch_rows(file: pq.ParquetFile, group: int) -> int:
    """Choose the rows per batch, using fewer if a column holds long lists."""
    metadata = file.metadata.row_group(group)
    values = max(metadata.column(index).num_values for index in range(metadata.num_columns))
    return int(np.clip(BATCH_VALUES * metadata.num_rows // max(values, 1), 1, BATCH_ROWS))
