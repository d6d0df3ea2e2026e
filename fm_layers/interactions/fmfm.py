"""The field-matrixed factorization machine."""

import numpy as np
from keras import ops

from fm_layers.common import Tensor, constant, serializable
from fm_layers.interactions.field_pairs import FieldPairInteraction


@serializable
class FmFM(FieldPairInteraction):
    """FM with one learned matrix for each pair of fields.

        s = sum_{i<j} <e_i M_f(i)f(j), e_j>,   with M_hf the transpose of M_fh

    `(batch, slots, dim)` -> `(batch, 1)`. k^2 F(F+1)/2 parameters; cost O(F^2 k^2). All fields
    have the same k. Sun et al. 2021, "FM2: Field-matrixed Factorization Machines".

    Args:
        fields: the field of each slot; by default, each slot is its own field.

    Example:
        FmFM()(keras.random.normal((32, 5, 8)))
    """

    within_field_einsum = "bsk,skl->bsl"

    def across_fields(self, pooled: Tensor, kernels: Tensor) -> Tensor:
        return ops.einsum("bfk,fhkl->bhl", pooled, kernels)

    def identity(self) -> np.ndarray:
        return np.eye(self.dim, dtype="float32")

    def kernels(self, present: np.ndarray) -> Tensor:
        stored = super().kernels(present)
        # 1 above the diagonal, 0 below it, and 1/2 on it, which makes M_ff symmetric.
        upper = np.triu(np.ones((len(present),) * 2)) - np.eye(len(present)) / 2
        upper = constant(upper[..., None, None], stored)
        return stored * upper + ops.transpose(stored, (0, 1, 3, 2)) * (1 - upper)
