"""The settings that all preprocessing steps share."""

from dataclasses import dataclass

from pipeline.config import DataConfig
from pipeline.features.kind import Admission, FieldKind
from pipeline.features.records import Targets
from pipeline.features.schema import Schema, columns_of
from pipeline.reading import Column
from pipeline.runs.ledger import InputFile


@dataclass(frozen=True)
class PreprocessJob:
    data: DataConfig
    fields: dict[str, FieldKind]
    targets: Targets
    inputs: list[InputFile]
    staging: str
    frozen: Schema | None = None
    learn_all: bool = False  # the held-out rows will be learned by a refit
    grow: bool = False  # new values may join the vocabularies of `frozen`
    has_users: bool = False
    distributed: bool = False  # only then is it worth scanning a text file to cut it into chunks
    prepared_tables: str | None = None  # a folder with side tables to use in place of the files'
    earlier: tuple[str, ...] = ()  # the folders of an update's window of records, oldest first

    @property
    def event_key(self) -> list[str]:
        """The columns of `data.key`, unless it is an input of the model, such as a user's id."""
        data = self.data
        key = [data.key] if isinstance(data.key, str) else data.key or []
        inputs = {column.source.casefold() for column in self.columns}
        return key if {name.casefold() for name in key} - inputs else []

    @property
    def scratch(self) -> str:
        return f"{self.staging}/scratch"

    @property
    def shares(self) -> tuple[float, float]:
        """The shares of the log's rows that are held out for validation and for test."""
        data = self.data
        return 0 if data.validation else data.split.validation, 0 if data.test else data.split.test

    @property
    def admissions(self) -> dict[str, Admission]:
        """The vocabulary limits of each field whose vocabulary this job builds."""
        if self.frozen and not self.grow:
            return {}
        return {name: kind.admission for name, kind in self.fields.items() if kind.admission}

    @property
    def columns(self) -> list[Column]:
        """The columns to spill: the fields, and others under reserved names that start with `_`."""
        data = self.data
        others = [
            *target_columns(data, self.targets.binary),
            Column("_time", data.time or "", "time", form=data.time_format),
            Column("_split", data.split.column or "", "text"),
        ]
        others += [Column(f"_key/{name}", table.key, "text") for name, table in data.tables.items()]
        return [column for column in others if column.source] + columns_of(self.fields_of(None))

    def fields_of(self, table: str | None) -> dict[str, FieldKind]:
        """Return the fields that are read from a side table, or from the log if `table` is None."""
        return {
            n: kind for n, kind in self.fields.items() if kind.table == table and not kind.parts
        }

    @property
    def columns_to_read(self) -> list[Column]:
        keys = [Column(f"_event/{key}", key, "text", optional=True) for key in self.event_key]
        return self.columns + keys + class_columns(self.data, self.targets.binary)


def target_columns(data: DataConfig, binary: bool) -> list[Column]:
    """Return the label, weight, group and item columns, which metrics need."""
    columns = [
        Column("_label", data.label or "", "binary" if binary else "label"),
        Column("_weight", data.weight or "", "weight"),
        Column("_group", data.group or "", "text"),
        Column("_item", data.item or "", "text"),
    ]
    return [column for column in columns if column.source]


def class_columns(data: DataConfig, binary: bool) -> list[Column]:
    """Return the label column as raw text, which the checks in `rejects` inspect."""
    if data.label and (binary or data.positive):
        return [Column("_class", data.label, "text")]
    return []
