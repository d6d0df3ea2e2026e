"""The base class of FwFM, FvFM and FmFM, which learn a kernel for each pair of fields."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from fm_layers.common import Tensor, constant, pool, spread
from fm_layers.interactions.base import QuadraticInteraction
from fm_layers.primitives import triangle_indices


class FieldPairInteraction(QuadraticInteraction):
    """s = sum_{i<j} <e_i K_f(i)f(j), e_j>, where a subclass defines the form of the kernel K.

    The pair (f, f) has a kernel too, so two values of one multi-valued field interact.
    """

    within_field_einsum: str  # applies K_ff to each slot of (batch, slots, dim)

    def identity(self) -> np.ndarray:
        """Return the initial kernel, with which the layer equals plain FM."""
        raise NotImplementedError

    def across_fields(self, pooled: Tensor, kernels: Tensor) -> Tensor:
        """Compute sum_f E_f K_fh for each field h."""
        raise NotImplementedError

    def floats_per_row(self, width: int) -> int:
        return 2 * len(self.fields) * width  # the embeddings and their partners

    def create_weights(self) -> None:
        pairs = self.field_count * (self.field_count + 1) // 2
        initial = np.stack([self.identity()] * pairs)
        self.pair_weights = self.add_weight(
            name="pair_weights",
            shape=initial.shape,
            initializer=keras.initializers.Constant(initial),
        )

    def kernels(self, present: np.ndarray) -> Tensor:
        """Return the kernel of every ordered pair of the `present` fields, which must be sorted."""
        indices = triangle_indices(self.field_count)[np.ix_(present, present)]
        return ops.take(self.pair_weights, indices, axis=0)

    def partner(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        present, ranks = np.unique(fields, return_inverse=True)
        fields = ranks.tolist()  # renumbered from 0, without gaps
        count = len(present)
        kernels = self.kernels(present)
        pooled = pool(embeddings, fields, count)
        kernel_axes = [1] * (len(kernels.shape) - 2)
        off_diagonal = constant((1 - np.eye(count)).reshape(count, count, *kernel_axes), kernels)
        partners = spread(self.across_fields(pooled, kernels * off_diagonal), fields)
        if len(set(fields)) == len(fields):  # no multi-valued field
            return partners
        flat = ops.reshape(kernels, (count * count, *kernels.shape[2:]))
        diagonal = ops.take(flat, np.array(fields) * (count + 1), axis=0)
        rest_of_field = spread(pooled, fields) - embeddings
        return partners + ops.einsum(self.within_field_einsum, rest_of_field, diagonal)
