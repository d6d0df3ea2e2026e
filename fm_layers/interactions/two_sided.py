"""The two-sided factorization machine, which alternating least squares (ALS) learns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from fm_layers.common import Tensor, constant, serializable
from fm_layers.interactions.base import QuadraticInteraction


@serializable
class TwoSidedFM(QuadraticInteraction):
    """FM with only the pairs of a context feature and an item feature.

        s = <sum_{i in context} e_i, sum_{j in item} e_j>

    `(batch, slots, dim)` -> `(batch, 1)`. No parameters of its own; cost O(mk).
    Chen et al. 2012, "SVDFeature: A Toolkit for Feature-based Collaborative Filtering".

    Args:
        item_fields: the fields that describe the item. All other fields are the context.

    Example:
        TwoSidedFM(item_fields=[3, 4])(keras.random.normal((32, 5, 8)))
    """

    is_field_dependent = False

    def __init__(self, item_fields: Sequence[int] = (0,), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.item_fields = tuple(item_fields)

    def partner(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        is_item = constant(np.isin(fields, self.item_fields)[:, None], embeddings)
        context, item = (
            ops.sum(embeddings * side, axis=1, keepdims=True) for side in (1 - is_item, is_item)
        )
        return is_item * context + (1 - is_item) * item

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"item_fields": self.item_fields}
