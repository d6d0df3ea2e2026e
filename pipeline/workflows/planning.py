"""From a config to the entry of the ledger that it means, and that entry's records."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.errors import UserError
from pipeline.evaluation.trials import summarise
from pipeline.features.records import Records
from pipeline.features.schema import Schema
from pipeline.model.checkpoints import Trained
from pipeline.preprocess.stage import Order, find_records, make_records
from pipeline.runs import contents, first_release, intake, matching
from pipeline.runs.layout import RunFolder
from pipeline.runs.ledger import Entry, InputFile, asked_for, data_settings
from pipeline.runs.run import Run
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.runtime.process import contained
from pipeline.training.cluster import join_cluster


@dataclass
class Plan:
    run: Run
    config: Config
    entry: Entry  # stored when its training starts
    records: Records | None  # those of a finished training may be gone
    parent: Trained | None = None  # in this run for an update, and otherwise in another

    @cached_property
    def trained(self) -> Trained:
        if not self.run.folder.is_trained(self.entry.id):
            raise UserError(
                f"{self.run.folder.path} holds no model trained with this config and these "
                "records. Run `xfm train` first"
            )
        return Trained(self.run.folder.training(self.entry.id))

    @property
    def is_served(self) -> bool:
        return self.run.served is not None and self.run.served.entry == self.entry.id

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
        self.config = matching.as_asked(self.run, config)

    def own_run(self) -> None:
        """Keep other trainings out of the run folder."""
        if self.is_chief:
            self.stack.enter_context(files.locked(self.run.folder.path))
            self.run.open_for_writing(self.config)
            with files.locked(self.run.folder.ledger, wait=True):
                files.remove_partial(self.run.folder.path)

    def plan(self, publishing: bool = False) -> Plan:
        """On a run with updates, the first day's config means the served model."""
        run, config = self.run, self.config
        if run.folder.is_at(config.train.continue_from):
            return self.update(config)
        alike = run.has_updates and matching.has_served_settings(run, config)
        if alike and matching.brings_nothing_new(run, config):
            return self.served()
        if publishing and run.has_updates and self.build:
            raise discarding_updates(run)
        # A folder that the first training read may since have been given later days.
        if alike and not self.build and matching.names_first_files(run, config):
            with suppress(UserError):
                return self.afresh()
            return self.served()
        return self.afresh()

    def served(self, entry: Entry | None = None) -> Plan:
        entry = entry or self.run.model_entry()
        return Plan(self.run, self.config, entry, self.records_of(entry))

    def afresh(self, restart: bool = False) -> Plan:
        """A training with no parent in this run."""
        config, source = self.config, self.config.train.continue_from or self.config.train.init_from
        if self.run.folder.is_at(source):
            key = "init_from" if config.train.init_from else "continue_from"
            raise UserError(f"train.{key} names this run itself. Give the new run another name")
        parent, inherited = None, []
        if source:
            other = Run(RunFolder(source.rstrip("/")))
            parent = Trained(other.folder.training(other.model_entry().id))
            learned = other.learned(other.model_entry()) if config.train.continue_from else []
            inherited = [file for _, file in learned]
        given = config.data.frozen_schema
        frozen = Schema.load(given) if given else parent.schema if parent else None
        order = Order(config, inputs := self._inputs(), frozen, grow=bool(parent and not given))

        def is_begun(records: Records) -> bool:
            training = training_id(config, records, parent.id if parent else None)
            return not restart and self.run.find_entry(training) is not None

        records = self.records(order, is_begun)
        entry = self.entry(config, records, inputs, parent)
        entry.inherited = inherited
        return Plan(self.run, config, entry, records, parent)

    def update(self, config: Config, force: bool = False) -> Plan:
        """`config` has the new logs for its data. With nothing new in them, the served model."""
        run, base = self.run, self.run.model_entry()
        parent = Trained(run.folder.training(base.id))
        if not parent.finished:
            raise UserError(f"{parent.folder} is gone, so there is no model to continue")
        if not (inputs := intake.new_files(run, base, config, force, self.beam_args)):
            return self._nothing_new(base)
        records = self.records(Order(config, inputs, parent.schema, learn_all=True, grow=True))
        for earlier in run.lineage(base):
            same_rows = intake.has_same_rows(earlier, records.parsed(inputs))
            if same_rows or earlier.id == training_id(config, records, earlier.parent):
                say("update", f"{run.name_of(earlier)} has learned these very rows")
                return self._nothing_new(base)
        entry = self.entry(config, records, inputs, parent)
        entry.parent = base.id
        if parent.schema.version == 1:
            say("update", "this model keeps the hashing of 0.1.0; `xfm run --restart` ends that")
        if not force:
            intake.check_rows_are_new(run, base, entry.inputs)
        return Plan(run, config, entry, records, parent)

    def entry(
        self, config: Config, records: Records, inputs: list[InputFile], parent: Trained | None
    ) -> Entry:
        """Each recipe and parent has its own, so no training continues or replaces another."""
        training = training_id(config, records, parent.id if parent else None)
        entry = self.run.find_entry(training) or Entry(id=training, asked=asked_for(config))
        entry.records, entry.data = records.key, summarise(records, config)
        entry.inputs = records.parsed(inputs) or entry.inputs
        return entry

    def records(self, order: Order, is_begun: Callable[[Records], bool] | None = None) -> Records:
        """Records in an older format are made anew, unless this training has begun on them."""
        with self._workdir_lock():
            stored = find_records(order) + self._first_release_records(order)
            begun = [records for records in stored if is_begun and is_begun(records)]
            current = [each for each in stored if order.frozen or each.schema.version > 1]
            if usable := begun or current or ([] if self.build else stored):
                records = usable[0]
                if self.build:
                    say("preprocess", "up to date")
            elif self.build and self.is_chief:
                records = make_records(order, self.beam_args)
            else:
                raise _no_records(order.config)
            if self.build and self.is_chief:
                files.link(self.workdir.latest_records, records.folder)
            self.stack.enter_context(files.locked(records.folder, shared=True))
            return records

    def _first_release_records(self, order: Order) -> list[Records]:
        """Those know their files by path and time alone, but the ledger knows the contents."""
        entry = self.run.served_entry
        if (
            not (entry and entry.records and self.workdir.has_records(entry.records))
            or order.frozen
        ):
            return []
        old, new = ([(f.split, f.content) for f in each] for each in (entry.inputs, order.inputs))
        same = old == new and data_settings(entry.asked) == data_settings(asked_for(order.config))
        records = Records(self.workdir.records(entry.records))
        return [records] if same and not entry.parent and records.schema.version == 1 else []

    def records_of(self, entry: Entry) -> Records | None:
        with self._workdir_lock():
            if not (entry.records and self.workdir.has_records(entry.records)):
                return None
            folder = self.workdir.records(entry.records)
            self.stack.enter_context(files.locked(folder, shared=True))
            return Records(folder)

    @contextmanager
    def _workdir_lock(self) -> Iterator[None]:
        with files.locked(self.workdir.path, wait=True):
            if self.is_chief:
                first_release.adopt_records(self.workdir)
            yield

    def _inputs(self) -> list[InputFile]:
        """Only a command that builds records needs the files: a missing one is then a mistake."""
        try:
            paths = contents.input_paths(asked_for(self.config))
        except UserError:
            if self.build:
                raise
            return []
        return contents.identify(paths, self.workdir, self.beam_args)

    def _nothing_new(self, base: Entry) -> Plan:
        say("update", "nothing new to learn")
        return self.served(base)


