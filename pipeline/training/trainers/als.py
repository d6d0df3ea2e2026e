"""Alternating least squares, for a `TwoSidedFM` with any fields."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from pipeline.errors import UserError
from pipeline.features import vector
from pipeline.features.keys import UNKNOWN
from pipeline.runtime.libraries import numba_kernel
from pipeline.training.optimizers.base import Array
from pipeline.training.trainers.base import HeldOut, Trainer, WindowResult

if TYPE_CHECKING:
    from pipeline.config import Config
    from pipeline.config.search import SearchSpace
    from pipeline.features.feedback import Feedback
    from pipeline.features.records import Rows
    from pipeline.features.schema import Schema
    from pipeline.model.model import Model

FIRST_PENALTY, GROWTH = 0.55, 1.1
SWEEPS, STEPS = 2, 3  # in an epoch, and of conjugate gradients for a field


class ALS(Trainer):
    """Each field in turn is solved for with all others fixed, over every day's pairs.

    A sweep costs O(pairs k + (users + items) k^2) for each field. The penalty grows from epoch to
    epoch, so that early stopping chooses it. Its unit is the k-th singular value of the pairs'
    matrix, above which it starts to remove directions. With a user's activity a, as a multiple
    of the mean, c falls as a^-0.5 and w rises as a^0.3: a heavy user's choices say less each, and
    what such a user has passed over says more.
    """

    plain_fm_only = can_continue = True

    @classmethod
    def architecture(cls, config: Config, schema: Schema) -> dict[str, Any]:
        items = [at for at, field in enumerate(schema.fields) if field.settings.side == "item"]
        return {"layer": "fm_layers:TwoSidedFM", "options": {"item_fields": items}}

    @staticmethod
    def default_dim(usual: int, schema: Schema, rows: int) -> int:
        return int(np.clip(2 ** np.ceil(np.log2(rows**0.5 / 2 + 1)), 8, 128))

    @classmethod
    def defaults(cls, config: Config, model: Model, rows: int) -> dict[str, Any]:
        fixed = config.train.continue_from or config.train.als.penalty
        return {"train.epochs": 3 if fixed else 20, "train.patience": 4}

    @classmethod
    def search(cls, space: SearchSpace) -> None:
        space.number("train.als.confidence", 1, 100)

    def prepare(self) -> None:
        if not self._feedback().users.rows:
            raise UserError(
                "als needs the users' features, which these records lack. Give the logs"
            )
        self.penalty = self.state.add("penalty", np.array([self.config.train.als.penalty or 0.0]))
        self.is_new, self.sides = True, list[Side]()

    def on_continue(self) -> None:
        self.is_new, self.penalty[0] = False, self.config.train.als.penalty or self.penalty[0]

    def _epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        if skip:
            return
        train, rows = self.config.train, self.records.rows("train")
        if not (train.continue_from or train.als.penalty):
            stops = self.records.rows("validation")
            self.penalty[0] = FIRST_PENALTY * GROWTH ** min(epoch, epoch if stops else 3)
        if not self.sides:
            self._use(self._feedback().before("validation"), fresh=self.is_new and not epoch)
        yield WindowResult(rows, rows * self._sweep(SWEEPS * (1 + (self.is_new and not epoch))))

    def epoch_figures(self) -> dict[str, Any]:
        return {"penalty": float(self.penalty[0])}

    def _refit(self, held_out: HeldOut, epoch: int, joint_epochs: int) -> None:
        feedback = self._feedback()
        self._use(feedback.before(held_out.splits[0]), fresh=False)
        chosen = self.penalty * self.unit
        self._use(feedback if "test" in held_out.splits else feedback.before("test"), fresh=False)
        self.penalty[:] = chosen / self.unit  # a few more pairs call for no more of it
        self._sweep(2 * SWEEPS)

    def _feedback(self) -> Feedback:
        assert self.model.feedback
        return self.model.feedback

    def _use(self, feedback: Feedback, fresh: bool) -> None:
        """Users and items with no pair are left out: they say nothing."""
        model, counts = self.model, np.diff(feedback.starts)
        users, (items, columns) = (
            np.flatnonzero(counts),
            np.unique(feedback.items, return_inverse=True),
        )
        counts = counts[users]
        activity = (counts / counts.mean()).astype(np.float32)
        confidence, weights = self.config.train.als.confidence / activity**0.5, activity**0.3
        places = columns.astype(np.int32), np.append(0, counts.cumsum())
        pairs, targets = (
            scipy.sparse.csr_array((each.repeat(counts), *places))
            for each in (confidence, confidence + weights)
        )
        of_items = pairs.T.tocsr(), targets.T.tocsr(), np.ones(len(items), np.float32)
        self.sides = [
            Side(model, "context", feedback.users.only(users).rows, (pairs, targets, weights)),
            Side(model, "item", feedback.catalogue.only(items).rows, of_items),
        ]
        directions, self.unit = _spectrum(
            self.sides[0].targets, model.head.dim, self.config.train.seed
        )
        if fresh:
            self.sides[1].start_from(directions)

    def _sweep(self, count: int) -> float:
        """Returns the loss for each pair."""
        users, items = self.sides
        penalty = float(self.penalty[0]) * self.unit
        for _ in range(count):
            users.solve(items, penalty)
            loss = items.solve(users, penalty)
        users.fill_unknown_rows()
        return loss / float(users.targets.sum())


class Side:
    """The users or the items. A field is a sparse matrix from its ids' factors to their vectors."""

    def __init__(self, model: Model, side: str, rows: Rows, loss: tuple[Any, Any, Array]) -> None:
        """`loss` has the pairs' c, their c + w, and each member's w."""
        self.table, self.fields = model.table, model.schema.side(side)
        self.pairs, self.targets, self.weights = *loss[:2], loss[2][:, None]
        maps = {slot: (columns, ids) for slot, columns, ids in vector.places(self.fields)}
        self.parts, slot = [], 0
        for field in self.fields:
            ids, slots = rows["ids"][:, slot : slot + field.slots], slice(slot, slot + field.slots)
            values = (
                rows["values"][:, slots] if "values" in rows else np.ones(ids.shape, np.float32)
            )
            if slot in maps:
                ids = np.hstack([ids, np.tile(maps[slot][1], (len(ids), 1))])
                values = np.hstack([values, rows["vectors"][:, maps[slot][0]]])
            used, places = np.unique(ids, return_inverse=True)
            starts = np.arange(len(ids) + 1) * ids.shape[1]
            matrix = scipy.sparse.csr_array((values.ravel(), places.ravel(), starts))
            self.parts.append((used, matrix, ids.shape[1] == 1))
            self.table.live[used], slot = True, slots.stop

    def vectors(self) -> Array:
        return np.sum([matrix @ self.table.factors[ids] for ids, matrix, _ in self.parts], axis=0)

    def start_from(self, vectors: Array) -> None:
        for ids, matrix, _ in self.parts:
            self.table.factors[ids] = matrix.T @ vectors / (matrix.power(2).sum(0)[:, None] + 1)

    def solve(self, other: Side, penalty: float) -> float:
        """Returns the loss, without the penalty."""
        others, vectors = other.vectors(), self.vectors()
        gram, wanted = others.T @ (others * other.weights), self.targets @ others
        arrays = self.pairs.indptr, self.pairs.indices, self.pairs.data

        def curved(change: Array) -> Array:
            return _add_pairs(self.weights * change @ gram, arrays, change, others)

        for ids, matrix, apart in self.parts:
            # With one id a row, each id is a problem of its own, and takes its own steps.
            def dot(one: Array, other: Array, apart: bool = apart) -> Array:
                sums = np.einsum("ij,ij->i", one, other)[:, None]
                return sums if apart else sums.sum(keepdims=True)

            factors, sizes = self.table.factors[ids], matrix.power(2).sum(0)[:, None] + 1
            rest = matrix.T @ (wanted - curved(vectors)) - penalty * factors
            direction, length = rest / sizes, dot(rest, rest / sizes)
            for _ in range(STEPS):
                moved = matrix @ direction
                bent = matrix.T @ curved(moved) + penalty * direction
                step = length / (dot(direction, bent) + np.float32(1e-30))
                factors += step * direction
                rest -= step * bent
                before, length = length, dot(rest, rest / sizes)
                direction = rest / sizes + length / (before + np.float32(1e-30)) * direction
            vectors += matrix @ (factors - self.table.factors[ids])
            self.table.factors[ids] = factors
        return float(np.vdot(vectors, curved(vectors) - 2 * wanted) + self.targets.sum())

    def fill_unknown_rows(self) -> None:
        """A new user is taken for the average one, and gets what is popular."""
        for field, (ids, matrix, _) in zip(self.fields, self.parts, strict=True):
            if field.has_unknown_row and (unknown := field.offset + UNKNOWN) not in ids:
                shares = matrix.sum(0) / max(matrix.sum(), 1)
                self.table.assign(np.array([unknown]), 0, shares @ self.table.factors[ids])


