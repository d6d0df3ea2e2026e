"""The named steps of the pipeline. `Preprocess` is all of them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsList, AsSingleton, PBegin, PCollection

from pipeline.features import cross
from pipeline.preprocess import (
    admission,
    cutoffs,
    items,
    parse,
    profile,
    shards,
    side_tables,
    sizing,
    summary,
    write,
)
from pipeline.preprocess.job import Job
from pipeline.reading import Chunk, split_file


class Step(beam.PTransform):
    """A transform of one `Job`. Side inputs are passed by name."""

    def __init__(self, job: Job, **side_inputs: PCollection) -> None:
        super().__init__()
        self.job = job
        self.shared = {name: AsSingleton(value) for name, value in side_inputs.items()}


def _together() -> beam.PTransform:
    """All elements as one list, and nothing if there are none: that saves the runner two stages."""
    return beam.CombineGlobally(beam.combiners.ToListCombineFn()).without_defaults()


def _numbered_chunks(file: int, job: Job) -> Iterator[tuple[int, Chunk]]:
    for chunk in split_file(job.inputs[file].path, job.data, job.columns, scan=job.distributed):
        yield file, chunk


class ParseFiles(Step):
    """Nothing -> (`Part`, `Names`) for each block of input, which is now spilled."""

    def expand(self, begin: PBegin) -> PCollection:
        return (
            begin
            | beam.Create(range(len(self.job.inputs)))
            | "Split" >> beam.FlatMap(_numbered_chunks, self.job)
            | beam.Reshuffle()
            | "Parse" >> beam.FlatMap(parse.parse_chunk, self.job, **self.shared)
        )


class PrepareTables(Step):
    """Nothing -> the side tables' part of the report. Their files are now written."""

    def expand(self, begin: PBegin) -> PCollection:
        job = self.job
        prepared = begin | beam.Create(list(job.data.tables)) | beam.Map(_prepared_table, job)
        return prepared | beam.combiners.ToDict()


def _prepared_table(name: str, job: Job) -> tuple[str, dict[str, Any]]:
    return name, side_tables.prepare(name, job.data, job.fields, job.staging)


class NumberRows(Step):
    """`Part`s -> `Shard`s. Fails if too many rows were bad."""

    def expand(self, parts: PCollection) -> PCollection:
        gathered = parts | beam.combiners.ToList()
        return gathered | beam.FlatMap(shards.plan_shards, self.job) | beam.Reshuffle()


class FindCutoffs(Step):
    """`Shard`s -> the times at which validation and test start, or None for other splits."""

    def expand(self, numbered: PCollection) -> PCollection:
        if self.job.data.split_by != "time":
            return numbered.pipeline | beam.Create([None])
        samples = numbered | beam.FlatMap(shards.sample_times, self.job) | beam.combiners.ToList()
        return samples | beam.Map(cutoffs.find, self.job)


class AddCrosses(Step):
    """`Shard`s, with `cutoffs` -> `Shard`s whose rows have the crosses, when they are loaded."""

    def expand(self, numbered: PCollection) -> PCollection:
        job, numbers = self.job, cross.crossed_numbers(self.job.fields)
        if job.frozen or not numbers:
            known = job.frozen.crossed_boundaries if job.frozen else {}
            return numbered | beam.Map(shards.to_be_crossed, job, known)
        boundaries = (
            numbered
            | beam.Map(profile.profile_shard, replace(job, fields=dict(numbers)), **self.shared)
            | beam.Keys()
            | beam.CombineGlobally(profile.merge_profiles)
            | beam.Map(partial(cross.boundaries_of, job.fields))
        )
        return numbered | beam.Map(shards.to_be_crossed, job, AsSingleton(boundaries))


class AdmitKeys(Step):
    """Each shard's `Run`s -> a `Decided` for each range of each field's keys."""

    def expand(self, runs: PCollection) -> PCollection:
        return (
            runs
            | "GatherRuns" >> _together()
            | beam.FlatMap(admission.plan_ranges, self.job)
            | "SpreadCounting" >> beam.Reshuffle()
            | beam.Map(admission.count_range, self.job)
            | "GatherHistograms" >> _together()
            | beam.FlatMap(admission.set_quotas, self.job)
            | "SpreadAdmitting" >> beam.Reshuffle()
            | beam.Map(admission.admit, self.job)
        )


class WriteRecords(Step):
    """`Shard`s, with `cutoffs` and `schema` -> a `Written` for each record file."""

    def expand(self, numbered: PCollection) -> PCollection:
        if not self.job.data.group or self.job.data.implicit:
            return numbered | beam.FlatMap(write.write_shard, self.job, **self.shared)
        return (
            numbered
            | beam.FlatMap(write.scatter_groups, self.job, self.shared["cutoffs"])
            | "GatherGroups" >> beam.GroupByKey()
            | beam.Map(write.write_partition, self.job, self.shared["schema"])
        )


class WriteMembers(Step):
    """`Shard`s, with `cutoffs` and `schema` -> the file of the items, or that of the users."""

    def __init__(self, job: Job, side: str, **side_inputs: PCollection) -> None:
        super().__init__(job, **side_inputs)
        self.side = side

    def expand(self, numbered: PCollection) -> PCollection:
        return (
            numbered
            | beam.Map(items.shard_members, self.job, self.side, self.shared["cutoffs"])
            | beam.CombineGlobally(items.merge_members)
            | beam.Map(items.save_members, self.job, self.side, self.shared["schema"])
        )


class Preprocess(Step):
    """Raw files -> records, schema, manifest and report in the job's staging folder."""

    def expand(self, begin: PBegin) -> PCollection:
        job = self.job
        tables = {"tables": begin | PrepareTables(job)} if job.data.tables else {}
        parsed = begin | ParseFiles(job, **tables)
        parts = parsed | beam.Keys()
        names = parsed | beam.Values() | beam.CombineGlobally(parse.merge_names).without_defaults()
        numbered = parts | NumberRows(job)
        limits = numbered | FindCutoffs(job)
        if any(kind.parts for kind in job.fields.values()):
            numbered |= AddCrosses(job, cutoffs=limits)
        profiled = numbered | beam.Map(profile.profile_shard, job, AsSingleton(limits))
        summed = (
            profiled
            | "Profiles" >> beam.Keys()
            | beam.CombineGlobally(profile.merge_profiles).without_defaults()
        )
        decided = AsList(profiled | "Runs" >> beam.Values() | AdmitKeys(job))
        schema = summed | "MakeSchema" >> beam.Map(sizing.make_schema, job, decided)
        for side in ["item"] * bool(job.data.item) + ["context"] * job.has_users:
            _ = numbered | side >> WriteMembers(job, side, cutoffs=limits, schema=schema)
        written = numbered | WriteRecords(job, cutoffs=limits, schema=schema)
        summaries = (
            AsSingleton(schema),
            AsSingleton(summed),
            AsList(parts),
            AsSingleton(names),
            *map(AsSingleton, tables.values()),
        )
        gathered = written | _together()
        return gathered | "Summarise" >> beam.Map(summary.write_summary, job, decided, *summaries)
