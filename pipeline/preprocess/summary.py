"""Writes the files that describe finished records: schema, manifest and data report."""

from itertools import chain
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.features import records
from pipeline.features.profiles import UNIT_MAGNITUDE, FieldProfile
from pipeline.features.schema import Field, Schema
from pipeline.preprocess import join_keys, side_tables
from pipeline.preprocess.admission import AdmittedRange
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.parse import Names, ParsedBlock
from pipeline.preprocess.profile import Profile, has_rows
from pipeline.preprocess.record_file import WrittenFile
from pipeline.reading import format_of
from pipeline.runtime import files


def write_summary(
    by_task: list[list[WrittenFile]],
    job: PreprocessJob,
    decided: list[AdmittedRange],
    schema: Schema,
    profile: Profile,
    parsed: list[list[ParsedBlock]],
    names: Names,
    tables: list[dict[str, Any]],
) -> None:
    _check_keys_exist(profile, job)
    written = sorted(chain.from_iterable(by_task), key=lambda file: file.name)
    parts = list(chain.from_iterable(parsed))
    if {file.schema for file in written} - {schema.digest}:
        raise UserError(
            "the Beam runner wrote the records under several schemas. Use another runner"
        )
    by_split = {
        split: [file for file in written if file.split == split] for split in records.SPLITS
    }
    splits = {split: _describe_split(split_files) for split, split_files in by_split.items()}
    rejected = sum(part.row_counts.rejected for part in parts)
    read = sum(part.row_counts.rows for part in parts)
    duplicates = sum(part.duplicates for part in parts)
    kept = sum(split["rows"] for split in splits.values())
    sampled_out = sum(part.rows for part in parts) - kept if job.data.keep_negatives < 1 else 0
    if job.targets.positives_only and job.data.label:
        sampled_out = sum(int(part.row_counts.by_class[0, 0]) for part in parts)
    oov_by_slot = sum((f.oov_counts for f in by_split["train"]), np.zeros(len(schema.slot_fields)))
    oov_by_field = np.bincount(schema.slot_fields, oov_by_slot)
    report: dict[str, Any] = {
        "rows": {
            "read": read,
            "written": kept,
            "rejected": rejected,
            "duplicates": duplicates,
            "sampled_out": sampled_out,
        },
        "splits": splits,
        "fields": {
            field.name: _describe_field(field, profile[field.name], names.get(field.name))
            | {"unknown": int(count)}
            | _describe_keys(field, decided)
            for field, count in zip(schema.fields, oov_by_field, strict=True)
            if has_rows(profile)
        },
        "table_rows": schema.table_rows,
        "slots": len(schema.slot_fields),
    }
    for name, table in zip(job.data.tables, tables, strict=True):
        unmatched = [part.unmatched[name] for part in parts if part.unmatched]
        rows = read - rejected - (sampled_out if job.targets.positives_only else 0)
        if not job.frozen:  # an update's table is compared with the served one instead
            prepared = side_tables.read(job.staging, name)
            join_keys.check(name, job.data.tables[name], unmatched, rows, prepared)
        share = sum(each.rows for each in unmatched) / rows
        report.setdefault("tables", {})[name] = table | {"unmatched_share": share}
    schema.save(f"{job.staging}/schema.json")
    schema_digest = files.digest(files.read_json(f"{job.staging}/schema.json"))
    manifest = {
        "version": records.VERSION,
        "id": files.digest(schema_digest, [(file.name, file.checksum) for file in written]),
        "schema": schema_digest,
        "layout": job.data.layout,
        "splits": {
            split: {file.name: file.index for file in split_files}
            for split, split_files in by_split.items()
        },
    }
    files.write_json(f"{job.staging}/report.json", report)
    files.write_json(f"{job.staging}/inputs.json", _describe_inputs(parts, job))
    files.write_json(f"{job.staging}/manifest.json", manifest)


def _describe_inputs(parts: list[ParsedBlock], job: PreprocessJob) -> list[dict[str, Any]]:
    by_file: list[list[ParsedBlock]] = [[] for _ in job.inputs]
    for part in parts:
        by_file[part.file].append(part)
    return [
        file.model_dump()
        | {
            "rows": sum(part.row_counts.rows for part in file_parts),
            "last_line": max((part.last_line for part in file_parts), default=file.learned_lines),
            "days": sorted({day for part in file_parts for day in part.days}),
        }
        for file, file_parts in zip(job.inputs, by_file, strict=True)
    ]


def _check_keys_exist(profile: Profile, job: PreprocessJob) -> None:
    """Fail on an always-missing JSON Lines field: with no header, a typo has no other symptom."""
    if job.frozen or format_of(job.inputs[0].path, job.data.format) != "jsonl":
        return
    for name, field in profile.items():
        if field.missing == field.rows and not job.fields[name].table:
            raise UserError(f"no training row has a value for {job.fields[name].column or name!r}")


def _describe_split(written: list[WrittenFile]) -> dict[str, Any]:
    rows = sum(block[2] for file in written for block in file.index)
    if not rows:
        return {"rows": 0}
    weight, total, squares, positive = np.sum([file.sums for file in written], axis=0).tolist()
    if not weight:
        raise UserError(f"every {written[0].split} row has the weight 0")
    mean = total / weight
    powers = enumerate(np.sum([file.magnitudes for file in written], axis=0))
    return {
        "rows": rows,
        "mean_weight": weight / rows,
        "positive_share": positive / weight,
        "label_mean": mean,
        "label_deviation": max(squares / weight - mean**2, 0) ** 0.5,
        "label_min": min(file.label_range[0] for file in written),
        "label_max": max(file.label_range[1] for file in written),
        "magnitudes": {power - UNIT_MAGNITUDE: int(count) for power, count in powers if count},
        "binary": all(file.binary for file in written),
    }


def _describe_keys(field: Field, decided: list[AdmittedRange]) -> dict[str, int]:
    parts = [part for part in decided if part.range.field == field.name]
    names = ("admitted", "new", "expired", "over_budget") if parts else ()
    return {name: sum(getattr(part, name) for part in parts) for name in names}


def _describe_field(
    field: Field, profile: FieldProfile, names: dict[int, str] | None
) -> dict[str, Any]:
    counts = dict(zip(profile.keys.tolist(), profile.counts.tolist(), strict=True)) if names else {}
    return {
        "type": field.settings.type,
        "table_rows": field.table_rows,
        "slots": field.slots,
        "distinct": profile.distinct,
        "missing_share": profile.missing / profile.rows,
        "truncated_share": float(profile.lengths[field.slots + 1 :].sum() / profile.rows),
        "collision_share": field.settings.collision_share(field, profile),
        "values": sorted(
            (text for key, text in (names or {}).items() if key in counts), key=str.lower
        ),
    }