def _spectrum(matrix: Any, rank: int, seed: int) -> tuple[Array, float]:
    """Roughly: the first right singular vectors, scaled for a start, and the last one's value."""
    directions = np.random.default_rng(seed).standard_normal((matrix.shape[1], rank), np.float32)
    for _ in range(3):
        directions = matrix.T @ (matrix @ directions)
        exact = directions.astype(float)
        squares, turn = np.linalg.eigh(exact.T @ exact)
        squares = squares.clip(squares[-1] * 1e-12)
        directions = (exact @ (turn / np.sqrt(squares))).astype(np.float32)
    sizes = squares**0.25  # in rising order
    return directions, float(sizes[max(rank - min(matrix.shape) // 2 - 1, 0)])


@numba_kernel
def _add_pairs(out: Array, pairs: tuple[Array, ...], own: Array, others: Array) -> Array:
    """out[r] += the sum over r's pairs of c <own[r], other> other"""
    starts, columns, confidences = pairs
    for row in range(len(own)):
        for at in range(starts[row], starts[row + 1]):
            column, score = np.uint32(columns[at]), np.float32(0)
            for k in range(own.shape[1]):
                score += own[row, k] * others[column, k]
            score *= confidences[at]
            for k in range(own.shape[1]):
                out[row, k] += score * others[column, k]
    return out
