"""`schema.json`: the fields, their ids, and the statistics that encoding needs."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, SerializeAsAny, ValidationError

from pipeline import migrations
from pipeline.config.data import as_field_kind
from pipeline.errors import UserError
from pipeline.features import keys
from pipeline.features.keys import KeySet
from pipeline.features.kind import FieldKind
from pipeline.reading import Column
from pipeline.runtime import files

MAY_CHANGE = {"column", "min_count", "max_ids"}  # settings that no stored id depends on


class Field(BaseModel):
    """A field with the ids `offset` to `offset + table_rows - 1`, where the first means missing.

    The other attributes are what its kind learned from the training rows. A kind may add its own.
    """

    model_config = ConfigDict(frozen=True, extra="allow", validate_by_name=True)

    name: str
    settings: Annotated[SerializeAsAny[FieldKind], BeforeValidator(as_field_kind)]
    offset: int = 0
    table_rows: int = pydantic.Field(2, alias="rows")
    slots: int = 1
    key_set: KeySet | None = None
    index: Any = pydantic.Field(default=None, exclude=True)  # the key lookup of an export
    vocabulary: list[int] | None = None  # sorted keys that never change, in place of a key set
    boundaries: list[float] = []
    knots: list[float] = []
    scaling: dict[str, float] | None = None
    crossed_boundaries: dict[str, list[float]] = {}  # a cross's, for its parts that are numbers
    means: list[float] = []  # of a vector's components
    spreads: list[float] = []

    @property
    def length(self) -> int:
        """The vector's length, or 0 if the field is not a vector."""
        return len(self.means)

    @property
    def has_oov_id(self) -> bool:
        """Whether the field has a vocabulary, and so an out-of-vocabulary (OOV) id."""
        return self.key_set is not None or self.vocabulary is not None

    @property
    def has_values(self) -> bool:
        return self.settings.has_values or bool(self.knots)

    @property
    def family(self) -> Hashable:
        """A key that is equal for adjacent fields that can be encoded together."""
        kind = self.vocabulary is None and self.settings.family
        return (kind, self.key_set is None, self.slots) if kind else self.name

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.table_rows)

    def encodes_like(self, other: "Field") -> bool:
        """Return whether the two fields differ at most in their vocabularies."""
        ignored: Any = {"offset": True, "settings": MAY_CHANGE, "key_set": True}
        ignored |= {"table_rows": True} if self.key_set else {}
        alike = self.model_dump(exclude=ignored) == other.model_dump(exclude=ignored)
        return alike and self.family == other.family


