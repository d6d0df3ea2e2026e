"""The paths inside a workdir.

records.d/KEY/          one set of records; immutable
records.d/contents.json a cache of the input files' digests
records                 a link to the most recently requested set
NAME/
    ledger/versions.json    the exports, and which one is served
    ledger/ID.json          an entry for each training
    checkpoints/ID/, tensorboard/ID/, export/N/, serving/
    config.yaml, schema.json, keys.arrow, model.json, metrics.json, report.html    copies
NAME-compare/, NAME-tune/
"""

import posixpath
from dataclasses import dataclass
from typing import Self

from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.runtime import files

# A marker file is written last, so its presence means that the folder is complete.
RECORDS_MARKER = "manifest.json"
TRAINING_MARKER = "trained.json"
EXPORT_MARKER = "saved_model.pb"


@dataclass(frozen=True)
class Workdir:
    path: str

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.workdir.rstrip("/"))

    @property
    def all_records(self) -> str:
        return f"{self.path}/records.d"

    @property
    def latest_records(self) -> str:
        return f"{self.path}/records"

    @property
    def contents(self) -> str:
        return f"{self.all_records}/contents.json"

    def records(self, key: str) -> str:
        return f"{self.all_records}/{key}"

    def has_records(self, key: str) -> bool:
        return files.exists(f"{self.records(key)}/{RECORDS_MARKER}")

    def record_keys(self) -> list[str]:
        names = files.children(self.all_records)
        return [name for name in names if name.isalnum() and self.has_records(name)]

    def unlink_latest_copy(self) -> None:
        """Remove a real folder at the `records` link's path, first saving its records if needed.

        Copying a workdir with a tool that follows links leaves such a folder.
        """
        folder = self.latest_records
        if files.is_link(folder) or not files.exists(folder):
            return
        if files.children(folder) and not files.exists(f"{folder}/source.json"):
            raise UserError(f"{folder} holds files that xfm did not write. Choose another workdir")
        key = files.children(folder) and files.read_json(f"{folder}/source.json")["key"]
        if key and not self.has_records(key):
            files.publish(folder, self.records(key), RECORDS_MARKER)
        files.discard(folder, RECORDS_MARKER)

    def runs(self) -> list["RunFolder"]:
        folders = (f"{self.path}/{name}" for name in files.children(self.path))
        runs = (RunFolder(folder) for folder in folders if not files.info(folder).is_file)
        return [run for run in runs if files.exists(run.trainings)]


@dataclass(frozen=True)
class RunFolder:
    path: str

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(f"{Workdir.of(config).path}/{config.name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def workdir(self) -> Workdir:
        return Workdir(posixpath.dirname(self.path.rstrip("/")) or ".")

    def is_at(self, path: str | None) -> bool:
        return path is not None and files.absolute(path) == files.absolute(self.path)

    @property
    def ledger(self) -> str:
        return f"{self.path}/ledger"

    @property
    def versions(self) -> str:
        return f"{self.ledger}/versions.json"

    def entry(self, training: str) -> str:
        return f"{self.ledger}/{training}.json"

    @property
    def trainings(self) -> str:
        return f"{self.path}/checkpoints"

    def training(self, training: str) -> str:
        return f"{self.trainings}/{training}"

    def is_trained(self, training: str) -> bool:
        return files.exists(f"{self.training(training)}/{TRAINING_MARKER}")

    def tables(self, training: str, digest: str | None) -> str:
        """Where a training's side tables are prepared, if they are newer than its records."""
        return f"{self.training(training)}/tables-{digest}"

    def tensorboard(self, training: str) -> str:
        return f"{self.path}/tensorboard/{training}"

    @property
    def exports(self) -> str:
        return f"{self.path}/export"

    def export(self, number: int) -> str:
        return f"{self.exports}/{number}"

    def is_exported(self, number: int) -> bool:
        return files.exists(f"{self.export(number)}/{EXPORT_MARKER}")

    def export_numbers(self) -> list[int]:
        """Return the numbers of all export folders, including incomplete ones."""
        return sorted(int(name) for name in files.children(self.exports) if name.isdecimal())

    @property
    def serving(self) -> str:
        return f"{self.path}/serving"

    def copy_of(self, name: str) -> str:
        """Return the path of the user-facing copy of one of a training's files."""
        return f"{self.path}/{name}"

    @property
    def comparison(self) -> str:
        return f"{self.path}-compare/report.html"

    @property
    def tuning(self) -> str:
        return f"{self.path}-tune"
