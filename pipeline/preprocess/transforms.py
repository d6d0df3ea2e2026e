"""The named steps of the pipeline. `Preprocess` is all of them."""

from collections.abc import Iterator

import apache_beam as beam
from apache_beam.pvalue import AsList, AsSingleton, PBegin, PCollection

from pipeline.preprocess import admission, items, parse, profile, shards, sizing, summary, write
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
            | "Parse" >> beam.FlatMap(parse.parse_chunk, self.job)
        )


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
        return samples | beam.Map(shards.time_cutoffs, self.job)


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


class WriteCatalogue(Step):
    """`Shard`s, with `cutoffs` and `schema` -> catalogue.parquet."""

    def expand(self, numbered: PCollection) -> PCollection:
        return (
            numbered
            | beam.FlatMap(items.shard_items, self.job, self.shared["cutoffs"])
            | beam.CombineGlobally(items.merge_items)
            | beam.Map(items.save_catalogue, self.job, self.shared["schema"])
        )


class Preprocess(Step):
    """Raw files -> records, schema, manifest and report in the job's staging folder."""

    def expand(self, begin: PBegin) -> PCollection:
        job = self.job
        parsed = begin | ParseFiles(job)
        parts = parsed | beam.Keys()
        names = parsed | beam.Values() | beam.CombineGlobally(parse.merge_names).without_defaults()
        numbered = parts | NumberRows(job)
        cutoffs = numbered | FindCutoffs(job)
        profiled = numbered | beam.Map(profile.profile_shard, job, AsSingleton(cutoffs))
        summed = (
            profiled
            | "Profiles" >> beam.Keys()
            | beam.CombineGlobally(profile.merge_profiles).without_defaults()
        )
        decided = AsList(profiled | "Runs" >> beam.Values() | AdmitKeys(job))
        schema = summed | "MakeSchema" >> beam.Map(sizing.make_schema, job, decided)
        if job.data.item:
            _ = numbered | WriteCatalogue(job, cutoffs=cutoffs, schema=schema)
        written = numbered | WriteRecords(job, cutoffs=cutoffs, schema=schema)
        summaries = AsSingleton(schema), AsSingleton(summed), AsList(parts), AsSingleton(names)
        gathered = written | _together()
        return gathered | "Summarise" >> beam.Map(summary.write_summary, job, decided, *summaries)
