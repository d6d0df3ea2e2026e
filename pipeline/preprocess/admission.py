"""Counting every distinct value, and deciding which own a table row.

Fingerprints are uniform, so a field's keys are cut into ranges that workers handle by themselves.
Only a histogram of each range comes together, from which every range gets its quota.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.features import keys
from pipeline.features.keys import Counts, KeySet
from pipeline.features.profiles import FieldProfile, tally
from pipeline.features.records import concatenate, take
from pipeline.preprocess import spill
from pipeline.preprocess.job import PreprocessJob

STARTS = np.arange(256) << 55  # of the narrowest ranges
RANGE_KEYS = 1 << 21
NEVER = -1  # as `since`: the key has no row
MAX_COUNT = 2**31 - 1

Histogram = tuple[np.ndarray, np.ndarray]  # rising priorities, and how many keys have each


@dataclass(frozen=True)
class SortedKeys:
    """Sorted keys of one field in one shard, with their counts, in a spill file."""

    field: str
    path: str
    bounds: np.ndarray  # where each of `STARTS` falls in the file, and then the end
    counts_now: bool  # held-out rows count only from the next day, if they are not learned today


@dataclass(frozen=True)
class Range:
    """A field's keys from `STARTS[low]` up to `STARTS[high]`."""

    field: str
    low: int
    high: int
    spans: list[tuple[str, int, int, bool]]  # of each run: file, start, stop and `counts_now`
    histograms: tuple[Histogram, ...] = ()  # of the keys that may have a row, and of the others
    quotas: tuple[tuple[int, int], ...] = ()  # for each: the lowest priority, and how many of it

    def path(self, job: PreprocessJob, part: str) -> str:
        return f"{job.scratch}/keys/{self.field}-{self.low}-{part}.arrow"


@dataclass(frozen=True)
class AdmittedRange:
    """A range whose admitted and waiting keys are spilled."""

    range: Range
    admitted: int
    new: int
    expired: int
    over_budget: int


def spill_runs(profiles: Sequence[tuple[str, bool, FieldProfile]], path: str) -> list[SortedKeys]:
    """Each is a field's name, `counts_now`, and a profile that holds all its keys."""
    runs, tables, start = [], [], 0
    for name, counts_now, profile in profiles:
        runs.append(SortedKeys(name, path, start + _bounds(profile.keys), counts_now))
        tables.append(pa.table({"key": profile.keys, "count": profile.counts.astype(np.int32)}))
        start += len(profile.keys)
    if tables:
        spill.write(path, pa.concat_tables(tables))
    return runs


def _bounds(sorted_keys: np.ndarray) -> np.ndarray:
    return np.append(np.searchsorted(sorted_keys, STARTS), len(sorted_keys))


def _earlier(name: str, job: PreprocessJob) -> list[Counts]:
    """What the model that is being continued knows of the field's admitted and waiting keys."""
    fields = job.frozen.fields if job.frozen else []
    key_set = next((field.key_set for field in fields if field.name == name), None)
    return [key_set.counts(), key_set.counts(waiting=True)] if key_set else []


def _day(job: PreprocessJob) -> int:
    return job.frozen.key_sets[0].day + 1 if job.frozen else 0


