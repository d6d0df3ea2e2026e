"""The preprocess stage: finds the cached records for a config, or builds them."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from pipeline.config import Config, DataConfig
from pipeline.config.settings import encoding_id, explicit_settings, file_patterns
from pipeline.errors import UserError
from pipeline.features.kind import FieldKind
from pipeline.features.records import SPLITS, Records
from pipeline.features.schema import Schema
from pipeline.features.sparse_fields import sparse_fields
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.side_tables import PreparedTables
from pipeline.reading import format_of
from pipeline.reading.block import FILE_WEIGHT
from pipeline.reading.formats import format_by_extension
from pipeline.reading.sources import first_cells, has_weights, whole_file
from pipeline.runs import digests
from pipeline.runs.layout import RECORDS_MARKER, Workdir
from pipeline.runs.ledger import InputFile, now
from pipeline.runtime import files, listing
from pipeline.runtime.console import say


@dataclass(frozen=True)
class RecordsSpec:
    """Everything that determines the contents of a set of records."""

    config: Config
    inputs: list[InputFile]  # empty if the files are not on this machine
    frozen: Schema | None = None
    learn_all: bool = False  # held-out rows will be learned by a refit, as in an update
    grow: bool = False  # new values may join the vocabularies of `frozen`
    prepared_tables: PreparedTables | None = None  # to use in place of the side tables' files
    earlier: Sequence[Records] = ()  # for an update, those of the window, oldest first

    @property
    def binary(self) -> bool:
        return bool(self.config.task.targets.binary)

    @property
    def settings(self) -> str:
        schema = self.frozen.model_dump(exclude_defaults=True) if self.frozen else None
        return encoding_id(self.config, schema, self.learn_all, self.grow)

    @cached_property
    def tables(self) -> str | None:
        given = self.prepared_tables
        return given.digest if given else digests.of_tables(self.config)

    def key(self, binary: bool) -> str:
        """Return the cache key of these records, with labels read as binary or not."""
        inputs = [
            (
                file.split,
                file.content,
                file.surroundings,
                file.learned_lines,
                format_by_extension(file.path),
                *sorted(file.withheld_days),
            )
            for file in self.inputs
        ]
        key = [self.config.data.key] if self.config.data.key else []  # it identifies duplicates
        earlier = [records.key for records in self.earlier]
        return files.digest(self.settings, inputs, binary, self.tables, *key, *earlier)


def find_records(spec: RecordsSpec) -> Records | None:
    """Return cached records, if any. Inputs that are not on this machine count as unchanged."""
    workdir = Workdir.of(spec.config)
    candidates = _candidates(spec, workdir)
    if spec.frozen and not spec.earlier:  # the schema may have been built from these same files
        unfrozen = _candidates(replace(spec, frozen=None, grow=False), workdir)
        candidates += [records for records in unfrozen if records.schema == spec.frozen]
    return next((records for records in candidates if _labels_fit(records, spec)), None)


def _candidates(spec: RecordsSpec, workdir: Workdir) -> list[Records]:
    if spec.inputs:
        keys = (spec.key(spec.binary), spec.key(not spec.binary))
        return [Records(workdir.records(key)) for key in keys if workdir.has_records(key)]
    wanted = {"settings": spec.settings, "patterns": file_patterns(explicit_settings(spec.config))}
    stored = (Records(workdir.records(key)) for key in workdir.record_keys())
    fitting = (records for records in stored if wanted.items() <= records.source.items())
    return sorted(fitting, key=lambda records: records.source["made"], reverse=True)


def _labels_fit(records: Records, spec: RecordsSpec) -> bool:
    """Return whether the records' labels are valid for the spec's task.

    Records are shared between tasks, unless reading the labels as binary changes the rows.
    """
    if records.source["binary"] == spec.binary:
        return True
    splits = [split for split in records.report["splits"].values() if split["rows"]]
    plain = all(split["binary"] and split["label_min"] >= 0 for split in splits)
    return (plain or not spec.binary) and not records.report["rows"]["rejected"]


def make_records(spec: RecordsSpec, beam_args: Sequence[str] = ()) -> Records:
    """Add a set of records to the workdir. The caller holds the workdir's lock."""
    started = time.perf_counter()
    config = spec.config
    workdir = Workdir.of(config)
    key = spec.key(spec.binary)
    files.remove_partial(workdir.path)
    source: dict[str, Any] = {"key": key, "settings": spec.settings, "binary": spec.binary}
    source |= {
        "patterns": file_patterns(explicit_settings(config)),
        "run": config.name,
        "made": now(),
    }
    source["tables"] = spec.tables
    staging = files.temporary_path(workdir.latest_records)
    try:
        files.write_json(f"{staging}/source.json", source)
        _check_splits(write_records(spec, staging, beam_args), spec)
        again = digests.identify([(file.split, file.path) for file in spec.inputs], workdir)
        for before, after in zip(spec.inputs, again, strict=True):
            if before.content != after.content:
                raise digests.still_written(before.path)
        files.publish(staging, files.absolute(workdir.records(key)), RECORDS_MARKER)
    finally:
        files.remove(staging)
    records = Records(workdir.records(key))
    _log_summary(records, time.perf_counter() - started)
    return records


def write_records(spec: RecordsSpec, folder: str, beam_args: Sequence[str] = ()) -> Records:
    """Run the Beam job."""
    from pipeline.preprocess.transforms import preprocess
    from pipeline.runtime.beam import run_beam

    job = replace(make_job(spec, folder), distributed=bool(beam_args))
    run_beam(partial(preprocess, job=job), beam_args)
    files.remove(job.scratch)
    arrived = set(files.children(folder))
    splits = Records(folder).manifest["splits"] if RECORDS_MARKER in arrived else {}
    if not (splits and all(arrived.issuperset(names) for names in splits.values())):
        raise UserError(
            f"the records did not reach {spec.config.workdir}. Beam's workers must share its disk "
            "or object storage"
        )
    return Records(folder)


