"""Sketched FTRL, an online convex relative of FM."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from pipeline.config import Config
from pipeline.config.search import SearchSpace
from pipeline.errors import UserError
from pipeline.features.records import take
from pipeline.features.schema import Schema
from pipeline.runtime.libraries import numba_kernel
from pipeline.training.optimizers.base import Array, Arrays
from pipeline.training.trainers.base import WindowResult
from pipeline.training.trainers.solver import Solver
from pipeline.training.windows import plan_windows, read_ahead

MAX_FEATURES = 20_000  # the sketches are dense, so each row's cost grows with the features
ROWS_PER_FACTOR = 40  # for each id; the rank is the only regularization, so it follows the data


class SketchedFTRL(Solver):
    """Learns a `SignedFM`, a row at a time."""

    @classmethod
    def architecture(cls, config: Config, schema: Schema) -> dict[str, Any]:
        return {"layer": "fm_layers:SignedFM", "dim": 2 * (config.model.dim or 0)}

    @staticmethod
    def default_dim(usual: int, schema: Schema, rows: int) -> int:
        return int(np.clip(rows / (ROWS_PER_FACTOR * schema.table_rows), usual // 2, 2 * usual))

    @classmethod
    def defaults(cls, config: Config, model: Any, rows: int) -> dict[str, Any]:
        return {"train.learning_rate": 0.5 if config.train.objective == "logistic" else 0.1}

    @classmethod
    def search(cls, space: SearchSpace) -> None:
        space.number("train.learning_rate", 0.01, 0.7)

    def prepare(self) -> None:
        fields = self.records.report["fields"].values()
        count = sum(min(field["distinct"] + 1, field["table_rows"]) for field in fields)
        if count > MAX_FEATURES:
            raise UserError(
                f"sketched_ftrl keeps dense sketches and takes up to {MAX_FEATURES:,} features, "
                f"but there are {count:,}. Use min_count or max_ids, or `optimizer: ftrl`"
            )
        self.find_features(chain(self.records.stream("train"), [{"ids": self.id_dropout.oov_ids}]))
        # A step moves its own row's score by rate * g * (|a|^2 + |a|^4), and |a|^2 is about `size`.
        size = len(fields) + 1
        rank = self.model.architecture.dim // 2
        rate = (self.config.train.learning_rate or 0) / (size + size**2)
        logistic = self.config.train.objective == "logistic"
        self.sketches = Sketches(len(self.features), rank, rate, logistic)
        for name, array in self.sketches.state.items():
            self.state.add(name, array)

    def _epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        seed, logistic = self.config.train.seed, self.sketches.logistic
        windows = plan_windows(self.records.blocks("train"), seed, epoch)[skip:]
        for number, rows in enumerate(read_ahead(self.records, windows), skip):
            assert rows is not None
            count = len(rows["label"])
            rows = self.with_id_dropout(rows)
            order = np.random.default_rng([seed, epoch, number, 1]).permutation(len(rows["label"]))
            features, values, labels, weights = self.examples(take(rows, order))
            if logistic:
                labels, offset = np.where(labels > 0, 1.0, -1.0), self.offset
            else:
                labels, offset = (labels - self.offset) / self.scale, 0.0
            with threadpool_limits(1):  # the matrices are so small that threads only wait
                loss = self.sketches.learn(features, values, labels, weights, offset)
            self.write_to_model(*self.sketches.as_signed_fm())
            yield WindowResult(count, loss * count / len(labels))


class Sketches:
    """An online convex relative of FM, with its matrix kept in two sketches.

        s = <w, a> + |P a|^2 - |N a|^2,   where a is x with a constant 1 appended
        w -= rate g a;   sqrt(rate |g|) a is appended to P if g <= 0, and otherwise to N

    Each sketch holds up to 2 * `rank` rows, and both are shrunk when one is full. Scoring costs
    O(m rank), but shrinking is dense: O(features * rank) a row. Luo et al. 2018, "Sketched
    Follow-The-Regularized-Leader for Online Factorization Machine".
    """

    def __init__(self, features: int, rank: int, rate: float, logistic: bool) -> None:
        self.rank, self.rate, self.logistic = rank, rate, logistic
        self.weights = np.zeros(features + 1)
        self.sketches = np.zeros((2, features + 1, 2 * rank))  # P and N, transposed
        self.filled = np.zeros(2, np.int64)
        self.state = {"linear": self.weights, "sketches": self.sketches, "filled": self.filled}

    def learn(
        self, features: Array, values: Array, labels: Array, weights: Array, offset: float = 0.0
    ) -> float:
        """Predict, then learn, each row in turn; return the summed loss. Classes are -1 and +1."""
        features = np.pad(features, [(0, 0), (0, 1)], constant_values=len(self.weights) - 1)
        values = np.pad(values, [(0, 0), (0, 1)], constant_values=1)
        rows = features, values, labels, weights
        model = self.weights, self.sketches, self.filled
        position, total = 0, 0.0
        while position < len(labels):
            position, loss = _learn_until_full(
                rows, position, model, self.rate, self.logistic, offset
            )
            total += loss
            if not np.isfinite(total):
                break
            if self.filled.max() == 2 * self.rank:
                self.filled[:] = shrink(self.sketches)
        return total

    def as_signed_fm(self) -> tuple[float, Array, Array]:
        """Return a `SignedFM`'s bias, weights and factors, with the constant feature folded in."""
        factors = np.concatenate(list(self.sketches), axis=1)
        signed_constant = factors[-1] * np.repeat([1, -1], 2 * self.rank)
        bias = self.weights[-1] + signed_constant @ factors[-1]
        return bias, self.weights[:-1] + 2 * factors[:-1] @ signed_constant, factors[:-1]


