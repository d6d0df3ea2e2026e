"""Penalties that are learned for each field, by MacKay's evidence update."""

from collections.abc import Iterable, Sequence

import numpy as np

from pipeline.features import vector
from pipeline.features.keys import UNKNOWN
from pipeline.features.records import Rows
from pipeline.model import kernels
from pipeline.model.model import Model
from pipeline.model.table import VALUES
from pipeline.runtime.libraries import compiled
from pipeline.runtime.threads import together

START, LIMITS, LARGEST_MOVE = 10.0, (0.01, 1e5), 10
NOISE = 0.75
SPECTRUM_IDS = 20_000


class Priors:
    """A field's weights have a normal prior with the precision l, and its factors another.

    An id that is in n rows pays l / n in each. Its squared gradients show h, the loss's curvature
    in one of its numbers t. After each epoch, l moves half-way (in the logarithm) to

        sum(h / (h + l)) / sum(t^2)   over the field's numbers

    Factors are also trained under noise that follows their uncertainty, so that the model cannot
    lean on what few rows support. MacKay 1992, "Bayesian Interpolation".

    Args:
        parts: those of `weights` and `factors` whose penalty is learned.
        rows: in an epoch.
        pair_prior: the factors' first precision on a large log, over the square of a row's width.
    """

    def __init__(self, model: Model, parts: Sequence[str], rows: int, pair_prior: float) -> None:
        self.table, self.fields = model.table, model.schema.fields
        self.dim = model.head.dim
        # Each of a wide row's pairs can add little. A small log has the epochs to find that out.
        haste = min(max(rows / 500_000, (model.row_width / 100) ** 4), 1)
        self.start = [[START], [max(START, haste * model.row_width**2 * pair_prior)]]
        self.parts = [VALUES.index(part) for part in parts if model.table.arrays[part].size]
        # For weights and factors, by field. Zero stands for "not known yet".
        self.precisions, self.curvatures, self.squares = np.zeros((3, 2, len(self.fields)))
        self.dispersion = np.zeros(1)
        names = "precisions", "curvatures", "squares", "dispersion"
        self.state = {f"prior_{name}": getattr(self, name) for name in names}
        self.counts = self.table.add("prior_counts", 2)  # on earlier days, and today
        self.today = np.zeros(len(self.table), np.float32)
        # For each id: the penalty on its weights and on its factors for each use, and the noise.
        self.by_id = np.zeros((len(self.table), 3), np.float32)

    def count(self, parts: Iterable[Rows], mean_weight: float) -> None:
        """Add rows to those of today."""
        for rows in parts:
            weights = rows.get("weight", np.ones(len(rows["ids"]), np.float32)) / np.float32(
                mean_weight
            )
            kernels.add_counts(rows["ids"], rows.get("values"), weights, self.today)
            for _, _, ids in vector.places(self.fields):
                self.today[ids] += weights.sum()

    def note_today(self) -> None:
        """Put today's counts in the table, so that they are saved."""
        self.counts[:, 1] = self.today * self.table.live

    def next_day(self) -> None:
        self.counts[:] = self.counts @ np.array([[1, 0], [1, 0]], np.float32)

    def begin(self) -> None:
        if not self.precisions.any():
            self.precisions[:] = self.start
        dispersion = self.dispersion[0] or 1
        for index, field in enumerate(self.fields):
            counts = np.maximum(self.counts[field.span, 0] + self.today[field.span], 1)
            if field.key_set:  # it is also in the rows whose values are hidden
                counts[UNKNOWN] += counts.sum() / 32
            precisions, curvature = self.precisions[:, index], self.curvatures[1, index]
            for part in self.parts:
                self.by_id[field.span, part] = np.float32(dispersion * precisions[part]) / counts
            if 1 in self.parts and curvature:
                certainty = np.float32(curvature) * counts + np.float32(precisions[1])
                self.by_id[field.span, 2] = NOISE * float(precisions[1]) ** 0.5 / certainty

    def mark(self, squared_gradients: list[np.ndarray]) -> np.ndarray:
        """Note each field's total so far, and return by how much it has grown."""
        offsets, before = [field.offset for field in self.fields], self.squares.copy()
        self.squares[:] = [
            np.add.reduceat(part, offsets, dtype=float) for part in squared_gradients
        ]
        return np.maximum(self.squares - before, 0)

    def learn(self, growth: np.ndarray, dispersion: float, epoch: int) -> None:
        """`growth` is the epoch's squared gradients, and `dispersion` the variance of its noise."""
        self.note_today()
        offsets = [field.offset for field in self.fields]
        uses = np.maximum(np.add.reduceat(self.today, offsets, dtype=float), 1)
        self.curvatures[:], self.dispersion[:] = growth / uses / dispersion**2, dispersion
        for part in self.parts if epoch else ():  # the first epoch shows mostly the random start
            values = self.table.arrays[VALUES[part]]
            spectrum = self._spectrum(values) if part else np.ones(1, np.float32)
            fields = zip(self.fields, self.curvatures[part], self.precisions[part], strict=True)
            tasks = [
                (values[f.span], self.counts[f.span], h * spectrum, precision, part)
                for f, h, precision in fields
            ]
            determined, squares = np.transpose(together(_evidence, tasks, values.size))
            # A field with few values says little by itself, so it borrows one from all fields.
            pooled = squares.sum() / max(determined.sum(), 1e-9)
            wanted = np.clip((determined + 1) / np.maximum(squares + pooled, 1e-30), *LIMITS)
            move = np.clip(wanted / self.precisions[part], 1 / LARGEST_MOVE, LARGEST_MOVE)
            self.precisions[part] *= np.sqrt(move)

    def _spectrum(self, factors: np.ndarray) -> np.ndarray:
        """Relative curvatures. The data says nothing along a direction that no partner uses."""
        total = np.cumsum(self.counts[:, 1], dtype=float)
        ids = np.searchsorted(total, np.linspace(0, total[-1], SPECTRUM_IDS, False), "right")
        sample = factors[ids].reshape(-1, self.dim).astype(float)
        if not np.isfinite(moments := sample.T @ sample).all():
            return np.ones(1, np.float32)  # training has diverged, which the loop reports
        sizes = np.linalg.eigvalsh(moments).clip(1e-30)
        return (sizes / sizes.mean()).astype(np.float32)

    def figures(self) -> dict[str, dict[str, float]]:
        return {
            field.name: {VALUES[part]: float(self.precisions[part, index]) for part in self.parts}
            for index, field in enumerate(self.fields)
        }


@compiled
def _evidence(
    values: np.ndarray, counts: np.ndarray, curvatures: np.ndarray, precision: float, factors: int
) -> tuple[float, float]:
    """Over today's ids, the sums of h / (h + l) and of t^2, each a mean over an id's numbers.

    Common values occur together, so their factors are less well determined than h alone suggests.
    """
    determined = squares = 0.0
    for row in range(len(values)):
        if counts[row, 1]:
            count, known, length = counts[row, 0] + counts[row, 1], np.float32(0), np.float32(0)
            for curvature in curvatures:
                total = np.float32(curvature) * count
                share = total / (total + np.float32(precision))
                known += share - np.float32(0.8 * factors) * share * (share * share) ** 2
            for k in range(values.shape[1]):
                length += values[row, k] * values[row, k]
            determined += float(known) / len(curvatures)
            squares += float(length) / values.shape[1]
    return determined, squares
