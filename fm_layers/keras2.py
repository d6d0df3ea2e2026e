"""A bridge to Keras 2, on which TensorFlow Recommenders is built."""

from typing import Any

import keras


def as_keras2(layer: keras.layers.Layer) -> Any:
    """Wrap a Keras 3 layer so that a Keras 2 model, such as a `tfrs.Model`, trains it.

    Keras 2 runs a Keras 3 layer without an error, but does not track or train its weights.

    Args:
        layer: any Keras 3 layer or model, on the TensorFlow backend.

    Returns:
        A `tf_keras` layer with the same weights.

    Example:
        as_keras2(DeepXFM(100, 3, 8, FM()))(np.array([[3, 41, 97]]))
    """
    import tf_keras

    class Keras3Layer(tf_keras.layers.Layer):
        def call(self, inputs: Any, training: bool = False) -> Any:
            outputs = layer(inputs, training=training)
            if not self.weights:  # the inner layer is only built by its first call
                self.inner_variables = [variable.value for variable in layer.variables]
            return outputs

    return Keras3Layer(name=layer.name, trainable=layer.trainable)
