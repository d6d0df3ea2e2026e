"""The field-vectorized factorization machine."""

import numpy as np
from keras import ops

from fm_layers.common import Tensor, serializable
from fm_layers.interactions.field_pairs import FieldPairInteraction


@serializable
class FvFM(FieldPairInteraction):
    """FM with one learned vector of weights for each pair of fields.

        s = sum_{i<j} <e_i * d_f(i)f(j), e_j>

    `(batch, slots, dim)` -> `(batch, 1)`. kF(F+1)/2 parameters; cost O(F^2 k).
    Sun et al. 2021, "FM2: Field-matrixed Factorization Machines".

    Args:
        fields: the field of each slot; by default, each slot is its own field.

    Example:
        FvFM()(keras.random.normal((32, 5, 8)))
    """

    within_field_einsum = "bsk,sk->bsk"

    def across_fields(self, pooled: Tensor, kernels: Tensor) -> Tensor:
        return ops.einsum("bfk,fhk->bhk", pooled, kernels)

    def identity(self) -> np.ndarray:
        return np.ones(self.dim, "float32")
