"""The first-order term."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from fm_layers.common import Shape, Tensor, serializable

KINDS = ("weight", "feature_vector", "field_vector")
# Field vectors multiply small embeddings, so they start larger to give those a useful gradient.
FIELD_VECTOR_STDDEV = 0.3


@serializable
class LinearTerm(keras.layers.Layer):
    """Each slot's first-order contribution to the score, in one of FwFM's three forms.

        weight          w_i x_i          one number per feature (LW)
        feature_vector  <e_i, u_i>       one vector per feature (FeLV)
        field_vector    <e_i, u_f(i)>    one vector per field (FiLV)

    Takes the gathered w or u `(batch, slots, width)`, the embeddings `(batch, slots, dim)` and
    the values `(batch, slots)` or None for all ones; returns `(batch, slots)`. Cost O(m), or
    O(mk) with vectors. Pan et al. 2018, "Field-weighted Factorization Machines".

    Args:
        fields: the field of each slot.
        dim: the embedding dimension.
        kind: "weight", "feature_vector" or "field_vector".

    Example:
        LinearTerm(range(5), 8)(np.ones((32, 5, 1)), keras.random.normal((32, 5, 8)))
    """

    def __init__(self, fields: Sequence[int], dim: int, kind: str = "weight", **kwargs: Any):
        super().__init__(**kwargs)
        if kind not in KINDS:
            raise ValueError(f"the linear term must be one of {KINDS}, but it is {kind!r}")
        self.fields, self.dim, self.kind = tuple(fields), dim, kind
        self.width = {"weight": 1, "feature_vector": dim, "field_vector": 0}[kind]

    def build(self, weights_shape: Shape | None = None) -> None:
        if self.kind == "field_vector":
            self.field_vectors = self.add_weight(
                name="field_vectors",
                shape=(max(self.fields) + 1, self.dim),
                initializer=keras.initializers.RandomNormal(stddev=FIELD_VECTOR_STDDEV),
            )

    def call(
        self,
        weights: Tensor,
        embeddings: Tensor,
        values: Tensor | None = None,
        embeddings_mask: Tensor | None = None,
    ) -> Tensor:
        terms = self.contributions(weights, embeddings, values, self.fields)
        return terms if embeddings_mask is None else terms * ops.cast(embeddings_mask, terms.dtype)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        """Return no mask, because the terms of masked slots are already zero."""

    def contributions(
        self, weights: Tensor, embeddings: Tensor, values: Tensor | None, fields: Sequence[int]
    ) -> Tensor:
        """Compute the terms for any subset of the slots; `fields` gives the field of each."""
        if self.kind == "weight":
            return ops.squeeze(weights, -1) if values is None else ops.squeeze(weights, -1) * values
        if self.kind == "field_vector":
            weights = ops.take(self.field_vectors, np.array(fields), axis=0)
        return ops.sum(embeddings * weights, axis=-1)