@contextmanager
def planning(config: Config, build: bool, beam_args: Sequence[str] = ()) -> Iterator[Planner]:
    with contained(), ExitStack() as stack:
        yield Planner(config, stack, build, beam_args)


def prepared_records(config: Config, beam_args: Sequence[str] = ()) -> Records:
    """The preprocess stage by itself."""
    with planning(config, build=True, beam_args=beam_args) as planner, join_cluster().chief_first():
        return planner.plan().records or planner.afresh().needed_records()


def first_training(config: Config) -> Config:
    """For searches, which train from the start even when given an update's config.yaml."""
    run = Run.of(config)
    config = matching.as_asked(run, config)
    if not run.folder.is_at(config.train.continue_from):
        return config
    return changed(config, {"train.continue_from": None})


def training_id(config: Config, records: Records, parent: str | None) -> str:
    return files.digest(first_release.recipe(config, records.id), parent)


def discarding_updates(run: Run) -> UserError:
    count = len(run.lineage(run.served_entry)) - 1
    return UserError(
        f"version {run.versions.served} has learned {count} daily update{'s' * (count > 1)}, and "
        "this config's settings or files would replace it with a model that has not. To do that, "
        "use `xfm run --restart`. To try the config beside it, add --set name=... To learn new "
        "logs, use `xfm update`, and to score a file, `xfm evaluate --data`"
    )


def _no_records(config: Config) -> UserError:
    return UserError(
        f"{config.workdir} holds no records of this data and these fields. Run `xfm preprocess` "
        "or `xfm run` first"
    )
