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
from pipeline.training import id_dropout

INITIAL_PRECISION = 10.0  # a standard deviation of about 0.3, a plausible size for one id's effect
PRECISION_RANGE = 0.01, 1e5  # standard deviations from 10 to 0.003; keeps the estimates finite
NOISE_SCALE = 0.75  # below 1, so the noise on factors stays within their posterior uncertainty
# Common ids occur together and explain the same rows, so a well-determined parameter counts for
# this much less. Without it, validation loss is 0.7% higher on Coupon and 0.2% on Adult.
COLLINEARITY = 0.8
# Id dropout gives the OOV id up to this share of a field's occurrences. Not counting them
# regularizes it too hard: validation RMSE is 0.2% higher on MovieTweetings.
ID_DROPOUT_SHARE = id_dropout.MAX_DROP_SHARE / id_dropout.BATCH_PERIOD
LARGE_LOG_ROWS, WIDE_ROW = 500_000, 100  # from either size, factors start at their full precision
SPECTRUM_IDS = 20_000  # occurrences sampled for the factors' covariance, which is only dim x dim
EARLIER, NEW = 0, 1  # the columns of an id's counts: in earlier trainings, and in this one
NOISE = len(VALUES)  # the column of `by_id` after those for the weights and the factors


class LearnedL2:
    """Learns the precision l of a normal prior on each field's weights, and on its factors.

    An id that is in n rows adds l / n to the L2 of each. Its squared gradients estimate h, the
    loss's curvature in one of its parameters t. After each epoch, MacKay's evidence update moves
    l half-way (in the logarithm) to

        sum(h / (h + l)) / sum(t^2)   over the field's parameters

    Factors are also trained under Gaussian noise that follows their posterior uncertainty, which
    keeps those of rare ids from overfitting. MacKay 1992, "Bayesian Interpolation".

    Args:
        state: holds the model, and is given this component's arrays.
        parts: those of `weights` and `factors` whose L2 is learned.
        rows: the number of rows in an epoch.
        pair_prior: the factors' initial precision on a large log, over a row's squared width.
    """

    def __init__(self, state: State, parts: Sequence[str], rows: int, pair_prior: float) -> None:
        model = state.model
        self.table, self.fields, self.dim = model.table, model.schema.fields, model.head.dim
        self.offsets = [field.offset for field in self.fields]
        self.parts = [part for part in parts if model.table.arrays[part].size]
        self.learns_factors = "factors" in self.parts
        # With many pairs in a row, each can add only a little. A small log has enough epochs to
        # learn that, and starting it at full precision costs 0.6% of validation loss on Coupon.
        # Very wide rows start there anyway, which gains up to 1.6% on 90 random flags.
        strength = min(max(rows / LARGE_LOG_ROWS, (model.row_width / WIDE_ROW) ** 4), 1)
        factor_precision = max(INITIAL_PRECISION, strength * model.row_width**2 * pair_prior)
        self.initial = {"weights": INITIAL_PRECISION, "factors": factor_precision}

        def by_part_and_field(name: str) -> dict[str, np.ndarray]:
            array = state.add(name, np.zeros((len(VALUES), len(self.fields))))
            return dict(zip(VALUES, array, strict=True))

        self.precisions = by_part_and_field("prior_precisions")  # zero until the first epoch
        self.curvatures = by_part_and_field("prior_curvatures")  # for each occurrence of an id
        self.squares_before = by_part_and_field("prior_squares")  # gradients, at the epoch's start
        self.dispersion = state.add("prior_dispersion", np.zeros(1))
        self.counts = state.add_per_id("prior_counts", 2)
        self.new_counts = np.zeros(len(self.table), np.float32)
        # For each id: the L2 on its weights and on its factors for each occurrence, and the noise.
        self.by_id = np.zeros((len(self.table), NOISE + 1), np.float32)

    def count(self, parts: Iterable[Rows], mean_weight: float) -> None:
        """Add these rows to the ids' occurrences in this training."""
        for rows in parts:
            weights = rows.get("weight", np.ones(len(rows["ids"]), np.float32))
            weights = weights / np.float32(mean_weight)
            kernels.add_counts(rows["ids"], rows.get("values"), weights, self.new_counts)
            for _, _, ids in vector.places(self.fields):
                self.new_counts[ids] += weights.sum()

    def store_counts(self) -> None:
        """Put this training's counts in the table, so that checkpoints hold them."""
        self.counts[:, NEW] = self.new_counts * self.table.live

    def on_continue(self) -> None:
        """Move the parent training's counts to the earlier ones."""
        self.counts[:, EARLIER] += self.counts[:, NEW]
        self.counts[:, NEW] = 0

    def fill_by_id(self) -> None:
        """Fill `by_id` from the fields' precisions."""
        for part in VALUES:
            if not self.precisions[part].any():
                self.precisions[part][:] = self.initial[part]
        dispersion = self.dispersion[0] or 1
        for index, field in enumerate(self.fields):
            counts = np.maximum(self.counts[field.span, EARLIER] + self.new_counts[field.span], 1)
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
        """Return each field's sum of squared gradients since the last call."""
        growth = {}
        for part, by_id in squared_gradients.items():
            totals = np.add.reduceat(by_id, self.offsets, dtype=float)
            growth[part] = np.maximum(totals - self.squares_before[part], 0)
            self.squares_before[part][:] = totals
        return growth

    def learn(self, squares: dict[str, np.ndarray], dispersion: float, epoch: int) -> None:
        """Update the precisions after an epoch, from `new_squares` and the noise variance."""
        self.store_counts()
        occurrences = np.maximum(np.add.reduceat(self.new_counts, self.offsets, dtype=float), 1)
        self.dispersion[:] = dispersion
        for part in VALUES:
            self.curvatures[part][:] = squares[part] / occurrences / dispersion**2
        if epoch == 0:  # the parameters still mostly reflect their random initialization
            return
        for part in self.parts:
            ratio = self._evidence_precisions(part) / self.precisions[part]
            self.precisions[part] *= np.sqrt(ratio)

    def _evidence_precisions(self, part: str) -> np.ndarray:
        """Return MacKay's estimate of each field's precision."""
        values = self.table.arrays[part]
        spectrum, discount = np.ones(1, np.float32), 0.0
        if part == "factors":
            spectrum, discount = self._spectrum(values), COLLINEARITY
        fields = zip(self.fields, self.curvatures[part], self.precisions[part], strict=True)
        tasks = [
            (values[field.span], self.counts[field.span], curvature * spectrum, precision, discount)
            for field, curvature, precision in fields
        ]
        effective, squares = np.transpose(parallel_starmap(_evidence, tasks, values.size))
        # A field with few ids gives a noisy estimate, so each gets one pseudo-id with the pooled
        # variance. Validation loss is 0.2% lower for it on Coupon and Criteo, 2% higher on Adult.
        pooled = squares.sum() / max(effective.sum(), 1e-9)
        return np.clip((effective + 1) / np.maximum(squares + pooled, 1e-30), *PRECISION_RANGE)

    def _spectrum(self, factors: np.ndarray) -> np.ndarray:
        """Return the relative curvature along each principal direction of the factors.

        The data says nothing about a direction that no other id uses. Assuming equal curvatures
        instead makes validation loss 1.8% higher on Coupon and 0.8% on Adult.
        """
        total = np.cumsum(self.counts[:, NEW], dtype=float)
        ids = np.searchsorted(total, np.linspace(0, total[-1], SPECTRUM_IDS, False), "right")
        sample = factors[ids].reshape(-1, self.dim).astype(float)
        moments = sample.T @ sample
        if not np.isfinite(moments).all():
            return np.ones(1, np.float32)  # training has diverged, which the loop reports
        eigenvalues = np.linalg.eigvalsh(moments).clip(1e-30)
        return (eigenvalues / eigenvalues.mean()).astype(np.float32)

    def extra_results(self) -> dict[str, dict[str, float]]:
        """Return the precisions by field and part, for the metrics."""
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
    """Return the effective number of parameters, sum(h / (h + l)), and sum(t^2).

    The sums are over this training's ids, and each term is a mean over an id's parameters.
    Parameters that seem fully determined count for less, by `discount`.
    """
    effective = squares = 0.0
    for row in range(len(values)):
        if counts[row, NEW]:
            count = counts[row, EARLIER] + counts[row, NEW]
            determined, squared_norm = np.float32(0), np.float32(0)
            for curvature in curvatures:
                total = np.float32(curvature) * count
                share = total / (total + np.float32(precision))
                determined += share - np.float32(discount) * share * (share * share) ** 2
            for k in range(values.shape[1]):
                squared_norm += values[row, k] * values[row, k]
            effective += float(determined) / len(curvatures)
            squares += float(squared_norm) / values.shape[1]
    return effective, squares
