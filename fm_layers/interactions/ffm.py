"""The field-aware factorization machine."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from fm_layers.common import Tensor, constant, pool, serializable, spread
from fm_layers.interactions.base import QuadraticInteraction
from fm_layers.primitives import FieldAwareDots


@serializable
class FFM(QuadraticInteraction):
    """FM in which each feature has a separate vector for each field that it interacts with.

        s = sum_{i<j} <e_i[f(j)], e_j[f(i)]>

    `(batch, slots, F * dim)` -> `(batch, 1)`. The embedding table is F times as wide as FM's;
    cost O(mFk). Unlike libffm, rows are not scaled to unit length.
    Juan et al. 2016, "Field-aware Factorization Machines for CTR Prediction".

    Args:
        fields: the field of each slot; by default, each slot is its own field.

    Example:
        FFM()(keras.random.normal((32, 5, 5 * 4)))
    """

    def vectors_per_feature(self) -> int:
        return self.field_count

    def floats_per_row(self, width: int) -> int:
        return 2 * len(self.fields) * width  # the embeddings and their partners

    def primitive(self, fields: Sequence[int]) -> FieldAwareDots:
        return FieldAwareDots(tuple(fields), self.dim)

    def partner(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        count, dim = self.field_count, self.dim
        pooled = ops.reshape(pool(embeddings, fields, count), (-1, count, count, dim))
        transposed = ops.reshape(ops.transpose(pooled, (0, 2, 1, 3)), (-1, count, count * dim))
        own_field = constant(np.eye(count)[list(fields)].repeat(dim, axis=1), embeddings)
        return spread(transposed, fields) - embeddings * own_field
