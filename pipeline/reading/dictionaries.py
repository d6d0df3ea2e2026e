"""Helpers for dictionary-encoded Arrow columns.

Logs repeat their values, so parsing, hashing and vocabulary lookup run only on distinct values.
"""

from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Cells: TypeAlias = pa.Array | pa.ChunkedArray


def distinct_of(cells: Cells) -> tuple[pa.Array, np.ndarray]:
    """Return a dictionary of values and each cell's index into it.

    The dictionary is never longer than `cells`, but it may contain unused or duplicate values.
    """
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if pa.types.is_nested(cells.type):  # these cannot be hashed, and rarely repeat
        return cells, np.arange(len(cells))
    if not pa.types.is_dictionary(cells.type):
        cells = pc.dictionary_encode(cells, null_encoding="encode")
    values = cells.dictionary
    if values.type in (pa.large_string(), pa.string_view()):
        values = values.cast(pa.string())
    if len(values) <= len(cells) and not cells.indices.null_count:
        return values, cells.indices.to_numpy()
    used, indices = distinct_of(cells.indices)
    return values.take(used), indices


def dictionary_array(values: pa.Array | np.ndarray, indices: np.ndarray) -> pa.DictionaryArray:
    """Build a dictionary-encoded array without checking the indices."""
    return pa.DictionaryArray.from_arrays(indices, values, safe=False)


def plain(cells: Cells) -> Cells:
    """Decode a dictionary-encoded array. Other arrays are returned unchanged."""
    if not pa.types.is_dictionary(cells.type):
        return cells
    values, indices = distinct_of(cells)
    return values.take(indices)


def plain_table(table: pa.Table) -> pa.Table:
    return pa.table([plain(column) for column in table.columns], table.column_names)
