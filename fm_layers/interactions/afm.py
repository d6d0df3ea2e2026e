"""The attentional factorization machine."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from fm_layers.common import Tensor, constant, serializable
from fm_layers.interactions.base import Interaction
from fm_layers.primitives import AttendedProducts


@serializable
class AFM(Interaction):
    """FM whose pairs are weighted by a small attention network.

        z_ij = e_i * e_j;   a = softmax_ij <h, relu(z_ij W + b)>;   s = P <p, sum_{i<j} a_ij z_ij>

    `(batch, slots, dim)` -> `(batch, 1)`. kA + 2A + k parameters, with A = `attention`; cost
    O(m^2 k A). Pairs with a zero embedding, such as padding, are masked before the softmax.
    The factor P, the row's number of pairs, is not in the paper: with it, uniform attention
    gives exactly FM, so a trained FM is a good warm start.
    Xiao et al. 2017, "Attentional Factorization Machines".

    Args:
        attention: the width of the attention network.
        dropout: the dropout rate on the pooled vector.

    Example:
        AFM(attention=4)(keras.random.normal((32, 5, 8)))
    """

    def __init__(self, attention: int = 16, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.attention = attention
        self.dropout = keras.layers.Dropout(dropout, dtype=self.dtype_policy)

    def create_weights(self) -> None:
        size = self.attention
        add = self.add_weight
        self.kernel = add(name="kernel", shape=(self.dim, size), initializer="glorot_uniform")
        self.bias = add(name="bias", shape=(size,), initializer="zeros")
        self.query = add(name="query", shape=(size, 1), initializer="glorot_uniform")
        self.projection = add(name="projection", shape=(self.dim,), initializer="ones")

    def floats_per_row(self, width: int) -> int:
        return len(self.fields) ** 2 * max(width, self.attention)

    def primitive(self, fields: Sequence[int]) -> AttendedProducts:
        return AttendedProducts(variables=(self.kernel, self.bias, self.query))

    def finish(self, reduced: Tensor, training: bool = False) -> Tensor:
        return ops.sum(self.dropout(reduced, training=training) * self.projection, axis=-1)

    def field_pair_contributions(self, embeddings: Tensor) -> Tensor:
        primitive = self.primitive(self.fields)
        pair_slots = np.triu_indices(len(self.fields), 1)
        pairs = primitive.pairs(embeddings, *pair_slots)
        one_hot = constant(np.eye(self.field_count), embeddings)
        first_field, second_field = (
            ops.take(one_hot, np.take(self.fields, slots), axis=0) for slots in pair_slots
        )
        pair_terms = primitive.attention(pairs) * self.finish(pairs.products)
        terms = ops.einsum("bpf,ph->bfh", pair_terms[..., None] * first_field, second_field)
        return (terms + ops.transpose(terms, (0, 2, 1))) / 2

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"attention": self.attention, "dropout": self.dropout.rate}
