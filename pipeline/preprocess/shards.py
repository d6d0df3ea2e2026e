"""Numbers the rows, cuts them into shards, and assigns each row to a split.

A row's split depends only on its number among the good rows, its own cells and the seed. It does
not depend on the file format, on how the rows are spread over files, or on the runner.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.config import DataConfig
from pipeline.errors import UserError
from pipeline.features.cross import Boundaries, boundaries_of
from pipeline.features.fingerprints import MISSING
from pipeline.features.kind import FieldKind
from pipeline.features.records import SPLITS
from pipeline.preprocess import rejects, spill
from pipeline.preprocess.cutoffs import Cutoffs
from pipeline.preprocess.encoding import with_crosses
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.parse import ParsedBlock
from pipeline.preprocess.randomness import DOWNSAMPLING, GROUP_KEYS, SAMPLING, SPLITTING, splitmix64
from pipeline.reading.dictionaries import plain_table

SHARD_ROWS = 1 << 18  # the unit of parallel work, small enough to hold in memory
SAMPLE_ROWS = 50_000  # enough to estimate the quantiles of numeric fields and of times


@dataclass(frozen=True)
class Shard:
    """Consecutive good rows of the files of one split."""

    source: str
    number: int
    total: int  # good rows in all of the source's files
    spans: list[tuple[str, int, int]]  # spill file, start, stop
    # Set if weights are counts of identical rows. Each copy is then split by this job's shares.
    copies_job: PreprocessJob | None = None
    crosses: tuple[dict[str, FieldKind], Boundaries] | None = None


def plan_shards(parsed: list[list[ParsedBlock]], job: PreprocessJob) -> Iterator[Shard]:
    """Cut the parsed blocks into shards. Fails if too many rows were bad."""
    parts = list(chain.from_iterable(parsed))
    for source in dict.fromkeys(file.split for file in job.inputs):
        source_parts = [part for part in parts if job.inputs[part.file].split == source]
        _check_rows(source_parts, source, job)
        spans: dict[int, list[tuple[str, int, int]]] = {}
        total = 0
        for part in source_parts:
            start = 0
            while start < part.rows:
                count = min(part.rows - start, SHARD_ROWS - total % SHARD_ROWS)
                spans.setdefault(total // SHARD_ROWS, []).append((part.path, start, start + count))
                start, total = start + count, total + count
        copies_job = job if source == "train" and _weights_are_counts(source_parts, job) else None
        yield from (Shard(source, number, total, spans[number], copies_job) for number in spans)


def _weights_are_counts(parts: list[ParsedBlock], job: PreprocessJob) -> bool:
    """Return whether each weight is a count of identical rows.

    By default integer weights are counts, unless the label determines them, as with class weights.
    """
    data = job.data
    known = [part.label_weights for part in parts if part.label_weights is not None]
    possible = len(known) == len(parts) and data.split_by == "row" and data.keep_negatives == 1
    if not possible or data.split.copies is not None:
        return possible and bool(data.split.copies)
    pairs = np.unique(np.concatenate(known))
    return len(pairs) > len(np.unique(pairs.real))


def _check_rows(parts: list[ParsedBlock], source: str, job: PreprocessJob) -> None:
    rejects.check([part.row_counts for part in parts], f"data.{source}", job.data)
    if not any(part.rows for part in parts):
        if job.earlier and any(part.row_counts.rows for part in parts):
            return  # an update may bring only corrections, or rows that have to wait
        raise UserError(f"data.{source} has no {'positive ' if parts else ''}rows")
    if not any(part.has_groups for part in parts):
        raise UserError(f"no row of data.{source} has a {job.data.group!r}, so there are no groups")


def _uniform(keys: np.ndarray, stream: int, job: PreprocessJob) -> np.ndarray:
    return splitmix64(keys, stream, job.data.split.seed) / 2.0**63


def load(shard: Shard) -> Iterator[pa.Table]:
    """Yield the shard's spans, with row numbers in `_row`. A row with no group gets its own."""
    # The source's index in the high bits keeps row numbers unique across sources.
    first = (SPLITS.index(shard.source) << 48) + shard.number * SHARD_ROWS
    for span in shard.spans:
        table = spill.read(*span)
        numbers = first + np.arange(len(table))
        first += len(table)
        for name in {"_group", "_split"} & set(table.column_names):
            keys = table[name].to_numpy()
            keys = np.where(keys == MISSING, splitmix64(numbers, GROUP_KEYS), keys)
            table = table.set_column(table.column_names.index(name), name, [keys])
        table = table.append_column("_row", [numbers])
        table = with_crosses(table, *shard.crosses) if shard.crosses else table
        yield _split_copies(table, shard.copies_job) if shard.copies_job else table


