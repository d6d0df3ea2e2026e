"""From spilled rows to ids and values: the encoder's second half."""

import numpy as np
import pyarrow as pa

from pipeline.features.records import DTYPES, Rows
from pipeline.features.schema import Field, Schema
from pipeline.preprocess import spill


def encode_rows(table: pa.Table, schema: Schema) -> Rows:
    """Everything that the records hold of these rows."""
    names = [name for name in DTYPES if f"_{name}" in table.column_names]
    targets = {name: table[f"_{name}"].to_numpy() for name in names}
    return encode_table(table, schema.fields) | targets


def encode_table(table: pa.Table, fields: list[Field]) -> Rows:
    """Each field's distinct values are looked up, and then spread over the rows."""
    shape, slot = (sum(field.slots for field in fields), len(table)), 0
    ids, values = np.empty(shape, np.int32), None
    for field in fields:
        distinct, indices = spill.distinct_of(table[field.name])
        field_ids, field_values = field.settings.look_up_distinct(field, distinct)
        slots, slot = slice(slot, slot + field.slots), slot + field.slots
        (np.asarray(field_ids, np.int32) + field.offset).take(indices, 1, ids[slots], "clip")
        if field_values is not None:
            values = np.ones(shape, np.float32) if values is None else values
            np.asarray(field_values).take(indices, 1, values[slots], "clip")
    return {"ids": ids.T.copy()} | ({} if values is None else {"values": values.T.copy()})
