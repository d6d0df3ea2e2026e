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


class Numeric(FieldKind):
    """The id of its quantile bucket. With `encoding: value`, one id, and the value

    (clip(sign(x) log(1 + |x|), low, high) - center) / spread
    """

    reads: ClassVar = "number"

    buckets: Annotated[int, pydantic.Field(ge=1, le=1024)] | None = None
    encoding: Literal["buckets", "value"] = "buckets"

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        require(not (self.buckets and self.has_values), "`encoding: value` has no buckets")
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
        buckets, edges = self.buckets or int(np.clip(profile.rows ** (1 / 3) / 2, 8, 256)), values
        if len(values) > buckets:
            shares = np.arange(1, buckets) / buckets
            edges = np.unique(np.quantile(values, shares, weights=counts, method="inverted_cdf"))
        boundaries = edges[edges < values[-1]].tolist()
        return {"table_rows": 2 + len(boundaries), "boundaries": boundaries}

    def look_up(self, fields: list[Field], prepared: Any) -> Encoded:
        missing = tf.math.is_nan(prepared)
        if self.has_values:
            scalings = [[(field.scaling or {})[key] for field in fields] for key in SCALING]
            low, high, center, spread = np.array(scalings)[..., None]
            scaled = (tf.minimum(tf.maximum(_squash(prepared), low), high) - center) / spread
            return tf.where(missing, 0, 1), tf.where(missing, 1.0, tf.cast(scaled, tf.float32))
        edges = np.full((len(fields), max(field.table_rows for field in fields)), np.inf, "float32")
        for row, field in zip(edges, fields, strict=True):
            row[: len(field.boundaries)] = field.boundaries
        below = tf.raw_ops.LowerBound(sorted_inputs=edges, values=prepared)
        return tf.where(missing, 0, below + 1), None


SCALING = ("low", "high", "center", "spread")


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
