"""The higher-order factorization machine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from fm_layers.common import Tensor, serializable
from fm_layers.interactions.base import Interaction
from fm_layers.primitives import PowerSums

# In a warm start the higher orders begin small, but not at zero, where they have no gradient.
HIGHER_ORDER_DIVISOR = 10


@serializable
class HigherOrderFM(Interaction):
    """FM over pairs, triples and so on up to `order`, with separate vectors for each order.

        s = sum_{d=2..order} sum_{i_1<...<i_d} <e_i1[d], ..., e_id[d]>

    `(batch, slots, (order - 1) * dim)` -> `(batch, 1)`. No parameters of its own; cost O(mkd) for
    order d. Blondel et al. 2016, "Higher-Order Factorization Machines".

    Args:
        order: the largest number of features in one product; at least 2.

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
        higher_orders = [factors / HIGHER_ORDER_DIVISOR] * (self.order - 2)
        return np.concatenate([factors, *higher_orders], axis=1)

    def primitive(self, fields: Sequence[int]) -> PowerSums:
        return PowerSums(self.order)

    def finish(self, reduced: Tensor, training: bool = False) -> Tensor:
        sums = ops.reshape(reduced, (-1, self.order, self.order - 1, self.dim))
        terms = [_anova_kernel(sums[:, :, size - 2], size) for size in range(2, self.order + 1)]
        return ops.sum(sum(terms), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"order": self.order}


def _anova_kernel(power_sums: Tensor, size: int) -> Tensor:
    """Sum the products of all subsets of `size` slots, by Newton's identities: `(batch, dim)`."""
    by_degree: list[Tensor] = [1.0]
    for degree in range(1, size + 1):
        terms = ((-1) ** r * power_sums[:, r] * by_degree[degree - 1 - r] for r in range(degree))
        by_degree.append(sum(terms) / degree)
    return by_degree[size]
