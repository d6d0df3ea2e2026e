"""What every layer shares: registration, and moving between slots and fields."""

from collections.abc import Sequence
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
    if field_count == 1:
        return ops.sum(embeddings, axis=1, keepdims=True)
    membership = constant(np.eye(field_count)[list(fields)], embeddings)
    return ops.einsum("bsk,sf->bfk", embeddings, membership)


def spread(pooled: Tensor, fields: Sequence[int]) -> Tensor:
    """Give each slot its field's entry: (batch, field_count, width) -> (batch, slots, width)."""
    if list(fields) == list(range(pooled.shape[1])):
        return pooled
    return ops.take(pooled, np.array(fields), axis=1)
