"""Splitting files into chunks that workers can read independently, and reading them."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.config import DataConfig, limits
from pipeline.errors import UserError
from pipeline.reading import (
    cells,
    delimited,
    framing,
    json_arrays,
    json_lines,
    parquet,
    sparse_text,
)
from pipeline.reading.block import OWN_WEIGHT, Block, Column, locate, same_name
from pipeline.reading.dialects import Dialect, find_dialect
from pipeline.reading.dictionaries import coded, plain
from pipeline.reading.formats import check_is_text, format_of, reading, start_of
from pipeline.reading.side_files import SideFiles
from pipeline.runtime import files, listing

SPARSE = ("libsvm", "libffm")


@dataclass(frozen=True)
class Chunk:
    """A byte range of a text file, a whole one, or a Parquet row group."""

    path: str
    format: str
    dialect: Dialect | None = None
    start: int = 0
    length: int | None = None
    line: int = 1
    labelled: bool = True  # of libsvm: a line's first word is its label
    row_depth: int | None = None  # of JSON that is not one object a line
    constants: dict[str, str] = field(default_factory=dict)  # columns that its folders give
    beside: dict[str, str] = field(default_factory=dict)  # sources, and their side files' columns

    @property
    def marks(self) -> framing.LineEnds:
        return self.dialect.marks if self.dialect else framing.LINES


def whole_file(path: str, data: DataConfig, columns: Sequence[Column]) -> Chunk | None:
    """The file as one chunk, after checking that it has the columns. None if it is empty."""
    chunk, sources = Chunk(path, format_of(path, data.format)), [c.source for c in columns]
    folders = listing.partition_values(path) | {OWN_WEIGHT: "1"}
    sides = {} if chunk.format == "parquet" else listing.side_files(path)
    aliases = {"weight": OWN_WEIGHT} if chunk.format in SPARSE else {}
    beside = {s: aliases.get(s, s) for s in sources if aliases.get(s, s) in sides}
    constants = {s: [*folders.values()][at] for s in sources for at in same_name(s, [*folders])}
    columns = [replace(c, optional=True) if c.source in beside | constants else c for c in columns]
    with reading(path):
        if not (opened := _opened(chunk, data, columns)):
            return None
    chunk, inside = opened
    beside, constants = ({s: d[s] for s in d if s not in inside} for d in (beside, constants))
    if chunk.format in SPARSE:
        constants.pop(OWN_WEIGHT, None)
    return replace(chunk, beside=beside, constants=constants)


def _opened(
    chunk: Chunk, data: DataConfig, columns: Sequence[Column]
) -> tuple[Chunk, Sequence[str]] | None:
    """The chunk with what its start shows, and the sources that the file itself has."""
    path = chunk.path
    if not files.info(path).size and files.exists(path):  # as Hive leaves for an empty partition
        return None
    if chunk.format == "parquet":
        leaves = parquet.leaves_of(path, [column.source for column in columns])
        return chunk, list(locate(columns, [leaf.name for leaf in leaves], path))
    if not (start := start_of(path)).strip():
        return None
    check_is_text(start, path)
    if chunk.format == "csv":
        dialect = find_dialect(start, path, data, columns)
        return replace(chunk, dialect=dialect), list(locate(columns, dialect.names, path))
    if chunk.format == "jsonl":
        chunk = replace(chunk, row_depth=json_arrays.row_depth(start))
        return chunk, json_lines.check_keys(
            next(pieces_of(chunk, limits.RECORD_BYTES)), path, columns
        )
    weighted = data.weight == "weight"
    labelled = chunk.format == "libffm" or sparse_text.has_labels(start, path, columns, weighted)
    return replace(chunk, labelled=labelled), []


def has_weights(paths: Sequence[str], data: DataConfig) -> bool:
    """Whether labelled files bring weights of their own, in side files or as `label:weight`."""
    if any(OWN_WEIGHT in listing.side_files(path) for path in paths):
        return True
    sparse = (path for path in paths if format_of(paths[0], data.format) in SPARSE)
    lines = (words for path in sparse for words in sparse_text.first_words(start_of(path)))
    return any(re.fullmatch(sparse_text.WEIGHTED_LABEL, words[0]) for words in lines)


def first_cells(paths: Sequence[str], data: DataConfig, column: Column) -> pa.Array:
    """Of the first thousand rows, as they are stored."""
    for chunk in (chunk for path in paths for chunk in split_file(path, data, [column])):
        if column.source in chunk.constants:
            return pa.array([chunk.constants[column.source]])
        with reading(chunk.path):
            if chunk.format == "parquet":
                blocks = parquet.blocks(chunk.path, chunk.start, chunk.line, [column])
            else:
                blocks = (_parse(p, chunk, [column]) for p in pieces_of(chunk, limits.RECORD_BYTES))
            for block in blocks:
                return plain(block.table[column.source][:1000].combine_chunks())
    return pa.array([], pa.string())


def absent_keys(chunk: Chunk, columns: Sequence[Column]) -> tuple[list[str], int]:
    """The sources that no row of a JSON file has, and how many rows were looked at."""
    absent = [c.source for c in columns if not (c.optional or c.source in chunk.constants)]
    rows = 0
    for piece in pieces_of(chunk, limits.RECORD_BYTES) if chunk.format == "jsonl" else ():
        objects = json_lines.Objects(piece)
        found, rows = objects.find(absent), rows + len(objects.lines)
        if not (absent := [source for source in absent if source not in found]):
            break
    return absent if rows else [], rows


def split_file(path: str, data: DataConfig, columns: Sequence[Column]) -> Iterator[Chunk]:
    """Chunks in the file's order. Text stays whole."""
    if (whole := whole_file(path, data, columns)) is None:
        return
    with reading(path):
        if whole.format == "parquet":
            metadata, line = pq.read_metadata(files.open_file(path)), 1
            for group in range(metadata.num_row_groups):
                yield replace(whole, start=group, line=line)
                line += metadata.row_group(group).num_rows
        else:
            yield whole


