"""What an export needs to recommend: its items, its users, and what each of those has seen."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fm_layers.head import Gathered
from pipeline.features.feedback import Feedback
from pipeline.features.fingerprints import as_tensor, fingerprint
from pipeline.features.keys import FIRST_OWNED
from pipeline.features.records import Rows
from pipeline.model.model import Model
from pipeline.serving.index import KeyIndex

Tensors = dict[str, tf.Tensor]


def _stored(array: Any) -> tf.Variable:
    return tf.Variable(array, trainable=False)


class ExportedCatalogue:
    """`arrays` are saved under their names, which is how `xfm recommend` finds them.

    Args:
        model: with the numbers that are served.
        renumbered: from the model's ids to the export's.
        looked_up: from a side's features to its rows of the tables.
    """

    def __init__(
        self,
        model: Model,
        feedback: Feedback,
        renumbered: Callable[[np.ndarray], tf.Tensor],
        looked_up: Callable[[Tensors, str], Gathered],
    ) -> None:
        self.split, self.link, self.looked_up = model.split, model.link, looked_up
        items, users = feedback.catalogue, feedback.users
        self.index = KeyIndex("users", {"user": users.keys})
        arrays = {"item_names": as_tensor(items.names), "user_keys": users.keys}
        arrays |= {
            "user_names": as_tensor(users.names),
            "starts": feedback.starts,
            "seen": feedback.items,
        }

        def rows_of(side: str, rows: Rows) -> dict[str, Any]:
            return {f"{side}/{n}": renumbered(a) if n == "ids" else a for n, a in rows.items()}

        if self.split.is_dot_product:
            arrays["item_vectors"] = model.item_vectors(items.rows)
        else:
            arrays |= rows_of("item", items.rows)
        arrays |= rows_of("context", users.rows)
        self.arrays = {name: _stored(array) for name, array in arrays.items()}

    def _members(self, side: str, picks: tf.Tensor) -> Gathered:
        names = [name for name in self.arrays if name.startswith(f"{side}/")]
        return self.looked_up(
            {n.partition("/")[2]: tf.gather(self.arrays[n], picks) for n in names}, side
        )

    def for_context(self, context: Gathered) -> Tensors:
        """A `vector` and an `offset` for each query, or else its `logits` for every item."""
        if self.split.is_dot_product:
            return {
                "vector": self.split.context_vectors(context),
                "offset": self.split.context_offset(context),
            }
        count = self.arrays["item_names"].shape[0]
        items = self._members("item", tf.tile(tf.range(count), tf.shape(context.factors)[:1]))
        return {"logits": self.split.candidates(context, items, count)}

    def for_users(self, places: tf.Tensor) -> Tensors:
        """The same, in the context of each one's last row."""
        return self.for_context(self._members("context", places))

    def top(self, context: Gathered, users: tf.Tensor | None, k: int) -> Tensors:
        """With `users`, their seen items are left out. The item "" fills a list that runs short."""
        query, arrays = self.for_context(context), self.arrays
        products = tf.matmul(query["vector"], arrays["item_vectors"], transpose_b=True)
        if users is not None:
            fits = tf.reduce_all(tf.shape(users) == tf.shape(products)[:1]) & (tf.rank(users) == 1)
            with tf.control_dependencies(
                [tf.raw_ops.Assert(condition=fits, data=["inputs must be shaped [B]"])]
            ):
                places = self.index(["user"], fingerprint(users)[None])[0] - FIRST_OWNED
            starts, ends = (
                tf.gather(arrays["starts"], tf.maximum(places + step, 0)) for step in (0, 1)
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
