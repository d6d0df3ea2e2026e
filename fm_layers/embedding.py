"""The embedding table that all fields share."""

from typing import Any

import keras
from keras import ops

from fm_layers.common import Shape, Tensor, serializable


@serializable
class FeatureTable(keras.layers.Layer):
    """Looks up one vector per id: v = table[id].

    Integer ids of any shape `(...)` give `(..., width)`. There are `rows * width` parameters,
    drawn from N(0, init_scale^2); cost O(width) per id. Float ids raise a `TypeError`, because
    float32 cannot represent every integer above 2^24.

    Args:
        rows: the number of embedding rows; every id must be below it.
        width: the length of a vector.
        init_scale: the standard deviation of the initial vectors; 0 gives zeros.

    Example:
        FeatureTable(rows=100, width=8)(np.array([[3, 41, 97]]))
    """

    def __init__(self, rows: int, width: int, init_scale: float = 0.01, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rows, self.width, self.init_scale = rows, width, init_scale

    def build(self, input_shape: Shape | None = None) -> None:
        random = keras.initializers.RandomNormal(stddev=self.init_scale)
        self.table = self.add_weight(
            name="table",
            shape=(self.rows, self.width),
            initializer=random if self.init_scale else "zeros",
            autocast=False,  # only the rows that are looked up need casting
        )

    def call(self, ids: Tensor) -> Tensor:
        dtype = keras.backend.standardize_dtype(ids.dtype)
        if "int" not in dtype:
            raise TypeError(f"ids must be integers, but they are {dtype}")
        return ops.cast(ops.take(self.table, ids, axis=0), self.compute_dtype)
