"""Cutting plain text files into chunks, with no one worker reading a whole file.

Each stretch of a file is surveyed by itself, from its first line end on. That is a guess, as the
line may end inside a quoted cell. The stretch before shows whether it was right.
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
from pipeline.reading.sources import Chunk, mark_length
from pipeline.runtime import files

if TYPE_CHECKING:
    from pipeline.runtime.beam_steps import Flow

Numbered = tuple[int, Chunk]  # and which input it is of


class Stretch(NamedTuple):
    """The records that start in a range of bytes. With no range, a chunk that stays whole."""

    file: int
    chunk: Chunk
    span: range = range(0)
    found: range | None = None  # their bytes
    lines: int = 0


def cut(flow: "Flow", opened: "SideInput | Sequence[Sequence[Numbered]]") -> Any:
    """From each file's numbered chunks, to tasks that are smaller ones."""
    return flow.spread(join, flow.each(survey, flow.spread(stretches, opened)))


def stretches(opened: Iterable[Iterable[Numbered]]) -> Iterator[Stretch]:
    for file, chunk in chain.from_iterable(opened):
        plain = chunk.format != "parquet" and not (files.compression_of(chunk.path) or chunk.beside)
        if not (plain and chunk.row_depth is None):
            yield Stretch(file, chunk)
            continue
        whole, step = (
            range(mark_length(chunk.path), files.info(chunk.path).size),
            framing.PIECE_BYTES,
        )
        yield from (
            Stretch(file, chunk, whole[at : at + step]) for at in range(0, len(whole), step)
        )


def survey(stretch: Stretch) -> Stretch:
    if not (span := stretch.span):
        return stretch
    start = span.start
    if start > mark_length(stretch.chunk.path):
        start += _bytes(stretch.chunk.path, start - 1, start + limits.RECORD_BYTES).find(b"\n")
    with suppress(UserError):  # `join` meets it again, and knows its line
        return _from(stretch, start, 1)
    return stretch


def join(surveyed: Iterable[Stretch]) -> list[Numbered]:
    chunks, file, start, line = [], -1, 0, 1
    for stretch in surveyed:
        if not stretch.span:
            chunks.append((stretch.file, stretch.chunk))
            continue
        if stretch.file != file:
            file, start, line = stretch.file, stretch.span.start, 1
        if not (stretch.found and stretch.found.start == start):
            stretch = _from(stretch, start, line)
        if found := stretch.found:
            chunks.append((file, replace(stretch.chunk, start=start, length=len(found), line=line)))
            start, line = found.stop, line + stretch.lines
    return chunks


def _from(stretch: Stretch, start: int, line: int) -> Stretch:
    chunk, stop, end, lines = stretch.chunk, stretch.span.stop, start, 0
    # Where a record ends never depends on more than the next three limits.
    text = _bytes(chunk.path, start, stop + 3 * limits.RECORD_BYTES) if start < stop else b""
    for piece in framing.pieces(pa.BufferReader(text), chunk.path, line, chunk.marks):
        count = np.searchsorted(end + piece.bounds[:-1], stop)
        end, lines = end + int(piece.bounds[count]), lines + int(piece.spans[:count].sum())
        if end >= stop:
            break
    return stretch._replace(found=range(start, end), lines=lines)


def _bytes(path: str, start: int, stop: int) -> bytes:
    with reading(path), files.open_file(path) as file:
        return bytes(file.read_at(min(stop, file.size()) - start, start))
