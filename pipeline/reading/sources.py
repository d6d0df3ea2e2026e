"""Split files into chunks that workers can read independently, and read those chunks."""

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
from pipeline.reading.block import FILE_WEIGHT, Block, Column, locate, matching_indices
from pipeline.reading.dialects import Dialect, find_dialect
from pipeline.reading.dictionaries import dictionary_array, plain
from pipeline.reading.formats import check_is_text, format_of, reading, start_of
from pipeline.reading.side_files import SideFiles
from pipeline.runtime import files, listing

SPARSE_FORMATS = ("libsvm", "libffm")
PROBE_ROWS = 1000  # enough to detect a column's format without reading the whole file


@dataclass(frozen=True)
class Chunk:
    """A byte range of a text file, a whole one, or a Parquet row group."""

    path: str
    format: str
    dialect: Dialect | None = None
    start: int = 0  # a byte offset, or the index of a row group
    length: int | None = None
    line: int = 1
    labelled: bool = True  # for libsvm: whether each line starts with a label
    row_depth: int | None = None  # for JSON that is not JSON Lines; see `json_arrays`
    constants: dict[str, str] = field(default_factory=dict)  # e.g. Hive partition values
    side_columns: dict[str, str] = field(default_factory=dict)  # source -> side file column

    @property
    def syntax(self) -> framing.CsvSyntax:
        return self.dialect.syntax if self.dialect else framing.PLAIN_LINES


def whole_file(path: str, data: DataConfig, columns: Sequence[Column]) -> Chunk | None:
    """Check that a file has the columns, and return it as one chunk, or None if it is empty."""
    chunk = Chunk(path, format_of(path, data.format))
    sources = [column.source for column in columns]
    defaults = listing.partition_values(path) | {FILE_WEIGHT: "1"}
    sides = {} if chunk.format == "parquet" else listing.side_files(path)
    aliases = {"weight": FILE_WEIGHT} if chunk.format in SPARSE_FORMATS else {}
    side_columns = {s: aliases.get(s, s) for s in sources if aliases.get(s, s) in sides}
    names, values = list(defaults), list(defaults.values())
    constants = {s: values[index] for s in sources for index in matching_indices(s, names)}
    columns = [
        replace(c, optional=True) if c.source in side_columns | constants else c for c in columns
    ]
    with reading(path):
        if not (inspected := _inspect(chunk, data, columns)):
            return None
    chunk, in_file = inspected
    # A column in the file itself takes precedence over side files and partition values.
    side_columns = {source: name for source, name in side_columns.items() if source not in in_file}
    constants = {source: value for source, value in constants.items() if source not in in_file}
    if chunk.format in SPARSE_FORMATS:
        constants.pop(FILE_WEIGHT, None)
    return replace(chunk, side_columns=side_columns, constants=constants)


def _inspect(
    chunk: Chunk, data: DataConfig, columns: Sequence[Column]
) -> tuple[Chunk, Sequence[str]] | None:
    """Inspect the start of a file. Return the updated chunk and the sources that the file has."""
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
    """Return whether the files carry weights, in side files or as `label:weight`."""
    if any(FILE_WEIGHT in listing.side_files(path) for path in paths):
        return True
    sparse = (path for path in paths if format_of(paths[0], data.format) in SPARSE_FORMATS)
    lines = (words for path in sparse for words in sparse_text.first_words(start_of(path)))
    return any(re.fullmatch(sparse_text.WEIGHTED_LABEL, words[0]) for words in lines)


def first_cells(paths: Sequence[str], data: DataConfig, column: Column) -> pa.Array:
    """Return a column's first few cells, without type conversion."""
    for chunk in (chunk for path in paths for chunk in split_file(path, data, [column])):
        if column.source in chunk.constants:
            return pa.array([chunk.constants[column.source]])
        with reading(chunk.path):
            if chunk.format == "parquet":
                blocks = parquet.blocks(chunk.path, chunk.start, chunk.line, [column])
            else:
                blocks = (_parse(p, chunk, [column]) for p in pieces_of(chunk, limits.RECORD_BYTES))
            for block in blocks:
                return plain(block.table[column.source][:PROBE_ROWS].combine_chunks())
    return pa.array([], pa.string())


