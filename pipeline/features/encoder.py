"""Encodes a request's raw values as features, in TensorFlow ops, using each field's kind."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import tensorflow as tf

from pipeline.config.inputs import Inputs
from pipeline.features.cross import Cross
from pipeline.features.fingerprints import fingerprint
from pipeline.features.schema import Field, Schema
from pipeline.features.vector import standardized

Tensors = dict[str, tf.Tensor]
# Maps join key fingerprints to a side table's `FIELD/ids`, `/values`, `/vectors` and `/prepared`.
Join = Callable[[tf.Tensor], Tensors]


class Encoder:
    """The encoder in an export. `keys` names the join key column of each of the side `tables`."""

    def __init__(
        self, schema: Schema, keys: Mapping[str, str] = {}, tables: Mapping[str, Join] = {}
    ) -> None:
        self.schema, self.tables, self.inputs = schema, tables, Inputs(schema.settings, keys)
        self.by_name = {field.name: field for field in schema.fields}

    def __call__(
        self, raw: Mapping[str, tf.Tensor], side: str | None = None, shape: tf.Tensor | None = None
    ) -> Tensors:
        """Encode one vector per input as `ids`, plus `values` and `vectors` if there are any.

        `side` selects only the context or the item fields. With `shape`, each item input is a
        matrix of that shape, which is flattened row by row.
        """
        fields = self.schema.side(side) if side else self.schema.fields
        request = _Request(self, raw, shape)
        parts, vectors = [], []
        for _, neighbours in groupby(
            fields, lambda f: f.name if f.settings.table in self.tables else f.family
        ):
            family = list(neighbours)
            field, kind = family[0], family[0].settings
            if kind.table in self.tables:
                row = request.joined(field)
                ids, values = (row.get(f"{field.name}/{name}") for name in ("ids", "values"))
                parts.append(
                    (tf.transpose(ids), values if values is None else tf.transpose(values))
                )
                vectors += [row[f"{field.name}/vectors"]] if field.length else []
            else:
                prepared = request.prepared(family)
                parts.append(kind.look_up(family, prepared))
                vectors += [standardized(field, prepared[0])] if field.length else []
        offsets = [field.offset for field in fields for _ in range(field.slots)]
        local_ids = tf.concat([tf.cast(ids, tf.int32) for ids, _ in parts], 0)
        rows = {"ids": tf.transpose(local_ids) + offsets}
        if any(values is not None for _, values in parts):
            filled = [
                tf.ones_like(i, tf.float32) if values is None else values for i, values in parts
            ]
            rows["values"] = tf.transpose(tf.concat(filled, 0))
        return rows | ({"vectors": tf.concat(vectors, 1)} if vectors else {})


class _Request:
    """One request's inputs, with each side table joined at most once."""

    def __init__(
        self, encoder: Encoder, raw: Mapping[str, tf.Tensor], shape: tf.Tensor | None
    ) -> None:
        self.encoder, self.raw, self.shape = encoder, raw, shape
        self._joined: dict[str, Tensors] = {}

    def joined(self, field: Field) -> Tensors:
        table = str(field.settings.table)
        if table not in self._joined:
            self._joined[table] = self.encoder.tables[table](fingerprint(self.cells([field])))
        return self._joined[table]

    def prepared(self, family: Sequence[Field]) -> Any:
        field, kind = family[0], family[0].settings
        if kind.table in self.encoder.tables:
            return self.joined(field)[f"{field.name}/prepared"][None]
        if not isinstance(kind, Cross):
            return kind.prepare(self.cells(family))
        parts = {}
        for part in map(self.encoder.by_name.__getitem__, kind.of):
            parts[part.name] = self.prepared([part])
            if self.shape is not None and part.settings.side == "context":
                parts[part.name] = tf.repeat(parts[part.name], self.shape[1], 1)
        return kind.combine(parts, field.crossed_boundaries)

    def cells(self, family: Sequence[Field]) -> tf.Tensor:
        """Stack raw inputs as `(fields, batch)`. TF Serving does not check shapes, so this does."""
        inputs = self.encoder.inputs
        names = [inputs.of[field.name] for field in family]
        kind = inputs.kinds[names[0]]
        cells = tf.stack([self.raw[name] for name in names])
        flat = self.shape is None or kind.side == "context"
        batch_shape = [None] if flat else [None, None]
        expected = [len(names), *batch_shape, *kind.input_shape]
        cells = tf.raw_ops.EnsureShape(input=cells, shape=expected)
        if flat:
            return cells
        message = "item fields must be shaped [B, N] and context fields [B]"
        fits = tf.reduce_all(tf.shape(cells)[1:3] == self.shape)
        with tf.control_dependencies([tf.raw_ops.Assert(condition=fits, data=[message])]):
            return tf.reshape(cells, [len(names), -1, *kind.input_shape])
