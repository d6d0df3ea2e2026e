"""The `data` and `fields` sections."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from pipeline import limits
from pipeline.config.section import Location, Section, require
from pipeline.registry import Rate

Files = Annotated[
    list[Location],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
    Field(min_length=1),
]
Format = Literal["csv", "parquet", "jsonl", "libsvm", "libffm"]

KEYS_BY_TYPE = {
    "categorical": {"buckets", "min_count"},
    "numeric": {"buckets", "encoding"},
    "multi": {"buckets", "min_count", "separator", "weighted", "pooling", "max_values"},
}


class FieldConfig(Section):
    type: Literal["categorical", "numeric", "multi"]
    column: str | None = None
    side: Literal["context", "item"] = "context"
    buckets: Annotated[int, Field(ge=1, le=limits.TABLE_ROWS)] | None = None
    min_count: PositiveInt | None = None
    encoding: Literal["buckets", "value"] = "buckets"
    separator: Annotated[str, Field(min_length=1)] = "|"
    weighted: bool = False
    pooling: Literal["sum", "mean"] = "mean"
    max_values: Annotated[int, Field(ge=1, le=limits.SLOTS)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = set(self.model_dump(exclude_defaults=True)) - {"type", "column", "side"}
        for key in sorted(given - KEYS_BY_TYPE[self.type]):
            raise ValueError(f"{key} does not apply to a {self.type} field")
        require(
            not (self.buckets and self.min_count),
            "give buckets or min_count, not both: min_count gives each kept value its own row",
        )
        require(
            not (self.buckets and self.encoding == "value"),
            "buckets does not apply with `encoding: value`",
        )
        require(
            self.type != "numeric" or (self.buckets or 0) <= 1024,
            "a numeric field has at most 1024 buckets",
        )
        require(
            not (self.weighted and ":" in self.separator),
            "the separator of a weighted field cannot hold ':', which introduces the weight",
        )
        return self


class SplitConfig(Section):
    by: Literal["row", "group", "time", "column"] | None = None
    column: str | None = None
    validation: Rate = 0.1
    test: Rate = 0.1
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.validation + self.test < 1, "validation and test leave no training rows")
        require(
            self.by is None or (self.by == "column") == (self.column is not None),
            "`by: column` and `column` go together",
        )
        return self


class DataConfig(Section):
    train: Files
    validation: Files | None = None
    test: Files | None = None
    format: Format | None = None
    columns: list[str] | None = None
    separator: Annotated[str, Field(pattern=r'^[^\r\n"\x80-\x{10FFFF}]$')] | None = None
    quoted: bool = True
    decimal: Literal[".", ","] = "."
    label: str | None = None
    key: str | None = None
    group: str | None = None
    weight: str | None = None
    time: str | None = None
    time_format: str | None = None
    item: str | None = None
    implicit: bool = False
    split: SplitConfig = SplitConfig()
    keep_negatives: Annotated[float, Field(gt=0, le=1)] = 1.0
    max_bad_share: Rate = 0.01
    frozen_schema: Location | None = None
    layout: Literal["packed", "standard"] = "packed"

    @property
    def split_by(self) -> str:
        if self.split.by or self.split.column:
            return self.split.by or "column"
        if self.time:
            return "time"
        return "group" if self.group and not self.implicit else "row"

    @model_validator(mode="after")
    def _check(self) -> Self:
        require(self.label or self.implicit, "label is needed: name the column to predict")
        require(self.time or self.split_by != "time", "a split by time needs data.time")
        require(self.group or self.split_by != "group", "a split by group needs data.group")
        require(
            not self.implicit or (self.group and self.item),
            "implicit data needs data.group (the user's column) and data.item (the item's)",
        )
        require(
            not self.implicit or self.keep_negatives == 1, "implicit data has no negatives to keep"
        )
        return self