class Schema(BaseModel):
    version: int = migrations.VERSIONS["schema"]
    fields: list[Field]

    @classmethod
    def of(cls, fields: Sequence[Field]) -> "Schema":
        """Return a schema that gives the fields consecutive ranges of ids."""
        offsets = np.cumsum([0, *(field.table_rows for field in fields)]).tolist()
        return cls(
            fields=[f.model_copy(update={"offset": offsets[i]}) for i, f in enumerate(fields)]
        )

    def encodes_like(self, other: "Schema") -> bool:
        same_count = len(self.fields) == len(other.fields)
        return same_count and all(map(Field.encodes_like, self.fields, other.fields))

    def ids_in(self, other: "Schema", drop: bool = False) -> np.ndarray:
        """Map each id to the id of the same value in a schema that `encodes_like` this one.

        A value that is not in the other vocabulary gets its field's OOV id, or -1 with `drop`.
        """
        ids = np.empty(self.table_rows, np.int32)
        for ours, theirs in zip(self.fields, other.fields, strict=True):
            ids[ours.span] = theirs.offset + np.arange(ours.table_rows)
            if ours.key_set and theirs.key_set and ours.key_set != theirs.key_set:
                absent = -1 - theirs.offset if drop else keys.UNKNOWN
                mapped = theirs.key_set.find(ours.key_set.keys, absent)
                ids[ours.span][keys.FIRST_VOCABULARY_ID :] = theirs.offset + mapped
        return ids

    def unknown_ids(self, ids: np.ndarray) -> np.ndarray:
        """Map each id to its field's OOV id, or to itself if the field has no key set."""
        fields = np.searchsorted([field.offset for field in self.fields], ids, "right") - 1
        unknown = np.array([f.offset + keys.UNKNOWN if f.key_set else -1 for f in self.fields])
        return np.where(unknown[fields] < 0, ids, unknown[fields])

    @property
    def digest(self) -> str:
        return files.digest(self.model_dump())

    @property
    def key_sets(self) -> list[KeySet]:
        return [field.key_set for field in self.fields if field.key_set]

    @property
    def table_rows(self) -> int:
        return sum(field.table_rows for field in self.fields)

    @property
    def slot_fields(self) -> list[int]:
        return [index for index, field in enumerate(self.fields) for _ in range(field.slots)]

    @property
    def has_values(self) -> bool:
        """Whether any slot can have a value other than 1."""
        return any(field.has_values for field in self.fields)

    @property
    def settings(self) -> dict[str, FieldKind]:
        return {field.name: field.settings for field in self.fields}

    def with_columns(self, fields: Mapping[str, FieldKind]) -> dict[str, FieldKind]:
        """Return the schema's settings, with the column names that `fields` now gives."""
        return {
            name: kind.model_copy(update={"column": fields.get(name, kind).column})
            for name, kind in self.settings.items()
        }

    def columns(self, fields: Sequence[Field]) -> dict[str, np.ndarray]:
        """Return the positions of these fields in a row's `ids`, `values` and `vectors`."""
        names = {field.name for field in fields}
        chosen = [field.name in names for field in self.fields]
        slots = np.flatnonzero(np.repeat(chosen, [field.slots for field in self.fields]))
        numbers = np.flatnonzero(np.repeat(chosen, [field.length for field in self.fields]))
        return {"ids": slots, "values": slots, "vectors": numbers}

    @property
    def crossed_boundaries(self) -> dict[str, list[float]]:
        return {part: edges for f in self.fields for part, edges in f.crossed_boundaries.items()}

    @property
    def vector_length(self) -> int:
        return sum(field.length for field in self.fields)

    @property
    def width(self) -> int:
        """The number of slots and vector components in a row."""
        return len(self.slot_fields) + self.vector_length

    def side(self, side: str) -> list[Field]:
        return [field for field in self.fields if field.settings.side == side]

    def save(self, path: str, with_keys: bool = True) -> None:
        if with_keys and self.key_sets and self.key_sets[0].path != keys.beside(path):
            files.mirror(self.key_sets[0].path, keys.beside(path))
        files.write_json(path, self.model_dump(by_alias=True))

    @classmethod
    def load(cls, path: str) -> "Schema":
        if not files.exists(path):
            raise UserError(f"there is no schema at {path}")
        try:
            schema = cls.model_validate(migrations.read(path, "schema"))
        except (ValidationError, KeyError):
            raise UserError(f"{path} is not a schema written by xfm") from None
        for key_set in schema.key_sets:
            key_set.path = keys.beside(path)
        return schema

    def differences(self, settings: Mapping[str, FieldKind], growing: bool) -> list[str]:
        """Describe how a config's fields differ from those that this schema was built with."""
        stored_fields = self.settings
        ignored_keys = MAY_CHANGE if growing else {"column"}
        problems = [
            f"{name} is only in the schema" for name in stored_fields if name not in settings
        ]
        problems += [
            f"{name} is only in the config" for name in settings if name not in stored_fields
        ]
        for name in stored_fields.keys() & settings.keys():
            for key, stored in stored_fields[name]:
                given = getattr(settings[name], key, stored)
                if key not in ignored_keys and given != stored:
                    problems.append(
                        f"{name}.{key} is {stored} in the schema and {given} in the config"
                    )
        return sorted(problems)


def columns_of(fields: Mapping[str, FieldKind]) -> list[Column]:
    """Return the columns that must be read from a file to encode these fields."""
    return [kind.column_to_read(name) for name, kind in fields.items() if not kind.parts]
