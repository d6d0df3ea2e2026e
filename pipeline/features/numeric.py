"""One number a row."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pydantic

from pipeline.config.section import require
from pipeline.features.kind import Encoded, FieldKind
from pipeline.features.profiles import FieldProfile
from pipeline.features.schema import Field
from pipeline.runtime.libraries import tf

ROWS_A_KNOT = 600
INTERPOLATED_ROWS = 250_000  # with more, buckets are fine enough, and take half the slots


class Numeric(FieldKind):
    """Shared between the ids of its two neighbouring knots, or the id of its bucket.

    With `encoding: value`, one id, and the value

    (clip(sign(x) log(1 + |x|), low, high) - center) / spread
    """

    reads: ClassVar = "number"

    buckets: Annotated[int, pydantic.Field(ge=1, le=1024)] | None = None
    encoding: Literal["buckets", "value"] = "buckets"
    interpolate: bool | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        require(
            not ((self.buckets or self.interpolate) and self.has_values),
            "`encoding: value` has no buckets or knots",
        )
        return self

    @property
    def order(self) -> int:
        return 3 if self.has_values else 2

    @property
    def family(self) -> Hashable:
        return type(self), self.encoding

    @property
    def has_values(self) -> bool:
        return self.encoding == "value"

    def prepare(self, cells: tf.Tensor) -> Any:
        return cells

    def profile(self, prepared: pa.Array, counts: np.ndarray, sample: np.ndarray) -> FieldProfile:
        numbers = prepared.to_numpy()
        absent, drawn = np.isnan(numbers), np.bincount(sample, minlength=len(numbers))
        totals = {"rows": int(counts.sum()), "missing": int(counts[absent].sum())}
        return replace(FieldProfile.of(numbers, drawn, absent, None), **totals)  # type: ignore[arg-type]

    def size(self, profile: FieldProfile) -> dict[str, Any]:
        finite = np.isfinite(profile.keys)
        values, counts = profile.keys[finite], profile.counts[finite]
        if not len(values):
            values, counts = np.zeros(1, np.float32), np.ones(1)
        if self.has_values:
            return {"table_rows": 2, "scaling": _scaling(_squash(values).numpy(), counts)}
        smooth = not self.buckets and profile.rows <= INTERPOLATED_ROWS
        if self.interpolate or (smooth and self.interpolate is None):
            count = self.buckets or int(np.clip(profile.rows / ROWS_A_KNOT, 6, 64))
            if len(values) > count or (self.interpolate and len(values) > 1):
                knots = _marks(values, counts, np.linspace(0, 1, max(count, 2))).tolist()
                return {"table_rows": 1 + len(knots), "slots": 2, "knots": knots}
            edges = values
        else:
            count = self.buckets or int(np.clip(profile.rows ** (1 / 3) / 2, 8, 256))
            edges = _marks(values, counts, np.arange(1, count) / count, self.buckets)
            edges = edges if len(values) > count else values
        boundaries = edges[edges < values[-1]].tolist()
        return {"table_rows": 2 + len(boundaries), "boundaries": boundaries}

    def look_up(self, fields: list[Field], prepared: Any) -> Encoded:
        missing = tf.math.is_nan(prepared)
        if self.has_values:
            scalings = [[(field.scaling or {})[key] for field in fields] for key in SCALING]
            low, high, center, spread = np.array(scalings)[..., None]
            scaled = (tf.minimum(tf.maximum(_squash(prepared), low), high) - center) / spread
            return tf.where(missing, 0, 1), tf.where(missing, 1.0, tf.cast(scaled, tf.float32))
        if fields[0].knots:
            return _between_knots(fields, prepared, missing)
        edges = np.full((len(fields), max(field.table_rows for field in fields)), np.inf, "float32")
        for row, field in zip(edges, fields, strict=True):
            row[: len(field.boundaries)] = field.boundaries
        below = tf.raw_ops.LowerBound(sorted_inputs=edges, values=prepared)
        return tf.where(missing, 0, below + 1), None

    def row_names(self, field: Field) -> list[str]:
        if self.has_values or field.knots:
            return [f"{knot:g}" for knot in field.knots] or ["(the value)"]
        return [f"up to {edge:g}" for edge in (*field.boundaries, np.inf)]


SCALING = ("low", "high", "center", "spread")


def _marks(
    values: np.ndarray, counts: np.ndarray, levels: np.ndarray, only: object = False
) -> np.ndarray:
    """Quantiles in which the rows and the distinct values have an equal say, so that the rest of a
    column that is nearly always 0 keeps its detail. Unless `only` those are wanted, a value that
    takes several quantiles is set off by its two neighbours."""
    weights = counts / counts.sum() + 1 / len(values)
    ranks = np.quantile(np.arange(len(values)), levels, weights=weights, method="inverted_cdf")
    common = ranks[:0] if only else ranks[1:][np.diff(ranks) == 0]
    return np.unique(values.take(np.concatenate([ranks, common - 1, common + 1]), mode="clip"))


def _between_knots(fields: list[Field], numbers: tf.Tensor, missing: tf.Tensor) -> Encoded:
    """Two slots for each field: the knots below and above, each with its share of 1."""
    knots = np.full((len(fields), max(len(field.knots) for field in fields)), np.inf)
    for row, field in zip(knots, fields, strict=True):
        row[: len(field.knots)] = field.knots
    highest = np.array([[field.knots[-1]] for field in fields])
    numbers = tf.where(missing, highest, tf.cast(numbers, tf.float64))
    numbers = tf.minimum(tf.maximum(numbers, knots[:, :1]), highest)
    below = tf.raw_ops.LowerBound(sorted_inputs=knots[:, 1:], values=numbers)
    at = below + np.arange(0, knots.size, knots.shape[1], dtype=np.int32)[:, None]
    low, high = tf.gather(knots.ravel(), at), tf.gather(knots.ravel(), at + 1)
    upper = tf.where(missing, 0.0, tf.cast((numbers - low) / (high - low), tf.float32))
    ids = tf.where(missing[:, None], 0, tf.stack([below + 1, below + 2], 1))
    shape = [2 * len(fields), -1]
    return tf.reshape(ids, shape), tf.reshape(tf.stack([1 - upper, upper], 1), shape)


def _scaling(squashed: np.ndarray, counts: np.ndarray) -> dict[str, float]:
    center = np.average(squashed, weights=counts)
    spread = np.sqrt(np.average((squashed - center) ** 2, weights=counts))
    # A value that is nearly always the same would otherwise be huge when it is not.
    spread = max(spread, np.abs(squashed - center).max() / 8, 1e-30) if len(squashed) > 1 else 1
    return dict(zip(SCALING, (squashed[0], squashed[-1], center, spread), strict=True))


def _squash(numbers: tf.Tensor) -> tf.Tensor:
    """This tames counts. In float32 its last bit would depend on a number's position in a batch."""
    numbers = tf.cast(numbers, tf.float64)
    return tf.sign(numbers) * tf.math.log1p(tf.abs(numbers))
