"""The factorization machine."""

from collections.abc import Sequence

from keras import ops

from fm_layers.common import Tensor, serializable
from fm_layers.interactions.base import QuadraticInteraction


@serializable
class FM(QuadraticInteraction):
    """Every pair of features, through the dot product of their embeddings.

        s = sum_{i<j} <e_i, e_j>

    `(batch, slots, dim)` -> `(batch,)`. No parameters of its own; cost O(mk).
    Rendle 2010, "Factorization Machines".
    """

    tells_fields_apart = False

    def partner(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        return ops.sum(embeddings, axis=1, keepdims=True) - embeddings
