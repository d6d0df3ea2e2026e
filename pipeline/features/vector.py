"""Vector fields: dense floats of a fixed length, such as a text or image embedding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pydantic

from pipeline.config import limits
from pipeline.config.section import require
from pipeline.errors import UserError
from pipeline.features.kind import Encoded, FieldKind
from pipeline.features.profiles import FieldProfile
from pipeline.features.schema import Field
from pipeline.reading import Column
from pipeline.reading.vectors import as_matrix, most_common_length
from pipeline.runtime.libraries import tf

if TYPE_CHECKING:
    from pipeline.config import Config

MAX_SQUARED_NORM = 8  # expected after scaling, so that a long vector does not dominate other fields
MAX_DEVIATIONS = 10  # standardized components are clipped, to limit the effect of outliers


class Vector(FieldKind):
    """One slot, whose weight and factors are a learned linear map of the numbers x:

        v = v_present + sum_d x_d v_d

    Each v_d is an embedding row, so optimizers and regularization treat it like any other.
    """

    reads: ClassVar = "vector"
    order: ClassVar = 5

    length: Annotated[int, pydantic.Field(ge=1, le=limits.VECTOR_LENGTH)] | None = None

    def within(self, name: str, config: Config) -> Self:
        optimizer = config.train.optimizer
        require(config.trainer.takes_vectors, f"fields.{name}: {optimizer} takes no vectors")
        return self

    def completed(self, name: str, first_cells: Callable[[], pa.Array]) -> Self:
        if (
            not 0
            < (length := self.length or most_common_length(first_cells()))
            <= limits.VECTOR_LENGTH
        ):
            raise UserError(
                f"fields.{name}: the first rows have {length:,} numbers. Give its length, up to "
                f"{limits.VECTOR_LENGTH:,}"
            )
        return self.model_copy(update={"length": length})

    def column_to_read(self, name: str) -> Column:
        return replace(super().column_to_read(name), form=self.length)

    def prepare(self, cells: tf.Tensor) -> tf.Tensor:
        return cells

    def prepare_distinct(self, cells: pa.Array) -> pa.Array:
        return cells

    def profile(self, prepared: pa.Array, counts: np.ndarray, sample: np.ndarray) -> FieldProfile:
        vectors, present = as_matrix(prepared), ~np.isnan(as_matrix(prepared)[:, 0])
        drawn = vectors[sample[present[sample]]].astype(float)
        moments = np.concatenate([drawn.sum(0), (drawn**2).sum(0), [len(drawn)]])
        return replace(FieldProfile.of(present.astype(int), counts, ~present), magnitudes=moments)

    def size(self, profile: FieldProfile) -> dict[str, Any]:
        means, squares = profile.magnitudes[:-1].reshape(2, -1) / max(profile.magnitudes[-1], 1)
        spreads = np.sqrt((squares - means**2).clip(0))
        # Floor the spreads, or a nearly constant component would be huge when it does vary.
        floor = max(np.median(spreads) / 10, spreads.max() * 1e-6)
        spreads = np.maximum(spreads, floor or 1)
        return {"table_rows": 2 + len(means), "means": means.tolist(), "spreads": spreads.tolist()}

    def look_up(self, fields: list[Field], prepared: Any) -> Encoded:
        return tf.cast(tf.reduce_all(tf.math.is_finite(prepared), -1), tf.int32), None

    def look_up_distinct(self, field: Field, prepared: pa.Array) -> Encoded:
        return self.look_up([field], as_matrix(prepared)[None])

    @property
    def input_shape(self) -> list[int]:
        return [self.length or 0]

    def as_input(self, cells: pa.Array) -> tf.Tensor:
        return tf.constant(as_matrix(cells))

    def shown(self, cell: Any) -> str:
        return f"[{cell[0]:.3g}, ...]"

    def example_cells(self, count: int) -> np.ndarray:
        return np.random.default_rng(0).normal(size=(count, *self.input_shape)).astype(np.float32)


def standardized(field: Field, vectors: Any) -> tf.Tensor:
    """Standardize vectors of shape `(batch, length)`. A missing vector becomes zeros."""
    means, spreads = np.array([field.means, field.spreads], np.float32)
    scaled = tf.clip_by_value((vectors - means) / spreads, -MAX_DEVIATIONS, MAX_DEVIATIONS)
    present = tf.reduce_all(tf.math.is_finite(vectors), -1, keepdims=True)
    return tf.where(present, scaled * min(MAX_SQUARED_NORM / field.length, 1) ** 0.5, 0)


def places(fields: Sequence[Field]) -> Iterator[tuple[int, slice, np.ndarray]]:
    """Yield, for each vector field, its slot, its columns in `vectors`, and its embedding ids."""
    slot = column = 0
    for field in fields:
        if field.length:
            ids = field.offset + 2 + np.arange(field.length, dtype=np.int32)
            yield slot, slice(column, column + field.length), ids
        slot, column = slot + field.slots, column + field.length


def gather(
    rows: dict[str, Any], fields: Sequence[Field], values_of: Callable[[Any], Any]
) -> list[Any]:
    """Return the weights, factors and values of each slot, in NumPy or in TensorFlow."""
    parts = values_of(rows["ids"])
    for slot, columns, ids in places(fields):
        slot_mask = (np.arange(rows["ids"].shape[1]) == slot).astype(np.float32)[:, None]
        maps = zip(parts, values_of(ids[None]), strict=True)
        parts = [
            part + slot_mask * (rows["vectors"][:, columns] @ each[0])[:, None]
            for part, each in maps
        ]
    return [*parts, rows.get("values")]
