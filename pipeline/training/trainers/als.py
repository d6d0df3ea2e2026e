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

# The L2 strength in the first epoch, in `l2_unit`s, and its growth per epoch. The default 20 epochs
# cover 0.55 to 3.4, which spans the point where L2 starts to remove directions.
INITIAL_L2, L2_GROWTH = 0.55, 1.1
UNVALIDATED_GROWTH_EPOCHS = 3  # with no validation rows to choose by, L2 stops growing here
SWEEPS = 2  # per epoch; few are needed, since each epoch starts from the previous solution
CG_STEPS = 3  # of conjugate gradients for a field, likewise from the previous solution
# A heavy user's choices each say less, and the items that such a user passed over say more.
CONFIDENCE_EXPONENT, WEIGHT_EXPONENT = 0.5, 0.3
POWER_ITERATIONS = 3  # rough singular vectors are enough for a start and a unit


class ALS(Trainer):
    """Solves for each field in turn with the others fixed, over all (user, item) pairs so far.

    A sweep costs O(pairs k + (users + items) k^2) for each field. The L2 strength grows from epoch
    to epoch, so that early stopping chooses it. Its unit is the k-th singular value of the pairs'
    matrix, above which L2 starts to remove directions. With a user's activity a, as a multiple
    of the mean, the confidence c falls as a^-0.5 and the weight w of all items rises as a^0.3.
    """

    plain_fm_only = can_continue = True
    replays = False  # it solves for all earlier pairs anyway

    @classmethod
    def architecture(cls, config: Config, schema: Schema) -> dict[str, Any]:
        items = [at for at, field in enumerate(schema.fields) if field.settings.side == "item"]
        return {"layer": "fm_layers:TwoSidedFM", "options": {"item_fields": items}}

    @staticmethod
    def default_dim(usual: int, schema: Schema, rows: int) -> int:
        return int(np.clip(2 ** np.ceil(np.log2(rows**0.5 / 2 + 1)), 8, 128))

    @classmethod
    def defaults(cls, config: Config, model: Model, rows: int) -> dict[str, Any]:
        is_l2_fixed = config.train.continue_from or config.train.als.penalty
        return {"train.epochs": 3 if is_l2_fixed else 20, "train.patience": 4}

    @classmethod
    def search(cls, space: SearchSpace) -> None:
        space.number("train.als.confidence", 1, 100)

    def prepare(self) -> None:
        if not self._feedback().users.rows:
            raise UserError(
                "als needs the users' features, which these records lack. "
                "Preprocess the raw logs again"
            )
        self.l2 = self.state.add("penalty", np.array([self.config.train.als.penalty or 0.0]))
        self.is_new = True
        self.sides: list[Side] = []

    def on_continue(self) -> None:
        self.is_new = False
        self.l2[0] = self.config.train.als.penalty or self.l2[0]

    def _epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        if skip:
            return
        train, rows = self.config.train, self.records.rows("train")
        if not (train.continue_from or train.als.penalty):
            has_validation = self.records.rows("validation")
            growths = epoch if has_validation else min(epoch, UNVALIDATED_GROWTH_EPOCHS)
            self.l2[0] = INITIAL_L2 * L2_GROWTH**growths
        is_first = self.is_new and not epoch
        if not self.sides:
            self._set_pairs(self._feedback().before("validation"), initialize=is_first)
        yield WindowResult(rows, rows * self._sweep(2 * SWEEPS if is_first else SWEEPS))

    def epoch_figures(self) -> dict[str, Any]:
        return {"penalty": float(self.l2[0])}

    def _refit(self, held_out: HeldOut, epoch: int, joint_epochs: int) -> None:
        feedback = self._feedback()
        self._set_pairs(feedback.before(held_out.splits[0]))
        absolute_l2 = self.l2 * self.l2_unit
        self._set_pairs(feedback if "test" in held_out.splits else feedback.before("test"))
        self.l2[:] = absolute_l2 / self.l2_unit  # the added pairs change the unit, but not the L2
        self._sweep(2 * SWEEPS)

    def _feedback(self) -> Feedback:
        assert self.model.feedback
        return self.model.feedback

    def _set_pairs(self, feedback: Feedback, initialize: bool = False) -> None:
        """Build both sides from these pairs, without the users and items that have none."""
        model = self.model
        counts = np.diff(feedback.starts)
        users = np.flatnonzero(counts)
        items, columns = np.unique(feedback.items, return_inverse=True)
        counts = counts[users]
        activity = (counts / counts.mean()).astype(np.float32)
        confidence = self.config.train.als.confidence / activity**CONFIDENCE_EXPONENT
        weights = activity**WEIGHT_EXPONENT
        structure = columns.astype(np.int32), np.append(0, counts.cumsum())
        pairs = scipy.sparse.csr_array((confidence.repeat(counts), *structure))
        targets = scipy.sparse.csr_array(((confidence + weights).repeat(counts), *structure))
        item_loss = pairs.T.tocsr(), targets.T.tocsr(), np.ones(len(items), np.float32)
        self.sides = [
            Side(model, "context", feedback.users.only(users).rows, (pairs, targets, weights)),
            Side(model, "item", feedback.catalogue.only(items).rows, item_loss),
        ]
        directions, self.l2_unit = _truncated_svd(
            self.sides[0].targets, model.head.dim, self.config.train.seed
        )
        if initialize:
            self.sides[1].start_from(directions)

    def _sweep(self, count: int) -> float:
        """Solve for the users and then the items, `count` times. Returns the mean loss."""
        users, items = self.sides
        l2 = float(self.l2[0]) * self.l2_unit
        for _ in range(count):
            users.solve(items, l2)
            loss = items.solve(users, l2)
        users.fill_oov_embeddings()
        return loss / float(users.targets.sum())


