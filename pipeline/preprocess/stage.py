"""The preprocess stage: find the records that a config means, or make them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from pipeline.config import Config, DataConfig
from pipeline.errors import UserError
from pipeline.features.kind import FieldKind
from pipeline.features.records import SPLITS, Records
from pipeline.features.schema import Schema
from pipeline.preprocess.job import Job
from pipeline.reading import format_of
from pipeline.reading.block import OWN_WEIGHT
from pipeline.reading.formats import format_by_extension
from pipeline.reading.inference import sparse_fields
from pipeline.reading.sources import first_cells, has_weights, whole_file
from pipeline.runs import contents, first_release
from pipeline.runs.layout import RECORDS_MARKER, Workdir
from pipeline.runs.ledger import InputFile, asked_for, data_settings, file_patterns, now
from pipeline.runtime import files, listing
from pipeline.runtime.console import say


@dataclass(frozen=True)
class Order:
    """All that decides what a set of records holds."""

    config: Config
    inputs: list[InputFile]  # none if the files are not on this machine
    frozen: Schema | None = None
    learn_all: bool = False  # held-out rows will be learned in the end, as an update's are
    grow: bool = False  # new values may join the keys of `frozen`

    @property
    def binary(self) -> bool:
        return bool(self.config.objective.binary)

    @property
    def settings(self) -> str:
        schema = self.frozen and self.frozen.model_dump(exclude_defaults=True)
        return files.digest(
            data_settings(asked_for(self.config)), schema, self.learn_all, self.grow
        )

    @cached_property
    def tables(self) -> str | None:
        return contents.of_tables(self.config)

    def key(self, binary: bool) -> str:
        inputs = [
            (
                file.split,
                file.content,
                file.surroundings,
                file.learned_lines,
                format_by_extension(file.path),
            )
            for file in self.inputs
        ]
        return files.digest(self.settings, inputs, binary, self.tables)


def find_records(order: Order) -> list[Records]:
    """The newest first. Input files that are not on this machine are taken to be unchanged."""
    workdir = Workdir.of(order.config)
    candidates = list(_made_for(order, workdir))
    if order.frozen:  # that schema may be the very one that these files gave by themselves
        candidates += _made_for(replace(order, frozen=None, grow=False), workdir)
    return [
        records
        for records in candidates
        if _suit(records, order)
        and (records.source["settings"] == order.settings or order.frozen in (None, records.schema))
    ]


def _made_for(order: Order, workdir: Workdir) -> Iterator[Records]:
    keys = (order.key(order.binary), order.key(not order.binary))
    yield from (Records(workdir.records(key)) for key in keys if workdir.has_records(key))
    asked, paths = asked_for(order.config), [(file.split, file.path) for file in order.inputs]
    wanted = {"settings": order.settings, "patterns": file_patterns(asked)}
    stored = [Records(workdir.records(key)) for key in workdir.record_keys()]
    for records in sorted(stored, key=lambda each: each.source.get("made", ""), reverse=True):
        source = records.source
        if "key" in source:
            same = not paths and wanted.items() <= source.items()
        else:
            same = source["frozen"] == bool(order.frozen) and not order.learn_all
            same = same and first_release.made_records(source, asked, paths)
        if same:
            yield records


def _suit(records: Records, order: Order) -> bool:
    """Records serve every objective, unless the reading of labels made a difference."""
    if records.source["binary"] == order.binary:
        return True
    splits = [split for split in records.report["splits"].values() if split["rows"]]
    plain = all(split["binary"] and split["label_min"] >= 0 for split in splits)
    return (plain or not order.binary) and not records.report["rows"]["rejected"]


def make_records(order: Order, beam_args: Sequence[str] = ()) -> Records:
    """Add a set of records to the workdir. The caller holds the workdir's lock."""
    config, started = order.config, time.perf_counter()
    workdir, key = Workdir.of(config), order.key(order.binary)
    files.remove_partial(workdir.path)
    source: dict[str, Any] = {"key": key, "settings": order.settings, "binary": order.binary}
    source |= {"patterns": file_patterns(asked_for(config)), "run": config.name, "made": now()}
    source["tables"] = order.tables
    staging = files.aside(workdir.latest_records)
    try:
        files.write_json(f"{staging}/source.json", source)
        _check_splits(write_records(order, staging, beam_args), order)
        again = contents.identify([(file.split, file.path) for file in order.inputs], workdir)
        for before, after in zip(order.inputs, again, strict=True):
            if before.content != after.content:
                raise contents.still_written(before.path)
        files.publish(staging, files.absolute(workdir.records(key)), RECORDS_MARKER)
    finally:
        files.remove(staging)
    records = Records(workdir.records(key))
    _announce(records, time.perf_counter() - started)
    return records


