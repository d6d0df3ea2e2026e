"""The ledger: an entry for each training, a version for each export, and the served pointer."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, Field

from pipeline import migrations
from pipeline.config.settings import Settings

VERSION = migrations.VERSIONS["ledger"]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


class RowHashes(BaseModel):
    """They identify a file's rows in another file. See `preprocess/row_hashes.py`."""

    ordered: list[int] = []
    unordered: list[int] = []
    total: int = 0


class InputFile(BaseModel):
    split: str
    path: str
    from_workdir: str | None = None  # the path, in a form that survives moving the project
    content: str | None = None  # a digest of the decompressed bytes
    size: int = 0  # of those bytes
    surroundings: str | None = None  # a digest of its side files and its folders' columns
    learned_lines: int = 0  # lines at its start that an earlier training has learned
    last_line: int | None = None  # the next three are known once it has been parsed
    rows: int | None = None
    marks: RowHashes = RowHashes()

    def has_path_of(self, other: "InputFile") -> bool:
        return self.path == other.path or (self.from_workdir or "") == other.from_workdir


class FieldSummary(BaseModel):
    present_share: float
    distinct: int


class DataSummary(BaseModel):
    """What later updates are checked against."""

    rows: int
    binary: bool
    label_mean: float
    label_deviation: float
    fields: dict[str, FieldSummary]


class ModelSummary(BaseModel):
    """How a model did on rows that it had not learned."""

    metrics: dict[str, Any]
    correlation: float  # of its scores with the labels
    correlation_error: float
    known_shares: dict[str, float]  # of each field's values


class Entry(BaseModel):
    """One training. An entry with a parent is a daily update of that one."""

    version: int = VERSION
    id: str
    parent: str | None = None
    started: str = Field(default_factory=now)
    inputs: list[InputFile] = []
    inherited: list[InputFile] = []  # learned by the other run that this one continues
    records: str | None = None  # a key in the workdir
    asked: Settings  # the keys that the user set
    used: Settings = {}  # every key, with the values that training really had
    data: DataSummary | None = None
    before: ModelSummary | None = None  # the parent on this entry's rows
    held_out: ModelSummary | None = None  # a first training on the last rows that it learned
    metrics: dict[str, Any] | None = None
    faults: dict[str, str] = {}  # the checks that it failed, each with its reason

    @property
    def training_files(self) -> list[InputFile]:
        return [file for file in self.inputs if file.split == "train"]


class Version(BaseModel):
    number: int
    entry: str
    export: Settings  # the config's `export` section
    published: str | None = None  # None until it has been served
    previous: int | None = None  # what was served before it
    withdrawn: bool = False
    pruned: bool = False


class ServerListing(BaseModel):
    """What xfm last put into models.config, so that a user's edits can be told from it."""

    versions: list[int] = []
    base_path: str = ""


class Versions(BaseModel):
    version: int = VERSION
    served: int | None = None
    versions: list[Version] = []
    last_number: int = 0
    written: ServerListing = ServerListing()
    config_file: str | None = None  # whose run this is, relative to the run's folder

    def find(self, number: int | None) -> Version | None:
        return next((version for version in self.versions if version.number == number), None)

    def back_from(self, number: int | None) -> Iterator[Version]:
        """That version, the one that it replaced, and so on."""
        while version := self.find(number):
            yield version
            number = version.previous
