"""Reads and writes a run's ledger."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from pipeline import migrations
from pipeline.config import Config, load_config
from pipeline.config.training import UpdateConfig
from pipeline.errors import UserError
from pipeline.runs.layout import RunFolder
from pipeline.runs.ledger import VERSION, Entry, InputFile, Version, Versions
from pipeline.runtime import files

MAX_RETRAINED_UPDATES = 366  # each has a vocabulary of its own, which a replay must map


class Run:
    """A snapshot of a run's ledger.

    A training holds the run folder's lock while it writes entries. `versions` has its own, briefly
    held lock, so that a rollback need not wait for a training.
    """

    def __init__(self, folder: RunFolder, config: Config | None = None) -> None:
        self.folder = folder
        self.server = config.export.server if config else None
        self._entries: dict[str, Entry] = {}
        stored = files.read_json(folder.versions) if files.exists(folder.versions) else {}
        if stored.get("version") != VERSION:
            migrations.upgrade_run(folder.path, config)
        self._read()

    @classmethod
    def of(cls, config: Config) -> Self:
        """Open the config's run. Fails if a different config file of the same name owns it."""
        if config.source.export:
            raise UserError(
                f"{config.source.export} is an export. An export works for predict, explain, "
                "evaluate --data, recommend and serve; this command needs the run's config"
            )
        run = cls(RunFolder.of(config), config)
        source, owner = config.source, run._config_file()
        by_accident = source.path and not source.gives_name and owner not in (None, source.path)
        if by_accident and _configs_differ(str(owner), str(source.path)):
            raise UserError(
                f"{run.folder.path} is the run of {owner}, whose file has the same name as this "
                "config's. Give this one a run of its own with `name:` or --set name=..., or "
                f"write `name: {config.name}` if they are one model"
            )
        return run

    def open_for_writing(self, config: Config) -> None:
        """Create the ledger if needed, and record which config file owns the run."""
        with self.changing_versions() as versions:
            if (source := config.source.path) and not self._config_file():
                local = files.is_local(self.folder.path)
                versions.config_file = (
                    os.path.relpath(source, self.folder.path) if local else source
                )

    @contextmanager
    def changing_versions(self) -> Iterator[Versions]:
        """Lock and reload the versions, and store any changes atomically on exit."""
        with files.locked(self.folder.ledger, wait=True):
            self._read()
            stored = files.exists(self.folder.versions) and self.versions.model_dump()
            yield self.versions
            if self.versions.model_dump() != stored:
                files.write_json(self.folder.versions, self.versions.model_dump())

    def save(self, entry: Entry) -> None:
        files.write_bytes(self.folder.entry(entry.id), entry.model_dump_json().encode())
        self._entries[entry.id] = entry

    def find_entry(self, training: str) -> Entry | None:
        if training not in self._entries and files.exists(path := self.folder.entry(training)):
            self._entries[training] = Entry(**migrations.read(path, "ledger"))
        return self._entries.get(training)

    def entry(self, training: str) -> Entry:
        if not (entry := self.find_entry(training)):
            raise UserError(f"{self.folder.entry(training)} is missing. Restore it from a backup")
        return entry

    def entries(self) -> list[Entry]:
        """Return all entries, oldest first."""
        stored = (name.removesuffix(".json") for name in files.children(self.folder.ledger))
        trainings = {name for name in stored if name.isalnum()} - {"versions"}
        entries = map(self.entry, trainings)
        return sorted(entries, key=lambda entry: entry.started)

    def lineage(self, entry: Entry | None) -> list[Entry]:
        """Return the first training and each update, up to `entry`."""
        lineage = []
        while entry:
            lineage.append(entry)
            entry = self.entry(entry.parent) if entry.parent else None
        return lineage[::-1]

    def window(self, entry: Entry, update: UpdateConfig) -> list[Entry]:
        """Return the trainings up to `entry` whose rows its update replays, oldest first.

        They are the latest `update.window`, or all while the log is small enough to retrain on.
        """
        lineage = self.lineage(entry)
        rows = sum(each.data.rows for each in lineage if each.data)
        is_small = rows <= update.retrain_rows and len(lineage) <= MAX_RETRAINED_UPDATES
        return lineage if is_small else lineage[-update.window :]

    def learned(self, entry: Entry) -> list[tuple[Entry, InputFile]]:
        """Return every file that the entry's model has learned, with the entry that added it."""
        lineage = self.lineage(entry)
        return [(each, file) for each in lineage for file in each.inherited + each.training_files]

    @property
    def served(self) -> Version | None:
        return self.versions.find(self.versions.served)

    @property
    def served_entry(self) -> Entry | None:
        return self.entry(self.served.entry) if self.served else None

    @property
    def has_updates(self) -> bool:
        return bool(self.served_entry and self.served_entry.parent)

    def find_model_entry(self) -> Entry | None:
        """Return the current model: the served one, or else the last valid training."""
        if self.served_entry:
            return self.served_entry
        valid = (entry for entry in reversed(self.entries()) if not entry.faults)
        return next((entry for entry in valid if self.folder.is_trained(entry.id)), None)

    def model_entry(self) -> Entry:
        if not (entry := self.find_model_entry()):
            raise UserError(f"{self.folder.path} holds no trained model. Run `xfm run` first")
        return entry

    def exported(self) -> list[int]:
        """Return the numbers of the versions that are complete and not pruned."""
        kept = (version.number for version in self.versions.versions if not version.pruned)
        return [number for number in kept if self.folder.is_exported(number)]

    def check_published(self) -> Version:
        if self.served is None:
            raise UserError(
                f"{self.folder.path} has no export. Run `xfm run` or `xfm export` first"
            )
        return self.served

    def withdrawn_version(self, entry: Entry) -> Version | None:
        """Return the entry's last published version, if it was rolled back."""
        versions = [
            each for each in self.versions.versions if each.entry == entry.id and each.published
        ]
        return versions[-1] if versions and versions[-1].withdrawn else None

    def table_fault(self, digest: str | None) -> str | None:
        """Return why the side tables with this digest are not to be served, if they are not."""
        published = (version for version in self.versions.versions if version.published)
        having = [version for version in published if version.export.get("tables") == digest]
        if digest is None or not all(version.withdrawn for version in having):
            return None
        if having:
            return f"they are those of version {having[-1].number}, which was rolled back"
        return self.versions.withheld_tables.get(digest)

    def withhold_tables(self, digest: str | None, reason: str) -> None:
        with self.changing_versions() as versions:
            versions.withheld_tables[str(digest)] = reason

    def version(self, number: int | None = None) -> Version:
        """Return a usable version, by default the served one."""
        served = self.check_published()
        version = served if number is None else self.versions.find(number)
        if version and not version.pruned and self.folder.is_exported(version.number):
            return version
        if number is None:
            raise UserError(
                f"the served export, {self.folder.export(served.number)}, is gone. Run "
                "`xfm export`, or `xfm rollback`"
            )
        raise UserError(f"{self.folder.path} has no version {number}. It has: {self.exported()}")

    def name_of(self, entry: Entry) -> str:
        """Return the entry's name for messages: its last version, or else its id."""
        numbers = [each.number for each in self.versions.versions if each.entry == entry.id]
        return f"version {numbers[-1]}" if numbers else f"training {entry.id}"

    def _read(self) -> None:
        if files.exists(self.folder.versions):
            self.versions = Versions(**migrations.read(self.folder.versions, "ledger"))
        elif any(map(self.folder.is_trained, files.children(self.folder.trainings))):
            raise UserError(f"{self.folder.versions} is missing. Restore the ledger from a backup")
        else:
            self.versions = Versions()

    def _config_file(self) -> str | None:
        """Return the config file that owns this run, unless it was moved or deleted."""
        stored = self.versions.config_file
        path = stored and os.path.abspath(os.path.join(self.folder.path, stored))
        return path if path and files.exists(path) else None


def _configs_differ(path: str, other: str) -> bool:
    try:
        return load_config(path) != load_config(other)
    except UserError:
        return True
