"""Plan: resolve a config to a ledger entry, and find or build that entry's records."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property

from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.config.settings import data_settings, explicit_settings, recipe_digest
from pipeline.errors import UserError
from pipeline.evaluation.summaries import summarize_data
from pipeline.features.records import Records
from pipeline.features.schema import Schema
from pipeline.model.checkpoints import Trained
from pipeline.preprocess import identities
from pipeline.preprocess.side_tables import PreparedTables
from pipeline.preprocess.stage import RecordsSpec, find_records, make_records
from pipeline.runs import digests, matching, new_files
from pipeline.runs.layout import RunFolder
from pipeline.runs.ledger import Entry, InputFile
from pipeline.runs.run import Run
from pipeline.runtime import files
from pipeline.runtime.cluster import Cluster, join_cluster
from pipeline.runtime.console import say
from pipeline.runtime.process import library_settings
from pipeline.training.trainers.base import Trainer


@dataclass
class Plan:
    """What the steps of one command work on."""

    planner: "Planner"
    config: Config
    entry: Entry  # stored when its training starts
    records: Records | None  # those of a finished training may be gone
    parent: Trained | None = None  # in this run for an update, and otherwise in another
    force: bool = False  # publish an update although its checks fail
    restart: bool = False  # replace a model that has updates
    earlier: list[tuple[Entry, Records]] = field(default_factory=list)  # an update's window
    trainer: Trainer | None = None  # kept from `fit` for `refit`, to avoid recompiling
    cluster: Cluster = field(default_factory=join_cluster)

    @property
    def run(self) -> Run:
        return self.planner.run

    @cached_property
    def trained(self) -> Trained:
        if not self.run.folder.is_trained(self.entry.id):
            raise UserError(
                f"{self.run.folder.path} holds no model trained with this config and these "
                "records. Run `xfm train` first"
            )
        return Trained(self.run.folder.training(self.entry.id), self.records)

    @property
    def is_served(self) -> bool:
        return self.run.served is not None and self.run.served.entry == self.entry.id

    @property
    def is_update(self) -> bool:
        return bool(self.parent and self.entry.parent)

    def needed_records(self) -> Records:
        if self.records is None:
            raise _no_records(self.config)
        return self.records


class Planner:
    """Holds the locks of one command. With `build`, it makes the records that are missing."""

    def __init__(
        self, config: Config, stack: ExitStack, build: bool, beam_args: Sequence[str]
    ) -> None:
        self.run, self.stack, self.build, self.beam_args = Run.of(config), stack, build, beam_args
        self.workdir, self.is_chief = self.run.folder.workdir, join_cluster().is_chief
        self.config = config

    def exclusive(self, choose: Callable[[], Plan]) -> Plan:
        """Lock the run folder until the command ends, and return the plan that `choose` makes."""
        with join_cluster().chief_first():
            if self.is_chief:
                self.stack.enter_context(files.locked(self.run.folder.path))
                self.run.open_for_writing(self.config)
                with files.locked(self.run.folder.ledger, wait=True):
                    files.remove_partial(self.run.folder.path)
            return choose()

    def plan(self, publishing: bool = False) -> Plan:
        """Return the plan for the config: an update, the served model or a training from scratch.

        On a run with updates, a config with the served model's settings and no new files resolves
        to the served model.
        """
        run, config = self.run, self.config
        if run.folder.is_at(config.train.continue_from):
            return self.update(config)
        alike = run.has_updates and matching.has_served_settings(run, config)
        if alike and matching.has_no_new_files(run, config):
            return self.served()
        if publishing and run.has_updates and self.build:
            raise discarding_updates(run)
        # The first training's file patterns may by now also match newer logs.
        if alike and not self.build and matching.has_first_file_patterns(run, config):
            with suppress(UserError):
                return self.from_scratch()
            return self.served()
        return self.from_scratch()

    def served(self) -> Plan:
        entry = self.run.model_entry()
        return Plan(self, self.config, entry, self._records_of(entry))

    def from_scratch(self, restart: bool = False) -> Plan:
        """A training with no parent in this run."""
        config, source = self.config, self.config.train.continue_from or self.config.train.init_from
        if self.run.folder.is_at(source):
            key = "init_from" if config.train.init_from else "continue_from"
            raise UserError(f"train.{key} names this run itself. Give the new run another name")
        parent, inherited = None, []
        if source:
            other = Run(RunFolder(source.rstrip("/")))
            parent = self.trained(other.model_entry(), other)
            learned = other.learned(other.model_entry()) if config.train.continue_from else []
            inherited = [file for _, file in learned]
        given = config.data.frozen_schema
        frozen = Schema.load(given) if given else parent.schema if parent else None
        spec = RecordsSpec(config, self._inputs(), frozen, grow=bool(parent and not given))
        records = (None if restart or frozen else self._trained_on(spec)) or self._records(spec)
        entry = self.entry(config, records, spec.inputs, parent)
        entry.inherited = inherited
        return Plan(self, config, entry, records, parent, restart=restart)

    def update(self, config: Config, force: bool = False) -> Plan:
        """Plan an update on the new files in `config`, or return the served model's plan."""
        inputs = new_files.find(self.run, self.run.model_entry(), config, force, self.beam_args)
        return self.update_on(config, inputs, force)

    def update_on(self, config: Config, inputs: list[InputFile], force: bool) -> Plan:
        """An update on these files, which are new to the served model."""
        run, base = self.run, self.run.model_entry()
        if not (parent := self.trained(base)).finished:
            raise UserError(f"{parent.folder} is gone, so there is no model to continue")
        if not inputs:
            return self.nothing_new(force)
        tables = self.served_tables() if run.table_fault(digests.of_tables(config)) else None
        earlier = self._window(base)
        stored = [records for _, records in earlier]
        spec = RecordsSpec(config, inputs, parent.schema, True, True, tables, stored)
        records = self._records(spec)
        if not (records.intake.new or records.intake.corrected):
            return self.nothing_new(force)
        entry = self.entry(config, records, inputs, parent)
        entry.parent = base.id
        if not force:
            known = {each.id for each, old in earlier if identities.paths_in(old.folder)}
            new_files.check_not_resent(run, base, entry.inputs, known)
        return Plan(self, config, entry, records, parent, force, earlier=earlier)

    def _window(self, base: Entry) -> list[tuple[Entry, Records]]:
        """The trainings in the window of an update of `base` whose records are still there."""
        pairs = ((e, self._records_of(e)) for e in self.run.window(base, self.config.update))
        found = [(entry, records) for entry, records in pairs if records]
        if base.intake.get("waiting") and not (found and found[-1][0] is base):
            raise UserError(
                f"{self.workdir.records(str(base.records))} is gone, with the rows that wait for "
                "data.label_delay. Restore it, or use `xfm run --restart`"
            )
        return found

    def nothing_new(self, force: bool) -> Plan:
        """Return the served model's plan, which may still be exported with new side tables."""
        say("update", "no new rows to learn")
        plan = self.served()
        plan.force = force
        return plan

    def served_tables(self) -> PreparedTables | None:
        """The side tables of the served version, if they are still stored."""
        if not (served := self.run.served) or not (digest := served.export.get("tables")):
            return None
        records = self._records_of(self.run.entry(served.entry))
        if records and records.source["tables"] == digest:
            return PreparedTables(digest, records.folder)
        folder = self.run.folder.tables(served.entry, digest)
        return PreparedTables(digest, folder) if files.exists(folder) else None

    def entry(
        self, config: Config, records: Records, inputs: list[InputFile], parent: Trained | None
    ) -> Entry:
        """Find or create the ledger entry for these model settings, records and parent.

        Its id is a digest of all three, so different trainings never share a folder.
        """
        training = _training_id(config, records, parent)
        entry = self.run.find_entry(training) or Entry(id=training, asked=explicit_settings(config))
        entry.records, entry.data = records.key, summarize_data(records, config)
        entry.intake = records.intake.model_dump(exclude={"fault", "label_trend"})
        entry.inputs = records.parsed(inputs) or entry.inputs
        return entry

    def trained(self, entry: Entry, run: Run | None = None) -> Trained:
        run = run or self.run
        return Trained(run.folder.training(entry.id), self._records_of(entry, run))

    def _records(self, spec: RecordsSpec) -> Records:
        with files.locked(self.workdir.path, wait=True):
            building = self.build and self.is_chief
            if building:
                self.workdir.unlink_latest_copy()
            if records := find_records(spec):
                if self.build:
                    say("preprocess", "up to date")
            elif building:
                records = make_records(spec, self.beam_args)
            else:
                raise _no_records(spec.config)
            if building:
                files.link(self.workdir.latest_records, records.folder)
            self.stack.enter_context(files.locked(records.folder, shared=True))
            return records

    def _trained_on(self, spec: RecordsSpec) -> Records | None:
        """The records of the run's model, if this config and these files gave that very model.

        They may differ from those that preprocessing would make today, under other defaults.
        """
        if not (entry := self.run.find_model_entry()) or not (records := self._records_of(entry)):
            return None
        then, now = (
            [(file.split, file.content, file.surroundings) for file in inputs]
            for inputs in (entry.inputs, spec.inputs)
        )
        same_rows = then == now and records.source["tables"] == spec.tables
        same_settings = data_settings(entry.asked) == data_settings(explicit_settings(spec.config))
        is_same = same_rows and same_settings and entry.id == _training_id(spec.config, records)
        return records if is_same and records.key != spec.key(records.source["binary"]) else None

    def _records_of(self, entry: Entry, run: Run | None = None) -> Records | None:
        workdir = (run or self.run).folder.workdir
        with files.locked(workdir.path, wait=True):
            if not (entry.records and workdir.has_records(entry.records)):
                return None
            self.stack.enter_context(files.locked(workdir.records(entry.records), shared=True))
            return Records(workdir.records(entry.records))

    def _inputs(self) -> list[InputFile]:
        """Identify the input files. A missing one is an error only if records are to be built."""
        try:
            paths = digests.input_paths(explicit_settings(self.config))
        except UserError:
            if self.build:
                raise
            return []
        return digests.identify(paths, self.workdir, self.beam_args)


