"""The deep tower."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras
import numpy as np
from keras import ops

from fm_layers.common import Shape, Tensor, serializable


@serializable
class Tower(keras.layers.Layer):
    """A multi-layer perceptron that ends in one number.

        h <- dropout(relu(batch_norm(h W + b))) for each of `layers`;   s = <p, h>

    `(batch, inputs)` -> `(batch, 1)`. Parameters and cost are the sum of the products of
    neighbouring widths. Guo et al. 2017, "DeepFM".

    Args:
        layers: the width of each hidden layer.
        dropout: the rate after each.
        batch_norm: whether to normalise before each activation.

    Example:
        Tower([64, 32], dropout=0.1)(keras.random.normal((32, 40)))
    """

    def __init__(
        self,
        layers: Sequence[int] = (256, 128),
        dropout: float = 0.0,
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.widths, self.dropout, self.batch_norm = tuple(layers), dropout, batch_norm
        policy = {"dtype": self.dtype_policy}
        self.norms = [
            keras.layers.BatchNormalization(momentum=0.9, **policy) for _ in layers if batch_norm
        ]
        self.dropouts = [keras.layers.Dropout(dropout, **policy) for _ in layers if dropout]

    def build(self, input_shape: Shape) -> None:
        shapes = list(pairwise((input_shape[-1], *self.widths, 1)))
        self.kernels = [
            self.add_weight(name=f"kernel_{depth}", shape=shape, initializer="glorot_uniform")
            for depth, shape in enumerate(shapes)
        ]
        self.biases = [
            self.add_weight(name=f"bias_{depth}", shape=(width,), initializer="zeros")
            for depth, width in enumerate(self.widths)
        ]
        for norm, width in zip(self.norms, self.widths, strict=False):
            norm.build((None, width))

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        return self.finish(self.project(inputs), training)

    def project(self, inputs: Tensor, columns: np.ndarray | None = None) -> Tensor:
        """The first product, over all inputs or only `columns`. Parts of it can be added up."""
        kernel = self.kernels[0]
        return ops.matmul(inputs, kernel if columns is None else ops.take(kernel, columns, axis=0))

    def finish(self, hidden: Tensor, training: bool = False) -> Tensor:
        """Everything after the first product."""
        for depth, bias in enumerate(self.biases):
            hidden = hidden + bias
            if self.norms:
                hidden = self.norms[depth](hidden, training=training)
            hidden = ops.relu(hidden)
            if self.dropouts:
                hidden = self.dropouts[depth](hidden, training=training)
            hidden = ops.matmul(hidden, self.kernels[depth + 1])
        return hidden
