"""`FieldKind`, the base class of all field types."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa

from pipeline.config.section import Section
from pipeline.features.fingerprints import MISSING, as_tensor, fingerprint
from pipeline.features.profiles import FieldProfile
from pipeline.reading import Column
from pipeline.reading.block import Kind
from pipeline.runtime.libraries import tf

if TYPE_CHECKING:
    from pipeline.config import Config
    from pipeline.features.schema import Field

# Ids within the field, and values (None if all are 1), each `(slots, batch)`.
Encoded = tuple[Any, Any]
NUMBERS = ("number", "vector")


class Admission(NamedTuple):
    """The limits of a vocabulary: its frequency threshold and its maximum size."""

    min_count: int
    max_ids: int


class FieldKind(Section):
    """A field's settings, and the methods that read, profile and encode its cells.

    Encoding has two steps, both in TensorFlow ops that Beam and the export share. `prepare`
    needs no schema, so its results can be profiled. `look_up` turns those results into ids. To
    add a kind, implement `size` and `look_up`, and give `module:Class` as a field's `type` or
    register it in `config/registry.py`.

    Args:
        type: the kind's registered name, or `module:Class`.
        column: the column to read. It defaults to the field's name.
        table: the side table that has the column, or None for the log.
        side: whether the field describes the context or the item.

    Example:
        class Parity(FieldKind):
            def size(self, profile):
                return {"table_rows": 3}

            def look_up(self, fields, prepared):
                return tf.where(prepared == MISSING, 0, 1 + prepared % 2), None
    """

    reads: ClassVar[Kind] = "text"
    derived: ClassVar = False  # computed from other values, as crosses and time parts are

    type: str
    column: str | None = None
    table: str | None = None
    side: Literal["context", "item"] = "context"

    @property
    def order(self) -> int:
        """The sort key of the field's slots, which puts similar fields next to each other."""
        return 9

    @property
    def family(self) -> Hashable:
        """A key shared by fields that one set of ops can encode together, or None."""
        return None

    @property
    def has_values(self) -> bool:
        """Whether a slot can have a value other than 1."""
        return False

    @property
    def admission(self) -> Admission | None:
        """The vocabulary's limits, if one should be built from the keys of the field's profile."""
        return None

    @property
    def parts(self) -> list[str]:
        """The fields that this one is computed from, if it reads no column."""
        return []

    def within(self, name: str, config: Config) -> Self:
        """Validate the field against the rest of the config.

        Args:
            name: the field's name.
            config: the whole config.

        Returns:
            The kind, with any settings that it inherits from the config.

        Raises:
            ValueError: if the field conflicts with the config.
        """
        return self

    def completed(self, name: str, first_cells: Callable[[], pa.Array]) -> Self:
        """Fill in settings that reading needs and that are inferred from the data.

        Args:
            name: the field's name.
            first_cells: a function that reads the first cells of the field's column.

        Returns:
            The kind, with those settings.
        """
        return self

    def input_name(self, name: str) -> str:
        """Return the name of the export's input for the field called `name`."""
        return name

    def column_to_read(self, name: str) -> Column:
        """Return the column that readers must provide for the field called `name`."""
        return Column(name, self.column or name, self.reads)

    def prepare(self, cells: tf.Tensor) -> Any:
        """Run the first encoding step, which needs no schema.

        Args:
            cells: a family's raw cells, `(fields, batch)`, as float32 numbers or as strings.

        Returns:
            The input of `look_up`. By default these are the cells' fingerprints.
        """
        return fingerprint(cells)

    def prepare_distinct(self, cells: pa.Array) -> pa.Array:
        """Apply `prepare` to an Arrow array of distinct cells, and return an Arrow array."""
        return pa.array(self.prepare(as_tensor(cells)[None]).numpy()[0])

    def profile(self, prepared: pa.Array, counts: np.ndarray, sample: np.ndarray) -> FieldProfile:
        """Summarize one block of training rows.

        Args:
            prepared: the block's distinct cells, after `prepare`.
            counts: the number of training rows that have each of those cells.
            sample: an index into `prepared` for each row of a random sample.

        Returns:
            A profile, which is merged with those of the other blocks.
        """
        keys = prepared.to_numpy()
        return FieldProfile.of(keys, counts, absent=keys == MISSING)

    def size(self, profile: FieldProfile) -> dict[str, Any]:
        """Derive the field's part of the schema.

        Args:
            profile: the merged profile of all training rows.

        Returns:
            Attributes of the schema's `Field`: `table_rows` (unless the kind has an `admission`),
                `slots` if it is not 1, and anything else that `look_up` needs.
        """
        raise NotImplementedError

    def look_up(self, fields: list[Field], prepared: Any) -> Encoded:
        """Run the second encoding step, from prepared cells to ids and values.

        Args:
            fields: the fields of one family. `self` is the kind of the first.
            prepared: the result of `prepare`.

        Returns:
            Ids within the field, where 0 means missing, and values, or None if all are 1. Each has
                the shape `(slots, batch)`.
        """
        raise NotImplementedError

    def look_up_distinct(self, field: Field, prepared: pa.Array) -> Encoded:
        """Apply `look_up` to an Arrow array of one field's distinct prepared cells."""
        return self.look_up([field], tf.constant(prepared.to_numpy()[None]))

    def row_names(self, field: Field) -> list[str]:
        """Return a display name for each of the field's ids, starting from id 1."""
        return [f"#{number}" for number in range(1, field.table_rows)]

    def collision_share(self, field: Field, profile: FieldProfile) -> float:
        """Return the share of distinct values that collide with another in a hash bucket."""
        return 0.0

    def known_share(self, field: Field, ids: np.ndarray, live: np.ndarray) -> float | None:
        """Estimate the share of values that were seen in training.

        Args:
            field: the schema's field.
            ids: ids within the field.
            live: for each id of the field, whether it has been trained.

        Returns:
            The share, or None if the kind cannot tell.
        """
        return None

    @property
    def input_dtype(self) -> tf.DType:
        return tf.float32 if self.reads in NUMBERS else tf.string

    @property
    def input_shape(self) -> list[int]:
        """The shape of one cell in a request."""
        return []

    def as_input(self, cells: pa.Array) -> tf.Tensor:
        """Convert cells that were read from a file to the tensor that a request would hold."""
        return as_tensor(cells)

    def shown(self, cell: Any) -> str:
        """Format a cell that was read from a file, for display in an explanation."""
        return cell[:40] if isinstance(cell, str) else f"{cell:.10g}"

    @property
    def missing(self) -> float | str:
        """The cell that stands for a missing value in a request."""
        return float("nan") if self.reads in NUMBERS else ""

    def example_cells(self, count: int) -> np.ndarray:
        """Return `count` cells for example requests."""
        if self.reads == "number":
            return np.arange(1, count + 1, dtype=np.float32)
        return np.array([f"a{row}" for row in range(count)], object)

    def feature_spec(self) -> Any:
        """Return the spec that parses the field from a `tf.train.Example`."""
        default = np.full(self.input_shape, self.missing).tolist()
        return tf.io.FixedLenFeature(self.input_shape, self.input_dtype, default)

    def from_example(self, parsed: Any) -> tf.Tensor:
        """Convert the feature that `feature_spec` parsed to raw cells."""
        return parsed
