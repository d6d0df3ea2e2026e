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


class InputFile(BaseModel):
    """An input file, identified by its content."""

    split: str
    path: str
    from_workdir: str | None = None  # relative path, which survives moving the project
    content: str | None = None  # a digest of the decompressed bytes
    size: int = 0  # of those bytes
    surroundings: str | None = None  # a digest of its side files and partition folder values
    learned_lines: int = 0  # lines at its start that an earlier training has learned
    last_line: int | None = None  # this and the next two are set once the file is parsed
    rows: int | None = None
    days: list[int] = []  # with `data.time`, the UTC days of its rows that were not withheld
    withheld_days: dict[int, str] = {}  # that failed a check, each with its reason

    def has_path_of(self, other: "InputFile") -> bool:
        return self.path == other.path or (self.from_workdir or "") == other.from_workdir


class FieldSummary(BaseModel):
    present_share: float
    distinct: int


class DataSummary(BaseModel):
    """Statistics of a training's data, against which later updates are validated."""

    rows: int
    binary: bool
    label_mean: float
    label_deviation: float
    fields: dict[str, FieldSummary]


class ModelSummary(BaseModel):
    """A model's results on rows that it had not learned."""

    metrics: dict[str, Any]
    correlation: float  # of its scores with the labels
    correlation_error: float
    known_shares: dict[str, float]  # per field: the share of values seen in training


class OlderResults(BaseModel):
    """An earlier model's metrics on the rows of an update, to set beside the served model's."""

    training: str
    metrics: dict[str, Any]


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
    used: Settings = {}  # every key, with defaults resolved
    data: DataSummary | None = None
    before: ModelSummary | None = None  # the parent's results on this entry's rows
    older: OlderResults | None = None
    half_life: int | None = None  # in rows: how soon earlier rows lose their weight, if they do
    lost_trial: bool = False  # whether another half-life was tried, and did clearly worse
    intake: dict[str, int] = {}  # how many rows were new, repeated, corrected or left waiting
    held_out: ModelSummary | None = None  # the baseline: a first training on its held-out rows
    unusual_files: list[DataSummary] | None = None  # of its files, those unlike the whole
    metrics: dict[str, Any] | None = None
    faults: dict[str, str] = {}  # failed data validation checks, each with its reason

    @property
    def training_files(self) -> list[InputFile]:
        return [file for file in self.inputs if file.split == "train"]


class Version(BaseModel):
    """A numbered export of one training."""

    number: int
    entry: str
    export: Settings  # the config's `export` section
    published: str | None = None  # None until it has been served
    previous: int | None = None  # what was served before it
    withdrawn: bool = False  # rolled back
    pruned: bool = False


class ServerListing(BaseModel):
    """What xfm last wrote to models.config, kept to tell a user's edits apart."""

    versions: list[int] = []
    base_path: str = ""


class Versions(BaseModel):
    """The contents of `versions.json`: all versions, and which one is served."""

    version: int = VERSION
    served: int | None = None
    versions: list[Version] = []
    last_number: int = 0
    withheld_tables: dict[str, str] = {}  # the reason for each digest of side tables
    written: ServerListing = ServerListing()
    config_file: str | None = None  # the config that owns this run, relative to the run's folder

    def find(self, number: int | None) -> Version | None:
        return next((version for version in self.versions if version.number == number), None)

    def back_from(self, number: int | None) -> Iterator[Version]:
        """Yield that version, the one that it replaced, and so on."""
        while version := self.find(number):
            yield version
            number = version.previous
