"""`schema.json`: all that the encoder knows."""

from collections.abc import Mapping
from typing import Annotated, Literal

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, SerializeAsAny, ValidationError

from pipeline.config.data import FORMAT_1_KEYS, as_field_kind
from pipeline.errors import UserError
from pipeline.features.kind import FieldKind
from pipeline.reading import Column
from pipeline.runtime import files

VERSION = 1


class Field(BaseModel):
    """A field owns the ids `offset` to `offset + table_rows - 1`. The first means missing.

    The rest is what its kind learned from the training rows. A kind may add keys of its own.
    """

    model_config = ConfigDict(frozen=True, extra="allow", validate_by_name=True)

    name: str
    settings: Annotated[SerializeAsAny[FieldKind], BeforeValidator(as_field_kind)]
    offset: int = 0
    table_rows: int = pydantic.Field(2, alias="rows")
    slots: int = 1
    vocabulary: list[int] | None = None  # sorted fingerprints; None means hashed
    boundaries: list[float] = []
    scaling: dict[str, float] | None = None


class Schema(BaseModel):
    version: Literal[1] = 1
    fields: list[Field]

    @property
    def table_rows(self) -> int:
        return sum(field.table_rows for field in self.fields)

    @property
    def slot_fields(self) -> list[int]:
        return [index for index, field in enumerate(self.fields) for _ in range(field.slots)]

    @property
    def has_values(self) -> bool:
        """Whether any slot can have a value other than 1."""
        return any(field.settings.has_values for field in self.fields)

    @property
    def settings(self) -> dict[str, FieldKind]:
        return {field.name: field.settings for field in self.fields}

    def with_columns(self, fields: Mapping[str, FieldKind]) -> dict[str, FieldKind]:
        """The schema's settings, each reading the column that `fields` names for it now."""
        return {
            name: kind.model_copy(update={"column": fields.get(name, kind).column})
            for name, kind in self.settings.items()
        }

    def side(self, side: str) -> list[Field]:
        return [field for field in self.fields if field.settings.side == side]

    def save(self, path: str) -> None:
        stored = self.model_dump(by_alias=True)
        for field in stored["fields"]:
            field["settings"] = FORMAT_1_KEYS | field["settings"]
        files.write_json(path, stored)

    @classmethod
    def load(cls, path: str) -> "Schema":
        if not files.exists(path):
            raise UserError(f"there is no schema at {path}")
        stored = files.read_json(path)
        if isinstance(stored, dict) and "version" in stored:
            files.check_version(stored["version"], VERSION, path)
        try:
            return cls.model_validate(stored)
        except ValidationError:
            raise UserError(f"{path} is not a schema written by xfm") from None

    def differences(self, settings: Mapping[str, FieldKind]) -> list[str]:
        """How a config's fields depart from those that this schema was made with."""
        stored_fields = self.settings
        problems = [
            f"{name} is only in the schema" for name in stored_fields if name not in settings
        ]
        problems += [
            f"{name} is only in the config" for name in settings if name not in stored_fields
        ]
        for name in stored_fields.keys() & settings.keys():
            for key, stored in stored_fields[name]:
                if key != "column" and (given := getattr(settings[name], key, stored)) != stored:
                    problems.append(
                        f"{name}.{key} is {stored} in the schema and {given} in the config"
                    )
        return sorted(problems)


def columns_of(fields: Mapping[str, FieldKind]) -> list[Column]:
    """What must be read from a file to encode these fields."""
    return [kind.column_to_read(name) for name, kind in fields.items()]
