"""What an interaction is."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from fm_layers.common import Shape, Tensor
from fm_layers.primitives import Primitive


class Interaction(keras.layers.Layer):
    """Turns embeddings `(batch, slots, width)` into one number per row, `(batch, 1)`.

    A padded slot's embedding is zero, or masked. `fields` gives the field of each slot; by default
    every slot is a field, and a `Head` fills it in.
    """

    def __init__(self, fields: Sequence[int] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fields: Sequence[int] = tuple(fields or ())

    @property
    def field_count(self) -> int:
        return max(self.fields) + 1

    def vectors_per_feature(self) -> int:
        """A feature's row of the table holds this many vectors of `dim` numbers."""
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
        """Add the layer's own weights; `dim` and `field_count` are known by now."""

    def call(
        self, embeddings: Tensor, mask: Tensor | None = None, training: bool = False
    ) -> Tensor:
        if mask is not None:
            embeddings = ops.where(mask[..., None], embeddings, ops.zeros((), embeddings.dtype))
        return self.score(embeddings, training)[:, None]

    def score(self, embeddings: Tensor, training: bool = False) -> Tensor:
        """The layer's equation, as `(batch,)`. Write this, or `primitive` and `finish`."""
        return self.finish(self.primitive(self.fields)(embeddings), training)

    def primitive(self, fields: Sequence[int]) -> Primitive:
        """All that the equation needs to know of these slots."""
        raise NotImplementedError

    def finish(self, reduced: Tensor, training: bool = False) -> Tensor:
        """From the primitive's result to `(batch,)`."""
        return reduced[:, 0]

    @property
    def has_primitive(self) -> bool:
        """A subclass does not inherit this, since it may have changed the equation."""
        return "primitive" in vars(type(self))

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        """The slots are gone, and so is their mask."""

    def floats_per_row(self, width: int) -> int:
        """The size of the largest thing computed for one row, by which callers size batches."""
        return len(self.fields) * width

    def from_fm(self, factors: np.ndarray) -> np.ndarray:
        """Table rows with which this interaction starts out close to a trained FM."""
        return np.tile(factors, self.vectors_per_feature())

    def field_pair_contributions(self, embeddings: Tensor) -> Tensor | None:
        """A layer's own account of its result, `(batch, F, F)`, each pair half on either side.

        None leaves it to the caller, which can measure each pair with the other fields absent.
        """
        return None

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"fields": tuple(self.fields)}


class QuadraticInteraction(Interaction):
    """An interaction of the form s = sum_i <e_i, partner(e)_i> / 2.

    A subclass writes `partner`, which must be linear and symmetric in e. That one function
    gives the score, its gradient, and the exact split into context and item vectors.
    """

    tells_fields_apart = True

    def partner(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        """What each slot's embedding is multiplied by; `fields` may be any choice of slots."""
        raise NotImplementedError

    def pair_term(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        if self.has_primitive:
            return self.finish(self.primitive(fields)(embeddings))
        return _half_product(embeddings, self.partner(ops.stop_gradient(embeddings), fields))

    def score(self, embeddings: Tensor, training: bool = False) -> Tensor:
        return self.pair_term(embeddings, self.fields)


@ops.custom_gradient
def _half_product(embeddings: Tensor, partners: Tensor) -> Any:
    """<e, partner(e)> / 2. By symmetry its gradient in e is the partner, so only the layer's own
    weights need a backward pass through `partner`."""

    def gradients(*arguments: Tensor, upstream: Tensor | None = None) -> tuple[Tensor, Tensor]:
        slope = (arguments[0] if upstream is None else upstream)[:, None, None]
        return slope * partners, slope / 2 * embeddings

    return ops.sum(embeddings * partners, axis=(1, 2)) / 2, gradients
