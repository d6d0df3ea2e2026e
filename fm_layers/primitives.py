"""Model-independent reductions over a row's slots, from which the interactions are built.

Each maps `(batch, slots, width)` to `(batch, size)`. These are the portable implementations, in
Keras ops. A trainer may instead compute one directly from the embedding table, and pass the result
to `Head.score`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from keras import ops

from fm_layers.common import Tensor, constant, pool

MASKED_LOGIT = -1e4  # finite even in float16, so that a row with no pair gives 0 and not NaN


@dataclass(frozen=True, kw_only=True)
class Primitive:
    """A reduction over slots. It is hashable, so that it can be a key of `Reduced`."""

    of: str = "factors"  # the input, "factors" or "weights", which is scaled by the slots' values
    magnitudes: bool = False  # use the input's absolute values, and 1 for each nonzero slot value
    variables: tuple[Tensor, ...] = field(default=(), compare=False)  # the layer weights it reads

    def size(self, width: int) -> int:
        """Return the length of one row's result, for embeddings of this width."""
        return 1

    def __call__(self, embeddings: Tensor) -> Tensor:
        raise NotImplementedError

    def for_candidates(self, context: Tensor, items: Tensor, count: Tensor) -> Tensor:
        """Reduce each row of `context` slots together with each of its `count` rows of `items`.

        The default is only correct for a primitive that is a sum over slots.
        """
        return ops.repeat(self(context), count, axis=0) + self(items)


@dataclass(frozen=True)
class PowerSums(Primitive):
    """The concatenation of sum_i e_i, sum_i e_i^2 and so on up to `degree`."""

    degree: int

    def size(self, width: int) -> int:
        return self.degree * width

    def __call__(self, embeddings: Tensor) -> Tensor:
        powers = [embeddings]
        while len(powers) < self.degree:
            powers.append(powers[-1] * embeddings)
        return ops.concatenate([ops.sum(power, axis=1) for power in powers], axis=1)


@dataclass(frozen=True)
class Grouped(Primitive):
    """A primitive over groups of slots, usually fields.

    `groups` gives each slot's group. An embedding is one or more blocks of length `dim`.
    """

    groups: tuple[int, ...]
    dim: int

    def for_candidates(self, context: Tensor, items: Tensor, count: Tensor) -> Tensor:
        raise NotImplementedError("use `QuadraticInteraction.partner` to score candidates")

    def pooled(self, embeddings: Tensor) -> tuple[np.ndarray, Tensor]:
        """Return the groups that occur, and the sum E_g of each."""
        present, ranks = np.unique(self.groups, return_inverse=True)
        return present, pool(embeddings, ranks.tolist(), len(present))

    def within_group_dots(self, pooled: Tensor, embeddings: Tensor) -> Tensor:
        """Sum the dot products of the pairs inside each group: (|E_g|^2 - sum_i |e_i|^2) / 2."""
        squares = self.pooled(ops.sum(ops.square(embeddings), axis=2, keepdims=True))[1]
        return (ops.sum(ops.square(pooled), axis=2) - squares[..., 0]) / 2


@dataclass(frozen=True)
class GroupSums(Grouped):
    """The concatenation of each group's sum E_g, averaged over its blocks."""

    def size(self, width: int) -> int:
        return len(set(self.groups)) * self.dim

    def __call__(self, embeddings: Tensor) -> Tensor:
        present, pooled = self.pooled(embeddings)
        blocks = embeddings.shape[2] // self.dim
        if blocks > 1:
            pooled = ops.mean(ops.reshape(pooled, (-1, len(present), blocks, self.dim)), axis=2)
        return ops.reshape(pooled, (-1, len(present) * self.dim))


@dataclass(frozen=True)
class FieldAwareDots(Grouped):
    """sum_{i<j} <e_i[g(j)], e_j[g(i)]>: each embedding has one block for each group."""

    def __call__(self, embeddings: Tensor) -> Tensor:
        present, pooled = self.pooled(embeddings)
        blocks = embeddings.shape[2] // self.dim

        def take_blocks(vectors: Tensor, position: np.ndarray, block: np.ndarray) -> Tensor:
            flat = ops.reshape(vectors, (-1, vectors.shape[1] * blocks, self.dim))
            return ops.take(flat, (position * blocks + block).astype("int32"), axis=1)

        first, second = np.triu_indices(len(present), 1)
        left = take_blocks(pooled, first, present[second])
        right = take_blocks(pooled, second, present[first])
        total = ops.sum(left * right, axis=(1, 2))
        if len(present) < len(self.groups):  # some group has several slots
            own = take_blocks(embeddings, np.arange(len(self.groups)), np.array(self.groups))
            total += ops.sum(self.within_group_dots(self.pooled(own)[1], own), axis=1)
        return total[:, None]


