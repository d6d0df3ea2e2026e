"""Numeric fields, which have one number per row."""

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

# The default resolution grows with the data, so that each embedding has enough rows to learn from.
ROWS_PER_KNOT = 600
MIN_KNOTS, MAX_KNOTS = 6, 64
MIN_BINS, MAX_BINS = 8, 256
INTERPOLATED_ROWS = 250_000  # with more rows, bins are fine enough, and take half the slots
MAX_SCALED = 8  # a nearly constant column would otherwise scale its rare values to huge ones


class Numeric(FieldKind):
    """A number, interpolated linearly between the ids of two knots, or encoded as its bin's id.

    With `encoding: value`, the field has one id, and its value is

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
            return {"table_rows": 2, "scaling": _scaling(_signed_log(values).numpy(), counts)}
        smooth = not self.buckets and profile.rows <= INTERPOLATED_ROWS
        if self.interpolate or (smooth and self.interpolate is None):
            count = self.buckets or int(np.clip(profile.rows / ROWS_PER_KNOT, MIN_KNOTS, MAX_KNOTS))
            if len(values) > count or (self.interpolate and len(values) > 1):
                knots = _quantile_edges(values, counts, np.linspace(0, 1, max(count, 2))).tolist()
                return {"table_rows": 1 + len(knots), "slots": 2, "knots": knots}
            edges = values
        else:
            count = self.buckets or int(np.clip(profile.rows ** (1 / 3) / 2, MIN_BINS, MAX_BINS))
            edges = _quantile_edges(
                values, counts, np.arange(1, count) / count, exact=bool(self.buckets)
            )
            edges = edges if len(values) > count else values
        boundaries = edges[edges < values[-1]].tolist()
        return {"table_rows": 2 + len(boundaries), "boundaries": boundaries}

    def look_up(self, fields: list[Field], prepared: Any) -> Encoded:
        missing = tf.math.is_nan(prepared)
        if self.has_values:
            scalings = [[(field.scaling or {})[key] for field in fields] for key in SCALING]
            low, high, center, spread = np.array(scalings)[..., None]
            scaled = (tf.minimum(tf.maximum(_signed_log(prepared), low), high) - center) / spread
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


def _quantile_edges(
    values: np.ndarray, counts: np.ndarray, levels: np.ndarray, exact: bool = False
) -> np.ndarray:
    """Return the quantiles of a mix that weights rows and distinct values equally.

    The mix keeps detail in the tail of a column that is nearly always 0. Unless `exact`, a value
    that spans several quantiles is isolated by adding its two neighbours as edges.
    """
    weights = counts / counts.sum() + 1 / len(values)
    ranks = np.quantile(np.arange(len(values)), levels, weights=weights, method="inverted_cdf")
    if not exact:
        repeated = ranks[1:][np.diff(ranks) == 0]
        ranks = np.concatenate([ranks, repeated - 1, repeated + 1])
    return np.unique(values.take(ranks, mode="clip"))


def _between_knots(fields: list[Field], numbers: tf.Tensor, missing: tf.Tensor) -> Encoded:
    """Return two slots per field: the knots below and above, with weights that sum to 1."""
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


def _scaling(logs: np.ndarray, counts: np.ndarray) -> dict[str, float]:
    center = np.average(logs, weights=counts)
    spread = np.sqrt(np.average((logs - center) ** 2, weights=counts))
    min_spread = max(np.abs(logs - center).max() / MAX_SCALED, 1e-30)
    spread = max(spread, min_spread) if len(logs) > 1 else 1
    return dict(zip(SCALING, (logs[0], logs[-1], center, spread), strict=True))


def _signed_log(numbers: tf.Tensor) -> tf.Tensor:
    """Return sign(x) log(1 + |x|), which compresses heavy-tailed counts.

    It uses float64, because in float32 the last bit depends on a number's position in the batch.
    """
    numbers = tf.cast(numbers, tf.float64)
    return tf.sign(numbers) * tf.math.log1p(tf.abs(numbers))