def block_readers(
    chunk: Chunk, data: DataConfig, columns: Sequence[Column]
) -> Iterator[Callable[[], Block]]:
    """For each block of bounded size, a function that parses it and that any thread can call."""
    outside = chunk.constants | chunk.beside
    inside = [replace(c, optional=True) if c.source in outside else c for c in columns]

    def read(raw: Block | framing.Piece, more: dict[str, pa.Array]) -> Block:
        with reading(chunk.path):
            block = raw if isinstance(raw, Block) else _parse(raw, chunk, inside)
            first = np.zeros(len(block.lines), np.int8)
            arrays = dict(zip(block.table.column_names, block.table.columns, strict=True))
            arrays |= {name: coded(pa.array([v]), first) for name, v in chunk.constants.items()}
            return cells.typed(replace(block, table=pa.table(arrays | more)), columns, data)

    with reading(chunk.path):
        if chunk.format == "parquet":
            for block in parquet.blocks(chunk.path, chunk.start, chunk.line, inside):
                yield partial(read, block, {})
        elif chunk.beside:  # a row's number is known only once the blocks before it are parsed
            sides = SideFiles(chunk.path)
            for block in (_parse(piece, chunk, inside) for piece in pieces_of(chunk)):
                given = sides.columns_for(block)
                yield partial(read, block, {s: given[name] for s, name in chunk.beside.items()})
            sides.check(whole=True)
        else:
            yield from (partial(read, piece, {}) for piece in pieces_of(chunk))


def read_files(
    paths: Sequence[str], data: DataConfig, columns: Sequence[Column]
) -> Iterator[Block]:
    """Blocks with a typed array for each of `columns`."""
    for path in paths:
        for chunk in split_file(path, data, columns):
            yield from (read() for read in block_readers(chunk, data, columns))


def pieces_of(chunk: Chunk, size: int | None = None) -> Iterator[framing.Piece]:
    marks = chunk.marks
    if chunk.length is None:
        with files.open_stream(chunk.path) as stream:
            stream.read(mark_length(chunk.path))
            if chunk.row_depth is not None:
                stream = json_arrays.AsLines(stream, chunk.path, chunk.row_depth)
            yield from framing.pieces(stream, chunk.path, chunk.line, marks, size)
    else:
        with files.open_file(chunk.path) as file:
            stream = file.get_stream(chunk.start, chunk.length)
            yield from framing.pieces(stream, chunk.path, chunk.line, marks, chunk.length + 1)


def _parse(piece: framing.Piece, chunk: Chunk, columns: Sequence[Column]) -> Block:
    if chunk.dialect:
        return delimited.parse(piece, chunk.path, chunk.dialect, columns)
    if chunk.format != "jsonl":
        return sparse_text.parse(piece, chunk.path, chunk.format, chunk.labelled, columns)
    block = json_lines.parse(piece, columns)
    if chunk.row_depth is not None and len(block) > len(block.lines):  # it may have taken in others
        first = np.setdiff1d(list(block.rejects), block.lines)[0]
        raise UserError(f"{chunk.path}, element {first}: {block.rejects[first]}")
    return block


def mark_length(path: str) -> int:
    with files.open_stream(path) as stream:
        return 3 if stream.read(3) == codecs.BOM_UTF8 else 0
