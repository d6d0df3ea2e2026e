"""Applies `prepare` and `look_up` to Arrow tables, once per distinct value of a column."""

from collections.abc import Hashable, Mapping

import numpy as np
import pyarrow as pa

from pipeline.features.cross import Boundaries, Cross
from pipeline.features.kind import FieldKind
from pipeline.features.records import DTYPES, Rows
from pipeline.features.schema import Field, Schema
from pipeline.features.vector import standardized
from pipeline.preprocess import spill
from pipeline.reading.dictionaries import dictionary_array, distinct_of, plain
from pipeline.reading.vectors import as_matrix


def prepare_fields(table: pa.Table, fields: Mapping[str, FieldKind]) -> dict[str, pa.Array]:
    """Run `prepare` on each field, and return dictionary-encoded columns.

    The fields of a family share one call, because each call blocks the other threads.
    """
    families: dict[Hashable, list[str]] = {}
    for name, kind in fields.items():
        families.setdefault(kind.family or name, []).append(name)
    prepared = {}
    for family in families.values():
        cells, indices = zip(*(distinct_of(table[name]) for name in family), strict=True)
        all_cells = pa.concat_arrays(cells) if len(cells) > 1 else cells[0]
        rest = fields[family[0]].prepare_distinct(all_cells)
        for name, count, picks in zip(family, map(len, cells), indices, strict=True):
            values, rest = rest[:count], rest[count:]
            if fields[name].derived:  # deduplicate again: many timestamps share one hour
                values, merged = distinct_of(values)
                picks = merged[picks]
            prepared[name] = dictionary_array(values, picks.astype(np.min_scalar_type(len(values))))
    return prepared


def with_crosses(
    table: pa.Table, fields: Mapping[str, FieldKind], boundaries: Boundaries
) -> pa.Table:
    """Append a column for each feature cross to a table of prepared rows."""
    for name, kind in fields.items():
        if isinstance(kind, Cross):
            parts = {part: plain(table[part]).to_numpy()[None] for part in kind.of}
            keys = pa.array(kind.combine(parts, boundaries).numpy()[0])
            table = table.append_column(name, keys.dictionary_encode())
    return table


def encode_rows(table: pa.Table, schema: Schema) -> Rows:
    """Encode prepared rows into the arrays that records store: features and targets."""
    names = [name for name in DTYPES if f"_{name}" in table.column_names]
    targets = {name: table[f"_{name}"].to_numpy() for name in names}
    return encode_table(table, schema.fields) | targets


def encode_table(table: pa.Table, fields: list[Field]) -> Rows:
    """Look up each field's distinct values, and expand the results to all rows."""
    shape = (sum(field.slots for field in fields), len(table))
    ids = np.empty(shape, np.int32)
    values = None  # allocated only if some field has values other than 1
    vectors = []
    slot = 0
    for field in fields:
        distinct, indices = spill.distinct_of(table[field.name])
        field_ids, field_values = field.settings.look_up_distinct(field, distinct)
        slots = slice(slot, slot + field.slots)
        slot += field.slots
        (np.asarray(field_ids, np.int32) + field.offset).take(indices, 1, ids[slots], "clip")
        if field_values is not None:
            values = np.ones(shape, np.float32) if values is None else values
            np.asarray(field_values).take(indices, 1, values[slots], "clip")
        if field.length:
            vectors.append(standardized(field, as_matrix(distinct)).numpy()[indices])
    rows: Rows = {"ids": ids.T.copy()}
    if values is not None:
        rows["values"] = values.T.copy()
    if vectors:
        rows["vectors"] = np.hstack(vectors)
    return rows
