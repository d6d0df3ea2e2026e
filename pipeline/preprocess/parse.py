"""Parsing a chunk once, into a spill file of fingerprints and numbers."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from pipeline import files
from pipeline.config import FieldConfig
from pipeline.errors import UserError
from pipeline.features import encoder
from pipeline.preprocess import spill
from pipeline.preprocess.job import Job
from pipeline.reading import Block, Chunk, read_chunk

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
    rejected: int
    not_positive: int  # left out of implicit data
    examples: list[str]


def parse_chunk(numbered: tuple[int, Chunk], job: Job) -> Iterator[tuple[Part, Names]]:
    file, chunk = numbered
    for block in read_chunk(chunk, job.data, job.columns):
        if not (len(block.lines) or block.rejects):
            continue
        line = min([*block.lines[:1].tolist(), *block.rejects])
        name = f"{file:05}-{line:012}"
        examples = _write_rejects(block, chunk.path, f"{job.staging}/rejected/{name}.jsonl")
        table = block.table.filter(block.good) if block.rejects else block.table
        if not len(table) and len(block.rejects) >= HOPELESS_ROWS and line <= FEW_VALUES:
            raise UserError(f"none of the first rows can be read: {examples[0]}")
        readable = len(table)
        if job.data.implicit and job.data.label:
            table = table.filter(pc.greater(table["_label"], 0))
        prepared, names = _prepare(table, job)
        path = f"{job.scratch}/{name}.arrow"
        spill.write(path, prepared)
        yield (
            Part(file, line, path, len(table), len(block.rejects), readable - len(table), examples),
            names,
        )


def _write_rejects(block: Block, source: str, path: str) -> list[str]:
    rejects = sorted(block.rejects.items())
    if rejects:
        entries = ({"file": source, "line": line, "reason": reason} for line, reason in rejects)
        files.write_bytes(path, "".join(json.dumps(entry) + "\n" for entry in entries).encode())
    return [f"{source}, line {line}: {reason}" for line, reason in rejects[:3]]


def _prepare(table: pa.Table, job: Job) -> tuple[pa.Table, Names]:
    """Run the encoder's first half on each column's distinct values."""
    arrays = {"_label": np.ones(len(table), np.float32)}
    names: Names = {}
    for column in job.columns:
        cells = table[column.name].combine_chunks()
        if column.kind in ("text", "list"):
            coded = pc.dictionary_encode(cells)
            distinct = encoder.text_tensor(coded.dictionary)
        if column.kind == "text":
            hashes = _fingerprint(distinct).numpy()
            arrays[column.name] = hashes[np.asarray(coded.indices)]
            few = len(hashes) <= FEW_VALUES
            names[column.name] = (
                dict(zip(hashes.tolist(), coded.dictionary.to_pylist(), strict=True))
                if few
                else None
            )
        elif column.kind == "list":
            lists = _as_lists(distinct, job.fields[column.name])
            for suffix, part in zip(("", "/weights"), lists, strict=True):
                arrays[column.name + suffix] = part.take(coded.indices)
        else:
            arrays[column.name] = cells if column.kind == "time" else cells.cast(pa.float32())
    if job.data.item:
        arrays["_item/text"] = table["_item"]
    return pa.table(arrays), names


_fingerprint = tf.function(
    encoder.fingerprint, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False
)


def _as_lists(text: tf.Tensor, settings: FieldConfig) -> list[pa.Array]:
    lengths, *parts = (part.numpy() for part in encoder.tokenize(text, settings))
    offsets = np.append(0, lengths.cumsum())
    return [pa.LargeListArray.from_arrays(offsets, part) for part in parts]


def merge_names(many: list[Names]) -> Names:
    merged: Names = {}
    for names in many:
        for field, values in names.items():
            known = merged.get(field, {})
            both = None if known is None or values is None else values | known
            merged[field] = both if both is not None and len(both) <= FEW_VALUES else None
    return merged
