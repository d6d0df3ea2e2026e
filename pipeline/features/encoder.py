"""Raw value to (id, value), in TensorFlow ops. Each field's kind does its own part."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import tensorflow as tf

from pipeline.features.schema import Field


def encode(
    fields: Sequence[Field], raw: Mapping[str, tf.Tensor], shape: tf.Tensor | None = None
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """One vector per field -> ids and values, `(batch, slots)`. No values means all are 1.

    With `shape`, each field is instead a matrix of that shape, read row by row.
    """
    parts = []
    for _, neighbours in groupby(fields, lambda field: field.family):
        family = list(neighbours)
        kind, cells = family[0].settings, _stack([raw[field.name] for field in family], shape)
        parts.append(kind.look_up(family, kind.prepare(cells)))
    offsets = [field.offset for field in fields for _ in range(field.slots)]
    ids = tf.transpose(tf.concat([tf.cast(ids, tf.int32) for ids, _ in parts], 0)) + offsets
    if all(values is None for _, values in parts):
        return ids, None
    filled = [tf.ones_like(ids, tf.float32) if values is None else values for ids, values in parts]
    return ids, tf.transpose(tf.concat(filled, 0))


def _stack(inputs: list[tf.Tensor], shape: tf.Tensor | None) -> tf.Tensor:
    """`(fields, batch)`. A server does not check the shapes that it feeds, so the graph does."""
    rank = 1 if shape is None else 2
    cells = tf.raw_ops.EnsureShape(input=tf.stack(inputs), shape=[len(inputs), *[None] * rank])
    if shape is None:
        return cells
    message = "item fields must be shaped [B, N] and context fields [B]"
    check = tf.raw_ops.Assert(condition=tf.reduce_all(tf.shape(cells)[1:] == shape), data=[message])
    with tf.control_dependencies([check]):
        return tf.reshape(cells, [len(inputs), -1])
