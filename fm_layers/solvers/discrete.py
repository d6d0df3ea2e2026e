"""Discrete FM."""

import numpy as np
import scipy.sparse

from fm_layers.interactions.fm import FM
from fm_layers.optimizers.compiled import kernel

LINEAR_L2 = 1.0
BIT_SWEEPS = 5
ROWS_AT_ONCE = 8192


class DiscreteFM:
    """An FM whose factors are codes B of -1 and +1, times one learned scale sqrt(c).

        minimise  sum_rows (y - s)^2 + alpha |w|^2 + beta |B - D|^2,   with D'1 = 0 and D'D = n I

    The real matrix D draws the codes towards balanced, uncorrelated bits. Each of the three steps
    solves for its own variables with the others fixed, so none raises the objective. A round
    costs O(rows m k^2). Labels should have a variance of about 1.
    Liu et al. 2018, "Discrete Factorization Machines for Fast Feature-based Recommendation".
    """

    def __init__(
        self,
        features: np.ndarray,
        values: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        bits: int,
        balance: float,
        seed: int = 0,
    ) -> None:
        self.features, self.values = features, values
        self.labels, self.row_weights = labels, weights
        rows = np.arange(len(labels)).repeat(features.shape[1])
        self.matrix = scipy.sparse.csc_array((values.ravel(), (rows, features.ravel())))
        self.matrix.eliminate_zeros()
        self.by_feature = self.matrix.indptr, self.matrix.indices, self.matrix.data, weights
        count, random = self.matrix.shape[1], np.random.default_rng(seed)
        self.codes, self.targets = random.normal(0, 0.1, (count, bits)), np.zeros((count, bits))
        self.weights, self.numbers = np.zeros(count), np.array([0.0, 0.25 / bits])  # w0 and c
        self.beta = balance * self.numbers[1]
        self.state = {
            "codes": self.codes,
            "targets": self.targets,
            "linear": self.weights,
            "numbers": self.numbers,
        }
        self.refresh()

    @property
    def bias(self) -> float:
        return float(self.numbers[0])

    @property
    def factors(self) -> np.ndarray:
        return self.codes * np.sqrt(self.numbers[1])

    def start(self, rounds: int) -> None:
        """Solve the same problem with real codes, and take their signs."""
        for _ in range(rounds):
            self.update_codes(relaxed=True)
            self.update_targets()
            self.update_weights(fit_scale=False)
        self.codes[:] = np.where(self.codes >= 0, 1, -1)
        self.refresh()

    def round(self) -> None:
        self.update_codes()
        self.update_targets()
        self.update_weights()

    def squared_error(self) -> float:
        return float(self.row_weights @ self.residuals**2)

    def refresh(self) -> None:
        """Recompute what is cached about the rows, after `state` was changed from outside."""
        self.sums = self.matrix @ self.codes
        bias, scale = self.numbers
        self.residuals = (
            self.labels - bias - self.matrix @ self.weights - scale * self._pair_terms()
        )

    def update_codes(self, relaxed: bool = False) -> None:
        _update_codes(
            self.by_feature,
            self.codes,
            self.targets,
            self.sums,
            self.residuals,
            self.numbers[1],
            self.beta,
            relaxed,
        )

    def update_targets(self) -> None:
        count, bits = self.codes.shape
        left, sizes, right = np.linalg.svd(self.codes - self.codes.mean(0), full_matrices=False)
        rank = int(np.sum(sizes > 1e-8 * max(sizes[0], 1)))
        if rank < bits:  # complete the basis, away from the all-ones direction
            spare = np.random.default_rng(rank).normal(size=(count, bits - rank))
            basis = np.linalg.qr(np.column_stack([np.ones(count), left[:, :rank], spare]))[0]
            left[:, rank:] = basis[:, 1 + rank :]
        self.targets[:] = np.sqrt(count) * left @ right

    def update_weights(self, fit_scale: bool = True) -> None:
        _update_weights(self.by_feature, self.weights, self.residuals)
        ones = np.ones(len(self.labels))
        columns = np.column_stack([ones, self._pair_terms() if fit_scale else 0 * ones])
        weighted = columns.T * self.row_weights
        change = np.linalg.lstsq(weighted @ columns, weighted @ self.residuals)[0]
        if change[1] < -self.numbers[1] / 2:  # part of a least-squares step still descends
            change *= -self.numbers[1] / 2 / change[1]
        self.numbers += change
        self.residuals -= columns @ change

    def _pair_terms(self) -> np.ndarray:
        terms, codes = [], self.codes.astype(np.float32)
        for start in range(0, len(self.labels), ROWS_AT_ONCE):
            part = slice(start, start + ROWS_AT_ONCE)
            embeddings = codes[self.features[part]] * self.values[part, :, None].astype(np.float32)
            terms.append(np.asarray(FM().pair_term(embeddings, range(embeddings.shape[1]))))
        return np.concatenate(terms)


@kernel
def _update_codes(
    matrix: tuple[np.ndarray, ...],
    codes: np.ndarray,
    targets: np.ndarray,
    sums: np.ndarray,
    residuals: np.ndarray,
    scale: float,
    beta: float,
    relaxed: bool,
) -> None:
    """One feature at a time: with the others fixed, the objective is b'Ab - 2 b'c in its code."""
    starts, rows, values, row_weights = matrix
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
        pull = errors @ slopes + quadratic @ old + beta * targets[feature]
        code = (
            np.linalg.solve(quadratic + beta * np.eye(bits), pull)
            if relaxed
            else _flip_bits(old, quadratic, pull)
        )
        codes[feature] = code
        for at in span:
            for k in range(bits):
                change = values[at] * (code[k] - old[k])
                residuals[rows[at]] -= scale * change * (sums[rows[at], k] - values[at] * old[k])
                sums[rows[at], k] += change


@kernel
def _flip_bits(start: np.ndarray, quadratic: np.ndarray, pull: np.ndarray) -> np.ndarray:
    code = start.copy()
    for _ in range(BIT_SWEEPS):
        for bit in range(len(code)):
            force = pull[bit] - quadratic[bit] @ code + quadratic[bit, bit] * code[bit]
            if force * code[bit] < 0:
                code[bit] = -code[bit]
    return code


@kernel
def _update_weights(
    matrix: tuple[np.ndarray, ...], weights: np.ndarray, residuals: np.ndarray
) -> None:
    """Ridge regression, by coordinate descent."""
    starts, rows, values, row_weights = matrix
    for _ in range(BIT_SWEEPS):
        for feature in range(len(weights)):
            slope, curvature = -LINEAR_L2 * weights[feature], LINEAR_L2
            for at in range(starts[feature], starts[feature + 1]):
                slope += row_weights[rows[at]] * values[at] * residuals[rows[at]]
                curvature += row_weights[rows[at]] * values[at] ** 2
            weights[feature] += slope / curvature
            for at in range(starts[feature], starts[feature + 1]):
                residuals[rows[at]] -= values[at] * slope / curvature
