"""Parses each chunk once, into spill files of fingerprints and numbers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from pipeline.features.fingerprints import MISSING, as_tensor, fingerprint
from pipeline.preprocess import rejects, side_tables, spill
from pipeline.preprocess.encoding import prepare_fields
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.join_keys import Unmatched
from pipeline.preprocess.row_hashes import hash_rows
from pipeline.reading import Block, Chunk, block_readers
from pipeline.reading.dictionaries import dictionary_array, distinct_of, plain
from pipeline.reading.times import day_numbers
from pipeline.runtime.threads import THREADS, prefetch_map

MAX_NAMED_VALUES = 50  # the report lists a field's values only if they are few enough to read
# A file whose first block has this many bad rows and no good one is misconfigured, so fail early.
FAIL_FAST_ROWS = 1000
MAX_FIRST_LINE = 50  # a block that starts by this line is the file's first, allowing for a header
MAX_LABEL_WEIGHT_PAIRS = 1000  # keeps the Beam element small

# Field -> fingerprint -> text; None where the field has too many values.
Names = dict[str, dict[int, str] | None]


@dataclass(frozen=True)
class ParsedBlock:
    """The spilled rows of one block of input."""

    file: int
    line: int
    path: str
    rows: int
    row_counts: rejects.RowCounts
    has_groups: bool  # whether any row has a group
    last_line: int
    label_weights: np.ndarray | None  # see `_label_weight_pairs`
    unmatched: dict[str, Unmatched]  # for each side table
    days: list[int]  # with `data.time`, those of its rows
    duplicates: int = 0  # rows that were removed as copies

    def with_rows(self, table: pa.Table) -> "ParsedBlock":
        """Return this block with other rows, which go to a new spill file."""
        spill.write(path := f"{self.path}+", table)
        return replace(self, path=path, rows=len(table))


def parse_chunk(
    numbered: tuple[int, Chunk], job: PreprocessJob, tables: object = None
) -> tuple[Names, list[ParsedBlock]]:
    """Parse and spill a chunk. `tables` only makes Beam prepare the side tables first."""
    file, chunk = numbered
    readers = block_readers(chunk, job.data, job.columns_to_read)
    # With fewer files than cores, each file is parsed by several threads.
    threads = max(THREADS // sum(each.split == "train" for each in job.inputs), 1)
    results = prefetch_map(lambda read: _spill(read(), file, job), readers, threads)
    spilled = list(filter(None, results))
    return merge_names([names for _, names in spilled]), [part for part, _ in spilled]


def _spill(block: Block, file: int, job: PreprocessJob) -> tuple[ParsedBlock, Names] | None:
    block = block.after(job.inputs[file].learned_lines)
    if not len(block):
        return None
    line = min([*block.lines[:1].tolist(), *block.rejects])
    name = f"{file:05}-{line:012}"
    listing = f"{job.staging}/rejected/{name}.jsonl"
    row_counts = rejects.count_rows(block, job.inputs[file].path, job.data, listing)
    table = block.only(block.good).table
    if not len(table) and row_counts.rejected >= FAIL_FAST_ROWS and line <= MAX_FIRST_LINE:
        raise UserError(f"none of the first rows can be read: {row_counts.examples[0]}")
    if job.targets.positives_only and job.data.label:
        table = table.filter(pc.greater(plain(table["_label"]), 0))
    if withheld := list(job.inputs[file].withheld_days):
        table = table.filter(~np.isin(_days(table, job), withheld))
    prepared, names = _prepare(table, job)
    path = f"{job.scratch}/{name}.arrow"
    joined = _with_identity(prepared, table, file, job)
    unmatched = {}
    for side in job.data.tables:
        side_table, key = side_tables.read(job.staging, side), f"_key/{side}"
        unmatched[side] = Unmatched.of(table[key], prepared[key], side_table)
        joined = side_tables.join(joined, side, side_table)
    spill.write(path, joined)
    has_groups = not job.data.group or bool((prepared["_group"].to_numpy() != MISSING).any())
    parsed = ParsedBlock(
        file=file,
        line=line,
        path=path,
        rows=len(table),
        row_counts=row_counts,
        has_groups=has_groups,
        last_line=max([*block.lines[-1:].tolist(), *block.rejects]),
        label_weights=_label_weight_pairs(prepared),
        unmatched=unmatched,
        days=np.unique(_days(table, job)).tolist() if "_time" in table.column_names else [],
    )
    return parsed, names


def _days(table: pa.Table, job: PreprocessJob) -> np.ndarray:
    times, indices = distinct_of(table["_time"])
    return day_numbers(times.to_numpy(), job.data.time_format)[indices]


def _with_identity(prepared: pa.Table, raw: pa.Table, file: int, job: PreprocessJob) -> pa.Table:
    """Add each row's `_file`, and the hashes `_features` and `_event`, which identify it."""
    table = prepared.append_column("_file", [np.full(len(raw), file, np.int32)])
    features = set(prepared.column_names) - {"_label", "_weight", "_time"}
    table = table.append_column("_features", [hash_rows(prepared.select(sorted(features)))])
    if job.event_key:
        keys = {}
        for name in job.event_key:
            given = f"_event/{name}" in raw.column_names
            texts = (
                plain(raw[f"_event/{name}"].combine_chunks()) if given else pa.repeat("", len(raw))
            )
            keys[name] = fingerprint(as_tensor(texts)).numpy()
        has_key = np.any([each != MISSING for each in keys.values()], axis=0)
        table = table.append_column(
            "_event", [np.where(has_key, hash_rows(pa.table(keys)), MISSING)]
        )
    return table


