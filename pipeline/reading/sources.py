"""Splitting files into chunks that workers can read independently, and reading them."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.config import DataConfig, limits
from pipeline.errors import UserError
from pipeline.reading import cells, delimited, framing, json_lines, sparse_text
from pipeline.reading.block import Block, Column, locate
from pipeline.runtime import files

PARQUET_ROWS = 1 << 17
COMPRESSED = re.compile(r"\.(gz|bz2|zst|lz4)$")
EXTENSIONS = {
    **dict.fromkeys(["csv", "tsv", "tab"], "csv"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    **dict.fromkeys(["libsvm", "svm"], "libsvm"),
    **dict.fromkeys(["libffm", "ffm"], "libffm"),
}


@dataclass(frozen=True)
class Chunk:
    """A byte range of a text file, a whole one, or a Parquet row group."""

    path: str
    format: str
    dialect: delimited.Dialect | None = None
    start: int = 0
    length: int | None = None
    line: int = 1


def format_by_extension(path: str) -> str | None:
    return EXTENSIONS.get(COMPRESSED.sub("", path).rpartition(".")[2].lower())


def format_of(path: str, given: str | None) -> str:
    """With no format given and an extension such as .txt, the first lines decide."""
    if named := given or format_by_extension(path):
        return named
    with _reading(path):
        lines = start_of(path).splitlines()[:50]
    for name, entry in sparse_text.ENTRY.items():
        if any(re.match(rf"\S+\s+(qid:\S+\s+)?{entry}(\s|$)".encode(), line) for line in lines):
            return name
    return "csv"


def whole_file(path: str, data: DataConfig, columns: Sequence[Column]) -> Chunk | None:
    """The file as one chunk, after checking that it has the columns. None if it is empty."""
    chunk = Chunk(path, format_of(path, data.format))
    with _reading(path):
        if chunk.format == "parquet":
            locate(columns, pq.read_schema(files.open_file(path)).names, path)
            return chunk
        start = start_of(path)
    if not start.strip():
        return None
    if start.startswith((b"\x1f\x8b", b"PK\3\4", b"PAR1")):
        raise UserError(f"{path} is not text: it is gzip, zip, Excel or Parquet under another name")
    if b"\0" in start[:4]:
        raise UserError(f"{path} is not UTF-8 text; it may be UTF-16. Save it as UTF-8")
    if chunk.format == "jsonl":
        json_lines.check_keys(next(pieces_of(chunk, limits.RECORD_BYTES)), path, columns)
    if chunk.format != "csv":
        return chunk
    dialect = delimited.find_dialect(start, path, data, columns)
    locate(columns, dialect.names, path)
    return replace(chunk, dialect=dialect)


def split_file(
    path: str, data: DataConfig, columns: Sequence[Column], scan: bool = False
) -> Iterator[Chunk]:
    """Chunks in the file's order. Text stays whole, unless it is `scan`ned for where to cut."""
    if (whole := whole_file(path, data, columns)) is None:
        return
    with _reading(path):
        if whole.format == "parquet":
            metadata, line = pq.read_metadata(files.open_file(path)), 1
            for group in range(metadata.num_row_groups):
                yield replace(whole, start=group, line=line)
                line += metadata.row_group(group).num_rows
        elif scan and not COMPRESSED.search(path):
            start = _mark_length(path)
            for piece in pieces_of(whole):
                length, line = int(piece.bounds[-1]), int(piece.lines[0])
                yield replace(whole, start=start, length=length, line=line)
                start += length
        else:
            yield whole


def block_readers(
    chunk: Chunk, data: DataConfig, columns: Sequence[Column]
) -> Iterator[Callable[[], Block]]:
    """For each block of bounded size, a function that parses it and that any thread can call."""

    def read(raw: Block | framing.Piece) -> Block:
        with _reading(chunk.path):
            block = raw if isinstance(raw, Block) else _parse(raw, chunk, columns)
            return cells.typed(block, columns, data)

    with _reading(chunk.path):
        is_parquet = chunk.format == "parquet"
        for raw in _parquet_blocks(chunk, columns) if is_parquet else pieces_of(chunk):
            yield partial(read, raw)


def read_files(
    paths: Sequence[str], data: DataConfig, columns: Sequence[Column]
) -> Iterator[Block]:
    """Blocks with a typed array for each of `columns`."""
    for path in paths:
        for chunk in split_file(path, data, columns):
            yield from (read() for read in block_readers(chunk, data, columns))


def pieces_of(chunk: Chunk, size: int | None = None) -> Iterator[framing.Piece]:
    separator, quote = chunk.dialect.marks if chunk.dialect else (framing.NONE, framing.NONE)
    if chunk.length is None:
        with files.open_stream(chunk.path) as stream:
            stream.read(_mark_length(chunk.path))
            yield from framing.pieces(stream, chunk.path, chunk.line, separator, quote, size)
    else:
        with files.open_file(chunk.path) as file:
            stream = file.get_stream(chunk.start, chunk.length)
            yield from framing.pieces(
                stream, chunk.path, chunk.line, separator, quote, chunk.length + 1
            )


def _parse(piece: framing.Piece, chunk: Chunk, columns: Sequence[Column]) -> Block:
    if chunk.dialect:
        return delimited.parse(piece, chunk.path, chunk.dialect, columns)
    if chunk.format == "jsonl":
        return json_lines.parse(piece, columns)
    return sparse_text.parse(piece, chunk.path, chunk.format, columns)


def _parquet_blocks(chunk: Chunk, columns: Sequence[Column]) -> Iterator[Block]:
    with files.open_file(chunk.path) as source:
        schema, line = pq.read_schema(source), chunk.line
        names = schema.names
        texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        file = pq.ParquetFile(source, read_dictionary=texts)
        stored = {name: names[index] for name, index in locate(columns, names, chunk.path).items()}
        wanted = sorted(set(stored.values()))
        for batch in file.iter_batches(PARQUET_ROWS, [chunk.start], wanted, use_threads=False):
            table = pa.table({name: batch[column] for name, column in stored.items()})
            yield Block(table, line + np.arange(len(batch)))
            line += len(batch)


def start_of(path: str) -> bytes:
    with files.open_stream(path) as stream:
        return bytes(stream.read(limits.RECORD_BYTES)).removeprefix(codecs.BOM_UTF8)


def _mark_length(path: str) -> int:
    with files.open_stream(path) as stream:
        return 3 if stream.read(3) == codecs.BOM_UTF8 else 0


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"cannot read {path}: {error}") from None
