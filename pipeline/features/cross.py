"""A category for each combination of other fields' values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
import pydantic

from pipeline.config.section import require
from pipeline.errors import suggest
from pipeline.features.categorical import Categorical
from pipeline.features.kind import FieldKind
from pipeline.features.numeric import Numeric
from pipeline.features.profiles import FieldProfile
from pipeline.runtime.libraries import tf

if TYPE_CHECKING:
    from pipeline.config import Config

Boundaries = dict[str, list[float]]  # of the parts that are numbers


class Cross(Categorical):
    """A number takes part by its bucket, and a missing value as any other."""

    derived: ClassVar = True
    family: ClassVar = None

    of: Annotated[list[str], pydantic.Field(min_length=2, max_length=16)]

    @property
    def parts(self) -> list[str]:
        return self.of

    def within(self, name: str, config: Config) -> Self:
        key = f"fields.{name}"
        require(not (self.column or self.table), f"{key}: a cross has no column or table")
        require(len(set(self.of)) == len(self.of), f"{key}.of names a field twice")
        for part in self.of:
            require(
                part in config.fields,
                f"{key}.of: no field {part!r}. {suggest(part, config.fields)}",
            )
            require(
                can_be_crossed(config.fields[part]),
                f"{key}.of: {part!r} is no category, number or time, and cannot be crossed",
            )
        return self

    def combine(self, prepared: Mapping[str, Any], boundaries: Boundaries) -> tf.Tensor:
        """Fingerprints `(1, batch)`, from each part's fingerprints or numbers."""
        keys = tf.constant(0, tf.int64)
        for part in self.of:
            cells = tf.convert_to_tensor(prepared[part])
            if part in boundaries:
                edges = np.array([[*boundaries[part], np.inf]], np.float32)
                below = tf.raw_ops.LowerBound(sorted_inputs=edges, values=cells, out_type=tf.int64)
                cells = tf.where(tf.math.is_nan(cells), np.int64(0), below + 1)
            keys = (keys + cells) * 0x2545F4914F6CDD1D
            keys = (
                tf.bitwise.bitwise_xor(keys, tf.bitwise.right_shift(keys, 29)) * 0x5851F42D4C957F2D
            )
        return tf.bitwise.bitwise_and(keys, 2**63 - 1)


def can_be_crossed(kind: FieldKind) -> bool:
    return isinstance(kind, Categorical | Numeric) and kind.reads != "list" and not kind.parts


def crossed_numbers(fields: Mapping[str, FieldKind]) -> dict[str, Numeric]:
    parts = {part for kind in fields.values() for part in kind.parts}
    return {n: kind for n, kind in fields.items() if n in parts and isinstance(kind, Numeric)}


def boundaries_of(
    fields: Mapping[str, FieldKind], profiles: Mapping[str, FieldProfile]
) -> Boundaries:
    """The buckets that each number would have by itself."""
    bucketed = {"encoding": "buckets", "interpolate": False}
    return {
        name: kind.model_copy(update=bucketed).size(profiles[name])["boundaries"]
        for name, kind in crossed_numbers(fields).items()
    }
