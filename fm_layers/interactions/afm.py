"""The attentional factorization machine."""

from typing import Any

import keras
import numpy as np
from keras import ops

from fm_layers.common import Tensor, serializable
from fm_layers.interactions.base import Interaction

MASKED = -1e9  # finite, so that a row with no pair gives 0 and not NaN


@serializable
class AFM(Interaction):
    """FM whose pairs are weighted by a small attention network.

        z_ij = e_i * e_j;   a = softmax_ij <h, relu(z_ij W + b)>;   s = P <p, sum_{i<j} a_ij z_ij>

    `(batch, slots, dim)` -> `(batch,)`. kA + 2A + k parameters, with A = `attention`; cost
    O(m^2 k A). Pairs with a zero embedding, such as padding, are masked before the softmax.
    The factor P, the row's number of pairs, is not in the paper: with it, even attention is
    exactly FM, so a trained FM is a good start. `dropout` acts on the pooled vector.
    Xiao et al. 2017, "Attentional Factorization Machines".
    """

    def __init__(self, attention: int = 16, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.attention, self.dropout = attention, keras.layers.Dropout(dropout)

    def create_weights(self) -> None:
        size, add = self.attention, self.add_weight
        self.kernel = add(name="kernel", shape=(self.dim, size), initializer="glorot_uniform")
        self.bias = add(name="bias", shape=(size,), initializer="zeros")
        self.query = add(name="query", shape=(size, 1), initializer="glorot_uniform")
        self.projection = add(name="projection", shape=(self.dim,), initializer="ones")

    def floats_per_row(self, width: int) -> int:
        return len(self.fields) ** 2 * max(width, self.attention)

    def call(self, embeddings: Tensor, training: bool = False) -> Tensor:
        products, weights = self._attend(embeddings)
        pooled = self.dropout(ops.sum(products * weights, axis=1), training=training)
        return ops.sum(pooled * self.projection[:, None], axis=0)

    def field_pair_shares(self, embeddings: Tensor) -> Tensor:
        products, weights = self._attend(embeddings)
        terms = weights * ops.einsum("kpb,k->pb", products, self.projection)
        membership = np.eye(self.field_count, dtype="float32")[list(self.fields)]
        first, second = (ops.take(membership, slots, axis=0) for slots in self._pairs())
        shares = ops.einsum("pbf,ph->bfh", terms[..., None] * first[:, None], second)
        return (shares + ops.transpose(shares, (0, 2, 1))) / 2

    def _pairs(self) -> np.ndarray:
        return np.array(np.triu_indices(len(self.fields), 1), "int32")

    def _attend(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """z `(dim, pairs, batch)` and P a `(pairs, batch)`. Batch last is twice as fast in XLA."""
        (first, second), vectors = self._pairs(), ops.transpose(embeddings, (2, 1, 0))
        products = ops.take(vectors, first, axis=1) * ops.take(vectors, second, axis=1)
        active = ops.cast(ops.any(ops.not_equal(vectors, 0), axis=0), vectors.dtype)
        valid = ops.take(active, first, axis=0) * ops.take(active, second, axis=0)
        hidden = ops.matmul(ops.transpose(self.kernel), ops.reshape(products, (self.dim, -1)))
        logits = ops.matmul(ops.transpose(self.query), ops.relu(hidden + self.bias[:, None]))
        weights = ops.softmax(ops.reshape(logits, ops.shape(valid)) + (1 - valid) * MASKED, axis=0)
        return products, weights * ops.sum(valid, axis=0)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"attention": self.attention, "dropout": self.dropout.rate}