class Side:
    """The users or the items. A field is a sparse matrix from its ids' factors to their vectors."""

    def __init__(self, model: Model, side: str, rows: Rows, loss: tuple[Any, Any, Array]) -> None:
        """`loss` holds c and c + w for each pair, and w for each user or item."""
        self.table, self.fields = model.table, model.schema.side(side)
        self.pairs, self.targets, weights = loss
        self.weights = weights[:, None]
        vector_fields = {slot: (columns, ids) for slot, columns, ids in vector.places(self.fields)}
        self.parts = []  # for each field: its ids, its matrix, and whether a row has just one id
        slot = 0
        for field in self.fields:
            slots = slice(slot, slot + field.slots)
            ids = rows["ids"][:, slots]
            values = (
                rows["values"][:, slots] if "values" in rows else np.ones(ids.shape, np.float32)
            )
            if slot in vector_fields:
                columns, vector_ids = vector_fields[slot]
                ids = np.hstack([ids, np.tile(vector_ids, (len(ids), 1))])
                values = np.hstack([values, rows["vectors"][:, columns]])
            used, indices = np.unique(ids, return_inverse=True)
            starts = np.arange(len(ids) + 1) * ids.shape[1]
            matrix = scipy.sparse.csr_array((values.ravel(), indices.ravel(), starts))
            self.parts.append((used, matrix, ids.shape[1] == 1))
            self.table.live[used] = True
            slot = slots.stop

    def vectors(self) -> Array:
        """Each user's or item's vector: the sum of its fields' embeddings."""
        return np.sum([matrix @ self.table.factors[ids] for ids, matrix, _ in self.parts], axis=0)

    def start_from(self, vectors: Array) -> None:
        """Set each id's factors to a shrunken mean of the vectors of the rows that have it."""
        for ids, matrix, _ in self.parts:
            self.table.factors[ids] = matrix.T @ vectors / (matrix.power(2).sum(0)[:, None] + 1)

    def solve(self, other: Side, l2: float) -> float:
        """Update each field by preconditioned conjugate gradients. Returns the loss without L2."""
        others, vectors = other.vectors(), self.vectors()
        gram = others.T @ (others * other.weights)
        right_side = self.targets @ others
        arrays = self.pairs.indptr, self.pairs.indices, self.pairs.data

        def hessian_times(change: Array) -> Array:
            return _add_pairs(self.weights * change @ gram, arrays, change, others)

        for ids, matrix, is_separable in self.parts:
            # With one id per row, each id is an independent problem with its own step sizes.
            def dot(one: Array, other: Array, is_separable: bool = is_separable) -> Array:
                sums = np.einsum("ij,ij->i", one, other)[:, None]
                return sums if is_separable else sums.sum(keepdims=True)

            factors = self.table.factors[ids]
            diagonal = matrix.power(2).sum(0)[:, None] + 1  # the preconditioner
            residual = matrix.T @ (right_side - hessian_times(vectors)) - l2 * factors
            direction = residual / diagonal
            norm = dot(residual, direction)
            for _ in range(CG_STEPS):
                product = matrix.T @ hessian_times(matrix @ direction) + l2 * direction
                step = norm / (dot(direction, product) + np.float32(1e-30))
                factors += step * direction
                residual -= step * product
                previous_norm, norm = norm, dot(residual, residual / diagonal)
                beta = norm / (previous_norm + np.float32(1e-30))
                direction = residual / diagonal + beta * direction
            vectors += matrix @ (factors - self.table.factors[ids])
            self.table.factors[ids] = factors
        return float(np.vdot(vectors, hessian_times(vectors) - 2 * right_side) + self.targets.sum())

    def fill_oov_embeddings(self) -> None:
        """Set untrained OOV embeddings to the field's mean, so new users get popular items."""
        for field, (ids, matrix, _) in zip(self.fields, self.parts, strict=True):
            oov_id = field.offset + UNKNOWN
            if field.has_oov_id and oov_id not in ids:
                shares = matrix.sum(0) / max(matrix.sum(), 1)
                self.table.assign(np.array([oov_id]), 0, shares @ self.table.factors[ids])


def _truncated_svd(matrix: Any, rank: int, seed: int) -> tuple[Array, float]:
    """Estimate the top right singular vectors, and their smallest value, by subspace iteration."""
    directions = np.random.default_rng(seed).standard_normal((matrix.shape[1], rank), np.float32)
    for _ in range(POWER_ITERATIONS):
        directions = matrix.T @ (matrix @ directions)
        doubles = directions.astype(float)
        eigenvalues, rotation = np.linalg.eigh(doubles.T @ doubles)
        eigenvalues = eigenvalues.clip(eigenvalues[-1] * 1e-12)
        directions = (doubles @ (rotation / np.sqrt(eigenvalues))).astype(np.float32)
    singular_values = eigenvalues**0.25  # in rising order
    # A small matrix has fewer than `rank` useful values, so go at most half-way down its spectrum.
    smallest = max(rank - min(matrix.shape) // 2 - 1, 0)
    return directions, float(singular_values[smallest])


@numba_kernel
def _add_pairs(out: Array, pairs: tuple[Array, ...], own: Array, others: Array) -> Array:
    """Add to each out[r] the sum, over r's pairs, of c <own[r], other> other."""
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
