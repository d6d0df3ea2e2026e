"""Sketched FTRL."""

import numpy as np

from fm_layers.optimizers.compiled import kernel


class SketchedFTRL:
    """An online convex relative of FM, with its matrix kept in two frequent-directions sketches.

        s = <w, a> + |P a|^2 - |N a|^2,   where a is x with a constant 1 appended
        w -= rate g a;   sqrt(rate |g|) a is appended to P if g <= 0, and otherwise to N

    Each sketch has room for 2 * `rank` rows, and is shrunk when full. Scoring costs O(m rank),
    but shrinking is dense: O(features * rank) a row. Luo et al. 2018, "Sketched
    Follow-The-Regularized-Leader for Online Factorization Machine".
    """

    def __init__(self, features: int, rank: int, rate: float, logistic: bool) -> None:
        self.rank, self.rate, self.logistic = rank, rate, logistic
        self.weights = np.zeros(features + 1)
        self.sketches = np.zeros((2, features + 1, 2 * rank))  # P and N, transposed
        self.filled = np.zeros(2, np.int64)
        self.state = {"linear": self.weights, "sketches": self.sketches, "filled": self.filled}

    def learn(
        self,
        features: np.ndarray,
        values: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        offset: float = 0.0,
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
            if not np.isfinite(total := total + loss):
                break
            for side in np.flatnonzero(self.filled == 2 * self.rank):
                self.filled[side] = shrink(self.sketches[side])
        return total

    def as_signed_fm(self) -> tuple[float, np.ndarray, np.ndarray]:
        """Bias, linear weights and `SignedFM` factors, with the constant feature folded away."""
        factors = np.concatenate(list(self.sketches), axis=1)
        signed_constant = factors[-1] * np.repeat([1, -1], 2 * self.rank)
        bias = self.weights[-1] + signed_constant @ factors[-1]
        return bias, self.weights[:-1] + 2 * factors[:-1] @ signed_constant, factors[:-1]


def shrink(sketch: np.ndarray) -> int:
    """Free over half of a full, transposed sketch in place; return how many rows stay in use."""
    kept = sketch.shape[1] // 2 - 1
    squares, directions = (part[..., ::-1] for part in np.linalg.eigh(sketch.T @ sketch))
    squares = np.where(squares > 1e-12, squares, 0)
    shares = (squares[:kept] - squares[kept]) / np.maximum(squares[:kept], 1e-12)
    sketch[:, :kept] = sketch @ (directions[:, :kept] * np.sqrt(shares))
    sketch[:, kept:] = 0
    return kept


@kernel
def _learn_until_full(
    rows: tuple[np.ndarray, ...],
    position: int,
    model: tuple[np.ndarray, ...],
    rate: float,
    logistic: bool,
    offset: float,
) -> tuple[int, float]:
    (features, values, labels, weights), (linear, sketches, filled) = rows, model
    room, loss = sketches.shape[2], 0.0
    projections = np.empty((2, room))
    while position < len(labels) and filled.max() < room:
        score, label = offset, labels[position]
        projections[:] = 0
        for feature, value in zip(features[position], values[position]):  # noqa: B905
            score += linear[feature] * value
            for side in range(2):
                for k in range(room):
                    projections[side, k] += sketches[side, feature, k] * value
        for k in range(room):
            score += projections[0, k] ** 2 - projections[1, k] ** 2
        if logistic:
            error, gradient = np.logaddexp(0, -label * score), -label / (1 + np.exp(label * score))
        else:
            error, gradient = (score - label) ** 2 / 2, score - label
        loss += weights[position] * error
        step, side = rate * weights[position] * gradient, int(gradient > 0)
        for feature, value in zip(features[position], values[position]):  # noqa: B905
            linear[feature] -= step * value
            sketches[side, feature, filled[side]] += np.sqrt(abs(step)) * value
        filled[side] += 1
        position += 1
    return position, loss