def shrink(sketches: Array) -> list[int]:
    """Free half of both transposed sketches in place; return how many rows of each stay in use.

    The paper shrinks each sketch separately. But the two are nearly equal, and the model is their
    small difference, so this keeps the largest positive and negative eigenvectors of that instead.
    """
    rank = sketches.shape[2] // 2
    basis, triangle = np.linalg.qr(np.concatenate(list(sketches), axis=1))
    signs = np.repeat([1, -1], 2 * rank)
    eigenvalues, eigenvectors = np.linalg.eigh(triangle * signs @ triangle.T)
    sketches[:] = 0
    filled = []
    for sketch, signed in zip(sketches, (eigenvalues, -eigenvalues), strict=True):
        count = min(rank, np.sum(signed > 1e-12))
        kept = np.argsort(-signed)[:count]
        sketch[:, : len(kept)] = basis @ (eigenvectors[:, kept] * np.sqrt(signed[kept]))
        filled.append(len(kept))
    return filled


@numba_kernel
def _learn_until_full(
    rows: Arrays, position: int, model: Arrays, rate: float, logistic: bool, offset: float
) -> tuple[int, float]:
    """Learn rows from `position` until a sketch is full. Returns the next position and the loss."""
    features, values, labels, weights = rows
    linear, sketches, filled = model
    capacity, loss = sketches.shape[2], 0.0
    projections = np.empty((2, capacity))
    while position < len(labels) and filled.max() < capacity:
        score, label = offset, labels[position]
        projections[:] = 0
        for feature, value in zip(features[position], values[position]):  # noqa: B905
            score += linear[feature] * value
            for side in range(2):
                for k in range(capacity):
                    projections[side, k] += sketches[side, feature, k] * value
        for k in range(capacity):
            score += projections[0, k] ** 2 - projections[1, k] ** 2
        if logistic:
            error, gradient = np.logaddexp(0, -label * score), -label / (1 + np.exp(label * score))
        else:
            error, gradient = (score - label) ** 2 / 2, score - label
        loss += weights[position] * error
        step = rate * weights[position] * gradient
        side = int(gradient > 0)
        for feature, value in zip(features[position], values[position]):  # noqa: B905
            linear[feature] -= step * value
            sketches[side, feature, filled[side]] += np.sqrt(abs(step)) * value
        filled[side] += 1
        position += 1
    return position, loss
