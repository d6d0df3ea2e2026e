"""The factorization machine."""

from collections.abc import Sequence

from keras import ops

from fm_layers.common import Tensor, serializable
from fm_layers.interactions.base import QuadraticInteraction, SumsInteraction


@serializable
class FM(SumsInteraction, QuadraticInteraction):
    """Every pair of features, through the dot product of their embeddings.

        s = sum_{i<j} <e_i, e_j> = (|sum_i e_i|^2 - sum_i |e_i|^2) / 2

    `(batch, slots, dim)` -> `(batch, 1)`. No parameters of its own; cost O(mk).
    Rendle 2010, "Factorization Machines".

    Example:
        FM()(keras.random.normal((32, 5, 8)))
    """

    tells_fields_apart = False

    def from_sums(self, total: Tensor, squares: Tensor, training: bool = False) -> Tensor:
        return ops.sum(ops.square(total) - squares, axis=-1) / 2

    def pair_term(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        return self.score(embeddings)

    def partner(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        return ops.sum(embeddings, axis=1, keepdims=True) - embeddings
