"""What a kind of field is."""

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
    min_count: int
    max_ids: int


class FieldKind(Section):
    """A field's settings, and all that is done with its cells.

    Encoding has two halves, both in TensorFlow ops, which Beam and the export share. `prepare`
    needs no schema, so that its results can be profiled. `look_up` turns those into ids. To add a
    kind, write `size` and `look_up`, and name it as `module:Class` or in `config/registry.py`.

    Example:
        class Parity(FieldKind):
            def size(self, profile):
                return {"table_rows": 3}

            def look_up(self, fields, prepared):
                return tf.where(prepared == MISSING, 0, 1 + prepared % 2), None
    """

    reads: ClassVar[Kind] = "text"
    derived: ClassVar = False  # from other values, so that it changes with them or with the day

    type: str
    column: str | None = None
    table: str | None = None
    side: Literal["context", "item"] = "context"

    @property
    def order(self) -> int:
        """A row's slots are sorted by this, so that like fields are neighbours."""
        return 9

    @property
    def family(self) -> Hashable:
        """Fields of one family are encoded together, by one set of ops. None stands alone."""
        return None

    @property
    def has_values(self) -> bool:
        """Whether a slot can have a value other than 1."""
        return False

    @property
    def admission(self) -> Admission | None:
        """With this, the keys of its profile are counted, and those admitted own a table row."""
        return None

    @property
    def parts(self) -> list[str]:
        """The fields that it is made of, if it reads no column."""
        return []

    def within(self, name: str, config: Config) -> Self:
        """With what it takes from the rest of the config. Raises ValueError on a misfit."""
        return self

    def completed(self, name: str, first_cells: Callable[[], pa.Array]) -> Self:
        """With any setting that reading needs, and that is found from the start of the data."""
        return self

    def input_name(self, name: str) -> str:
        """In an export."""
        return name

    def column_to_read(self, name: str) -> Column:
        return Column(name, self.column or name, self.reads)

    def prepare(self, cells: tf.Tensor) -> Any:
        """From the raw `(fields, batch)` of a family: float32 numbers, or else strings."""
        return fingerprint(cells)

    def prepare_distinct(self, cells: pa.Array) -> pa.Array:
        """`prepare`, from and to Arrow."""
        return pa.array(self.prepare(as_tensor(cells)[None]).numpy()[0])

    def profile(self, prepared: pa.Array, counts: np.ndarray, sample: np.ndarray) -> FieldProfile:
        """Of a block's distinct cells, each in `counts` training rows. `sample` picks from them."""
        keys = prepared.to_numpy()
        return FieldProfile.of(keys, counts, absent=keys == MISSING)

    def size(self, profile: FieldProfile) -> dict[str, Any]:
        """`slots`, `table_rows` unless it has an `admission`, and all else that `look_up` needs."""
        raise NotImplementedError

    def look_up(self, fields: list[Field], prepared: Any) -> Encoded:
        """For a family's fields, of which this is the first. The id 0 means missing."""
        raise NotImplementedError

    def look_up_distinct(self, field: Field, prepared: pa.Array) -> Encoded:
        """`look_up`, from Arrow."""
        return self.look_up([field], tf.constant(prepared.to_numpy()[None]))

    def row_names(self, field: Field) -> list[str]:
        """For people: what the ids from 1 on stand for."""
        return [f"#{number}" for number in range(1, field.table_rows)]

    def collision_share(self, field: Field, profile: FieldProfile) -> float:
        """The share of distinct values that would need an id to themselves, and have none."""
        return 0.0

    def known_share(self, field: Field, ids: np.ndarray, live: np.ndarray) -> float | None:
        """The share of these ids, within the field, that stand for a value seen in training."""
        return None

    @property
    def input_dtype(self) -> tf.DType:
        return tf.float32 if self.reads in NUMBERS else tf.string

    @property
    def input_shape(self) -> list[int]:
        """Of one cell."""
        return []

    def as_input(self, cells: pa.Array) -> tf.Tensor:
        """Cells that have been read from a file, as a request holds them."""
        return as_tensor(cells)

    def shown(self, cell: Any) -> str:
        """Such a cell, in an explanation."""
        return cell[:40] if isinstance(cell, str) else f"{cell:.10g}"

    @property
    def missing(self) -> float | str:
        return float("nan") if self.reads in NUMBERS else ""

    def example_cells(self, count: int) -> np.ndarray:
        """Cells for example requests."""
        if self.reads == "number":
            return np.arange(1, count + 1, dtype=np.float32)
        return np.array([f"a{row}" for row in range(count)], object)

    def feature_spec(self) -> Any:
        """How a `tf.train.Example` holds it."""
        default = np.full(self.input_shape, self.missing).tolist()
        return tf.io.FixedLenFeature(self.input_shape, self.input_dtype, default)

    def from_example(self, parsed: Any) -> tf.Tensor:
        return parsed
