"""The preprocess stage: decide whether records are up to date, and publish new ones."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipeline import files
from pipeline.config import Config, FieldConfig
from pipeline.errors import UserError
from pipeline.features.records import SPLITS, Records
from pipeline.features.schema import Schema
from pipeline.preprocess.job import Job
from pipeline.reading import format_of
from pipeline.reading.inference import sparse_fields
from pipeline.reading.sources import whole_file


def is_source_of(source: dict[str, Any], config: Config) -> bool:
    """Input files that are not on this machine are taken to be unchanged."""
    with suppress(UserError):
        if source["files"] != _stamps(input_files(config)):
            return False
    return bool(source["settings"] == _settings(config))


def current_records(config: Config) -> Records | None:
    """The workdir's records, if they were made from this config and these input files."""
    if not files.exists(f"{config.records_dir}/manifest.json"):
        return None
    records = Records(config.records_dir)
    stored = records.source
    # Records serve every objective, unless the reading of labels made a difference.
    report = records.report
    plain = all(split.get("binary", True) for split in report["splits"].values())
    same_labels = stored["binary"] == _binary(config) or (plain and not report["rows"]["rejected"])
    frozen = _frozen_schema(config)
    same_schema = records.schema == frozen if frozen else not stored["frozen"]
    return records if is_source_of(stored, config) and same_labels and same_schema else None


def make_records(config: Config, beam_args: Sequence[str] = ()) -> Records:
    """Run the Beam job. The caller holds the workdir's lock."""
    from pipeline.preprocess.transforms import Preprocess
    from pipeline.runner import run_beam

    target = files.absolute(config.records_dir)
    if (
        files.exists(target)
        and files.children(target)
        and not files.exists(f"{target}/source.json")
    ):
        raise UserError(f"{target} holds files that xfm did not write. Choose another workdir")
    files.remove_partial(config.workdir)
    job = replace(make_job(config, files.aside(target)), distributed=bool(beam_args))
    source = {"settings": _settings(config), "files": _stamps(job.inputs), "binary": job.binary}
    source["frozen"] = job.frozen is not None
    try:
        files.write_json(f"{job.staging}/source.json", source)
        run_beam(Preprocess(job), beam_args)
        files.remove(job.scratch)
        _check_splits(Records(job.staging), config)
        files.discard(target, marker="manifest.json")
        files.publish(job.staging, target, marker="manifest.json")
    finally:
        files.remove(job.staging)
    return Records(target)


def make_job(config: Config, staging: str) -> Job:
    inputs, frozen = input_files(config), _frozen_schema(config)
    fields = config.fields or (frozen.settings if frozen else _fields_from_files(config, inputs))
    if frozen and (differences := frozen.differences(fields)):
        raise UserError("the fields do not match the frozen schema:\n  " + "\n  ".join(differences))
    job = Job(config.data, fields, _binary(config), inputs, staging, frozen)
    for _, path in (inputs[0], inputs[-1]):  # the commonest mistakes, before any work
        whole_file(path, config.data, job.columns)
    return job


def _fields_from_files(config: Config, inputs: list[tuple[str, str]]) -> dict[str, FieldConfig]:
    paths = [path for split, path in inputs if split == "train"]
    file_format = format_of(paths[0], config.data.format)
    if file_format not in ("libsvm", "libffm"):
        raise UserError(f"the config has no fields. `xfm init {paths[0]} --label ...` drafts them")
    return sparse_fields(paths, file_format)


def _frozen_schema(config: Config) -> Schema | None:
    parent = config.train.continue_from or config.train.init_from
    given = Schema.load(config.data.frozen_schema) if config.data.frozen_schema else None
    if given or not parent:
        return given
    if not files.exists(f"{parent}/schema.json"):
        raise UserError(f"{parent} holds no trained run to start from")
    return Schema.load(f"{parent}/schema.json")


def input_files(config: Config) -> list[tuple[str, str]]:
    patterns = {split: getattr(config.data, split) or [] for split in SPLITS}
    inputs = [(split, path) for split in SPLITS for path in files.expand(patterns[split])]
    training = {path for split, path in inputs if split == "train"}
    for split, path in inputs:
        if split != "train" and path in training:
            raise UserError(f"{path} is in both data.train and data.{split}")
    return inputs


def _stamps(inputs: list[tuple[str, str]]) -> str:
    found = ((split, path, files.info(path)) for split, path in inputs)
    return files.digest([(split, path, info.size, info.mtime_ns) for split, path, info in found])


def _settings(config: Config) -> str:
    fields = {
        name: field.model_dump(exclude_defaults=True) for name, field in config.fields.items()
    }
    return files.digest(
        config.data.model_dump(exclude={"key", "frozen_schema"}, exclude_defaults=True), fields
    )


def _binary(config: Config) -> bool:
    return config.train.objective == "logistic"


def _check_splits(records: Records, config: Config) -> None:
    for split in ("validation", "test"):
        if not records.rows(split) and getattr(config.data.split, split):
            raise UserError(
                f"no row fell into the {split} split: there are too few rows, or too few distinct "
                f"values to split by. Give more data, or set data.split.{split}: 0"
            )
