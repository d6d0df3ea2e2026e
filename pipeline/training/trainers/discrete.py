"""Discrete FM, whose factors are binary codes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from pipeline.config import Config
from pipeline.config.search import SearchSpace
from pipeline.errors import UserError
from pipeline.features.records import concatenate
from pipeline.features.schema import Schema
from pipeline.runtime.console import size
from pipeline.runtime.libraries import fm_layers, numba_kernel
from pipeline.training.optimizers.base import Array, Arrays
from pipeline.training.trainers.base import WindowResult
from pipeline.training.trainers.solver import Solver

MAX_BYTES = 8e9  # for the training rows, which are all held in memory
LINEAR_L2 = 1.0  # alpha: a prior with the variance of the standardized labels
SWEEPS = 5  # of coordinate descent in each step; later rounds continue from there
CHUNK_ROWS = 8192  # bounds the memory of the rows' embeddings


class Discrete(Solver):
    """Runs one round of `DiscreteFM` per epoch, after a start from the relaxed problem."""

    calibrated = False

    @classmethod
    def architecture(cls, config: Config, schema: Schema) -> dict[str, Any]:
        return {"sparse": True, "factor_encoding": "bits"}

    @staticmethod
    def default_dim(usual: int, schema: Schema, rows: int) -> int:
        """Use more bits than the usual number of floats, but fewer than there are features."""
        features = schema.table_rows - 2 * len(schema.fields)
        return int(np.clip(3 * features // 4, 1, 4 * usual))

    @classmethod
    def search(cls, space: SearchSpace) -> None:
        space.number("train.discrete.balance", 0.1, 100)

    def prepare(self) -> None:
        model, train, dim = self.model, self.config.train, self.model.architecture.dim
        needed = self.records.rows("train") * (48 * len(model.head.fields) + 16 * dim)
        if needed > MAX_BYTES:
            raise UserError(
                f"the discrete solver holds all training rows in memory: {size(needed)}, and the "
                f"limit is {size(MAX_BYTES)}. Use fewer rows, or `export.precision: int8`"
            )
        rows = self.with_id_dropout(concatenate(list(self.records.stream("train"))))
        self.find_features([rows])
        if len(self.features) <= dim:
            raise UserError(
                f"{dim} uncorrelated bits need more than {dim} features, but there are "
                f"{len(self.features)}. Lower model.dim"
            )
        features, values, labels, weights = self.examples(rows)
        if train.objective == "logistic":
            # The solver's loss is squared. These are the targets of a Newton step on the log loss.
            rate = 1 / (1 + np.exp(-self.offset))
            scale = (rate * (1 - rate)) ** -0.5
            model.view(model.head.calibration)[0] = scale
            labels = ((labels > 0) - rate) * scale
        else:
            labels = (labels - self.offset) / self.scale
        examples = features, values, labels, weights
        self.problem = DiscreteFM(examples, dim, train.discrete.balance, train.seed)
        for name, array in self.problem.state.items():
            self.state.add(name, array)

    def _epoch(self, epoch: int, skip: int) -> Iterator[WindowResult]:
        if skip:
            return
        problem = self.problem
        problem.refresh()
        if epoch == 0:
            problem.start(self.config.train.discrete.relaxed_rounds)
        problem.round()
        bias, scale = problem.numbers
        self.write_to_model(bias, problem.weights, problem.codes * np.sqrt(scale))
        yield WindowResult(
            self.records.rows("train"), problem.row_weights @ problem.residuals**2 / 2
        )


class DiscreteFM:
    """An FM whose factors are codes B of -1 and +1, times one learned scale sqrt(c).

        minimise  sum_rows (y - s)^2 + alpha |w|^2 + beta |B - D|^2,   with D'1 = 0 and D'D = n I

    The real matrix D draws the codes towards balanced, uncorrelated bits. Each of the three steps
    solves for its own variables with the others fixed, so none raises the objective. A round
    costs O(rows m k^2). Labels should have a variance of about 1.
    Liu et al. 2018, "Discrete Factorization Machines for Fast Feature-based Recommendation".
    """

    def __init__(self, examples: Sequence[Array], bits: int, balance: float, seed: int = 0) -> None:
        self.features, self.values, self.labels, self.row_weights = examples
        features, values, labels, weights = examples
        rows = np.arange(len(labels)).repeat(features.shape[1])
        self.matrix = scipy.sparse.csc_array((values.ravel(), (rows, features.ravel())))
        self.matrix.eliminate_zeros()
        self.by_feature = self.matrix.indptr, self.matrix.indices, self.matrix.data, weights
        count, random = self.matrix.shape[1], np.random.default_rng(seed)
        self.codes, self.targets = random.normal(0, 0.1, (count, bits)), np.zeros((count, bits))
        self.weights, self.numbers = np.zeros(count), np.array([0.0, 0.25 / bits])  # w0 and c
        self.beta = balance * self.numbers[1]
        self.state = {"codes": self.codes, "targets": self.targets, "linear": self.weights}
        self.state["numbers"] = self.numbers
        self.refresh()

    def start(self, rounds: int) -> None:
        """Solve the same problem with real codes, and take their signs."""
        for _ in range(rounds):
            self.update_codes(relaxed=True)
            self.update_targets()
            self.update_weights(fit_scale=False)
        self.codes[:] = np.where(self.codes >= 0, 1, -1)
        self.refresh()

    def round(self) -> None:
        """Take one round of alternating minimization."""
        self.update_codes()
        self.update_targets()
        self.update_weights()

    def refresh(self) -> None:
        """Recompute what is cached about the rows, after `state` was changed from outside."""
        self.sums = self.matrix @ self.codes
        bias, scale = self.numbers
        self.residuals = (
            self.labels - bias - self.matrix @ self.weights - scale * self._pair_terms()
        )

    def update_codes(self, relaxed: bool = False) -> None:
        """Solve for B, with real values if `relaxed`."""
        arrays = self.codes, self.targets, self.sums, self.residuals
        _update_codes(self.by_feature, arrays, self.numbers[1], self.beta, relaxed)

    def update_targets(self) -> None:
        """Solve for D, which is an orthogonal Procrustes problem."""
        count, bits = self.codes.shape
        left, sizes, right = np.linalg.svd(self.codes - self.codes.mean(0), full_matrices=False)
        rank = int(np.sum(sizes > 1e-8 * max(sizes[0], 1)))
        if rank < bits:  # complete the basis, away from the all-ones direction
            spare = np.random.default_rng(rank).normal(size=(count, bits - rank))
            basis = np.linalg.qr(np.column_stack([np.ones(count), left[:, :rank], spare]))[0]
            left[:, rank:] = basis[:, 1 + rank :]
        self.targets[:] = np.sqrt(count) * left @ right

    def update_weights(self, fit_scale: bool = True) -> None:
        """Solve for the linear weights, and then for the bias and the scale c."""
        _update_weights(self.by_feature, self.weights, self.residuals)
        ones = np.ones(len(self.labels))
        columns = np.column_stack([ones, self._pair_terms() if fit_scale else 0 * ones])
        weighted = columns.T * self.row_weights
        change = np.linalg.lstsq(weighted @ columns, weighted @ self.residuals)[0]
        # To stay positive, c at most halves. A shortened least-squares step still descends.
        if change[1] < -self.numbers[1] / 2:
            change *= -self.numbers[1] / 2 / change[1]
        self.numbers += change
        self.residuals -= columns @ change

    def _pair_terms(self) -> Array:
        """Each row's pairwise interaction term, before the scale c."""
        codes = self.codes.astype(np.float32)
        terms = []
        for start in range(0, len(self.labels), CHUNK_ROWS):
            part = slice(start, start + CHUNK_ROWS)
            embeddings = codes[self.features[part]] * self.values[part, :, None].astype(np.float32)
            terms.append(
                np.asarray(fm_layers.FM().pair_term(embeddings, range(embeddings.shape[1])))
            )
        return np.concatenate(terms)