def _label_weight_pairs(table: pa.Table) -> np.ndarray | None:
    """Return distinct (label, weight) pairs as complex numbers, if all weights are integers."""
    if "_weight" not in table.column_names or (table["_weight"].to_numpy() % 1).any():
        return None
    pairs = table["_label"].to_numpy() + 1j * table["_weight"].to_numpy()
    return np.unique(pairs)[:MAX_LABEL_WEIGHT_PAIRS]


def _prepare(table: pa.Table, job: PreprocessJob) -> tuple[pa.Table, Names]:
    """Prepare a block for spilling. Fields, join keys and names stay dictionary-encoded."""
    fields = job.fields_of(None)
    arrays: dict[str, pa.Array] = {"_label": np.ones(len(table), np.float32)}  # if there is none
    arrays |= prepare_fields(table, fields)
    names: Names = {name: None for name, kind in fields.items() if kind.reads == "text"}
    for name in names:
        if len(cells := distinct_of(table[name])[0]) <= MAX_NAMED_VALUES:
            names[name] = dict(
                zip(arrays[name].dictionary.to_pylist(), cells.to_pylist(), strict=True)
            )
    for column in (column for column in job.columns if column.name not in fields):
        values, indices = distinct_of(table[column.name])
        if column.kind == "text":
            values = pa.array(fingerprint(as_tensor(values)).numpy())
        elif column.kind != "time":
            values = values.cast("float32")
        is_key = column.name.startswith("_key/")
        arrays[column.name] = dictionary_array(values, indices) if is_key else values.take(indices)
    if job.data.item:
        arrays["_item/text"] = dictionary_array(*distinct_of(table["_item"]))
    if job.has_users:
        arrays["_group/text"] = dictionary_array(*distinct_of(table["_group"]))
    return pa.table(arrays), names


def merge_names(many: Iterable[Names]) -> Names:
    merged: Names = {}
    for names in many:
        for field, values in names.items():
            known = merged.get(field, {})
            both = None if known is None or values is None else values | known
            merged[field] = both if both is not None and len(both) <= MAX_NAMED_VALUES else None
    return merged
