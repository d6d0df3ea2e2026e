"""Scoring many candidate items for one context, with the context's part computed once.

A row's slots are divided into context slots c and item slots t. The code only rearranges calls
to the head's own layers, so no model's equation is repeated here.
"""

from collections.abc import Sequence

import numpy as np
from keras import ops

from fm_layers.common import Tensor, pool
from fm_layers.head import Gathered, Head
from fm_layers.interactions.base import Interaction, QuadraticInteraction


class Split:
    """A head whose fields are divided between context and item.

    A quadratic interaction Q splits exactly: Q(c + t) = Q(c) + Q(t) + <partner(c), t>. So do
    the tower's first matrix product and a primitive. Any other layer is run on each candidate's
    whole row.
    """

    def __init__(self, head: Head, item_fields: Sequence[int]) -> None:
        self.head = head
        is_item = np.isin(head.fields, item_fields)
        self.item_slots, self.context_slots = np.flatnonzero(is_item), np.flatnonzero(~is_item)
        self.item_fields = [head.fields[slot] for slot in self.item_slots]
        self.context_fields = [head.fields[slot] for slot in self.context_slots]
        self.slot_order = np.argsort(np.concatenate([self.context_slots, self.item_slots]))
        layer = head.interaction
        self.quadratic = layer if isinstance(layer, QuadraticInteraction) else None

    @property
    def is_dot_product(self) -> bool:
        """Whether the score is a dot product of a context vector and an item vector."""
        return self.head.tower is None and self.head.interaction is self.quadratic

    def sides(self, rows: Gathered) -> tuple[Gathered, Gathered]:
        """Split whole rows into their context slots and their item slots."""
        context, items = (
            Gathered(*(part if part is None else ops.take(part, slots, axis=1) for part in rows))
            for slots in (self.context_slots, self.item_slots)
        )
        return context, items

    def candidates(self, context: Gathered, items: Gathered, count: Tensor) -> Tensor:
        """Score `batch` contexts, each with `count` consecutive `items`: `(batch, count)`."""
        head = self.head
        layer = head.interaction
        batch = ops.shape(context.factors)[0]
        total = self._side_score(context, self.context_fields)[:, None]
        total += ops.reshape(self._side_score(items, self.item_fields), (batch, count))
        if self.quadratic is not None:
            partners = self._context_partners(context)
            vectors = self._item_embedding(items)
            vectors = ops.reshape(vectors, (batch, count, vectors.shape[-1]))
            total += ops.squeeze(ops.matmul(vectors, partners[..., None]), -1)
        elif isinstance(layer, Interaction) and layer.has_primitive:
            reduced = layer.primitive(head.fields).for_candidates(
                context.embeddings, items.embeddings, count
            )
            total += ops.reshape(layer.finish(reduced), (batch, count))
        elif layer is not None:
            whole = self._join(ops.repeat(context.embeddings, count, axis=0), items.embeddings)
            total += ops.reshape(head.interact(whole), (batch, count))
        if head.tower is not None:
            shared = self._project(context, self.context_fields)
            width = shared.shape[-1]
            by_item = ops.reshape(self._project(items, self.item_fields), (batch, count, width))
            deep = head.tower.finish(ops.reshape(by_item + shared[:, None], (-1, width)))
            total += ops.reshape(deep, (batch, count))
        return head.calibrate(total)

    def context_vectors(self, context: Gathered) -> Tensor:
        """Return vectors such that score = <context vector, item vector> + `context_offset`."""
        self._require_dot_product()
        parts = [] if self.quadratic is None else [self._context_partners(context)]
        ones = ops.ones((ops.shape(context.factors)[0], 1))
        return ops.concatenate([*parts, ones], axis=1) * self.head.calibration[0]

    def context_offset(self, context: Gathered) -> Tensor:
        """Return the part of the score that is the same for every item."""
        return self.head.calibrate(self._side_score(context, self.context_fields))

    def item_vectors(self, items: Gathered) -> Tensor:
        """Return each item's pooled embeddings, followed by the score of its own slots."""
        self._require_dot_product()
        parts = [] if self.quadratic is None else [self._item_embedding(items)]
        return ops.concatenate([*parts, self._side_score(items, self.item_fields)[:, None]], axis=1)

    def _require_dot_product(self) -> None:
        if not self.is_dot_product:
            raise ValueError("only a quadratic interaction with no tower splits into two vectors")

    def _side_score(self, rows: Gathered, fields: list[int]) -> Tensor:
        """Sum the linear and quadratic terms that involve only one side's slots."""
        total = ops.sum(self.head.linear_contributions(rows, fields), axis=1)
        if self.quadratic is not None:
            total += self.quadratic.pair_term(rows.embeddings, fields)
        return total

    def _join(self, context: Tensor, items: Tensor) -> Tensor:
        return ops.take(ops.concatenate([context, items], axis=1), self.slot_order, axis=1)

    def _item_groups(self) -> tuple[np.ndarray, np.ndarray]:
        """Group the item slots that have equal partners, whose embeddings can be summed.

        Returns the first slot of each group, and the group of each item slot.
        """
        assert self.quadratic is not None
        keys = np.array(self.item_fields)
        if not self.quadratic.is_field_dependent:
            keys = np.zeros_like(keys)
        _, first, groups = np.unique(keys, return_index=True, return_inverse=True)
        return self.item_slots[first], groups

    def _context_partners(self, context: Gathered) -> Tensor:
        """Compute partner(c) at each group of item slots, flattened."""
        assert self.quadratic is not None
        slots, _ = self._item_groups()
        padded = ops.pad(context.embeddings, [(0, 0), (0, len(slots)), (0, 0)])
        fields = self.context_fields + [self.head.fields[slot] for slot in slots]
        partners = self.quadratic.partner(padded, fields)[:, -len(slots) :]
        return ops.reshape(partners, (-1, len(slots) * self.head.factor_width))

    def _item_embedding(self, items: Gathered) -> Tensor:
        slots, groups = self._item_groups()
        pooled = pool(items.embeddings, groups.tolist(), len(slots))
        return ops.reshape(pooled, (-1, len(slots) * self.head.factor_width))

    def _project(self, rows: Gathered, fields: list[int]) -> Tensor:
        """Compute one side's part of the tower's first matrix product."""
        head = self.head
        assert head.tower is not None
        columns = (np.unique(fields)[:, None] * head.dim + np.arange(head.dim)).ravel()
        return head.tower.project(head.tower_input(rows.embeddings, fields), columns)