def plan_crossed(
    parsed: list[list[ParsedBlock]], job: PreprocessJob, profile: Any
) -> Iterator[Shard]:
    """Plan shards that add feature crosses. `profile` sets the bins, unless they are frozen."""
    known = job.frozen.crossed_boundaries if job.frozen else {}
    crosses = job.fields, boundaries_of(job.fields, profile) if profile else known
    return (replace(shard, crosses=crosses) for shard in plan_shards(parsed, job))


def _split_copies(table: pa.Table, job: PreprocessJob) -> pa.Table:
    """Divide each row's count binomially among the splits, with one row per split (`_part`)."""
    from scipy.stats import binom

    numbers = table["_row"].to_numpy()
    remaining = table["_weight"].to_numpy().astype(float)
    validation, test = job.shares
    copies = np.zeros((len(table), len(SPLITS)))
    for split, share in ((2, test), (1, validation / (1 - test))):
        uniform = _uniform(len(SPLITS) * numbers + split, SPLITTING, job)
        copies[:, split] = binom.ppf(uniform, remaining, share).clip(0)
        remaining -= copies[:, split]
    copies[:, 0] = remaining
    present = copies > 0
    present[:, 0] |= copies.sum(axis=1) == 0  # a row of weight 0 goes to training
    rows, parts = np.nonzero(present)
    table = table.take(rows).drop_columns("_weight").append_column("_part", [parts])
    return table.append_column("_weight", [copies[rows, parts].astype(np.float32)])


def by_split(
    shard: Shard, job: PreprocessJob, cutoffs: Cutoffs | None
) -> Iterator[tuple[str, pa.Table]]:
    """Yield each split's rows without dictionary encoding, so that they can be sorted."""
    table = pa.concat_tables(map(plain_table, load(shard)))
    splits = assign(table, shard, job, cutoffs)
    for number, split in enumerate(SPLITS):
        if (in_split := splits == number).any():
            yield split, table.filter(in_split)


def sampled(table: pa.Table, shard: Shard, job: PreprocessJob) -> np.ndarray:
    """Return a mask of the rows in a random sample of about `SAMPLE_ROWS` over all shards."""
    return _uniform(table["_row"].to_numpy(), SAMPLING, job) < SAMPLE_ROWS / shard.total


def sample_times(shard: Shard, job: PreprocessJob) -> list[tuple[np.ndarray, np.ndarray]]:
    """Sample (times, groups). Implicit feedback keeps all rows, since its cutoffs are per user."""
    samples = []
    for table in load(shard) if shard.source == "train" else ():
        times = table["_time"].to_numpy()
        if job.targets.positives_only:
            samples.append((times, table["_group"].to_numpy()))
        else:
            samples.append((times[sampled(table, shard, job)], times[:0]))
    return samples


def assign(
    table: pa.Table, shard: Shard, job: PreprocessJob, cutoffs: Cutoffs | None
) -> np.ndarray:
    """Return each row's index in `SPLITS`, or -1 if negative downsampling drops it."""
    if shard.source != "train":
        return np.full(len(table), SPLITS.index(shard.source))
    if shard.copies_job:
        return table["_part"].to_numpy()
    if cutoffs:
        groups = table["_group"].to_numpy() if job.targets.positives_only else None
        splits = cutoffs.splits(table["_time"].to_numpy(), groups)
    else:
        key = {"group": "_group", "column": "_split"}.get(job.data.split_by, "_row")
        validation, test = job.shares
        uniform = _uniform(table[key].to_numpy(), SPLITTING, job)
        splits = np.searchsorted([1 - validation - test, 1 - test], uniform)
    if job.data.keep_negatives < 1:
        dropped = is_sampled_out(table["_row"].to_numpy(), table["_label"].to_numpy(), job.data)
        splits[(splits == 0) & dropped] = -1
    return splits


def is_sampled_out(numbers: np.ndarray, labels: np.ndarray, data: DataConfig) -> np.ndarray:
    """Return whether negative downsampling drops each of the rows with these numbers."""
    uniform = splitmix64(numbers, DOWNSAMPLING, data.split.seed) / 2.0**63
    return (labels <= 0) & (uniform >= data.keep_negatives)
