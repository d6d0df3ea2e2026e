"""The field-weighted factorization machine."""

from collections.abc import Sequence

import numpy as np
from keras import ops

from fm_layers.common import Tensor, serializable
from fm_layers.interactions.field_pairs import FieldPairInteraction
from fm_layers.primitives import WeightedDots


@serializable
class FwFM(FieldPairInteraction):
    """FM with one learned weight for each pair of fields.

        s = sum_{i<j} r_f(i)f(j) <e_i, e_j>

    `(batch, slots, dim)` -> `(batch, 1)`. F(F+1)/2 parameters; cost O(F^2 k).
    Pan et al. 2018, "Field-weighted Factorization Machines".

    Args:
        fields: the field of each slot; by default, each slot is its own field.

    Example:
        FwFM(fields=[0, 1, 2, 2, 2])(keras.random.normal((32, 5, 8)))
    """

    within_field_einsum = "bsk,s->bsk"

    def primitive(self, fields: Sequence[int]) -> WeightedDots:
        return WeightedDots(tuple(fields), self.dim, variables=(self.pair_weights,))

    def across_fields(self, pooled: Tensor, kernels: Tensor) -> Tensor:
        return ops.matmul(kernels, pooled)  # r is symmetric

    def identity(self) -> np.ndarray:
        return np.ones((), "float32")
