"""The attentional factorization machine."""

from typing import Any

import keras
import numpy as np
from keras import ops

from fm_layers.common import Tensor, constant, serializable
from fm_layers.interactions.base import Interaction

MASKED = -1e4  # finite even in float16, so that a row with no pair gives 0 and not NaN


@serializable
class AFM(Interaction):
    """FM whose pairs are weighted by a small attention network.

        z_ij = e_i * e_j;   a = softmax_ij <h, relu(z_ij W + b)>;   s = P <p, sum_{i<j} a_ij z_ij>

    `(batch, slots, dim)` -> `(batch, 1)`. kA + 2A + k parameters, with A = `attention`; cost
    O(m^2 k A). Pairs with a zero embedding, such as padding, are masked before the softmax.
    The factor P, the row's number of pairs, is not in the paper: with it, even attention is
    exactly FM, so a trained FM is a good start. `dropout` acts on the pooled vector.
    Xiao et al. 2017, "Attentional Factorization Machines".

    Args:
        attention: the width of the attention network.
        dropout: the rate, in training.

    Example:
        AFM(attention=4)(keras.random.normal((32, 5, 8)))
    """

    def __init__(self, attention: int = 16, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.attention, self.dropout = (
            attention,
            keras.layers.Dropout(dropout, dtype=self.dtype_policy),
        )

    def create_weights(self) -> None:
        size, add = self.attention, self.add_weight
        self.kernel = add(name="kernel", shape=(self.dim, size), initializer="glorot_uniform")
        self.bias = add(name="bias", shape=(size,), initializer="zeros")
        self.query = add(name="query", shape=(size, 1), initializer="glorot_uniform")
        self.projection = add(name="projection", shape=(self.dim,), initializer="ones")

    def floats_per_row(self, width: int) -> int:
        return len(self.fields) ** 2 * max(width, self.attention)

    def score(self, embeddings: Tensor, training: bool = False) -> Tensor:
        return ops.sum(self._pair_terms(embeddings, training), axis=1)

    def field_pair_contributions(self, embeddings: Tensor) -> Tensor:
        membership = constant(np.eye(self.field_count)[list(self.fields)], embeddings)
        first, second = (ops.take(membership, slots, axis=0) for slots in self._pairs())
        terms = ops.einsum("bpf,ph->bfh", self._pair_terms(embeddings)[..., None] * first, second)
        return (terms + ops.transpose(terms, (0, 2, 1))) / 2

    def _pairs(self) -> np.ndarray:
        return np.array(np.triu_indices(len(self.fields), 1), "int32")

    def _pair_terms(self, embeddings: Tensor, training: bool = False) -> Tensor:
        """P a_ij <p, z_ij>, shaped `(batch, pairs)`."""
        (first, second), slots = self._pairs(), len(self.fields)
        products = ops.take(embeddings, first, axis=1) * ops.take(embeddings, second, axis=1)
        hidden = ops.relu(
            ops.matmul(ops.reshape(products, (-1, self.dim)), self.kernel) + self.bias
        )
        active = ops.cast(ops.any(ops.not_equal(embeddings, 0), axis=2), embeddings.dtype)
        valid = ops.take(active, first, axis=1) * ops.take(active, second, axis=1)
        logits = (
            ops.reshape(ops.matmul(hidden, self.query), ops.shape(valid)) + (1 - valid) * MASKED
        )
        # Dropping numbers of p is dropping them from the pooled vector, which is never formed.
        kept = self.dropout(ops.ones_like(embeddings[:, :1]) * self.projection, training=training)
        values = ops.matmul(embeddings * kept, ops.transpose(embeddings, (0, 2, 1)))
        values = ops.take(ops.reshape(values, (-1, slots * slots)), first * slots + second, axis=1)
        return ops.softmax(logits) * ops.sum(valid, axis=1, keepdims=True) * values

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"attention": self.attention, "dropout": self.dropout.rate}
