"""What FwFM, FvFM and FmFM share: one parameter for each unordered pair of fields."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from fm_layers.common import Tensor, constant, pool, spread
from fm_layers.interactions.base import QuadraticInteraction
from fm_layers.primitives import triangle_places


class FieldPairInteraction(QuadraticInteraction):
    """s = sum_{i<j} <e_i K_f(i)f(j), e_j>, where a subclass says what the kernel K is.

    The pair (f, f) has a kernel too, so two values of one multi-valued field interact.
    """

    within: str  # einsum of (batch, slot, dim) with each slot's own kernel

    def identity(self) -> np.ndarray:
        """The kernel that gives plain FM, from which training starts."""
        raise NotImplementedError

    def across(self, pooled: Tensor, kernels: Tensor) -> Tensor:
        """For each field h, sum_f E_f K_fh."""
        raise NotImplementedError

    def floats_per_row(self, width: int) -> int:
        return 2 * len(self.fields) * width  # the embeddings and their partners

    def create_weights(self) -> None:
        pairs = self.field_count * (self.field_count + 1) // 2
        start = np.stack([self.identity()] * pairs)
        self.pair_weights = self.add_weight(
            name="pair_weights", shape=start.shape, initializer=keras.initializers.Constant(start)
        )

    def kernels(self, present: np.ndarray) -> Tensor:
        """The kernel of every ordered pair of these fields, which are in rising order."""
        places = triangle_places(self.field_count)[np.ix_(present, present)]
        return ops.take(self.pair_weights, places, axis=0)

    def partner(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        present, ranks = np.unique(fields, return_inverse=True)
        fields, count, kernels = ranks.tolist(), len(present), self.kernels(present)
        pooled = pool(embeddings, fields, count)
        others = (1 - np.eye(count)).reshape(count, count, *[1] * (len(kernels.shape) - 2))
        partners = spread(self.across(pooled, kernels * constant(others, kernels)), fields)
        if len(set(fields)) == len(fields):
            return partners
        flat = ops.reshape(kernels, (count * count, *kernels.shape[2:]))
        within_field = ops.take(flat, np.array(fields) * (count + 1), axis=0)
        return partners + ops.einsum(self.within, spread(pooled, fields) - embeddings, within_field)
