"""The complete Keras model."""

from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops
from keras.backend import standardize_dtype

from fm_layers.common import Tensor, serializable
from fm_layers.embedding import FeatureTable
from fm_layers.head import Head, deserialize_layers
from fm_layers.tower import Tower


@serializable
class DeepXFM(keras.Model):
    """A linear term, any interaction and an optional deep tower over shared embeddings.

        s = activation(w0 + linear + interaction(e) + tower(E_1, ..., E_F))

    Takes integer `ids`, or a pair `(ids, values)`, shaped `(batch, slots)`; returns
    `(batch, 1)`. Lists for a ranking loss, `(lists, size, slots)`, give `(lists, size)`. With no
    `activation` the result is a logit. The cost is that of the interaction plus the tower's.
    Guo et al. 2017, "DeepFM", generalized so that any interaction can replace the FM.

    Args:
        rows: the number of rows in the embedding table; every id must be below it.
        fields: the number of fields, or the field of each slot, as in `[0, 1, 2, 2, 2]`.
        dim: the embedding dimension.
        interaction: a layer such as `FM()`. None gives a linear model, or Wide & Deep with a tower.
        tower: a `Tower`, or None.
        linear: the `kind` of the `LinearTerm`.
        init_scale: the standard deviation of the initial embeddings.
        activation: the name of a Keras activation to apply to the logit, such as "sigmoid".

    Example:
        DeepXFM(100, 3, 8, FM(), Tower([32]))(np.array([[3, 41, 97]]))
    """

    def __init__(
        self,
        rows: int,
        fields: int | Sequence[int],
        dim: int,
        interaction: keras.layers.Layer | None,
        tower: Tower | None = None,
        linear: str = "weight",
        init_scale: float = 0.05,
        activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.activation = activation
        slot_fields = range(fields) if isinstance(fields, int) else fields
        self.head = Head(slot_fields, dim, interaction, tower, linear, dtype=self.dtype_policy)
        self.linear_table = FeatureTable(rows, self.head.linear_width, 0.0, dtype=self.dtype_policy)
        self.factor_table = FeatureTable(
            rows, self.head.factor_width, init_scale, dtype=self.dtype_policy
        )
        self._input_dtypes = ["int32"]

    def build(self, input_shape: Any = None) -> None:
        for layer in (self.linear_table, self.factor_table, self.head):
            if not layer.built:
                layer.build(None)

    def call(self, inputs: Tensor | tuple[Tensor, Tensor], training: bool = False) -> Tensor:
        ids, values = inputs if isinstance(inputs, tuple | list) else (inputs, None)
        slots = len(self.head.fields)
        self._input_dtypes = [
            standardize_dtype(each.dtype) for each in (ids, values) if each is not None
        ]
        if ids.shape[-1] != slots:
            raise ValueError(f"expected {slots} slots per row, but ids has the shape {ids.shape}")
        flat_ids = ops.reshape(ids, (-1, slots))
        if values is not None:
            values = ops.reshape(ops.cast(values, self.compute_dtype), (-1, slots))
        scores = self.head(
            self.linear_table(flat_ids), self.factor_table(flat_ids), values, training=training
        )
        scores = ops.reshape(scores, (-1, 1) if len(ids.shape) == 2 else ops.shape(ids)[:-1])
        return keras.activations.get(self.activation)(scores)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Export like `keras.Model.export`, by default with the input dtypes of the last call.

        Keras's own default signature would declare the ids as floats.
        """
        shape = None, len(self.head.fields)
        specs = [
            keras.InputSpec(dtype, shape, name=name)
            for dtype, name in zip(self._input_dtypes, ("ids", "values"), strict=False)
        ]
        if not input_signature:
            input_signature = [tuple(specs) if len(specs) > 1 else specs[0]]
        super().export(filepath, format, verbose, input_signature, **kwargs)

    def get_config(self) -> dict[str, Any]:
        table = self.factor_table
        settings = {
            "rows": table.rows,
            "init_scale": table.init_scale,
            "activation": self.activation,
        }
        return self.head.get_config() | settings | {"name": self.name, "trainable": self.trainable}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**deserialize_layers(config))
