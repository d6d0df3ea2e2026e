"""The factorization machine."""

from collections.abc import Sequence

from keras import ops

from fm_layers.common import Tensor, serializable
from fm_layers.interactions.base import QuadraticInteraction
from fm_layers.primitives import PowerSums


@serializable
class FM(QuadraticInteraction):
    """Sums the dot products of the embeddings of all pairs of features.

        s = sum_{i<j} <e_i, e_j> = (|sum_i e_i|^2 - sum_i |e_i|^2) / 2

    `(batch, slots, dim)` -> `(batch, 1)`. No parameters of its own; cost O(mk).
    Rendle 2010, "Factorization Machines".

    Example:
        FM()(keras.random.normal((32, 5, 8)))
    """

    is_field_dependent = False

    def primitive(self, fields: Sequence[int]) -> PowerSums:
        return PowerSums(2)

    def finish(self, reduced: Tensor, training: bool = False) -> Tensor:
        total, squares = ops.split(reduced, 2, axis=1)
        return ops.sum(ops.square(total) - squares, axis=-1) / 2

    def partner(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        return ops.sum(embeddings, axis=1, keepdims=True) - embeddings
