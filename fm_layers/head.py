"""The whole model except its tables."""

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
    """A batch's rows of the two tables, and its values (None when all are 1)."""

    weights: Tensor  # (batch, slots, linear_width)
    factors: Tensor  # (batch, slots, factor_width)
    values: Tensor | None = None  # (batch, slots)

    @property
    def embeddings(self) -> Tensor:
        return self.factors if self.values is None else self.factors * self.values[..., None]

    def reduce(self, primitive: Primitive) -> Tensor:
        numbers, values = getattr(self, primitive.of), self.values
        if primitive.magnitudes:
            numbers, values = (
                ops.abs(numbers),
                values if values is None else ops.abs(ops.sign(values)),
            )
        return primitive(numbers if values is None else numbers * values[..., None])


class Reduced(dict[Primitive, Tensor]):
    """A batch as the results of primitives, which is all that most heads need."""

    def reduce(self, primitive: Primitive) -> Tensor:
        return self[primitive]


WEIGHT_SUM = PowerSums(1, of="weights")


@serializable
class Head(keras.layers.Layer):
    """Scores rows whose vectors have already been gathered.

        s = scale * (w0 + linear + interaction(e) + tower(E_1, ..., E_F)) + offset

    Takes the three parts of `Gathered`; returns `(batch,)`. It never sees a table, so stock
    `fit`, a step that updates single rows and a serving graph can all run this one equation.
    `calibration` holds (scale, offset), which gradient descent leaves alone.

    `interaction` is None, an `Interaction`, or any layer from `(batch, slots, dim)` to one
    number per row. `fields` gives the field of each slot.

    Args:
        fields, dim, interaction, tower, linear: as for `DeepXFM`.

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
        self.factor_width = 0 if (interaction, tower, linear) == (None, None, "weight") else dim
        for layer in filter(None, (interaction, tower)):
            _adopt_policy(layer, self.dtype_policy)
        if isinstance(interaction, Interaction):
            if interaction.fields and tuple(interaction.fields) != self.fields:
                raise ValueError(
                    f"{interaction.name} has the fields {tuple(interaction.fields)}, and the model "
                    f"{self.fields}. Give each model a layer of its own, with no fields"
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
        """The slots are gone, and so is their mask."""

    @property
    def primitives(self) -> list[Primitive] | None:
        """What `Reduced` rows must hold. None if the head needs every slot."""
        layer, found = self.interaction, list[Primitive]([WEIGHT_SUM])
        if isinstance(layer, Interaction) and layer.has_primitive:
            found.append(layer.primitive(self.fields))
        elif layer is not None:
            return None
        found += [] if self.tower is None else [GroupSums(self.fields, self.dim)]
        return found if self.linear.kind == "weight" else None

    def score(self, rows: Gathered | Reduced, training: bool = False) -> Tensor:
        """`call`, on either form of a batch."""
        if isinstance(rows, Gathered):
            return self(*rows, training=training)
        layer, total = self.interaction, rows[WEIGHT_SUM][:, 0]
        if layer is not None:
            total += layer.finish(rows[layer.primitive(self.fields)], training)
        if self.tower is not None:
            total += self.tower(rows[GroupSums(self.fields, self.dim)], training=training)[:, 0]
        return self.calibrate(total)

    def calibrate(self, total: Tensor) -> Tensor:
        return (total + self.bias) * self.calibration[0] + self.calibration[1]

    def interact(self, embeddings: Tensor, training: bool = False) -> Tensor:
        assert self.interaction is not None
        return ops.reshape(self.interaction(embeddings, training=training), (-1,))

    def linear_contributions(self, rows: Gathered, fields: Sequence[int]) -> Tensor:
        vectors = self._one_vector(rows.embeddings)
        return self.linear.contributions(rows.weights, vectors, rows.values, fields)

    def tower_input(self, embeddings: Tensor, fields: Sequence[int]) -> Tensor:
        """E_f of each of `fields` in rising order, side by side."""
        return GroupSums(tuple(fields), self.dim)(embeddings)

    def _one_vector(self, embeddings: Tensor) -> Tensor:
        """Where a feature has several vectors (FFM, higher-order FM), their mean."""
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
        return cls(**with_layers(config))


def _adopt_policy(layer: keras.layers.Layer, policy: keras.DTypePolicy) -> None:
    """For a layer that has no weights yet, and only the global policy."""
    if not layer.weights and layer.dtype_policy == keras.config.dtype_policy() != policy:
        layer.dtype_policy = policy
        for inner in layer._layers:  # Keras has no public list, and torch hides them from `vars`
            _adopt_policy(inner, policy)


def with_layers(config: dict[str, Any]) -> dict[str, Any]:
    """`config` with its interaction and tower turned back into layers."""
    names = ("interaction", "tower")
    return config | {name: keras.saving.deserialize_keras_object(config[name]) for name in names}