def absent_keys(chunk: Chunk, columns: Sequence[Column]) -> tuple[list[str], int]:
    """Return the sources that no row of a JSON file has, and the number of rows checked."""
    absent = [c.source for c in columns if not (c.optional or c.source in chunk.constants)]
    rows = 0
    for piece in pieces_of(chunk, limits.RECORD_BYTES) if chunk.format == "jsonl" else ():
        objects = json_lines.Objects(piece)
        found, rows = objects.find(absent), rows + len(objects.lines)
        if not (absent := [source for source in absent if source not in found]):
            break
    return absent if rows else [], rows


def split_file(path: str, data: DataConfig, columns: Sequence[Column]) -> Iterator[Chunk]:
    """Yield one chunk per Parquet row group, or a single chunk for a text file."""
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
    """Yield one function per block of the chunk. Each parses its block, on any thread."""
    external = chunk.constants | chunk.side_columns
    file_columns = [replace(c, optional=True) if c.source in external else c for c in columns]

    def read(raw: Block | framing.Piece, side_arrays: dict[str, pa.Array]) -> Block:
        with reading(chunk.path):
            block = raw if isinstance(raw, Block) else _parse(raw, chunk, file_columns)
            zero_indices = np.zeros(len(block.lines), np.int8)
            arrays = dict(zip(block.table.column_names, block.table.columns, strict=True))
            arrays |= {
                name: dictionary_array(pa.array([v]), zero_indices)
                for name, v in chunk.constants.items()
            }
            return cells.typed(replace(block, table=pa.table(arrays | side_arrays)), columns, data)

    with reading(chunk.path):
        if chunk.format == "parquet":
            for block in parquet.blocks(chunk.path, chunk.start, chunk.line, file_columns):
                yield partial(read, block, {})
        elif (
            chunk.side_columns
        ):  # a row's number is known only once the blocks before it are parsed
            sides = SideFiles(chunk.path)
            for block in (_parse(piece, chunk, file_columns) for piece in pieces_of(chunk)):
                given = sides.columns_for(block)
                yield partial(
                    read, block, {s: given[name] for s, name in chunk.side_columns.items()}
                )
            sides.check(at_end=True)
        else:
            yield from (partial(read, piece, {}) for piece in pieces_of(chunk))


def read_files(
    paths: Sequence[str], data: DataConfig, columns: Sequence[Column]
) -> Iterator[Block]:
    """Yield the blocks of the files, with each of `columns` converted to its type."""
    for path in paths:
        for chunk in split_file(path, data, columns):
            yield from (read() for read in block_readers(chunk, data, columns))


def pieces_of(chunk: Chunk, size: int | None = None) -> Iterator[framing.Piece]:
    """Read a text chunk in pieces of complete records."""
    syntax = chunk.syntax
    if chunk.length is None:
        with files.open_stream(chunk.path) as stream:
            stream.read(bom_length(chunk.path))
            if chunk.row_depth is not None:
                stream = json_arrays.JsonLinesStream(stream, chunk.path, chunk.row_depth)
            yield from framing.pieces(stream, chunk.path, chunk.line, syntax, size)
    else:
        with files.open_file(chunk.path) as file:
            stream = file.get_stream(chunk.start, chunk.length)
            yield from framing.pieces(stream, chunk.path, chunk.line, syntax, chunk.length + 1)


def _parse(piece: framing.Piece, chunk: Chunk, columns: Sequence[Column]) -> Block:
    if chunk.dialect:
        return delimited.parse(piece, chunk.path, chunk.dialect, columns)
    if chunk.format != "jsonl":
        return sparse_text.parse(piece, chunk.path, chunk.format, chunk.labelled, columns)
    block = json_lines.parse(piece, columns)
    # A malformed element may have swallowed its neighbors, so it cannot just be skipped.
    if chunk.row_depth is not None and len(block) > len(block.lines):
        first = np.setdiff1d(list(block.rejects), block.lines)[0]
        raise UserError(f"{chunk.path}, element {first}: {block.rejects[first]}")
    return block


def bom_length(path: str) -> int:
    """Return the length of the file's UTF-8 byte-order mark, or 0 if it has none."""
    with files.open_stream(path) as stream:
        return 3 if stream.read(3) == codecs.BOM_UTF8 else 0