def write_records(order: Order, folder: str, beam_args: Sequence[str] = ()) -> Records:
    """Run the Beam job."""
    from pipeline.preprocess.transforms import preprocess
    from pipeline.runtime.beam import run_beam

    job = replace(make_job(order, folder), distributed=bool(beam_args))
    run_beam(partial(preprocess, job=job), beam_args)
    files.remove(job.scratch)
    arrived = set(files.children(folder))
    splits = Records(folder).manifest["splits"] if RECORDS_MARKER in arrived else {}
    if not (splits and all(arrived.issuperset(names) for names in splits.values())):
        raise UserError(
            f"the records did not reach {order.config.workdir}. Beam's workers must share its disk "
            "or bucket"
        )
    return Records(folder)


def make_job(order: Order, staging: str) -> Job:
    config, frozen, inputs = order.config, order.frozen, order.inputs
    fields = config.fields or (frozen.settings if frozen else _fields_from_files(config, inputs))
    known = frozen.settings if frozen else {}
    fields = {
        name: known[name].model_copy(update=kind.model_dump(exclude_none=True))
        if name in known and kind.reads == known[name].reads == "vector"
        else kind.completed(name, partial(_first_cells, name, kind, config.data, inputs))
        for name, kind in fields.items()
    }
    growing = bool(order.grow and frozen and frozen.key_sets)
    if frozen and (differences := frozen.differences(fields, growing)):
        raise UserError("the fields do not match the frozen schema:\n  " + "\n  ".join(differences))
    data = config.data
    if data.split_by == "group" and not data.split.by and config.group_is_field:
        data = data.model_copy(update={"split": data.split.model_copy(update={"by": "row"})})
    if not data.weight and has_weights([file.path for file in inputs], data):
        data = data.model_copy(update={"weight": OWN_WEIGHT})
    job = Job(
        data,
        fields,
        order.binary,
        inputs,
        staging,
        frozen,
        order.learn_all,
        growing,
        config.has_users,
    )
    for file in (inputs[0], inputs[-1]):  # the commonest mistakes, before any work
        whole_file(file.path, data, job.columns)
    return job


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


def _check_splits(records: Records, order: Order) -> None:
    for split in () if order.learn_all else ("validation", "test"):
        if not records.rows(split) and getattr(order.config.data.split, split):
            raise UserError(
                f"no row fell into the {split} split: there are too few rows, or too few distinct "
                f"values to split by. Give more data, or set data.split.{split}: 0"
            )


def _announce(records: Records, seconds: float) -> None:
    rows = records.report["rows"]
    splits = ", ".join(f"{records.rows(split):,} {split}" for split in SPLITS)
    say("preprocess", f"{rows['read']:,} rows in {seconds:.1f} s: {splits}")
    if rows["sampled_out"]:
        say("preprocess", f"{rows['sampled_out']:,} negative rows left out")
    if rows["rejected"]:
        say("preprocess", f"{rows['rejected']:,} bad rows, listed in {records.folder}/rejected")
    for name, table in records.report.get("tables", {}).items():
        lacking = f"lacks the key of {table['unmatched_share']:.1%} of the log's rows"
        bad = f", and has {table['rejected']:,} bad rows" if table["rejected"] else ""
        say("preprocess", f"the table {name} has {table['rows']:,} rows, {lacking}{bad}")
    for name, field in records.report["fields"].items():
        if share := field["truncated_share"]:
            cut = f"{share:.2%} of the lists are cut to {field['slots']} values"
            say("preprocess", f"{name}: {cut}")
        if expired := field.get("expired"):
            say("preprocess", f"{name}: at its max_ids, {expired:,} values give up their rows")
        if field["unknown"]:
            cause = " for lack of room (max_ids)" if field.get("over_budget") else ""
            say("preprocess", f"{name}: {field['unknown']:,} occurrences are unknown{cause}")
