"""The scoring head: all of the model except its embedding tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
from keras import ops

from fm_layers.common import Shape, Tensor, serializable
from fm_layers.interactions.base import Interaction
from fm_layers.linear import LinearTerm
from fm_layers.primitives import GroupSums, PowerSums, Primitive
from fm_layers.tower import Tower


class Gathered(NamedTuple):
    """A batch's looked-up linear weights and factors, and its values (None if all are 1)."""

    weights: Tensor  # (batch, slots, linear_width)
    factors: Tensor  # (batch, slots, factor_width)
    values: Tensor | None = None  # (batch, slots)

    @property
    def embeddings(self) -> Tensor:
        return self.factors if self.values is None else self.factors * self.values[..., None]

    def reduce(self, primitive: Primitive) -> Tensor:
        """Compute a primitive over the slots of each row."""
        vectors = getattr(self, primitive.of)
        values = self.values
        if primitive.magnitudes:
            vectors = ops.abs(vectors)
            if values is not None:
                values = ops.abs(ops.sign(values))
        return primitive(vectors if values is None else vectors * values[..., None])


class Reduced(dict[Primitive, Tensor]):
    """A batch given as precomputed results of primitives, which is all that most heads need."""

    def reduce(self, primitive: Primitive) -> Tensor:
        return self[primitive]


WEIGHT_SUM = PowerSums(1, of="weights")  # the linear term, sum_i w_i x_i


