"""What every layer shares: registration, and moving between slots and fields."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import keras
import numpy as np
from keras import ops

Tensor = Any
Shape = tuple[Any, ...]

serializable = keras.saving.register_keras_serializable(package="fm_layers")


def constant(numbers: Any, like: Tensor) -> Tensor:
    """In that tensor's type, whatever the backend and the dtype policy."""
    return ops.cast(ops.convert_to_tensor(np.asarray(numbers, "float32")), like.dtype)


def pool(embeddings: Tensor, fields: Sequence[int], field_count: int) -> Tensor:
    """Sum each field's slots: (batch, slots, width) -> (batch, field_count, width)."""
    if list(fields) == list(range(field_count)):
        return embeddings
    if list(fields) != sorted(fields):
        embeddings = ops.take(embeddings, np.argsort(fields, kind="stable"), axis=1)
    # Neighbouring fields of one size are summed in one op.
    runs = [
        (size, len(list(run))) for size, run in groupby(np.bincount(fields, minlength=field_count))
    ]
    parts, start, width = [], 0, embeddings.shape[2]
    for size, count in runs:
        part, start = embeddings[:, start : start + size * count], start + size * count
        if not size:
            part = ops.pad(part, [(0, 0), (0, count), (0, 0)])
        parts.append(
            ops.sum(ops.reshape(part, (-1, count, int(size), width)), 2) if size > 1 else part
        )
    return ops.concatenate(parts, axis=1)


def spread(pooled: Tensor, fields: Sequence[int]) -> Tensor:
    """Give each slot its field's entry: (batch, field_count, width) -> (batch, slots, width)."""
    if list(fields) == list(range(pooled.shape[1])):
        return pooled
    return ops.take(pooled, np.array(fields), axis=1)
