"""Reductions over a row's slots, from which the equations are built. They know no model.

Each maps `(batch, slots, width)` to `(batch, size)`, and is here in its portable form. A trainer
may compute one in its own way, straight from the table, and hand the result to `Head.score`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from keras import ops

from fm_layers.common import Tensor, constant, pool

MASKED = -1e4  # finite even in float16, so that a row with no pair gives 0 and not NaN


@dataclass(frozen=True, kw_only=True)
class Primitive:
    of: str = "factors"  # or "weights", times the slots' values
    magnitudes: bool = False  # take absolute numbers, with 1 for every value but 0
    variables: tuple[Tensor, ...] = field(default=(), compare=False)  # a layer's, that it uses

    def size(self, width: int) -> int:
        return 1

    def __call__(self, embeddings: Tensor) -> Tensor:
        raise NotImplementedError

    def joined(self, shared: Tensor, own: Tensor, count: Tensor) -> Tensor:
        """The result for rows whose first slots are `shared` by `count` in a row, and whose others
        are their `own`. By default it is a sum over slots."""
        return ops.repeat(self(shared), count, axis=0) + self(own)


@dataclass(frozen=True)
class PowerSums(Primitive):
    """sum_i e_i, sum_i e_i^2 and so on up to `degree`, side by side."""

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
    """`groups` has a number for each slot. An embedding is one or more blocks of `dim` numbers."""

    groups: tuple[int, ...]
    dim: int

    def joined(self, shared: Tensor, own: Tensor, count: Tensor) -> Tensor:
        raise NotImplementedError("a quadratic form splits by its `partner`")

    def pooled(self, embeddings: Tensor) -> tuple[np.ndarray, Tensor]:
        """The groups that occur, and the sum E_g of each."""
        present, ranks = np.unique(self.groups, return_inverse=True)
        return present, pool(embeddings, ranks.tolist(), len(present))

    def less_own(self, pooled: Tensor, embeddings: Tensor) -> Tensor:
        """Each group's sum over the pairs of its own slots: (|E_g|^2 - sum_i |e_i|^2) / 2."""
        squares = self.pooled(ops.sum(ops.square(embeddings), axis=2, keepdims=True))[1]
        return (ops.sum(ops.square(pooled), axis=2) - squares[..., 0]) / 2