@dataclass(frozen=True)
class WeightedDots(Grouped):
    """sum_{i<j} r_g(i)g(j) <e_i, e_j>. Its variable is r's upper triangle, row by row."""

    def __call__(self, embeddings: Tensor) -> Tensor:
        present, pooled = self.pooled(embeddings)
        [triangle] = self.variables
        group_count = int((2 * triangle.shape[0]) ** 0.5)  # the triangle has n(n+1)/2 entries
        indices = triangle_indices(group_count)[np.ix_(present, present)]
        weights = ops.take(triangle, indices, axis=0)
        off_diagonal = weights * constant(1 - np.eye(len(present)), weights)
        total = ops.sum(pooled * ops.matmul(off_diagonal, pooled), axis=(1, 2)) / 2
        if len(present) < len(self.groups):
            diagonal = ops.take(triangle, indices.diagonal().copy(), axis=0)
            total += ops.sum(diagonal * self.within_group_dots(pooled, embeddings), axis=1)
        return total[:, None]


def triangle_indices(count: int) -> np.ndarray:
    """Map each cell of a symmetric matrix to its index in the flattened upper triangle."""
    first, second = np.triu_indices(count)
    indices = np.empty((count, count), "int32")
    indices[first, second] = indices[second, first] = np.arange(len(first))
    return indices


class Pairs(NamedTuple):
    """The element-wise products of pairs of slots, and their attention logits."""

    products: Tensor  # (batch, pairs, width)
    logits: Tensor  # (batch, pairs)
    valid: Tensor  # (batch, pairs); 0 if either slot is padding, else 1


@dataclass(frozen=True)
class AttendedProducts(Primitive):
    """sum_{i<j} a_ij z_ij, where z_ij = e_i * e_j and a = P softmax <h, relu(z W + b)>.

    Its variables are W, b and h. Pairs with a zero embedding are masked; P counts the others.
    """

    def size(self, width: int) -> int:
        return width

    def __call__(self, embeddings: Tensor) -> Tensor:
        pairs = self.pairs(embeddings, *np.triu_indices(embeddings.shape[1], 1))
        return ops.matmul(self.attention(pairs)[:, None], pairs.products)[:, 0]

    def for_candidates(self, context: Tensor, items: Tensor, count: Tensor) -> Tensor:
        """Attend over the context's pairs once, then merge them into the softmax as one entry."""
        whole = ops.concatenate([ops.repeat(context, count, axis=0), items], 1)
        context_slots = context.shape[1]
        if context_slots < 2:
            return self(whole)
        first, second = np.triu_indices(whole.shape[1], 1)
        has_item = second >= context_slots
        shared = self.pairs(context, *np.triu_indices(context_slots, 1))
        rest = self.pairs(whole, first[has_item], second[has_item])
        mean = ops.matmul(ops.softmax(shared.logits)[:, None], shared.products)[:, 0]
        logit = ops.logsumexp(shared.logits, axis=1, keepdims=True)
        valid = ops.sum(shared.valid, axis=1, keepdims=True)
        mean, logit, valid = (ops.repeat(each, count, axis=0) for each in (mean, logit, valid))
        logits = ops.concatenate([logit, rest.logits], 1)
        valid = ops.concatenate([valid, rest.valid], 1)
        attention = self.attention(Pairs(None, logits, valid))
        return attention[:, :1] * mean + ops.matmul(attention[:, None, 1:], rest.products)[:, 0]

    def pairs(self, embeddings: Tensor, first: np.ndarray, second: np.ndarray) -> Pairs:
        """Compute the products and logits of the pairs of slots (first[p], second[p])."""

        def multiply_pairs(by_slot: Tensor) -> Tensor:
            left = ops.take(by_slot, first.astype("int32"), axis=1)
            right = ops.take(by_slot, second.astype("int32"), axis=1)
            return left * right

        kernel, bias, query = self.variables
        products = multiply_pairs(embeddings)
        hidden = ops.relu(ops.matmul(ops.reshape(products, (-1, kernel.shape[0])), kernel) + bias)
        is_active = ops.any(ops.not_equal(embeddings, 0), 2)
        valid = multiply_pairs(ops.cast(is_active, embeddings.dtype))
        logits = ops.reshape(ops.matmul(hidden, query), ops.shape(valid))
        return Pairs(products, logits + (1 - valid) * MASKED_LOGIT, valid)

    def attention(self, pairs: Pairs) -> Tensor:
        """Return the softmax of the logits, scaled by the number of valid pairs."""
        return ops.softmax(pairs.logits) * ops.sum(pairs.valid, axis=1, keepdims=True)
