"""L2 regularization whose strength is learned for each field, by empirical Bayes."""

from collections.abc import Iterable, Sequence

import numpy as np

from pipeline.features import vector
from pipeline.features.keys import UNKNOWN
from pipeline.features.records import Rows
from pipeline.model import kernels
from pipeline.model.checkpoints import State
from pipeline.model.table import VALUES
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.threads import parallel_starmap

INITIAL_PRECISION = 10.0  # a standard deviation of 0.3, which is a typical effect on a logit
PRECISION_RANGE = 0.01, 1e5  # from all but free to all but zero
MAX_CHANGE = 10  # of a precision's target in one epoch, as a factor; early estimates are rough
NOISE_SCALE = (
    0.75  # of the noise on factors, relative to their uncertainty; tuned on validation rows
)
COLLINEARITY = 0.8  # the share of a common id's factors that co-occurring ids could equally explain
ID_DROPOUT_SHARE = 1 / 32  # at most this share of a field's occurrences goes to the unknown id
LARGE_LOG_ROWS, WIDE_ROW = 500_000, 100  # from either size, factors start at their full precision
SPECTRUM_IDS = 20_000  # sampled for the factors' covariance
EARLIER, TODAY = 0, 1  # the columns of an id's counts
NOISE = len(VALUES)  # the column of `by_id` after those for the weights and the factors


