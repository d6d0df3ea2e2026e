"""The neural factorization machine."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from fm_layers.common import BATCH_NORM_MOMENTUM, Tensor, serializable
from fm_layers.interactions.base import Interaction
from fm_layers.primitives import PowerSums
from fm_layers.tower import Tower


@serializable
class NFM(Interaction):
    """An MLP over the sum of the element-wise products of all pairs (bi-interaction pooling).

        z = sum_{i<j} e_i * e_j;   s = tower(dropout(batch_norm(z)))

    `(batch, slots, dim)` -> `(batch, 1)`. Cost O(mk) plus the network's, whose parameters do not
    depend on the number of fields. He and Chua 2017, "Neural Factorization Machines for Sparse
    Predictive Analytics".

    Args:
        layers: the width of each hidden layer.
        dropout: the dropout rate after each hidden layer.
        pair_dropout: the dropout rate on z.
        batch_norm: whether to apply batch normalization to z and in each hidden layer.

    Example:
        NFM(layers=[16])(keras.random.normal((32, 5, 8)))
    """

    def __init__(
        self,
        layers: Sequence[int] = (64,),
        dropout: float = 0.0,
        pair_dropout: float = 0.0,
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        policy = {"dtype": self.dtype_policy}
        self.norm = None
        if batch_norm:
            self.norm = keras.layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM, **policy)
        self.pair_dropout = keras.layers.Dropout(pair_dropout, **policy)
        self.network = Tower(layers, dropout, batch_norm, **policy)

    def create_weights(self) -> None:
        for layer in filter(None, (self.norm, self.network)):
            layer.build((None, self.dim))

    def primitive(self, fields: Sequence[int]) -> PowerSums:
        return PowerSums(2)

    def finish(self, reduced: Tensor, training: bool = False) -> Tensor:
        total, squares = ops.split(reduced, 2, axis=1)
        pairs = (ops.square(total) - squares) / 2
        if self.norm is not None:
            pairs = self.norm(pairs, training=training)
        return self.network(self.pair_dropout(pairs, training=training), training=training)[:, 0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "layers": self.network.widths,
            "dropout": self.network.dropout,
            "pair_dropout": self.pair_dropout.rate,
            "batch_norm": self.network.batch_norm,
        }
