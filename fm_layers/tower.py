"""The deep tower."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras
import numpy as np
from keras import ops

from fm_layers.common import BATCH_NORM_MOMENTUM, Shape, Tensor, serializable


@serializable
class Tower(keras.layers.Layer):
    """A multi-layer perceptron with one output.

        h <- dropout(relu(batch_norm(h W + b))) for each of `layers`;   s = <p, h>

    `(batch, ...)` -> `(batch, 1)`. All axes after the batch axis are flattened, so it takes
    embeddings `(batch, slots, dim)` as well as `(batch, inputs)`. Parameters and cost are about
    the sum of the products of adjacent widths. Guo et al. 2017, "DeepFM".

    Args:
        layers: the width of each hidden layer.
        dropout: the dropout rate after each hidden layer.
        batch_norm: whether to apply batch normalization before each activation.

    Example:
        Tower([64, 32], dropout=0.1)(keras.random.normal((32, 5, 8)))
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
            keras.layers.BatchNormalization(momentum=BATCH_NORM_MOMENTUM, **policy)
            for _ in layers
            if batch_norm
        ]
        self.dropouts = [keras.layers.Dropout(dropout, **policy) for _ in layers if dropout]

    def build(self, input_shape: Shape) -> None:
        if None in input_shape[1:]:
            raise ValueError(
                f"{self.name} needs a fixed size for every axis after the batch axis, but got the "
                f"shape {input_shape}. Pad or pool the inputs to a fixed size"
            )
        shapes = list(pairwise((math.prod(input_shape[1:]), *self.widths, 1)))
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

    def call(self, inputs: Tensor, mask: Tensor | None = None, training: bool = False) -> Tensor:
        if mask is not None:
            inputs = ops.where(mask[..., None], inputs, ops.zeros((), inputs.dtype))
        if len(inputs.shape) != 2:
            inputs = ops.reshape(inputs, (-1, math.prod(inputs.shape[1:])))
        return self.finish(self.project(inputs), training)

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        """Return no mask, because the output has no slot axis."""

    def project(self, inputs: Tensor, columns: np.ndarray | None = None) -> Tensor:
        """Multiply flat inputs by the first kernel.

        If `inputs` holds only some `columns` of the full input, the result is a partial product.
        The partial products of disjoint columns add up to the full one.
        """
        kernel = self.kernels[0]
        return ops.matmul(inputs, kernel if columns is None else ops.take(kernel, columns, axis=0))

    def finish(self, hidden: Tensor, training: bool = False) -> Tensor:
        """Apply the rest of the network to the result of `project`, giving `(batch, 1)`."""
        for depth, bias in enumerate(self.biases):
            hidden = hidden + bias
            if self.norms:
                hidden = self.norms[depth](hidden, training=training)
            hidden = ops.relu(hidden)
            if self.dropouts:
                hidden = self.dropouts[depth](hidden, training=training)
            hidden = ops.matmul(hidden, self.kernels[depth + 1])
        return hidden
