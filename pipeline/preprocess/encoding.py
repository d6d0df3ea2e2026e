"""From spilled rows to ids and values: the encoder's second half."""

import numba
import numpy as np
import pyarrow as pa
import tensorflow as tf

from pipeline.features import encoder
from pipeline.features.records import Rows
from pipeline.features.schema import Field, Schema
from pipeline.preprocess import spill

CACHED_VALUES = 1 << 17  # TensorFlow merges repeats several times faster within the cache


def encode_rows(table: pa.Table, schema: Schema) -> Rows:
    """Everything that the records hold of these rows."""
    names = (
        name for name in ("label", "weight", "group", "item") if f"_{name}" in table.schema.names
    )
    return encode_table(table, schema.fields) | {
        name: table[f"_{name}"].to_numpy() for name in names
    }


def encode_table(table: pa.Table, fields: list[Field]) -> Rows:
    """Each field's distinct values are placed, and then spread over the rows."""
    shape, slot = (sum(field.slots for field in fields), len(table)), 0
    ids, values = np.empty(shape, np.int32), None
    for field in fields:
        distinct, indices = spill.distinct_of(table[field.name])
        own_ids, own_values = _place(field, distinct)
        slots, slot = slice(slot, slot + field.slots), slot + field.slots
        _spread(own_ids.astype(np.int32) + field.offset, indices, ids[slots])
        if own_values is not None:
            values = np.ones(shape, np.float32) if values is None else values
            _spread(own_values, indices, values[slots])
    return {"ids": ids.T.copy()} | ({} if values is None else {"values": values.T.copy()})


def _place(field: Field, distinct: pa.Array) -> tuple[np.ndarray, np.ndarray | None]:
    if field.kind != "multi":
        ids, values = encoder.place([field], tf.constant(distinct.to_numpy()[None]))
        return ids.numpy(), values if values is None else values.numpy()
    step, parts = CACHED_VALUES // field.slots, []
    for start in range(0, max(len(distinct), 1), step):
        bag = spill.bag_of(distinct[start : start + step])
        parts.append(encoder.place([field], encoder.Bag(*map(tf.constant, bag))))
    ids, values = (np.concatenate(part, axis=1) for part in zip(*parts, strict=True))
    return ids, values


@numba.njit(cache=True, nogil=True)
def _spread(distinct: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    for slot in range(len(out)):
        for row in range(len(indices)):
            out[slot, row] = distinct[slot, indices[row]]
