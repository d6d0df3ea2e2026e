"""Parsing a chunk once, into a spill file of fingerprints and numbers."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from pipeline.features.fingerprints import MISSING, as_tensor, fingerprint
from pipeline.preprocess import rejects, spill
from pipeline.preprocess.job import Job
from pipeline.preprocess.marks import BlockMarks, mark_block
from pipeline.reading import Block, Chunk, block_readers
from pipeline.reading.coded import coded, distinct_of, plain
from pipeline.runtime.threads import THREADS, ahead

FEW_VALUES = 50  # a field with no more than this many keeps their text, for the report
HOPELESS_ROWS = 1000

# Field -> fingerprint -> text; None where the field has too many values.
Names = dict[str, dict[int, str] | None]


@dataclass(frozen=True)
class Part:
    """The spilled rows of one block of input."""

    file: int
    line: int
    path: str
    rows: int
    account: rejects.Account
    grouped: bool  # whether any row names its group
    last_line: int
    marks: BlockMarks
    weighings: np.ndarray | None  # some distinct (label, weight); None unless all weights are whole


def parse_chunk(numbered: tuple[int, Chunk], job: Job) -> Iterator[tuple[Part, Names]]:
    file, chunk = numbered
    readers = block_readers(chunk, job.data, job.columns_to_read)
    # With fewer files than cores, each file has to keep several busy.
    threads = max(THREADS // sum(each.split == "train" for each in job.inputs), 1)
    return filter(None, ahead(lambda read: _spill(read(), file, job), readers, threads))


def _spill(block: Block, file: int, job: Job) -> tuple[Part, Names] | None:
    block = block.after(job.inputs[file].learned_lines)
    if not len(block):
        return None
    line = min([*block.lines[:1].tolist(), *block.rejects])
    name = f"{file:05}-{line:012}"
    listing = f"{job.staging}/rejected/{name}.jsonl"
    account = rejects.account_for(block, job.inputs[file].path, job.data, listing)
    table = block.only(block.good).table
    if not len(table) and account.rejected >= HOPELESS_ROWS and line <= FEW_VALUES:
        raise UserError(f"none of the first rows can be read: {account.examples[0]}")
    if job.data.implicit and job.data.label:
        table = table.filter(pc.greater(plain(table["_label"]), 0))
    prepared, names = _prepare(table, job)
    path = f"{job.scratch}/{name}.arrow"
    spill.write(path, prepared)
    grouped = not job.data.group or bool((prepared["_group"].to_numpy() != MISSING).any())
    counts = len(table), account, grouped
    last_line = max([*block.lines[-1:].tolist(), *block.rejects])
    return Part(
        file, line, path, *counts, last_line, mark_block(prepared), _weighings(prepared)
    ), names


def _weighings(table: pa.Table) -> np.ndarray | None:
    if "_weight" not in table.column_names or (table["_weight"].to_numpy() % 1).any():
        return None
    pairs = table["_label"].to_numpy() + 1j * table["_weight"].to_numpy()
    return np.unique(pairs)[:1000]


def _prepare(table: pa.Table, job: Job) -> tuple[pa.Table, Names]:
    """Run the encoder's first half on each column's distinct values. Fields stay coded."""
    arrays = {"_label": np.ones(len(table), np.float32)}
    names: Names = {}
    distinct = {column.name: distinct_of(table[column.name]) for column in job.columns}
    prepared = _prepare_distinct({name: cells for name, (cells, _) in distinct.items()}, job)
    for column in job.columns:
        (cells, indices), values = distinct[column.name], prepared[column.name]
        if column.kind == "text":
            names[column.name] = None
            if len(values) <= FEW_VALUES:
                names[column.name] = dict(zip(values.to_pylist(), cells.to_pylist(), strict=True))
        narrow = indices.astype(np.min_scalar_type(len(values)))
        is_field = column.name in job.fields
        arrays[column.name] = coded(values, narrow) if is_field else values.take(indices)
    if job.data.item:
        arrays["_item/text"] = plain(table["_item"])
    return pa.table(arrays), names


def _prepare_distinct(cells: dict[str, pa.Array], job: Job) -> dict[str, pa.Array]:
    """A family's cells go in one call, since each call holds up the other threads."""
    families: dict[Hashable, list[str]] = {}
    for name, kind in job.fields.items():
        families.setdefault(kind.family or name, []).append(name)
    prepared = {}
    for family in families.values():
        joined = pa.concat_arrays([cells[name] for name in family])
        rest = job.fields[family[0]].prepare_distinct(joined)
        for name in family:
            prepared[name], rest = rest[: len(cells[name])], rest[len(cells[name]) :]
    for column in (column for column in job.columns if column.name not in job.fields):
        values = cells[column.name]
        if column.kind == "text":
            values = pa.array(fingerprint(as_tensor(values)).numpy())
        prepared[column.name] = (
            values if column.kind in ("text", "time") else values.cast("float32")
        )
    return prepared


def merge_names(many: list[Names]) -> Names:
    merged: Names = {}
    for names in many:
        for field, values in names.items():
            known = merged.get(field, {})
            both = None if known is None or values is None else values | known
            merged[field] = both if both is not None and len(both) <= FEW_VALUES else None
    return merged
