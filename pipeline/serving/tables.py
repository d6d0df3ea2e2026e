"""The two tables as an export stores them."""

import copy

import numpy as np
import tensorflow as tf

from pipeline.model import Model

FLOAT16_MAX = float(np.finfo(np.float16).max)
ROWS_AT_ONCE = 1 << 14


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
        found = tf.gather(self.rows, ids)
        if self.encoding == "bits":
            signs = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1) * 2.0 - 1
            found = tf.gather(tf.constant(signs * self.scale, tf.float32), tf.cast(found, tf.int32))
            return tf.reshape(found, [-1, ids.shape[1], 8 * self.rows.shape[1]])[..., : self.width]
        found = tf.cast(found, tf.float32)
        if self.encoding == "int8":
            found *= tf.cast(tf.gather(self.scales, ids), tf.float32)
        return found


class ServedTables(tf.Module):
    """Looks up ids `(batch, slots)`. FTRL and Discrete FM store only rows that are not zero."""

    def __init__(self, model: Model, precision: str) -> None:
        super().__init__()
        weights, factors, optimizer = model.weights, model.factors, model.architecture.optimizer
        self.kept = None
        if optimizer in ("ftrl", "discrete"):
            kept = model.nonzero_rows()
            # A last entry above every id keeps each search inside the table.
            self.kept = tf.Variable(
                np.append(kept, 2**31 - 1).astype(np.int32)[None], trainable=False
            )
            weights, factors = weights[np.append(kept, 0)], factors[np.append(kept, 0)]
        self.weights = StoredTable(weights, precision)
        self.factors = StoredTable(factors, "bits" if optimizer == "discrete" else precision)

    def __call__(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if self.kept is None:
            return self.weights(ids), self.factors(ids)
        places = tf.searchsorted(self.kept, tf.reshape(ids, [1, -1]))
        places = tf.reshape(places, [-1, ids.shape[1]])
        found = tf.cast(tf.gather(self.kept, places, axis=1)[0] == ids, tf.float32)[..., None]
        return self.weights(places) * found, self.factors(places) * found

    @property
    def bytes(self) -> int:
        return sum(
            variable.shape.num_elements() * variable.dtype.size for variable in self.variables
        )


def as_served(model: Model, precision: str) -> Model:
    """The model with the numbers that an export of this precision holds."""
    if precision == "float32":
        return model
    tables, rounded, rows = ServedTables(model, precision), copy.copy(model), model.nonzero_rows()
    rounded.weights = np.zeros(model.weights.shape, np.float32)
    rounded.factors = np.zeros(model.factors.shape, np.float32)
    for start in range(0, len(rows), ROWS_AT_ONCE):
        ids = rows[start : start + ROWS_AT_ONCE]
        weights, factors = tables(tf.constant(ids[:, None], tf.int32))
        rounded.weights[ids], rounded.factors[ids] = weights.numpy()[:, 0], factors.numpy()[:, 0]
    return rounded
