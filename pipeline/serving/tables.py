"""The two tables as an export stores them."""

import copy

import numpy as np
import tensorflow as tf

from pipeline.config import registry
from pipeline.model.model import Model
from pipeline.model.table import Table

FLOAT16_MAX = float(np.finfo(np.float16).max)


class StoredTable(tf.Module):
    """float32, float16, int8 with a scale for each row, or signs packed eight to a byte."""

    def __init__(self, table: np.ndarray, encoding: str) -> None:
        super().__init__()
        if encoding == "int8" and table.shape[1] <= 2:  # too few numbers to gain from one scale
            encoding = "float16"
        self.encoding, self.width = encoding, table.shape[1]
        if encoding == "int8":
            scales = (np.abs(table).max(axis=1, keepdims=True) / 127).astype(np.float16)
            self.scales = tf.Variable(scales, trainable=False)
            steps = np.divide(table, scales, out=np.zeros_like(table), where=scales > 0)
            table = steps.round().clip(-127, 127).astype(np.int8)
        elif encoding == "bits":
            self.scale, table = float(np.abs(table).max()), np.packbits(table > 0, axis=1)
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
            return tf.reshape(numbers, [-1, ids.shape[1], 8 * self.rows.shape[1]])[
                ..., : self.width
            ]
        numbers = tf.cast(numbers, tf.float32)
        if self.encoding == "int8":
            numbers *= tf.cast(tf.gather(self.scales, ids), tf.float32)
        return numbers


class ServedTables(tf.Module):
    """Looks up ids `(batch, slots)`. A sparse optimizer stores only ids that are not zero."""

    def __init__(self, model: Model, precision: str) -> None:
        super().__init__()
        table, optimizer = model.table, registry.optimizer(model.architecture.optimizer)
        weights, factors, self.kept = table.weights, table.factors, None
        if optimizer.sparse:
            kept = table.nonzero_ids()
            # A last entry above every id keeps each search inside the table.
            searched = np.append(kept, 2**31 - 1).astype(np.int32)[None]
            self.kept = tf.Variable(searched, trainable=False)
            weights, factors = table.values_of(np.append(kept, 0))
        self.weights = StoredTable(weights, precision)
        self.factors = StoredTable(factors, optimizer.factor_encoding or precision)

    def __call__(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if self.kept is None:
            return self.weights(ids), self.factors(ids)
        indices = tf.searchsorted(self.kept, tf.reshape(ids, [1, -1]))
        indices = tf.reshape(indices, [-1, ids.shape[1]])
        is_kept = tf.cast(tf.gather(self.kept, indices, axis=1)[0] == ids, tf.float32)[..., None]
        return self.weights(indices) * is_kept, self.factors(indices) * is_kept

    @property
    def bytes(self) -> int:
        return sum(
            variable.shape.num_elements() * variable.dtype.size for variable in self.variables
        )


def as_served(model: Model, precision: str) -> Model:
    """The model with the numbers that an export of this precision holds."""
    if precision == "float32":
        return model
    tables, rounded = ServedTables(model, precision), copy.copy(model)
    rounded.table = Table(len(model.table), model.head.linear_width, model.head.factor_width)
    for ids in model.table.live_ids_in_pieces("factors"):
        weights, factors = tables(tf.constant(ids[:, None]))
        rounded.table.assign(ids, weights.numpy()[:, 0], factors.numpy()[:, 0])
    return rounded
