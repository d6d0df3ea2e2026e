"""Feature crosses: a category for each combination of other fields' values."""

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

Boundaries = dict[str, list[float]]  # bin boundaries of the numeric parts
# Odd multipliers and a shift for a multiply-xorshift hash. Stored models depend on them.
FIRST_MULTIPLIER, SECOND_MULTIPLIER, SHIFT = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 29


class Cross(Categorical):
    """A cross of the fields in `of`. Numbers are binned, and missing counts as a value."""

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
                f"{key}.of: {part!r} is not a category, number or time, so it cannot be crossed",
            )
        return self

    def combine(self, prepared: Mapping[str, Any], boundaries: Boundaries) -> tf.Tensor:
        """Hash the parts' fingerprints or numbers into fingerprints of shape `(1, batch)`."""
        keys = tf.constant(0, tf.int64)
        for part in self.of:
            cells = tf.convert_to_tensor(prepared[part])
            if part in boundaries:
                edges = np.array([[*boundaries[part], np.inf]], np.float32)
                below = tf.raw_ops.LowerBound(sorted_inputs=edges, values=cells, out_type=tf.int64)
                cells = tf.where(tf.math.is_nan(cells), np.int64(0), below + 1)
            keys = (keys + cells) * FIRST_MULTIPLIER
            keys = tf.bitwise.bitwise_xor(keys, tf.bitwise.right_shift(keys, SHIFT))
            keys = keys * SECOND_MULTIPLIER
        return tf.bitwise.bitwise_and(keys, 2**63 - 1)


def can_be_crossed(kind: FieldKind) -> bool:
    return isinstance(kind, Categorical | Numeric) and kind.reads != "list" and not kind.parts


def crossed_numbers(fields: Mapping[str, FieldKind]) -> dict[str, Numeric]:
    """Return the numeric fields that are part of some cross."""
    parts = {part for kind in fields.values() for part in kind.parts}
    return {n: kind for n, kind in fields.items() if n in parts and isinstance(kind, Numeric)}


def boundaries_of(
    fields: Mapping[str, FieldKind], profiles: Mapping[str, FieldProfile]
) -> Boundaries:
    """Return the bin boundaries that each crossed number would have as a field by itself."""
    binned = {"encoding": "buckets", "interpolate": False}
    return {
        name: kind.model_copy(update=binned).size(profiles[name])["boundaries"]
        for name, kind in crossed_numbers(fields).items()
    }