@numba_kernel
def _update_codes(matrix: Arrays, arrays: Arrays, scale: float, beta: float, relaxed: bool) -> None:
    """Update each feature's code b in turn, minimizing b' quadratic b - 2 b' linear."""
    starts, rows, values, row_weights = matrix
    codes, targets, sums, residuals = arrays
    bits = codes.shape[1]
    for feature in range(len(codes)):
        span, old = range(starts[feature], starts[feature + 1]), codes[feature].copy()
        slopes, errors = np.empty((len(span), bits)), np.empty(len(span))
        for index, at in enumerate(span):
            root = np.sqrt(row_weights[rows[at]])
            errors[index] = root * residuals[rows[at]]
            for k in range(bits):
                slopes[index, k] = (
                    root * scale * values[at] * (sums[rows[at], k] - values[at] * old[k])
                )
        quadratic = slopes.T @ slopes
        linear = errors @ slopes + quadratic @ old + beta * targets[feature]
        code = (
            np.linalg.solve(quadratic + beta * np.eye(bits), linear)
            if relaxed
            else _flip_bits(old, quadratic, linear)
        )
        codes[feature] = code
        for at in span:
            for k in range(bits):
                change = values[at] * (code[k] - old[k])
                residuals[rows[at]] -= scale * change * (sums[rows[at], k] - values[at] * old[k])
                sums[rows[at], k] += change


@numba_kernel
def _flip_bits(start: Array, quadratic: Array, linear: Array) -> Array:
    """Minimize over a binary code by coordinate descent."""
    code = start.copy()
    for _ in range(SWEEPS):
        for bit in range(len(code)):
            preference = linear[bit] - quadratic[bit] @ code + quadratic[bit, bit] * code[bit]
            if preference * code[bit] < 0:
                code[bit] = -code[bit]
    return code


@numba_kernel
def _update_weights(matrix: Arrays, weights: Array, residuals: Array) -> None:
    """Fit the linear weights: ridge regression by coordinate descent."""
    starts, rows, values, row_weights = matrix
    for _ in range(SWEEPS):
        for feature in range(len(weights)):
            slope, curvature = -LINEAR_L2 * weights[feature], LINEAR_L2
            for at in range(starts[feature], starts[feature + 1]):
                slope += row_weights[rows[at]] * values[at] * residuals[rows[at]]
                curvature += row_weights[rows[at]] * values[at] ** 2
            weights[feature] += slope / curvature
            for at in range(starts[feature], starts[feature + 1]):
                residuals[rows[at]] -= values[at] * slope / curvature
