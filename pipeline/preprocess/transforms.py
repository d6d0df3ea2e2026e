"""The Beam job: raw files -> records, schema, manifest and report in the staging folder."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from apache_beam.pvalue import PCollection

from pipeline.features import cross
from pipeline.preprocess import (
    admission,
    cutoffs,
    identities,
    intake,
    items,
    log_sample,
    parse,
    profile,
    shards,
    side_tables,
    sizing,
    summary,
    write,
)
from pipeline.preprocess.job import PreprocessJob
from pipeline.reading import Chunk, chunking, split_file
from pipeline.runtime import files
from pipeline.runtime.beam_steps import Flow, SideInput


def preprocess(flow: Flow, job: PreprocessJob) -> None:
    """Add all preprocessing steps to the flow."""
    tables: SideInput | list[Any] = []
    if job.data.tables:
        tables = flow.each(prepare_table, flow.spread(iter, list(job.data.tables)), job)
    names, parsed = flow.each_merged(
        parse.parse_chunk, parse.merge_names, _chunks(flow, job), job, tables
    )
    parsed = flow.once(intake.receive, parsed, job)
    sharded = flow.spread(shards.plan_shards, parsed, job)
    time_cutoffs = None
    if job.data.split_by == "time":
        times = flow.each(shards.sample_times, sharded, job)
        time_cutoffs = flow.once(cutoffs.find, times, job)
    flow.each(identities.write_shard, sharded, job, time_cutoffs)
    if any(kind.parts for kind in job.fields.values()):
        sharded = _with_crosses(flow, job, parsed, sharded, time_cutoffs)
    merged_profile, sorted_keys = flow.each_merged(
        profile.profile_shard, profile.merge_profiles, sharded, job, time_cutoffs
    )
    decided: SideInput | list[admission.AdmittedRange] = []
    if job.admissions:
        ranges = flow.each(
            admission.count_range, flow.spread(admission.plan_ranges, sorted_keys, job), job
        )
        decided = flow.each(admission.admit, flow.spread(admission.set_quotas, ranges, job), job)
    schema = flow.once(sizing.make_schema, merged_profile, job, decided)
    if log_sample.is_needed(job):
        sample, _ = flow.each_merged(
            log_sample.sample_shard, log_sample.merge, sharded, job, schema
        )
        flow.once(log_sample.save, sample, job)
    for side, wanted in (("item", job.data.item), ("context", job.has_users)):
        if not wanted:
            continue
        members, _ = flow.each_merged(
            items.shard_members, items.merge_members, sharded, job, side, time_cutoffs
        )
        flow.once(items.save_members, members, job, side, schema)
    if job.data.group and not job.targets.positives_only:
        scattered = flow.each(write.scatter_groups, sharded, job, time_cutoffs)
        partitions = flow.spread(write.gather_groups, scattered)
        written = flow.each(write.write_partition, partitions, job, schema)
    else:
        written = flow.each(write.write_shard, sharded, job, schema, time_cutoffs)
    flow.once(
        summary.write_summary, written, job, decided, schema, merged_profile, parsed, names, tables
    )


def _chunks(flow: Flow, job: PreprocessJob) -> PCollection:
    if not job.distributed:
        return flow.spread(open_files, job)
    return chunking.split_chunks(
        flow, flow.each(open_file, flow.spread(range, len(job.inputs)), job)
    )


def _with_crosses(
    flow: Flow,
    job: PreprocessJob,
    parsed: SideInput,
    sharded: PCollection,
    time_cutoffs: SideInput | None,
) -> PCollection:
    """Return shards that add the feature crosses on loading. Numeric parts are profiled first."""
    numbers = cross.crossed_numbers(job.fields)
    merged_profile = None
    if numbers and not job.frozen:
        numeric_job = replace(job, fields=dict(numbers))
        merged_profile, _ = flow.each_merged(
            profile.profile_shard, profile.merge_profiles, sharded, numeric_job, time_cutoffs
        )
    return flow.spread(shards.plan_crossed, parsed, job, merged_profile)


def prepare_table(name: str, job: PreprocessJob) -> dict[str, Any]:
    if not job.prepared_tables:
        return side_tables.prepare(name, job.data, job.fields, job.staging)
    files.copy(
        *(side_tables.path_of(folder, name) for folder in (job.prepared_tables, job.staging))
    )
    return {"rows": len(side_tables.read(job.staging, name)) - 1, "rejected": 0}


def open_file(file: int, job: PreprocessJob) -> list[tuple[int, Chunk]]:
    return [(file, chunk) for chunk in split_file(job.inputs[file].path, job.data, job.columns)]


def open_files(job: PreprocessJob) -> Iterator[tuple[int, Chunk]]:
    return (chunk for file in range(len(job.inputs)) for chunk in open_file(file, job))
