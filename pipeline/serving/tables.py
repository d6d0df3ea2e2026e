"""The embedding tables (linear weights and factors) of an export, pruned and quantized."""

import copy

import numpy as np
import tensorflow as tf

from pipeline.features.keys import FIRST_VOCABULARY_ID, UNKNOWN
from pipeline.features.schema import Schema
from pipeline.model.model import Model
from pipeline.model.table import Table
from pipeline.serving.index import KeyIndex

MIN_NONZERO_SHARE = 0.8  # below this, dropping the zero rows is worth an extra lookup
FLOAT16_MAX = float(np.finfo(np.float16).max)


class QuantizedTable(tf.Module):
    """A table stored as float32, float16, int8 with per-row scales, or bit-packed signs."""

    def __init__(self, table: np.ndarray, encoding: str) -> None:
        super().__init__()
        if encoding == "int8" and table.shape[1] <= 2:  # the row's scale would cancel the saving
            encoding = "float16"
        self.encoding, self.width = encoding, table.shape[1]
        if encoding == "int8":
            scales = (np.abs(table).max(axis=1, keepdims=True) / 127).astype(np.float16)
            self.scales = tf.Variable(scales, trainable=False)
            steps = np.divide(table, scales, out=np.zeros_like(table), where=scales > 0)
            table = steps.round().clip(-127, 127).astype(np.int8)
        elif encoding == "bits":
            self.scale = float(np.abs(table).max())
            table = np.packbits(table > 0, axis=1)
        elif encoding == "float16":
            table = table.clip(-FLOAT16_MAX, FLOAT16_MAX).astype(np.float16)
        self.rows = tf.Variable(table, trainable=False)

    def __call__(self, ids: tf.Tensor) -> tf.Tensor:
        numbers = tf.gather(self.rows, ids)
        if self.encoding == "bits":
            signs = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * 2.0 - 1
            numbers = tf.gather(
                tf.constant(signs * self.scale, tf.float32), tf.cast(numbers, tf.int32)
            )
            padded = tf.reshape(numbers, [-1, ids.shape[1], 8 * self.rows.shape[1]])
            return padded[..., : self.width]
        numbers = tf.cast(numbers, tf.float32)
        if self.encoding == "int8":
            numbers *= tf.cast(tf.gather(self.scales, ids), tf.float32)
        return numbers


class ServedTables(tf.Module):
    """The embedding rows in use, renumbered with the ids of the export's own `schema`.

    Keys that were never trained are dropped. All-zero rows are dropped too if there are many, as
    with a sparse optimizer or unused hash buckets.
    """

    def __init__(self, model: Model, precision: str) -> None:
        super().__init__()
        table, architecture = model.table, model.architecture
        kept, keys = np.ones(len(table), bool), {}
        for field in model.schema.fields:
            if field.key_set:
                learned = table.live[field.span][FIRST_VOCABULARY_ID:]
                kept[field.span][FIRST_VOCABULARY_ID:] = learned
                keys[field.name] = field.key_set.keys[learned]
        self.index = KeyIndex("keys", keys) if keys else None
        self.sources = np.flatnonzero(kept)  # the model's id for each exported id
        self.schema = Schema.of(
            [
                field.model_copy(
                    update={
                        "table_rows": int(kept[field.span].sum()),
                        "index": field.key_set and self.index,
                    }
                )
                for field in model.schema.fields
            ]
        )
        weights, factors = model.values_of(self.sources)
        used = weights.any(axis=1) | factors.any(axis=1)
        self.used = None
        if architecture.sparse or used.mean() < MIN_NONZERO_SHARE:
            self.used = KeyIndex("used", {"ids": np.flatnonzero(used)})
            padding = [(FIRST_VOCABULARY_ID, 0), (0, 0)]
            weights, factors = (np.pad(part[used], padding) for part in (weights, factors))
        self.indexes = [each for each in (self.index, self.used) if each]
        self.keys = [each.keys for each in self.indexes]  # an index cannot track its own variable
        self.weights = QuantizedTable(weights, precision)
        self.factors = QuantizedTable(factors, architecture.factor_encoding or precision)

    def __call__(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Look up the weights and factors of ids of shape `(batch, slots)`."""
        if self.used:
            ids = self.used(["ids"], tf.cast(ids, tf.int64))
        factors = self.factors(ids)
        if self.used and self.factors.encoding == "bits":  # signs cannot encode a zero row
            factors *= tf.cast(ids != UNKNOWN, tf.float32)[..., None]
        return self.weights(ids), factors

    def from_model_ids(self, ids: np.ndarray, model: Model) -> tf.Tensor:
        """Map the model's ids to the export's. An untrained id maps to its field's OOV id."""
        stored = np.where(model.table.live[ids], ids, model.schema.unknown_ids(ids))
        return tf.constant(np.searchsorted(self.sources, stored), tf.int32)

    @property
    def bytes(self) -> int:
        return sum(each.shape.num_elements() * each.dtype.size for each in self.variables)


def as_served(model: Model, precision: str) -> Model:
    """Return the model with its embeddings quantized as in an export of this precision."""
    if precision == "float32":
        return model
    encodings = precision, model.architecture.factor_encoding
    quantized = copy.copy(model)
    quantized.table = Table(len(model.table), model.head.linear_width, model.head.factor_width)
    for ids in model.table.live_ids_in_pieces("factors"):
        weights, factors = (
            QuantizedTable(part, encoding or precision)(tf.range(len(ids))[:, None]).numpy()[:, 0]
            for part, encoding in zip(model.table.values_of(ids), encodings, strict=True)
        )
        quantized.table.assign(ids, weights, factors)
    return quantized