@dataclass(frozen=True)
class GroupSums(Grouped):
    """E_g of each group that occurs, as the mean of its blocks, side by side."""

    def size(self, width: int) -> int:
        return len(set(self.groups)) * self.dim

    def __call__(self, embeddings: Tensor) -> Tensor:
        present, pooled = self.pooled(embeddings)
        if (blocks := embeddings.shape[2] // self.dim) > 1:
            pooled = ops.mean(ops.reshape(pooled, (-1, len(present), blocks, self.dim)), axis=2)
        return ops.reshape(pooled, (-1, len(present) * self.dim))


@dataclass(frozen=True)
class FieldAwareDots(Grouped):
    """sum_{i<j} <e_i[g(j)], e_j[g(i)]>: each slot turns one block to each group."""

    def __call__(self, embeddings: Tensor) -> Tensor:
        (present, pooled), blocks = self.pooled(embeddings), embeddings.shape[2] // self.dim

        def chosen(vectors: Tensor, which: np.ndarray, block: np.ndarray) -> Tensor:
            flat = ops.reshape(vectors, (-1, vectors.shape[1] * blocks, self.dim))
            return ops.take(flat, (which * blocks + block).astype("int32"), axis=1)

        first, second = np.triu_indices(len(present), 1)
        products = chosen(pooled, first, present[second]) * chosen(pooled, second, present[first])
        total = ops.sum(products, axis=(1, 2))
        if len(present) < len(self.groups):
            own = chosen(embeddings, np.arange(len(self.groups)), np.array(self.groups))
            total += ops.sum(self.less_own(self.pooled(own)[1], own), axis=1)
        return total[:, None]


@dataclass(frozen=True)
class WeightedDots(Grouped):
    """sum_{i<j} r_g(i)g(j) <e_i, e_j>. Its variable is r's upper triangle, row by row."""

    def __call__(self, embeddings: Tensor) -> Tensor:
        (present, pooled), [triangle] = self.pooled(embeddings), self.variables
        places = triangle_places(int((2 * triangle.shape[0]) ** 0.5))[np.ix_(present, present)]
        strengths = ops.take(triangle, places, axis=0)
        others = strengths * constant(1 - np.eye(len(present)), strengths)
        total = ops.sum(pooled * ops.matmul(others, pooled), axis=(1, 2)) / 2
        if len(present) < len(self.groups):
            own = ops.take(triangle, places.diagonal().copy(), axis=0)
            total += ops.sum(own * self.less_own(pooled, embeddings), axis=1)
        return total[:, None]


def triangle_places(count: int) -> np.ndarray:
    """Where each cell of a symmetric matrix is in its upper triangle."""
    (first, second), places = np.triu_indices(count), np.empty((count, count), "int32")
    places[first, second] = places[second, first] = np.arange(len(first))
    return places


class Pairs(NamedTuple):
    products: Tensor  # (batch, pairs, width)
    logits: Tensor  # (batch, pairs), as is the next
    valid: Tensor


@dataclass(frozen=True)
class AttendedProducts(Primitive):
    """sum_{i<j} a_ij z_ij, where z_ij = e_i * e_j and a = P softmax <h, relu(z W + b)>.

    Its variables are W, b and h. Pairs with a zero embedding are left out, and P are left.
    """

    def size(self, width: int) -> int:
        return width

    def __call__(self, embeddings: Tensor) -> Tensor:
        pairs = self.pairs(embeddings, *np.triu_indices(embeddings.shape[1], 1))
        return ops.matmul(self.attention(pairs)[:, None], pairs.products)[:, 0]

    def joined(self, shared: Tensor, own: Tensor, count: Tensor) -> Tensor:
        """The shared pairs are attended to once, and then stand as one pair among the others."""
        whole, size = ops.concatenate([ops.repeat(shared, count, axis=0), own], 1), shared.shape[1]
        if size < 2:
            return self(whole)
        first, second = np.triu_indices(whole.shape[1], 1)
        inner = self.pairs(shared, *np.triu_indices(size, 1))
        outer = self.pairs(whole, first[second >= size], second[second >= size])
        mean = ops.matmul(ops.softmax(inner.logits)[:, None], inner.products)[:, 0]
        logit, valid = ops.logsumexp(inner.logits, 1, True), ops.sum(inner.valid, 1, True)
        mean, logit, valid = (ops.repeat(each, count, axis=0) for each in (mean, logit, valid))
        logits, valid = (
            ops.concatenate(each, 1) for each in ([logit, outer.logits], [valid, outer.valid])
        )
        attention = self.attention(Pairs(None, logits, valid))
        return attention[:, :1] * mean + ops.matmul(attention[:, None, 1:], outer.products)[:, 0]

    def pairs(self, embeddings: Tensor, first: np.ndarray, second: np.ndarray) -> Pairs:
        def multiplied(each: Tensor) -> Tensor:
            one, other = (
                ops.take(each, slots.astype("int32"), axis=1) for slots in (first, second)
            )
            return one * other

        (kernel, bias, query), products = self.variables, multiplied(embeddings)
        hidden = ops.relu(ops.matmul(ops.reshape(products, (-1, kernel.shape[0])), kernel) + bias)
        valid = multiplied(ops.cast(ops.any(ops.not_equal(embeddings, 0), 2), embeddings.dtype))
        logits = ops.reshape(ops.matmul(hidden, query), ops.shape(valid))
        return Pairs(products, logits + (1 - valid) * MASKED, valid)

    def attention(self, pairs: Pairs) -> Tensor:
        return ops.softmax(pairs.logits) * ops.sum(pairs.valid, axis=1, keepdims=True)
