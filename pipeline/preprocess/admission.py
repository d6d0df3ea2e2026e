"""Builds each field's vocabulary: exact counts, the frequency threshold, and eviction.

Fingerprints are uniformly distributed, so a field's keys are cut into ranges that workers count
independently. Only a histogram of each range is gathered, and it gives each range its quota of
`max_ids`. A key is "admitted" if it is in the vocabulary, and "waiting" if it is still counted
towards `min_count`.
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

RANGE_STARTS = np.arange(256) << 55  # cuts the 63-bit fingerprints into 256 equal intervals
RANGE_KEYS = 1 << 21  # target keys per range, which bounds a worker's memory
NOT_IN_VOCABULARY = -1  # a value of the `since` column
MAX_COUNT = 2**31 - 1  # counts are stored as int32

Histogram = tuple[np.ndarray, np.ndarray]  # ascending priorities, and the number of keys with each


@dataclass(frozen=True)
class SortedKeys:
    """Sorted keys of one field in one shard, with their counts, in a spill file."""

    field: str
    path: str
    bounds: np.ndarray  # the file position of each of `RANGE_STARTS`, followed by the end
    counts_now: bool  # False for held-out rows that count only from the next training


@dataclass(frozen=True)
class Range:
    """A field's keys from `RANGE_STARTS[low]` up to `RANGE_STARTS[high]`."""

    field: str
    low: int
    high: int
    spans: list[tuple[str, int, int, bool]]  # per `SortedKeys`: file, start, stop, `counts_now`
    histograms: tuple[Histogram, ...] = ()  # of the eligible keys, and of the ineligible ones
    quotas: tuple[tuple[int, int], ...] = ()  # per histogram: cutoff priority, and ties to keep

    def path(self, job: PreprocessJob, part: str) -> str:
        return f"{job.scratch}/keys/{self.field}-{self.low}-{part}.arrow"


@dataclass(frozen=True)
class AdmittedRange:
    """Statistics of a range whose admitted and waiting keys have been spilled."""

    range: Range
    admitted: int
    new: int
    expired: int
    over_budget: int


def spill_sorted_keys(
    profiles: Sequence[tuple[str, bool, FieldProfile]], path: str
) -> list[SortedKeys]:
    """Spill the keys of each (field name, `counts_now`, complete profile) to one file."""
    runs, tables, start = [], [], 0
    for name, counts_now, profile in profiles:
        runs.append(SortedKeys(name, path, start + _bounds(profile.keys), counts_now))
        tables.append(pa.table({"key": profile.keys, "count": profile.counts.astype(np.int32)}))
        start += len(profile.keys)
    if tables:
        spill.write(path, pa.concat_tables(tables))
    return runs


def _bounds(sorted_keys: np.ndarray) -> np.ndarray:
    return np.append(np.searchsorted(sorted_keys, RANGE_STARTS), len(sorted_keys))


def _previous_counts(name: str, job: PreprocessJob) -> list[Counts]:
    """Return the counts of the admitted and waiting keys in the schema being continued."""
    fields = job.frozen.fields if job.frozen else []
    key_set = next((field.key_set for field in fields if field.name == name), None)
    return [key_set.counts(), key_set.counts(waiting=True)] if key_set else []


def _training_number(job: PreprocessJob) -> int:
    """Return 0 for a first training, 1 for its first update, and so on."""
    return job.frozen.key_sets[0].day + 1 if job.frozen else 0