class LearnedL2:
    """Each field's weights have a normal prior with the precision l, and its factors another.

    An id that is in n rows adds l / n to the L2 of each. Its squared gradients estimate h, the
    loss's curvature in one of its parameters t. After each epoch, MacKay's evidence update moves
    l half-way (in the logarithm) to

        sum(h / (h + l)) / sum(t^2)   over the field's parameters

    Factors are also trained under Gaussian noise that follows their posterior uncertainty, which
    keeps those of rare ids from overfitting. MacKay 1992, "Bayesian Interpolation".

    Args:
        state: holds the model, and is given this component's arrays.
        parts: those of `weights` and `factors` whose L2 is learned.
        rows: in an epoch.
        pair_prior: the factors' initial precision on a large log, over a row's squared width.
    """

    def __init__(self, state: State, parts: Sequence[str], rows: int, pair_prior: float) -> None:
        model = state.model
        self.table, self.fields, self.dim = model.table, model.schema.fields, model.head.dim
        self.offsets = [field.offset for field in self.fields]
        self.parts = [part for part in parts if model.table.arrays[part].size]
        self.learns_factors = "factors" in self.parts
        # Each of a wide row's many pairs can add little. A small log has enough epochs to find
        # that out, so it starts with less regularization.
        strength = min(max(rows / LARGE_LOG_ROWS, (model.row_width / WIDE_ROW) ** 4), 1)
        of_factors = max(INITIAL_PRECISION, strength * model.row_width**2 * pair_prior)
        self.initial = {"weights": INITIAL_PRECISION, "factors": of_factors}

        def by_part_and_field(name: str) -> dict[str, np.ndarray]:
            array = state.add(name, np.zeros((len(VALUES), len(self.fields))))
            return dict(zip(VALUES, array, strict=True))

        self.precisions = by_part_and_field("prior_precisions")  # zero until the first epoch
        self.curvatures = by_part_and_field("prior_curvatures")  # for each occurrence of an id
        self.squares_before = by_part_and_field("prior_squares")  # gradients, at the epoch's start
        self.dispersion = state.add("prior_dispersion", np.zeros(1))
        self.counts = state.add_per_id("prior_counts", 2)
        self.today = np.zeros(len(self.table), np.float32)
        # For each id: the L2 on its weights and on its factors for each occurrence, and the noise.
        self.by_id = np.zeros((len(self.table), NOISE + 1), np.float32)

    def count(self, parts: Iterable[Rows], mean_weight: float) -> None:
        """Add these rows to the ids' occurrences in this training."""
        for rows in parts:
            weights = rows.get("weight", np.ones(len(rows["ids"]), np.float32))
            weights = weights / np.float32(mean_weight)
            kernels.add_counts(rows["ids"], rows.get("values"), weights, self.today)
            for _, _, ids in vector.places(self.fields):
                self.today[ids] += weights.sum()

    def store_counts(self) -> None:
        """Put this training's counts in the table, so that checkpoints hold them."""
        self.counts[:, TODAY] = self.today * self.table.live

    def on_continue(self) -> None:
        self.counts[:, EARLIER] += self.counts[:, TODAY]
        self.counts[:, TODAY] = 0

    def spread_over_ids(self) -> None:
        """Fill `by_id` from the fields' precisions."""
        for part in (part for part in VALUES if not self.precisions[part].any()):
            self.precisions[part][:] = self.initial[part]
        dispersion = self.dispersion[0] or 1
        for index, field in enumerate(self.fields):
            counts = np.maximum(self.counts[field.span, EARLIER] + self.today[field.span], 1)
            if field.key_set:
                counts[UNKNOWN] += counts.sum() * ID_DROPOUT_SHARE
            for part in self.parts:
                l2 = np.float32(dispersion * self.precisions[part][index])
                self.by_id[field.span, VALUES.index(part)] = l2 / counts
            prior, curvature = self.precisions["factors"][index], self.curvatures["factors"][index]
            if self.learns_factors and curvature:
                posterior = np.float32(curvature) * counts + np.float32(prior)
                self.by_id[field.span, NOISE] = NOISE_SCALE * float(prior) ** 0.5 / posterior

    def new_squares(self, squared_gradients: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """By field, how much the ids' sums of squared gradients have grown since the last call."""
        growth = {}
        for part, by_id in squared_gradients.items():
            totals = np.add.reduceat(by_id, self.offsets, dtype=float)
            growth[part] = np.maximum(totals - self.squares_before[part], 0)
            self.squares_before[part][:] = totals
        return growth

    def learn(self, squares: dict[str, np.ndarray], dispersion: float, epoch: int) -> None:
        """After an epoch, from its `new_squares` and the variance of its labels' noise."""
        self.store_counts()
        occurrences = np.maximum(np.add.reduceat(self.today, self.offsets, dtype=float), 1)
        self.dispersion[:] = dispersion
        for part in VALUES:
            self.curvatures[part][:] = squares[part] / occurrences / dispersion**2
        for part in self.parts if epoch else ():  # the first epoch shows mostly the random start
            ratio = self._evidence_precisions(part) / self.precisions[part]
            self.precisions[part] *= np.sqrt(np.clip(ratio, 1 / MAX_CHANGE, MAX_CHANGE))

    def _evidence_precisions(self, part: str) -> np.ndarray:
        values, is_factors = self.table.arrays[part], part == "factors"
        spectrum = self._spectrum(values) if is_factors else np.ones(1, np.float32)
        fields = zip(self.fields, self.curvatures[part], self.precisions[part], strict=True)
        tasks = [
            (
                values[f.span],
                self.counts[f.span],
                h * spectrum,
                precision,
                COLLINEARITY * is_factors,
            )
            for f, h, precision in fields
        ]
        effective, squares = np.transpose(parallel_starmap(_evidence, tasks, values.size))
        # A field with few values says little by itself, so it gets one pseudo-value of all fields.
        pooled = squares.sum() / max(effective.sum(), 1e-9)
        return np.clip((effective + 1) / np.maximum(squares + pooled, 1e-30), *PRECISION_RANGE)

    def _spectrum(self, factors: np.ndarray) -> np.ndarray:
        """Relative curvatures. The data says nothing along a direction that no other id uses."""
        total = np.cumsum(self.counts[:, TODAY], dtype=float)
        ids = np.searchsorted(total, np.linspace(0, total[-1], SPECTRUM_IDS, False), "right")
        sample = factors[ids].reshape(-1, self.dim).astype(float)
        if not np.isfinite(moments := sample.T @ sample).all():
            return np.ones(1, np.float32)  # training has diverged, which the loop reports
        sizes = np.linalg.eigvalsh(moments).clip(1e-30)
        return (sizes / sizes.mean()).astype(np.float32)

    def figures(self) -> dict[str, dict[str, float]]:
        return {
            field.name: {part: float(self.precisions[part][index]) for part in self.parts}
            for index, field in enumerate(self.fields)
        }


@numba_kernel
def _evidence(
    values: np.ndarray,
    counts: np.ndarray,
    curvatures: np.ndarray,
    precision: float,
    discount: float,
) -> tuple[float, float]:
    """Over today's ids, the effective number of parameters, sum(h / (h + l)), and sum(t^2).

    Each is a mean over an id's parameters. Common ids occur together, so those that seem wholly
    determined count for less, by `discount`.
    """
    effective = squares = 0.0
    for row in range(len(values)):
        if counts[row, TODAY]:
            count = counts[row, EARLIER] + counts[row, TODAY]
            known, length = np.float32(0), np.float32(0)
            for curvature in curvatures:
                total = np.float32(curvature) * count
                share = total / (total + np.float32(precision))
                known += share - np.float32(discount) * share * (share * share) ** 2
            for k in range(values.shape[1]):
                length += values[row, k] * values[row, k]
            effective += float(known) / len(curvatures)
            squares += float(length) / values.shape[1]
    return effective, squares
