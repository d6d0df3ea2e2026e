"""Attributing a logit to fields and pairs of fields."""

import numpy as np
import tensorflow as tf

from fm_layers import Head, Interaction
from fm_layers.head import Gathered


def contributions(head: Head, rows: Gathered) -> dict[str, tf.Tensor]:
    """Return `logit` and the terms that add up to it.

    `bias`, `tower` and `higher_order` are `(batch,)`, `fields` is `(batch, F)`, and `pairs` is
    `(batch, F, F)` with each pair once, on or above the diagonal. `higher_order` is what an
    interaction adds beyond its pairs; it is zero for FM and its field-aware relatives.
    """
    embeddings = rows.embeddings
    count = head.field_count
    one_hot = np.eye(count, dtype=np.float32)[list(head.fields)]
    zero = tf.zeros(tf.shape(embeddings)[:1])
    pairs = tf.zeros([tf.size(zero), count, count])
    interaction = tower = zero
    if head.interaction is not None:
        interaction = head.interact(embeddings)
        halves = _pair_halves(head, embeddings, one_hot)
        upper = np.triu(np.ones((count, count), np.float32)) - np.eye(count, dtype=np.float32) / 2
        pairs = (halves + tf.transpose(halves, [0, 2, 1])) * upper
    if head.tower is not None:
        tower = head.tower(head.tower_input(embeddings, head.fields))[:, 0]
    uncalibrated = {
        "fields": head.linear_contributions(rows, head.fields) @ one_hot,
        "pairs": pairs,
        "higher_order": interaction - tf.reduce_sum(pairs, [1, 2]),
        "tower": tower,
    }
    parts = {name: part * head.calibration[0] for name, part in uncalibrated.items()}
    return {"logit": head(*rows), "bias": head.calibrate(zero)} | parts


def _pair_halves(head: Head, embeddings: tf.Tensor, one_hot: np.ndarray) -> tf.Tensor:
    """Return half of each field pair's term, `(batch, F, F)`.

    Unless the layer supplies it, [f, h] is half of the first-order change in the score when field h
    is added to a row that holds only field f.
    """
    layer = head.interaction
    if isinstance(layer, Interaction):
        halves = layer.field_pair_contributions(embeddings)
        if halves is not None:
            return halves
    slots, width = embeddings.shape[1:]
    single_field = tf.reshape(embeddings[:, None] * one_hot.T[..., None], [-1, slots, width])
    with tf.GradientTape() as tape:
        tape.watch(single_field)
        scores = head.interact(single_field)
    gradients = tf.reshape(
        tape.gradient(scores, single_field), [-1, head.field_count, slots, width]
    )
    return tf.reduce_sum(gradients * embeddings[:, None], -1) @ one_hot / 2