@serializable
class Head(keras.layers.Layer):
    """Scores rows whose embeddings have already been looked up.

        s = scale * (w0 + linear + interaction(e) + tower(E_1, ..., E_F)) + offset

    Takes the weights `(batch, slots, linear_width)`, the factors `(batch, slots, factor_width)`
    and optionally the values `(batch, slots)`; returns `(batch,)`. The cost is that of the
    interaction plus the tower's. The head does no lookups, so Keras's `fit`, a sparse training
    step and a serving graph can all share it. The non-trainable weight `calibration` holds
    (scale, offset).

    Args:
        fields: the field of each slot.
        dim: the embedding dimension.
        interaction: None, an `Interaction`, or any layer that maps `(batch, slots, dim)` to one
            number per row.
        tower: a `Tower`, or None.
        linear: the `kind` of the `LinearTerm`.

    Example:
        Head(range(5), 8, FM())(np.ones((32, 5, 1)), keras.random.normal((32, 5, 8)))
    """

    def __init__(
        self,
        fields: Sequence[int],
        dim: int,
        interaction: keras.layers.Layer | None,
        tower: Tower | None = None,
        linear: str = "weight",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.fields, self.field_count, self.dim = tuple(fields), max(fields) + 1, dim
        self.interaction, self.tower = interaction, tower
        self.linear = LinearTerm(fields, dim, linear, dtype=self.dtype_policy)
        self.linear_width = self.linear.width
        needs_factors = interaction is not None or tower is not None or linear != "weight"
        self.factor_width = dim if needs_factors else 0
        for layer in filter(None, (interaction, tower)):
            _adopt_policy(layer, self.dtype_policy)
        if isinstance(interaction, Interaction):
            if interaction.fields and tuple(interaction.fields) != self.fields:
                raise ValueError(
                    f"{interaction.name} has the fields {tuple(interaction.fields)}, but the model "
                    f"has {self.fields}. Create a new layer for each model, without `fields`"
                )
            interaction.fields = self.fields
            self.factor_width *= interaction.vectors_per_feature()

    def build(self, weights_shape: Shape | None = None) -> None:
        self.bias = self.add_weight(name="bias", shape=(), initializer="zeros")
        self.calibration = self.add_weight(
            name="calibration",
            shape=(2,),
            initializer=keras.initializers.Constant([1.0, 0.0]),
            trainable=False,
        )
        self.linear.build()
        if self.interaction is not None:  # a call also builds the sublayers of a user's layer
            self.interaction(
                ops.zeros((1, len(self.fields), self.factor_width), self.compute_dtype)
            )
        if self.tower is not None and not self.tower.built:
            self.tower.build((None, self.field_count * self.dim))

    def call(
        self,
        weights: Tensor,
        factors: Tensor,
        values: Tensor | None = None,
        training: bool = False,
        factors_mask: Tensor | None = None,
    ) -> Tensor:
        if factors_mask is not None:
            values = ops.cast(factors_mask, factors.dtype) * (1 if values is None else values)
        rows = Gathered(weights, factors, values)
        embeddings = rows.embeddings
        total = ops.sum(self.linear_contributions(rows, self.fields), axis=1)
        if self.interaction is not None:
            total += self.interact(embeddings, training)
        if self.tower is not None:
            total += self.tower(self.tower_input(embeddings, self.fields), training=training)[:, 0]
        return self.calibrate(total)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        """Return no mask, because the output has no slot axis."""

    @property
    def primitives(self) -> list[Primitive] | None:
        """The primitives that a `Reduced` batch must hold, or None if the head needs every slot."""
        layer = self.interaction
        needed: list[Primitive] = [WEIGHT_SUM]
        if isinstance(layer, Interaction) and layer.has_primitive:
            needed.append(layer.primitive(self.fields))
        elif layer is not None:
            return None
        if self.tower is not None:
            needed.append(GroupSums(self.fields, self.dim))
        return needed if self.linear.kind == "weight" else None

    def score(self, rows: Gathered | Reduced, training: bool = False) -> Tensor:
        """Return the logits `(batch,)` of a `Gathered` or a `Reduced` batch."""
        if isinstance(rows, Gathered):
            return self(*rows, training=training)
        layer = self.interaction
        total = rows[WEIGHT_SUM][:, 0]
        if layer is not None:
            total += layer.finish(rows[layer.primitive(self.fields)], training)
        if self.tower is not None:
            total += self.tower(rows[GroupSums(self.fields, self.dim)], training=training)[:, 0]
        return self.calibrate(total)

    def calibrate(self, total: Tensor) -> Tensor:
        """Add the bias to the summed terms, then apply the calibration's scale and offset."""
        return (total + self.bias) * self.calibration[0] + self.calibration[1]

    def interact(self, embeddings: Tensor, training: bool = False) -> Tensor:
        """Return the interaction's term as `(batch,)`."""
        assert self.interaction is not None
        return ops.reshape(self.interaction(embeddings, training=training), (-1,))

    def linear_contributions(self, rows: Gathered, fields: Sequence[int]) -> Tensor:
        """Return each slot's linear term, `(batch, slots)`."""
        vectors = self._mean_vector(rows.embeddings)
        return self.linear.contributions(rows.weights, vectors, rows.values, fields)

    def tower_input(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        """Concatenate the pooled embeddings E_f of `fields`, in ascending order of field."""
        return GroupSums(tuple(fields), self.dim)(embeddings)

    def _mean_vector(self, embeddings: Tensor) -> Tensor:
        """Average each feature's vectors, if it has several (FFM, higher-order FM)."""
        if self.factor_width <= self.dim:
            return embeddings
        shape = (-1, embeddings.shape[1], self.factor_width // self.dim, self.dim)
        return ops.mean(ops.reshape(embeddings, shape), axis=2)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "fields": self.fields,
            "dim": self.dim,
            "interaction": keras.saving.serialize_keras_object(self.interaction),
            "tower": keras.saving.serialize_keras_object(self.tower),
            "linear": self.linear.kind,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**deserialize_layers(config))


def _adopt_policy(layer: keras.layers.Layer, policy: keras.DTypePolicy) -> None:
    """Give `policy` to a layer and its sublayers, unless they have weights or their own policy."""
    uses_global_policy = layer.dtype_policy == keras.config.dtype_policy()
    if not layer.weights and uses_global_policy and layer.dtype_policy != policy:
        layer.dtype_policy = policy
        for inner in layer._layers:  # Keras has no public list, and torch hides them from `vars`
            _adopt_policy(inner, policy)


def deserialize_layers(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with its interaction and tower deserialized."""
    names = ("interaction", "tower")
    return config | {name: keras.saving.deserialize_keras_object(config[name]) for name in names}
