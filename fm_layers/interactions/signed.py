"""The signed factorization machine, which the Sketched FTRL trainer learns."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from fm_layers.common import Tensor, constant, serializable
from fm_layers.interactions.base import QuadraticInteraction


@serializable
class SignedFM(QuadraticInteraction):
    """A quadratic form that may be indefinite, with its diagonal included.

        s = |sum_i p_i|^2 - |sum_i n_i|^2,   where e_i = (p_i, n_i)

    `(batch, slots, 2 * dim)` -> `(batch, 1)`. No parameters of its own; cost O(mk).
    Luo et al. 2018, "Sketched Follow-The-Regularized-Leader for Online Factorization Machine".

    Example:
        SignedFM()(keras.random.normal((32, 5, 8)))
    """

    is_field_dependent = False

    def vectors_per_feature(self) -> int:
        return 2

    def partner(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        signs = constant(np.repeat([2, -2], self.dim), embeddings)
        partner = ops.sum(embeddings, axis=1, keepdims=True) * signs
        return partner + ops.zeros_like(embeddings)  # broadcast to every slot
