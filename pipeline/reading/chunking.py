"""Split plain text files into chunks in parallel, so that no worker reads a whole file.

Each byte range is scanned independently, starting after its first line break. That start is
speculative, because the line break may be inside a quoted cell. `join` checks it against the end of
the previous range, and scans again if they differ.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.config import limits
from pipeline.errors import UserError
from pipeline.reading import framing
from pipeline.reading.formats import reading
from pipeline.reading.sources import Chunk, bom_length
from pipeline.runtime import files

if TYPE_CHECKING:
    from pipeline.runtime.beam_steps import Flow, SideInput

NumberedChunk = tuple[int, Chunk]  # a chunk and the index of its input file


class ByteRange(NamedTuple):
    """A byte range of a file and the records that start in it. An empty span means no split."""

    file: int
    chunk: Chunk
    span: range = range(0)
    found: range | None = None  # the bytes of those records, once scanned
    lines: int = 0


def split_chunks(flow: "Flow", opened: "SideInput | Sequence[Sequence[NumberedChunk]]") -> Any:
    """Add Beam steps that split each file's chunks into smaller ones, one per task."""
    return flow.spread(join, flow.each(scan_range, flow.spread(byte_ranges, opened)))


def byte_ranges(opened: Iterable[Iterable[NumberedChunk]]) -> Iterator[ByteRange]:
    """Divide each splittable file into byte ranges, and pass the other chunks through."""
    for file, chunk in chain.from_iterable(opened):
        if (
            chunk.format == "parquet"
            or files.compression_of(chunk.path)
            or chunk.side_columns
            or chunk.row_depth is not None
        ):
            yield ByteRange(file, chunk)
            continue
        content = range(bom_length(chunk.path), files.info(chunk.path).size)
        for offset in range(0, len(content), framing.PIECE_BYTES):
            yield ByteRange(file, chunk, content[offset : offset + framing.PIECE_BYTES])


def scan_range(byte_range: ByteRange) -> ByteRange:
    """Scan a range speculatively, assuming that a record starts after its first line break."""
    if not (span := byte_range.span):
        return byte_range
    start = span.start
    if start > bom_length(byte_range.chunk.path):
        start += _read_range(byte_range.chunk.path, start - 1, start + limits.RECORD_BYTES).find(
            b"\n"
        )
    with suppress(UserError):  # `join` raises it again, with the right line number
        return _scan_from(byte_range, start, 1)
    return byte_range


def join(scanned: Iterable[ByteRange]) -> list[NumberedChunk]:
    """Turn scanned ranges into chunks, rescanning any whose speculative start was wrong."""
    chunks, file, start, line = [], -1, 0, 1
    for byte_range in scanned:
        if not byte_range.span:
            chunks.append((byte_range.file, byte_range.chunk))
            continue
        if byte_range.file != file:
            file, start, line = byte_range.file, byte_range.span.start, 1
        if not (byte_range.found and byte_range.found.start == start):
            byte_range = _scan_from(byte_range, start, line)
        if found := byte_range.found:
            chunks.append(
                (file, replace(byte_range.chunk, start=start, length=len(found), line=line))
            )
            start, line = found.stop, line + byte_range.lines
    return chunks


def _scan_from(byte_range: ByteRange, start: int, line: int) -> ByteRange:
    """Find the records that start between byte `start` and the end of the range."""
    chunk, stop = byte_range.chunk, byte_range.span.stop
    end, lines = start, 0
    # Finding a record's end never needs more lookahead than three times the record size limit.
    text = _read_range(chunk.path, start, stop + 3 * limits.RECORD_BYTES) if start < stop else b""
    for piece in framing.pieces(pa.BufferReader(text), chunk.path, line, chunk.syntax):
        count = np.searchsorted(end + piece.bounds[:-1], stop)
        end, lines = end + int(piece.bounds[count]), lines + int(piece.spans[:count].sum())
        if end >= stop:
            break
    return byte_range._replace(found=range(start, end), lines=lines)


def _read_range(path: str, start: int, stop: int) -> bytes:
    with reading(path), files.open_file(path) as file:
        return bytes(file.read_at(min(stop, file.size()) - start, start))
