"""Parsing a chunk once, into a spill file of fingerprints and numbers."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from pipeline.features.fingerprints import MISSING, as_tensor, fingerprint
from pipeline.preprocess import rejects, side_tables, spill
from pipeline.preprocess.encoding import prepare_fields
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.row_hashes import BlockHashes, hash_block
from pipeline.reading import Block, Chunk, block_readers
from pipeline.reading.dictionaries import coded, distinct_of, plain
from pipeline.runtime.threads import THREADS, prefetch_map

FEW_VALUES = 50  # a field with no more than this many keeps their text, for the report
HOPELESS_ROWS = 1000

# Field -> fingerprint -> text; None where the field has too many values.
Names = dict[str, dict[int, str] | None]


@dataclass(frozen=True)
class ParsedBlock:
    """The spilled rows of one block of input."""

    file: int
    line: int
    path: str
    rows: int
    account: rejects.RowCounts
    grouped: bool  # whether any row names its group
    last_line: int
    marks: BlockHashes
    weighings: np.ndarray | None  # some distinct (label, weight); None unless all weights are whole
    unmatched: dict[str, int]  # rows whose key each side table lacks


def parse_chunk(
    numbered: tuple[int, Chunk], job: PreprocessJob, tables: object = None
) -> tuple[Names, list[ParsedBlock]]:
    """`tables` is there only to make the runner prepare those first."""
    file, chunk = numbered
    readers = block_readers(chunk, job.data, job.columns_to_read)
    # With fewer files than cores, each file has to keep several busy.
    threads = max(THREADS // sum(each.split == "train" for each in job.inputs), 1)
    spilled = list(
        filter(None, prefetch_map(lambda read: _spill(read(), file, job), readers, threads))
    )
    return merge_names([names for _, names in spilled]), [part for part, _ in spilled]


def _spill(block: Block, file: int, job: PreprocessJob) -> tuple[ParsedBlock, Names] | None:
    block = block.after(job.inputs[file].learned_lines)
    if not len(block):
        return None
    line = min([*block.lines[:1].tolist(), *block.rejects])
    name = f"{file:05}-{line:012}"
    listing = f"{job.staging}/rejected/{name}.jsonl"
    account = rejects.count_rows(block, job.inputs[file].path, job.data, listing)
    table = block.only(block.good).table
    if not len(table) and account.rejected >= HOPELESS_ROWS and line <= FEW_VALUES:
        raise UserError(f"none of the first rows can be read: {account.examples[0]}")
    if job.targets.positives_only and job.data.label:
        table = table.filter(pc.greater(plain(table["_label"]), 0))
    prepared, names = _prepare(table, job)
    path, unmatched, joined = f"{job.scratch}/{name}.arrow", {}, prepared
    for side in job.data.tables:
        joined, unmatched[side] = side_tables.join(
            joined, side, side_tables.read(job.staging, side)
        )
    spill.write(path, joined)
    grouped = not job.data.group or bool((prepared["_group"].to_numpy() != MISSING).any())
    counts = len(table), account, grouped
    last_line = max([*block.lines[-1:].tolist(), *block.rejects])
    return ParsedBlock(
        file, line, path, *counts, last_line, hash_block(prepared), _weighings(prepared), unmatched
    ), names


def _weighings(table: pa.Table) -> np.ndarray | None:
    if "_weight" not in table.column_names or (table["_weight"].to_numpy() % 1).any():
        return None
    pairs = table["_label"].to_numpy() + 1j * table["_weight"].to_numpy()
    return np.unique(pairs)[:1000]


def _prepare(table: pa.Table, job: PreprocessJob) -> tuple[pa.Table, Names]:
    """The fields stay coded, and the other columns do not."""
    fields = job.fields_of(None)
    arrays: dict[str, pa.Array] = {"_label": np.ones(len(table), np.float32)} | prepare_fields(
        table, fields
    )
    names: Names = {name: None for name, kind in fields.items() if kind.reads == "text"}
    for name in names:
        if len(cells := distinct_of(table[name])[0]) <= FEW_VALUES:
            names[name] = dict(
                zip(arrays[name].dictionary.to_pylist(), cells.to_pylist(), strict=True)
            )
    for column in (column for column in job.columns if column.name not in fields):
        values, indices = distinct_of(table[column.name])
        if column.kind == "text":
            values = pa.array(fingerprint(as_tensor(values)).numpy())
        values = values if column.kind in ("text", "time") else values.cast("float32")
        is_key = column.name.startswith("_key/")
        arrays[column.name] = coded(values, indices) if is_key else values.take(indices)
    if job.data.item:
        arrays["_item/text"] = coded(*distinct_of(table["_item"]))
    if job.has_users:
        arrays["_group/text"] = coded(*distinct_of(table["_group"]))
    return pa.table(arrays), names


def merge_names(many: Iterable[Names]) -> Names:
    merged: Names = {}
    for names in many:
        for field, values in names.items():
            known = merged.get(field, {})
            both = None if known is None or values is None else values | known
            merged[field] = both if both is not None and len(both) <= FEW_VALUES else None
    return merged
