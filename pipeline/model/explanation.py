"""Dividing a logit among fields and pairs of fields."""

import numpy as np
import tensorflow as tf

from fm_layers import Head, Interaction
from fm_layers.head import Gathered


def contributions(head: Head, rows: Gathered) -> dict[str, tf.Tensor]:
    """`logit`, and the parts that add up to it.

    `bias`, `tower` and `higher_order` are `(batch,)`, `fields` is `(batch, F)`, and `pairs` is
    `(batch, F, F)` with each pair once, on or above the diagonal. `higher_order` is what an
    interaction adds beyond its pairs; it is zero for FM and its field-aware relatives.
    """
    embeddings, count = rows.embeddings, head.field_count
    membership = np.eye(count, dtype=np.float32)[list(head.fields)]
    zero = tf.zeros(tf.shape(embeddings)[:1])
    pairs, interaction, tower = tf.zeros([tf.size(zero), count, count]), zero, zero
    if head.interaction is not None:
        interaction, halves = head.interact(embeddings), _pair_halves(head, embeddings, membership)
        upper = np.triu(np.ones((count, count), np.float32)) - np.eye(count, dtype=np.float32) / 2
        pairs = (halves + tf.transpose(halves, [0, 2, 1])) * upper
    if head.tower is not None:
        tower = head.tower(head.tower_input(embeddings, head.fields))[:, 0]
    scaled = {
        "fields": head.linear_contributions(rows, head.fields) @ membership,
        "pairs": pairs,
        "higher_order": interaction - tf.reduce_sum(pairs, [1, 2]),
        "tower": tower,
    }
    parts = {name: part * head.calibration[0] for name, part in scaled.items()}
    return {"logit": head(*rows), "bias": head.calibrate(zero)} | parts


def _pair_halves(head: Head, embeddings: tf.Tensor, membership: np.ndarray) -> tf.Tensor:
    """[f, h]: half of what field h adds to a row that holds only field f, to first order."""
    layer = head.interaction
    if (
        isinstance(layer, Interaction)
        and (given := layer.field_pair_contributions(embeddings)) is not None
    ):
        return given
    slots, width = embeddings.shape[1:]
    alone = tf.reshape(embeddings[:, None] * membership.T[..., None], [-1, slots, width])
    with tf.GradientTape() as tape:
        tape.watch(alone)
        scores = head.interact(alone)
    slopes = tf.reshape(tape.gradient(scores, alone), [-1, head.field_count, slots, width])
    return tf.reduce_sum(slopes * embeddings[:, None], -1) @ membership / 2
