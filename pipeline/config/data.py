"""The `data` and `fields` sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pipeline.config import registry
from pipeline.config.registry import Rate
from pipeline.config.section import Location, Section, require

Files = Annotated[
    list[Location],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    Field(min_length=1),
]


def _as_texts(given: Any) -> Any:
    """Convert to a list of strings, since YAML parses an unquoted 2 or true as a number or bool."""
    values = given if isinstance(given, list) else [given]
    return [str(value).lower() if isinstance(value, int | float) else value for value in values]


Spellings = Annotated[list[str], BeforeValidator(_as_texts), Field(min_length=1)]
Separator = Annotated[str, Field(pattern=r'^[^\r\n"\x80-\x{10FFFF}]+$')]
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _check_duration(given: Any) -> Any:
    is_valid = isinstance(given, str) and re.fullmatch(r"\d{1,9}(\.\d+)?[smhd]", given)
    require(is_valid, f"expected a number and a unit, as in 30m, 12h or 3d, but got {given!r:.80}")
    return given


Duration = Annotated[str, BeforeValidator(_check_duration)]
Format = Literal["csv", "parquet", "jsonl", "libsvm", "libffm"]


def as_field_kind(given: Any) -> Any:
    """Build the `FieldKind` that a field's `type` names, from the field's other keys."""
    if isinstance(given, Section):
        return given
    if not (isinstance(given, dict) and isinstance(given.get("type"), str)):
        raise ValueError(f"expected a type, as in {{type: categorical}}, but got {given!r:.80}")
    return registry.field_kind(given["type"]).model_validate(given)


class SplitConfig(Section):
    """`data.split`: how rows are divided into training, validation and test sets."""

    by: Literal["row", "group", "time", "column"] | None = None
    column: str | None = None
    validation: Rate = 0.1
    test: Rate = 0.1
    copies: bool | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.validation + self.test < 1, "validation and test leave no training rows")
        require(
            self.by is None or (self.by == "column") == (self.column is not None),
            "`by: column` needs `column`, and no other `by` takes it",
        )
        return self


class TableConfig(Section):
    """An entry of `data.tables`: a side table and its join key."""

    path: Files
    key: str
    in_request: bool = False
    catalogue: bool = True
    max_unmatched_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    format: Format | None = None
    columns: list[str] | None = None
    separator: Separator | None = None


class DataConfig(Section):
    """`data`: the input files, how to parse them, and the columns with special roles."""

    train: Files
    validation: Files | None = None
    test: Files | None = None
    format: Format | None = None
    columns: list[str] | None = None
    separator: Separator | None = None
    quoted: bool = True
    decimal: Literal[".", ","] = "."
    missing: Spellings | None = None
    label: str | None = None
    positive: Spellings | None = None
    negative: Spellings | None = None
    label_range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    label_delay: Duration | None = None
    tables: dict[Annotated[str, Field(pattern=r"^\w+$")], TableConfig] = {}
    key: str | list[str] | None = None
    group: str | None = None
    weight: str | None = None
    time: str | None = None
    time_format: str | None = None
    item: str | None = None
    implicit: bool = False
    split: SplitConfig = SplitConfig()
    keep_negatives: Annotated[float, Field(gt=0, le=1)] = 1.0
    max_bad_share: Rate = 0.01
    deduplicate: bool = True
    allow_leaks: list[str] = []
    frozen_schema: Location | None = None
    layout: Literal["packed", "standard"] = "packed"

    @property
    def label_delay_seconds(self) -> float:
        return (
            float(self.label_delay[:-1]) * SECONDS[self.label_delay[-1]] if self.label_delay else 0
        )

    @property
    def joined_keys(self) -> dict[str, str]:
        """The join key of each side table that is stored in the export."""
        return {name: table.key for name, table in self.tables.items() if not table.in_request}

    @property
    def catalogue_table(self) -> str | None:
        """The name of the side table that lists the items, if there is one."""
        item = (self.item or "").casefold()
        for name, table in self.tables.items():
            if table.catalogue and table.key.casefold() == item:
                return name
        return None

    def for_table(self, name: str) -> Self:
        """Return these settings adapted to reading the side table `name`."""
        own = self.tables[name].model_dump(include={"format", "columns", "separator"})
        return self.model_copy(update=own | {"label": None})

    @property
    def split_by(self) -> str:
        """The split method: the configured one, or else the default for this data."""
        if self.split.by or self.split.column:
            return self.split.by or "column"
        if self.time:
            return "time"
        return "group" if self.group and not self.implicit else "row"

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.label or self.implicit, "label is needed: name the column to predict")
        require(self.separator != "\\t", 'separator: a tab is "\\t", in double quotes')
        both = set(self.positive or ()) & set(self.negative or ())
        require(not both, f"{min(both, default='')!r} is both positive and negative")
        require(self.time or self.split_by != "time", "a split by time needs data.time")
        require(self.time or not self.label_delay, "label_delay needs data.time")
        require(self.label or not self.label_delay, "label_delay needs data.label")
        require(self.group or self.split_by != "group", "a split by group needs data.group")
        require(
            not self.implicit or (self.group and self.item),
            "implicit data needs data.group (the user's column) and data.item (the item's)",
        )
        require(
            not self.implicit or self.keep_negatives == 1,
            "implicit data has no negatives to downsample. Remove data.keep_negatives",
        )
        return self