def plan_ranges(shards: list[list[SortedKeys]], job: PreprocessJob) -> Iterator[Range]:
    by_field: dict[str, list[SortedKeys]] = {name: [] for name in job.admissions}
    for run in (run for runs in shards for run in runs):
        by_field[run.field].append(run)
    for name, runs in by_field.items():
        total = sum(int(run.bounds[-1] - run.bounds[0]) for run in runs)
        total += sum(len(counts["key"]) for counts in _earlier(name, job))
        edges = np.linspace(0, len(STARTS), min(total // RANGE_KEYS + 2, len(STARTS) + 1))
        for low, high in pairwise(edges.astype(int).tolist()):
            spans = [(r.path, int(r.bounds[low]), int(r.bounds[high]), r.counts_now) for r in runs]
            yield Range(name, low, high, [span for span in spans if span[1] < span[2]])


def count_range(part: Range, job: PreprocessJob) -> Range:
    """Add today's counts to the earlier ones, and give each key its priority."""
    day, pieces = _day(job), [dict.fromkeys([*keys.COLUMNS.names, "now"], np.zeros(0, np.int32))]
    for counts in _earlier(part.field, job):
        known = take(counts, slice(*_bounds(counts["key"])[[part.low, part.high]]))
        pieces.append(known | {"now": known["count"]})
    for path, start, stop, counts_now in part.spans:
        seen = keys.columns_of(spill.read(path, start, stop))
        days = np.full((2, stop - start), [[day], [NEVER]], np.int32)
        pieces.append(
            seen | {"last_seen": days[0], "since": days[1], "now": seen["count"] * counts_now}
        )
    merged = _merged(concatenate(pieces))
    now = merged.pop("now")
    common = (merged["last_seen"] == day) & (now >= job.admissions[part.field].min_count)
    eligible, priority = common | (merged["since"] != NEVER), merged["last_seen"] << 32 | now
    table = pa.table(merged).cast(keys.COLUMNS).append_column("priority", [priority])
    spill.write(part.path(job, "counted"), table.append_column("eligible", [eligible]))
    histograms = (
        np.unique(each, return_counts=True) for each in (priority[eligible], priority[~eligible])
    )
    return replace(part, spans=[], histograms=tuple(histograms))


def _merged(counts: Counts) -> Counts:
    """One entry for each key, in rising order."""
    counts = take(counts, np.argsort(counts["key"], kind="stable"))  # quick on sorted runs
    firsts = np.flatnonzero(np.diff(counts["key"], prepend=-1))
    merged = {"key": counts["key"][firsts]}
    for name in ("count", "last_seen", "since", "now"):
        combine = np.add if name in ("count", "now") else np.maximum
        merged[name] = combine.reduceat(counts[name], firsts, dtype=np.int64).clip(max=MAX_COUNT)
    return merged


def set_quotas(ranges: list[Range], job: PreprocessJob) -> Iterator[Range]:
    """The budget goes to the keys that were seen last, and among those to the commonest.

    As many again may wait for `min_count`, so that the counts too stay bounded.
    """
    ranges = sorted(ranges, key=lambda part: (part.field, part.low))
    for name, of_field in groupby(ranges, lambda part: part.field):
        parts, budget = list(of_field), job.admissions[name].max_ids
        by_kind = zip(*(part.histograms for part in parts), strict=True)
        quotas = zip(*(_quotas(histograms, budget) for histograms in by_kind), strict=True)
        for part, quota in zip(parts, quotas, strict=True):
            yield replace(part, histograms=(), quotas=quota)


def _quotas(histograms: Sequence[Histogram], budget: int) -> Iterator[tuple[int, int]]:
    priorities, sizes = map(np.concatenate, zip(*histograms, strict=True))
    priorities, sizes = tally(priorities, sizes, None)
    at_least = np.cumsum(sizes[::-1])[::-1]
    lowest = int(priorities[at_least > budget].max(initial=-1))
    room = budget - int(sizes[priorities > lowest].sum())
    for values, counts in histograms:
        taken = min(room, int(counts[values == lowest].sum()))
        yield lowest, taken
        room -= taken


def admit(part: Range, job: PreprocessJob) -> AdmittedRange:
    counts = keys.columns_of(spill.read(part.path(job, "counted")))
    priority, eligible = counts.pop("priority"), counts.pop("eligible")
    chosen = []
    for candidates, (lowest, taken) in zip((eligible, ~eligible), part.quotas, strict=True):
        chosen.append(candidates & (priority > lowest))
        chosen[-1][np.flatnonzero(candidates & (priority == lowest))[:taken]] = True
    admitted, had_row = chosen[0], counts["since"] != NEVER
    counts["since"] = np.where(admitted & ~had_row, np.int32(_day(job)), counts["since"])
    for name, kept in zip(("admitted", "waiting"), chosen, strict=True):
        spill.write(part.path(job, name), pa.table(take(counts, kept)))
    refused = eligible & ~admitted
    groups = admitted, admitted & ~had_row, refused & had_row, refused & ~had_row
    return AdmittedRange(part, *(int(group.sum()) for group in groups))


def write_keys(decided: list[AdmittedRange], job: PreprocessJob) -> dict[str, KeySet]:
    """Join the ranges into one file, a field at a time."""
    if not decided:
        return {}
    decided = sorted(decided, key=lambda each: (each.range.field, each.range.low))
    fields = {name: list(parts) for name, parts in groupby(decided, lambda each: each.range.field)}
    tables = (
        spill.read_all([p.range.path(job, name) for name in ("admitted", "waiting") for p in parts])
        for parts in fields.values()
    )
    path = f"{job.staging}/{keys.FILE_NAME}"
    shared: dict[str, Any] = {"day": _day(job), "digest": keys.write(path, tables), "path": path}
    return {
        name: KeySet(batch=batch, admitted=sum(part.admitted for part in parts), **shared)
        for batch, (name, parts) in enumerate(fields.items())
    }
