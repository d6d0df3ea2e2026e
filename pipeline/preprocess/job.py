"""What every step of preprocessing needs to know."""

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
    learn_all: bool = False  # the held-out rows will be learned in the end
    grow: bool = False  # new values may join the keys of `frozen`
    has_users: bool = False
    distributed: bool = False  # only then is it worth a survey to cut a text file into chunks

    @property
    def scratch(self) -> str:
        return f"{self.staging}/scratch"

    @property
    def shares(self) -> tuple[float, float]:
        """Of the log's rows, held out for validation and for test."""
        data = self.data
        return 0 if data.validation else data.split.validation, 0 if data.test else data.split.test

    @property
    def admissions(self) -> dict[str, Admission]:
        """Of the fields whose keys this job chooses."""
        if self.frozen and not self.grow:
            return {}
        return {name: kind.admission for name, kind in self.fields.items() if kind.admission}

    @property
    def columns(self) -> list[Column]:
        """The fields, and other columns under names that no field can have."""
        data = self.data
        others = [
            Column(
                "_time",
                (data.split_by == "time" and data.time) or "",
                "time",
                form=data.time_format,
            ),
            Column("_split", data.split.column or "", "text"),
        ]
        others = target_columns(data, self.targets.binary) + others
        others += [Column(f"_key/{name}", table.key, "text") for name, table in data.tables.items()]
        return [column for column in others if column.source] + columns_of(self.fields_of(None))

    def fields_of(self, table: str | None) -> dict[str, FieldKind]:
        """Those that are read from a side table, or with None, from the log."""
        return {
            n: kind for n, kind in self.fields.items() if kind.table == table and not kind.parts
        }

    @property
    def columns_to_read(self) -> list[Column]:
        return self.columns + class_columns(self.data, self.targets.binary)


def target_columns(data: DataConfig, binary: bool) -> list[Column]:
    """Those that metrics need."""
    columns = [
        Column("_label", data.label or "", "binary" if binary else "label"),
        Column("_weight", data.weight or "", "weight"),
        Column("_group", data.group or "", "text"),
        Column("_item", data.item or "", "text"),
    ]
    return [column for column in columns if column.source]


def class_columns(data: DataConfig, binary: bool) -> list[Column]:
    """A class's spelling, by which bad rows are judged."""
    return (
        [Column("_class", data.label, "text")] if data.label and (binary or data.positive) else []
    )