@contextmanager
def planning(config: Config, build: bool, beam_args: Sequence[str] = ()) -> Iterator[Planner]:
    with library_settings(), ExitStack() as stack:
        yield Planner(config, stack, build, beam_args)


def prepared_records(config: Config, beam_args: Sequence[str] = ()) -> Records:
    """Run only the preprocessing, and return the records."""
    with planning(config, build=True, beam_args=beam_args) as planner, join_cluster().chief_first():
        return planner.plan().records or planner.from_scratch().needed_records()


def update_config(config: Config, data: Sequence[str]) -> Config:
    """The config that continues its own run on `data`, holding out rows of that data."""
    logs = {"data.train": list(data), "data.validation": None, "data.test": None}
    own = RunFolder.of(config).path
    return changed(config, logs | {"train.init_from": None, "train.continue_from": own})


def first_training(config: Config) -> Config:
    """Drop a `train.continue_from` that names the run itself, so searches train from scratch."""
    is_update = Run.of(config).folder.is_at(config.train.continue_from)
    return changed(config, {"train.continue_from": None}) if is_update else config


def discarding_updates(run: Run) -> UserError:
    count = len(run.lineage(run.served_entry)) - 1
    return UserError(
        f"version {run.versions.served} has learned {count} daily update{'s' * (count > 1)}, and "
        "this config's settings or files would replace it with a model that has not. To do that, "
        "use `xfm run --restart`. To try the config beside it, add --set name=... To learn new "
        "logs, use `xfm update`, and to score a file, `xfm evaluate --data`"
    )


def _training_id(config: Config, records: Records, parent: Trained | None = None) -> str:
    parts: list[object] = [recipe_digest(config, records.id), parent.id if parent else None]
    if RunFolder.of(config).is_at(config.train.continue_from):
        # Corrections and waiting rows are not in the record files, of which `id` is a digest.
        parts += [records.key, config.update.window, config.update.retrain_rows]
    return files.digest(*parts)


def _no_records(config: Config) -> UserError:
    return UserError(
        f"{config.workdir} holds no records of this data and these fields. Run `xfm preprocess` "
        "or `xfm run` first"
    )
