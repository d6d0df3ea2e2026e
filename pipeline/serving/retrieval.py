"""The retrieval part of an export: its items, its users, and the items each user has seen."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fm_layers.head import Gathered
from pipeline.features.feedback import Feedback
from pipeline.features.fingerprints import as_tensor, fingerprint
from pipeline.features.keys import FIRST_VOCABULARY_ID
from pipeline.features.records import Rows
from pipeline.model.model import Model
from pipeline.serving.index import KeyIndex

Tensors = dict[str, tf.Tensor]


def _constant_variable(array: Any) -> tf.Variable:
    return tf.Variable(array, trainable=False)


class ExportedCatalogue:
    """The arrays and graph functions for top-k retrieval.

    `arrays` are saved by name, and `xfm recommend` reads them by name.

    Args:
        model: the model with the quantized weights that are served.
        feedback: the items, the users and their interactions.
        to_export_ids: maps the model's ids to the export's.
        look_up: maps one side's encoded features to their embedding rows.
    """

    def __init__(
        self,
        model: Model,
        feedback: Feedback,
        to_export_ids: Callable[[np.ndarray], tf.Tensor],
        look_up: Callable[[Tensors, str], Gathered],
    ) -> None:
        self.split, self.link, self.look_up = model.split, model.link, look_up
        items, users = feedback.catalogue, feedback.users
        self.index = KeyIndex("users", {"user": users.keys})
        arrays = {"item_names": as_tensor(items.names), "user_keys": users.keys}
        arrays |= {
            "user_names": as_tensor(users.names),
            "starts": feedback.starts,
            "seen": feedback.items,
        }

        def rows_of(side: str, rows: Rows) -> dict[str, Any]:
            return {f"{side}/{n}": to_export_ids(a) if n == "ids" else a for n, a in rows.items()}

        if self.split.is_dot_product:
            arrays["item_vectors"] = model.item_vectors(items.rows)
        else:
            arrays |= rows_of("item", items.rows)
        arrays |= rows_of("context", users.rows)
        self.arrays = {name: _constant_variable(array) for name, array in arrays.items()}

    def _embeddings(self, side: str, indices: tf.Tensor) -> Gathered:
        names = [name for name in self.arrays if name.startswith(f"{side}/")]
        return self.look_up(
            {n.partition("/")[2]: tf.gather(self.arrays[n], indices) for n in names}, side
        )

    def for_context(self, context: Gathered) -> Tensors:
        """Return each query's `vector` and `offset`, or without a dot product, all `logits`."""
        if self.split.is_dot_product:
            return {
                "vector": self.split.context_vectors(context),
                "offset": self.split.context_offset(context),
            }
        count = self.arrays["item_names"].shape[0]
        items = self._embeddings("item", tf.tile(tf.range(count), tf.shape(context.factors)[:1]))
        return {"logits": self.split.candidates(context, items, count)}

    def for_users(self, user_indices: tf.Tensor) -> Tensors:
        """Like `for_context`, with the context of each user's last row in the log."""
        return self.for_context(self._embeddings("context", user_indices))

    def top(self, context: Gathered, users: tf.Tensor | None, k: int) -> Tensors:
        """Return the top k items, excluding those that `users` have seen. "" pads a short list."""
        query, arrays = self.for_context(context), self.arrays
        products = tf.matmul(query["vector"], arrays["item_vectors"], transpose_b=True)
        if users is not None:
            shapes_match = tf.reduce_all(tf.shape(users) == tf.shape(products)[:1]) & (
                tf.rank(users) == 1
            )
            with tf.control_dependencies(
                [tf.raw_ops.Assert(condition=shapes_match, data=["inputs must be shaped [B]"])]
            ):
                user_indices = (
                    self.index(["user"], fingerprint(users)[None])[0] - FIRST_VOCABULARY_ID
                )
            starts, ends = (
                tf.gather(arrays["starts"], tf.maximum(user_indices + step, 0)) for step in (0, 1)
            )
            spans = tf.ragged.range(starts, ends)
            seen = tf.cast(tf.gather(arrays["seen"], spans.values), tf.int64)
            cells = tf.stack([spans.value_rowids(), seen], 1)
            products = tf.tensor_scatter_nd_update(
                products, cells, tf.fill(tf.shape(seen), -np.inf)
            )
        best, items = tf.math.top_k(products, min(k, arrays["item_names"].shape[0]))
        return {
            "item": tf.where(best > -np.inf, tf.gather(arrays["item_names"], items), ""),
            "score": tf.where(best > -np.inf, self.link(best + query["offset"][:, None]), 0.0),
        }
