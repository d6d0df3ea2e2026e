"""The base classes of interaction layers."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from fm_layers.common import Shape, Tensor
from fm_layers.primitives import Primitive


class Interaction(keras.layers.Layer):
    """Maps embeddings `(batch, slots, width)` to one number per row, `(batch, 1)`.

    A padded slot's embedding must be zero or masked. A subclass implements either `score`, or
    `primitive` and `finish`, and adds its weights in `create_weights`.

    Args:
        fields: the field of each slot. By default each slot is its own field; inside a `Head`,
            the head sets it.
    """

    def __init__(self, fields: Sequence[int] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fields: Sequence[int] = tuple(fields or ())

    @property
    def field_count(self) -> int:
        return max(self.fields) + 1

    def vectors_per_feature(self) -> int:
        """Return how many vectors of length `dim` a feature's embedding row holds."""
        return 1

    def build(self, input_shape: Shape) -> None:
        _, slots, width = input_shape
        self.fields = self.fields or tuple(range(slots))
        vectors = self.vectors_per_feature()
        if slots != len(self.fields) or width % vectors:
            expected = f"(batch, {len(self.fields)}, {vectors} * dim)"
            raise ValueError(f"{self.name} expected the shape {expected}, but got {input_shape}")
        self.dim = width // vectors
        self.create_weights()

    def create_weights(self) -> None:
        """Add the layer's own weights. `dim` and `field_count` are set before this is called."""

    def call(
        self, embeddings: Tensor, mask: Tensor | None = None, training: bool = False
    ) -> Tensor:
        if mask is not None:
            embeddings = ops.where(mask[..., None], embeddings, ops.zeros((), embeddings.dtype))
        return self.score(embeddings, training)[:, None]

    def score(self, embeddings: Tensor, training: bool = False) -> Tensor:
        """Compute the layer's equation. Override either this, or `primitive` and `finish`.

        Args:
            embeddings: `(batch, slots, width)`, with zeros for padding.
            training: whether dropout and batch normalization are in training mode.

        Returns:
            The scores, `(batch,)`.
        """
        return self.finish(self.primitive(self.fields)(embeddings), training)

    def primitive(self, fields: Sequence[int]) -> Primitive:
        """Return the reduction that the equation needs, over slots with these `fields`."""
        raise NotImplementedError

    def finish(self, reduced: Tensor, training: bool = False) -> Tensor:
        """Map the primitive's result `(batch, size)` to the scores `(batch,)`."""
        return reduced[:, 0]

    @property
    def has_primitive(self) -> bool:
        """Whether this class itself defines `primitive`.

        An inherited one does not count, because the subclass may have changed the equation.
        """
        return "primitive" in vars(type(self))

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        """Return no mask, because the output has no slot axis."""

    def floats_per_row(self, width: int) -> int:
        """Return the size of the largest intermediate tensor per row, to choose a batch size by."""
        return len(self.fields) * width

    def from_fm(self, factors: np.ndarray) -> np.ndarray:
        """Convert a trained FM's factors into embedding rows that warm-start this interaction."""
        return np.tile(factors, self.vectors_per_feature())

    def field_pair_contributions(self, embeddings: Tensor) -> Tensor | None:
        """Attribute the score to pairs of fields, for explanations.

        Returns:
            `(batch, F, F)`, with half of each pair's term at [f, h] and half at [h, f]. The
            default, None, lets the caller derive the terms from gradients.
        """
        return None

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"fields": tuple(self.fields)}


class QuadraticInteraction(Interaction):
    """An interaction of the form s = sum_i <e_i, partner(e)_i> / 2.

    A subclass implements `partner`, which must be linear and symmetric in e. The score, its
    gradient and the exact split into context and item vectors are all derived from it.

    Args:
        fields: as for `Interaction`.
    """

    # False if the item fields are all treated alike, so that `Split` can sum them into one vector.
    is_field_dependent = True

    def partner(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        """Compute the vector that each slot's embedding is multiplied by, which is ds/de.

        Args:
            embeddings: `(batch, slots, width)`, for any subset of the model's slots.
            fields: the field of each of those slots.

        Returns:
            A tensor with the shape of `embeddings`.
        """
        raise NotImplementedError

    def pair_term(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        """Return the score `(batch,)` of any subset of slots; `fields` gives the field of each."""
        if self.has_primitive:
            return self.finish(self.primitive(fields)(embeddings))
        return _half_product(embeddings, self.partner(ops.stop_gradient(embeddings), fields))

    def score(self, embeddings: Tensor, training: bool = False) -> Tensor:
        return self.pair_term(embeddings, self.fields)


@ops.custom_gradient
def _half_product(embeddings: Tensor, partners: Tensor) -> Any:
    """Compute <e, partner(e)> / 2 with a custom gradient.

    By symmetry the gradient in e is the partner, so only the layer's own weights need a backward
    pass through `partner`.
    """

    def gradients(*arguments: Tensor, upstream: Tensor | None = None) -> tuple[Tensor, Tensor]:
        # Torch passes the upstream gradient by keyword, and the other backends by position.
        grad = (arguments[0] if upstream is None else upstream)[:, None, None]
        return grad * partners, grad / 2 * embeddings

    return ops.sum(embeddings * partners, axis=(1, 2)) / 2, gradients