@contextmanager
def temporary_records(config: Config, inputs: list[InputFile], schema: Schema) -> Iterator[Records]:
    """Yield temporary records of these files, encoded with a trained model's schema."""
    # The config may have renamed a column, or dropped or changed a field, since that training.
    config = config.model_copy(update={"fields": schema.with_columns(config.fields)})
    with tempfile.TemporaryDirectory() as folder:
        yield write_records(RecordsSpec(config, inputs, schema), folder)


def make_job(spec: RecordsSpec, staging: str) -> PreprocessJob:
    """Resolve the fields and the data settings, and check them against the frozen schema."""
    config, frozen, inputs = spec.config, spec.frozen, spec.inputs
    fields = config.fields or (frozen.settings if frozen else _fields_from_files(config, inputs))
    known = frozen.settings if frozen else {}
    fields = {
        name: _completed(name, kind, known.get(name), config.data, inputs)
        for name, kind in fields.items()
    }
    growing = bool(spec.grow and frozen and frozen.key_sets)
    if frozen and (differences := frozen.differences(fields, growing)):
        raise UserError("the fields do not match the frozen schema:\n  " + "\n  ".join(differences))
    data = config.data
    if data.split_by == "group" and not data.split.by and config.group_is_field:
        data = data.model_copy(update={"split": data.split.model_copy(update={"by": "row"})})
    if not data.weight and has_weights([file.path for file in inputs], data):
        data = data.model_copy(update={"weight": FILE_WEIGHT})
    job = PreprocessJob(
        data,
        fields,
        config.task.targets,
        inputs,
        staging,
        frozen,
        spec.learn_all,
        growing,
        config.has_users,
        prepared_tables=spec.prepared_tables.folder if spec.prepared_tables else None,
        earlier=tuple(records.folder for records in spec.earlier),
    )
    for file in (inputs[0], inputs[-1]):  # catch wrong column names before Beam starts
        whole_file(file.path, data, job.columns)
    return job


def _completed(
    name: str, kind: FieldKind, stored: FieldKind | None, data: DataConfig, inputs: list[InputFile]
) -> FieldKind:
    """Fill in settings that depend on the data. A frozen vector keeps its stored length."""
    if stored is not None and kind.reads == stored.reads == "vector":
        return stored.model_copy(update=kind.model_dump(exclude_none=True))
    return kind.completed(name, partial(_first_cells, name, kind, data, inputs))


def _first_cells(name: str, kind: FieldKind, data: DataConfig, inputs: list[InputFile]) -> pa.Array:
    paths = listing.expand(data.tables[kind.table].path) if kind.table else [f.path for f in inputs]
    column = replace(kind.column_to_read(name), optional=False)
    return first_cells(paths, data.for_table(kind.table) if kind.table else data, column)


def _fields_from_files(config: Config, inputs: list[InputFile]) -> dict[str, FieldKind]:
    paths = [file.path for file in inputs if file.split == "train"]
    file_format = format_of(paths[0], config.data.format)
    if file_format not in ("libsvm", "libffm"):
        raise UserError(f"the config has no fields. `xfm init {paths[0]} --label ...` drafts them")
    return sparse_fields(paths, config.data)


def _check_splits(records: Records, spec: RecordsSpec) -> None:
    if spec.learn_all:
        return
    for split in ("validation", "test"):
        if not records.rows(split) and getattr(spec.config.data.split, split):
            raise UserError(
                f"no row fell into the {split} split: there are too few rows, or too few distinct "
                f"values to split by. Give more data, or set data.split.{split}: 0"
            )


def _log_summary(records: Records, seconds: float) -> None:
    rows, intake = records.report["rows"], records.intake
    splits = ", ".join(f"{records.rows(split):,} {split}" for split in SPLITS)
    say("preprocess", f"{rows['read']:,} rows in {seconds:.1f} s: {splits}")
    if rows["sampled_out"]:
        say("preprocess", f"{rows['sampled_out']:,} negative rows dropped by downsampling")
    if rows["duplicates"]:
        say("preprocess", f"{rows['duplicates']:,} duplicate rows dropped (see data.deduplicate)")
    for count, text in (
        (intake.repeated, "rows came before, and are not learned again"),
        (intake.corrected, "rows correct the label of an earlier row"),
        (intake.unmatched, "late positives match no row within update.window, and are dropped"),
        (intake.waiting, "rows are younger than data.label_delay, and wait for a later update"),
    ):
        if count:
            say("preprocess", f"{count:,} {text}")
    if rows["rejected"]:
        say("preprocess", f"{rows['rejected']:,} bad rows, listed in {records.folder}/rejected")
    for name, table in records.report.get("tables", {}).items():
        lacking = f"lacks the key of {table['unmatched_share']:.1%} of the log's rows"
        bad = f", and has {table['rejected']:,} bad rows" if table["rejected"] else ""
        say("preprocess", f"side table {name} has {table['rows']:,} rows, {lacking}{bad}")
    for name, field in records.report["fields"].items():
        if share := field["truncated_share"]:
            cut = f"{share:.2%} of the lists are cut to {field['slots']} values"
            say("preprocess", f"{name}: {cut}")
        if expired := field.get("expired"):
            say("preprocess", f"{name}: at its max_ids, {expired:,} values were evicted")
        if field["unknown"]:
            cause = " because max_ids was reached" if field.get("over_budget") else ""
            say(
                "preprocess",
                f"{name}: {field['unknown']:,} occurrences are out of vocabulary{cause}",
            )