def plan_ranges(shards: list[list[SortedKeys]], job: PreprocessJob) -> Iterator[Range]:
    """Cut each field's keys into ranges of about `RANGE_KEYS`."""
    by_field: dict[str, list[SortedKeys]] = {name: [] for name in job.admissions}
    for run in (run for runs in shards for run in runs):
        by_field[run.field].append(run)
    for name, runs in by_field.items():
        total = sum(int(run.bounds[-1] - run.bounds[0]) for run in runs)
        total += sum(len(counts["key"]) for counts in _previous_counts(name, job))
        edges = np.linspace(
            0, len(RANGE_STARTS), min(total // RANGE_KEYS + 2, len(RANGE_STARTS) + 1)
        )
        for low, high in pairwise(edges.astype(int).tolist()):
            spans = [(r.path, int(r.bounds[low]), int(r.bounds[high]), r.counts_now) for r in runs]
            yield Range(name, low, high, [span for span in spans if span[1] < span[2]])


def count_range(part: Range, job: PreprocessJob) -> Range:
    """Add this training's counts to the previous ones, and give each key its priority."""
    training = _training_number(job)
    # The extra column `now` is the part of `count` that applies to this training's threshold.
    pieces = [dict.fromkeys([*keys.COLUMNS.names, "now"], np.zeros(0, np.int32))]
    for counts in _previous_counts(part.field, job):
        known = take(counts, slice(*_bounds(counts["key"])[[part.low, part.high]]))
        pieces.append(known | {"now": known["count"]})
    for path, start, stop, counts_now in part.spans:
        seen = keys.columns_of(spill.read(path, start, stop))
        seen["last_seen"] = np.full(stop - start, training, np.int32)
        seen["since"] = np.full(stop - start, NOT_IN_VOCABULARY, np.int32)
        seen["now"] = seen["count"] if counts_now else np.zeros_like(seen["count"])
        pieces.append(seen)
    merged = _merged(concatenate(pieces))
    now = merged.pop("now")
    frequent = (merged["last_seen"] == training) & (now >= job.admissions[part.field].min_count)
    eligible = frequent | (merged["since"] != NOT_IN_VOCABULARY)
    priority = merged["last_seen"] << 32 | now  # by recency, then by frequency
    table = pa.table(merged).cast(keys.COLUMNS).append_column("priority", [priority])
    spill.write(part.path(job, "counted"), table.append_column("eligible", [eligible]))
    histograms = (np.unique(priority[mask], return_counts=True) for mask in (eligible, ~eligible))
    return replace(part, spans=[], histograms=tuple(histograms))


def _merged(counts: Counts) -> Counts:
    """Combine the entries of each key, and sort by key."""
    counts = take(counts, np.argsort(counts["key"], kind="stable"))  # quick on sorted runs
    firsts = np.flatnonzero(np.diff(counts["key"], prepend=-1))
    merged = {"key": counts["key"][firsts]}
    for name in ("count", "last_seen", "since", "now"):
        combine = np.add if name in ("count", "now") else np.maximum
        merged[name] = combine.reduceat(counts[name], firsts, dtype=np.int64).clip(max=MAX_COUNT)
    return merged


def set_quotas(ranges: list[Range], job: PreprocessJob) -> Iterator[Range]:
    """Divide `max_ids` among the ranges: the most recent keys first, then the most frequent.

    Waiting keys get a second budget of the same size, which bounds the stored counts too.
    """
    ranges = sorted(ranges, key=lambda part: (part.field, part.low))
    for name, of_field in groupby(ranges, lambda part: part.field):
        parts, budget = list(of_field), job.admissions[name].max_ids
        by_eligibility = zip(*(part.histograms for part in parts), strict=True)
        quotas = zip(*(_quotas(histograms, budget) for histograms in by_eligibility), strict=True)
        for part, quota in zip(parts, quotas, strict=True):
            yield replace(part, histograms=(), quotas=quota)


def _quotas(histograms: Sequence[Histogram], budget: int) -> Iterator[tuple[int, int]]:
    """Yield, per histogram, the cutoff priority and how many keys of that priority to keep."""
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
    """Apply a range's quotas, and spill its admitted and its waiting keys."""
    counts = keys.columns_of(spill.read(part.path(job, "counted")))
    priority, eligible = counts.pop("priority"), counts.pop("eligible")
    chosen = []
    for candidates, (lowest, taken) in zip((eligible, ~eligible), part.quotas, strict=True):
        chosen.append(candidates & (priority > lowest))
        chosen[-1][np.flatnonzero(candidates & (priority == lowest))[:taken]] = True
    admitted = chosen[0]
    was_member = counts["since"] != NOT_IN_VOCABULARY
    is_new = admitted & ~was_member
    counts["since"] = np.where(is_new, np.int32(_training_number(job)), counts["since"])
    for name, kept in zip(("admitted", "waiting"), chosen, strict=True):
        spill.write(part.path(job, name), pa.table(take(counts, kept)))
    refused = eligible & ~admitted
    return AdmittedRange(
        part,
        admitted=int(admitted.sum()),
        new=int(is_new.sum()),
        expired=int((refused & was_member).sum()),
        over_budget=int((refused & ~was_member).sum()),
    )


def write_keys(decided: list[AdmittedRange], job: PreprocessJob) -> dict[str, KeySet]:
    """Concatenate the ranges into `keys.arrow`, one field at a time."""
    if not decided:
        return {}
    decided = sorted(decided, key=lambda each: (each.range.field, each.range.low))
    fields = {name: list(parts) for name, parts in groupby(decided, lambda each: each.range.field)}
    tables = (
        spill.read_all([p.range.path(job, name) for name in ("admitted", "waiting") for p in parts])
        for parts in fields.values()
    )
    path = f"{job.staging}/{keys.FILE_NAME}"
    shared: dict[str, Any] = {
        "day": _training_number(job),
        "digest": keys.write(path, tables),
        "path": path,
    }
    return {
        name: KeySet(batch=batch, admitted=sum(part.admitted for part in parts), **shared)
        for batch, (name, parts) in enumerate(fields.items())
    }
