"""The higher-order factorization machine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from fm_layers.common import Tensor, serializable
from fm_layers.interactions.base import Interaction
from fm_layers.primitives import PowerSums


@serializable
class HigherOrderFM(Interaction):
    """Pairs, triples and so on up to `order`, each order with vectors of its own.

        s = sum_{d=2..order} sum_{i_1<...<i_d} <e_i1[d], ..., e_id[d]>

    `(batch, slots, (order - 1) * dim)` -> `(batch, 1)`. No parameters of its own; cost O(mkd) for
    order d. Blondel et al. 2016, "Higher-Order Factorization Machines".

    Args:
        order: the most features in one product; at least 2.

    Example:
        HigherOrderFM(order=3)(keras.random.normal((32, 5, 2 * 8)))
    """

    def __init__(self, order: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if order < 2:
            raise ValueError(f"order must be at least 2, but it is {order}")
        self.order = order

    def vectors_per_feature(self) -> int:
        return self.order - 1

    def from_fm(self, factors: np.ndarray) -> np.ndarray:
        # The higher orders start small, but not at zero, where they would have no gradient.
        return np.concatenate([factors, *[factors / 10] * (self.order - 2)], axis=1)

    def primitive(self, fields: Sequence[int]) -> PowerSums:
        return PowerSums(self.order)

    def finish(self, reduced: Tensor, training: bool = False) -> Tensor:
        sums = ops.reshape(reduced, (-1, self.order, self.order - 1, self.dim))
        terms = [_subset_products(sums[:, :, size - 2], size) for size in range(2, self.order + 1)]
        return ops.sum(sum(terms), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"order": self.order}


def _subset_products(power_sums: Tensor, size: int) -> Tensor:
    """The sum of products over all subsets of slots, by Newton's identities: `(batch, dim)`."""
    subsets: list[Tensor] = [1.0]
    for degree in range(1, size + 1):
        terms = ((-1) ** r * power_sums[:, r] * subsets[degree - 1 - r] for r in range(degree))
        subsets.append(sum(terms) / degree)
    return subsets[size]
