"""The encoder's two halves on Arrow tables, each applied to a column's distinct values."""

from collections.abc import Hashable, Mapping

import numpy as np
import pyarrow as pa

from pipeline.features.cross import Boundaries, Cross
from pipeline.features.kind import FieldKind
from pipeline.features.records import DTYPES, Rows
from pipeline.features.schema import Field, Schema
from pipeline.features.vector import standardized
from pipeline.preprocess import spill
from pipeline.reading.dictionaries import coded, distinct_of, plain
from pipeline.reading.vectors import as_matrix


def prepare_fields(table: pa.Table, fields: Mapping[str, FieldKind]) -> dict[str, pa.Array]:
    """Coded. A family's cells go in one call, since each call holds up the other threads."""
    families: dict[Hashable, list[str]] = {}
    for name, kind in fields.items():
        families.setdefault(kind.family or name, []).append(name)
    prepared = {}
    for family in families.values():
        cells, indices = zip(*(distinct_of(table[name]) for name in family), strict=True)
        rest = fields[family[0]].prepare_distinct(
            pa.concat_arrays(cells) if cells[1:] else cells[0]
        )
        for name, count, picks in zip(family, map(len, cells), indices, strict=True):
            values, rest = rest[:count], rest[count:]
            if fields[name].derived:  # many times have one hour
                values, merged = distinct_of(values)
                picks = merged[picks]
            prepared[name] = coded(values, picks.astype(np.min_scalar_type(len(values))))
    return prepared


def with_crosses(
    table: pa.Table, fields: Mapping[str, FieldKind], boundaries: Boundaries
) -> pa.Table:
    """For prepared rows."""
    for name, kind in fields.items():
        if isinstance(kind, Cross):
            parts = {part: plain(table[part]).to_numpy()[None] for part in kind.of}
            keys = pa.array(kind.combine(parts, boundaries).numpy()[0])
            table = table.append_column(name, keys.dictionary_encode())
    return table


def encode_rows(table: pa.Table, schema: Schema) -> Rows:
    """Everything that the records hold of these rows."""
    names = [name for name in DTYPES if f"_{name}" in table.column_names]
    targets = {name: table[f"_{name}"].to_numpy() for name in names}
    return encode_table(table, schema.fields) | targets


def encode_table(table: pa.Table, fields: list[Field]) -> Rows:
    """Each field's distinct values are looked up, and then spread over the rows."""
    shape, slot = (sum(field.slots for field in fields), len(table)), 0
    ids, values, vectors = np.empty(shape, np.int32), None, []
    for field in fields:
        distinct, indices = spill.distinct_of(table[field.name])
        field_ids, field_values = field.settings.look_up_distinct(field, distinct)
        slots, slot = slice(slot, slot + field.slots), slot + field.slots
        (np.asarray(field_ids, np.int32) + field.offset).take(indices, 1, ids[slots], "clip")
        if field_values is not None:
            values = np.ones(shape, np.float32) if values is None else values
            np.asarray(field_values).take(indices, 1, values[slots], "clip")
        if field.length:
            vectors.append(standardized(field, as_matrix(distinct)).numpy()[indices])
    rows = {"ids": ids.T.copy()} | ({} if values is None else {"values": values.T.copy()})
    return rows | ({"vectors": np.hstack(vectors)} if vectors else {})
