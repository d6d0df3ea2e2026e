"""`schema.json`: all that the encoder knows."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from pipeline import files
from pipeline.config import FieldConfig
from pipeline.errors import UserError
from pipeline.reading import Column

VERSION = 1


class Scaling(BaseModel):
    """value = (clip(sign(x) log(1 + |x|), low, high) - center) / spread"""

    low: float
    high: float
    center: float
    spread: float


class Field(BaseModel):
    """A field owns table rows `offset` to `offset + rows - 1`. The first means missing."""

    model_config = ConfigDict(frozen=True)

    name: str
    settings: FieldConfig
    offset: int = 0
    rows: int = 2
    slots: int = 1
    vocabulary: list[int] | None = None  # sorted fingerprints; None means hashed
    boundaries: list[float] = []
    scaling: Scaling | None = None

    @property
    def kind(self) -> str:
        return kind_of(self.settings)


class Schema(BaseModel):
    version: Literal[1] = 1
    fields: list[Field]

    @property
    def table_rows(self) -> int:
        return sum(field.rows for field in self.fields)

    @property
    def slot_fields(self) -> list[int]:
        return [index for index, field in enumerate(self.fields) for _ in range(field.slots)]

    @property
    def has_values(self) -> bool:
        """Whether any slot can have a value other than 1."""
        return any(field.kind in ("scaled", "multi") for field in self.fields)

    @property
    def settings(self) -> dict[str, FieldConfig]:
        return {field.name: field.settings for field in self.fields}

    def with_columns(self, fields: Mapping[str, FieldConfig]) -> dict[str, FieldConfig]:
        """The schema's settings, each reading the column that `fields` names for it now."""
        return {
            name: own.model_copy(update={"column": fields.get(name, own).column})
            for name, own in self.settings.items()
        }

    def side(self, side: str) -> list[Field]:
        return [field for field in self.fields if field.settings.side == side]

    def save(self, path: str) -> None:
        files.write_bytes(path, self.model_dump_json(indent=1).encode())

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

    def differences(self, settings: Mapping[str, FieldConfig]) -> list[str]:
        """How a config's fields depart from those that this schema was made with."""
        own = self.settings
        found = [f"{name} is only in the schema" for name in own if name not in settings]
        found += [f"{name} is only in the config" for name in settings if name not in own]
        for name in own.keys() & settings.keys():
            for key, stored in own[name]:
                if key != "column" and (given := getattr(settings[name], key)) != stored:
                    found.append(
                        f"{name}.{key} is {stored} in the schema and {given} in the config"
                    )
        return sorted(found)


# Slots come in this order, so that the encoder handles each kind with one set of ops.
KINDS = ("hashed", "listed", "bucketed", "scaled", "multi")


def kind_of(settings: FieldConfig) -> str:
    if settings.type == "categorical":
        return "listed" if settings.min_count else "hashed"
    if settings.type == "numeric":
        return "bucketed" if settings.encoding == "buckets" else "scaled"
    return "multi"


def columns_of(fields: Mapping[str, FieldConfig]) -> list[Column]:
    """What must be read from a file to encode these fields."""
    kinds: dict[str, Literal["text", "number", "list"]]
    kinds = {"categorical": "text", "numeric": "number", "multi": "list"}
    return [
        Column(name, field.column or name, kinds[field.type], field.separator)
        for name, field in fields.items()
    ]
