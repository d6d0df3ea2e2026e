"""Shared helpers: Keras registration, and conversion between slots and fields."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import keras
import numpy as np
from keras import ops

Tensor = Any
Shape = tuple[Any, ...]

serializable = keras.saving.register_keras_serializable(package="fm_layers")

# Lower than Keras's 0.99, so that the moving statistics catch up within a short training.
BATCH_NORM_MOMENTUM = 0.9


def constant(numbers: Any, like: Tensor) -> Tensor:
    """Convert `numbers` to a tensor with the dtype of `like`, on any backend."""
    return ops.cast(ops.convert_to_tensor(np.asarray(numbers, "float32")), like.dtype)


def pool(embeddings: Tensor, fields: Sequence[int], field_count: int) -> Tensor:
    """Sum each field's slots: (batch, slots, width) -> (batch, field_count, width)."""
    if list(fields) == list(range(field_count)):
        return embeddings
    if list(fields) != sorted(fields):
        embeddings = ops.take(embeddings, np.argsort(fields, kind="stable"), axis=1)
    # Adjacent fields with the same number of slots are summed in one op.
    slot_counts = np.bincount(fields, minlength=field_count)
    width = embeddings.shape[2]
    parts, start = [], 0
    for size, run in groupby(slot_counts):
        count = len(list(run))
        part = embeddings[:, start : start + size * count]
        start += size * count
        if size == 0:
            part = ops.pad(part, [(0, 0), (0, count), (0, 0)])
        elif size > 1:
            part = ops.sum(ops.reshape(part, (-1, count, int(size), width)), 2)
        parts.append(part)
    return ops.concatenate(parts, axis=1)


def spread(pooled: Tensor, fields: Sequence[int]) -> Tensor:
    """Give each slot its field's entry: (batch, field_count, width) -> (batch, slots, width)."""
    if list(fields) == list(range(pooled.shape[1])):
        return pooled
    return ops.take(pooled, np.array(fields), axis=1)
