"""Finding where the records of a text file end."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.config import limits
from pipeline.errors import UserError
from pipeline.runtime import files
from pipeline.runtime.libraries import numba_kernel

PIECE_BYTES = 1 << 24
STRIDE = 32
NONE = 0xFF  # as a separator or a quote: UTF-8 never has this byte
LF, CR, SPACE, BACKSLASH, COMMA, SEMICOLON = b"\n\r \\,;"
BLANK, IRREGULAR, UNCLOSED, ESCAPED = 1, 2, 4, 8
MORE_DATA = -2  # as a position: it depends on what comes next
NOT_UTF8 = "the bytes are not UTF-8 text"


class LineEnds(NamedTuple):
    """The bytes that divide and enclose cells, and how many cells a row has."""

    separator: int = NONE
    quote: int = NONE
    width: int = 0


LINES = LineEnds()


@dataclass
class Piece:
    """Whole records of a text file."""

    data: np.ndarray  # bytes
    bounds: np.ndarray  # record i is data[bounds[i] : bounds[i + 1]]
    lines: np.ndarray  # the line on which each record starts
    spans: np.ndarray  # and how many lines it has
    widths: np.ndarray  # cells in each record
    blank: np.ndarray  # nothing but separators and spaces
    irregular: np.ndarray  # a quote in the middle of a cell, or a bare CR for a line end
    unclosed: np.ndarray  # a cell starts with a quote that does not enclose it
    escaped: np.ndarray  # a quoted cell has a backslash before each inner quote, as Spark writes

    def record(self, index: int) -> bytes:
        return self.data[self.bounds[index] : self.bounds[index + 1]].tobytes()

    def records(self) -> pa.Array:
        buffers = [None, pa.py_buffer(self.bounds), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_binary(), len(self.lines), buffers)

    def text_of(self, kept: np.ndarray) -> pa.Array:
        """Those records, which must be UTF-8, with their line ends."""
        records = self.records() if kept.all() else self.records().filter(kept)
        return records.view(pa.large_string())

    def not_utf8(self) -> np.ndarray:
        """Which records hold bytes that are not text."""
        bad = np.zeros(len(self.lines), bool)
        try:
            self.records().cast(pa.large_string())
        except pa.ArrowInvalid:
            for index in range(len(bad)):
                record = self.record(index)
                bad[index] = record.decode(errors="ignore").encode() != record
        return bad


def pieces(
    stream: files.Stream,
    path: str,
    line: int = 1,
    marks: LineEnds = LINES,
    size: int | None = None,
) -> Iterator[Piece]:
    """Cut a stream, whose first line has the number `line`, at the ends of records."""
    rest, final = np.empty(0, np.uint8), False
    while not final:
        room = np.empty(len(rest) + (size or PIECE_BYTES), np.uint8)
        room[: len(rest)] = rest
        filled = len(rest) + stream.readinto(room[len(rest) :])
        data, final = room[:filled], filled < len(room)
        ends, spans, widths, flags = _scan(data, (*marks, limits.RECORD_BYTES), final).T
        bounds, lines = np.append(0, ends), line + np.append(0, spans.cumsum())
        rest, line = data[bounds[-1] :], int(lines[-1])
        # An open quote is given up after one limit, so a rest of two limits is one long record.
        too_long = np.diff(bounds, append=len(data) - limits.RECORD_BYTES) > limits.RECORD_BYTES
        if too_long.any():
            where = f"{path}, line {lines[too_long.argmax()]}"
            raise UserError(f"{where} is longer than the limit of {limits.RECORD_BYTES:,} bytes")
        if len(ends):
            kinds = (flags & kind > 0 for kind in (BLANK, IRREGULAR, UNCLOSED, ESCAPED))
            yield Piece(room, bounds, lines[:-1], spans, widths, *kinds)


Rules = tuple[int, int, int, int]  # `LineEnds`, and the most bytes in a cell


@numba_kernel
def _scan(data: np.ndarray, rules: Rules, final: bool) -> np.ndarray:
    """For each whole record: its end, its lines, its cells and its flags."""
    records = np.empty((1024, 4), np.int64)
    count = start = 0
    while start < len(data):
        record = _record(data, start, rules, False, final)
        fits = record[2] == rules[2] and not record[3] & UNCLOSED
        if rules[1] != NONE and record[0] != MORE_DATA and (record[1] > 1 or not fits):
            other = _record(data, start, rules, True, final)
            better = other[2] == rules[2] and (other[1] < record[1] or not fits)
            if other[0] == MORE_DATA or (better and other[3] & (ESCAPED | UNCLOSED) == ESCAPED):
                record = other
        if record[0] == MORE_DATA:
            break
        if count == len(records):
            records = np.concatenate((records, records))
        records[count], start = record, record[0]
        count += 1
    return records[:count]


@numba_kernel
def _record(
    data: np.ndarray, start: int, rules: Rules, escapes: bool, final: bool
) -> tuple[int, int, int, int]:
    """A quote counts only at the start of a cell. One that is not properly closed, or that would
    enclose other rows, spoils its own line and no other."""
    separator, quote, _, _ = rules
    at, careful_until, lines, width, content, flags = start, start, 1, 1, 0, 0
    while at < len(data):
        if careful_until <= at <= len(data) - STRIDE:
            separators, text, special = _count(data, at, separator, quote)
            if not special:
                at, width, content = at + STRIDE, width + separators, content + text
                continue
            careful_until = at + STRIDE
        byte = data[np.uint64(at)]
        if byte == LF or byte == CR:  # noqa: SIM109
            break
        if byte == quote != NONE:
            if flags & UNCLOSED or (at > start and data[at - 1] != separator):
                flags |= IRREGULAR
            else:
                close, crossed, escaped = _closing_quote(data, at, rules, escapes, final)
                if close >= 0 and crossed:
                    close = _unless_rows(data, at, close, width, rules, final)
                if close == MORE_DATA:
                    return MORE_DATA, 0, 0, 0
                if close < 0:
                    flags |= UNCLOSED
                else:
                    at, lines, flags = close, lines + crossed, flags | escaped
        width += byte == separator
        content += (byte > SPACE) & (byte != separator)
        at += 1
    if at >= len(data) - 1 and not final:
        return MORE_DATA, 0, 0, 0
    end = min(at + 1 + _is_crlf(data, at), len(data))
    return end, lines, width, flags | BLANK * (content == 0) | IRREGULAR * (data[end - 1] == CR)


@numba_kernel
def _count(data: np.ndarray, start: int, separator: int, quote: int) -> tuple[int, int, int]:
    """Separators, other visible bytes, and line ends or quotes, in a loop that vectorises."""
    separators = text = special = np.uint8(0)
    for offset in range(STRIDE):
        byte = data[np.uint64(start + offset)]
        divides = byte == np.uint8(separator)
        separators = np.uint8(separators + divides)
        text = np.uint8(text | ((byte > np.uint8(SPACE)) & ~divides))
        special = np.uint8(
            special | (byte == np.uint8(LF)) | (byte == np.uint8(CR)) | (byte == np.uint8(quote))
        )
    return int(separators), int(text), int(special)


@numba_kernel
def _closing_quote(
    data: np.ndarray, start: int, rules: Rules, escapes: bool, final: bool
) -> tuple[int, int, int]:
    """Where the cell opened at `start` closes (-1: not properly), its line breaks and its flag."""
    separator, quote, _, limit = rules
    at, breaks, flag = start + 1, 0, 0
    while at < len(data) - (not final):
        if at - start > limit:
            return -1, 0, 0
        after = data[at + 1] if at + 1 < len(data) else LF
        if escapes and data[at] == BACKSLASH and after in (quote, BACKSLASH):
            at, flag = at + 1, ESCAPED
        elif data[at] == quote:
            if after != quote:
                return (at if after in (separator, LF, CR) else -1), breaks, flag
            at += 1
        breaks += data[at] == LF or (data[at] == CR and not _is_crlf(data, at))
        at += 1
    return -1 if final else MORE_DATA, 0, 0


@numba_kernel
def _unless_rows(
    data: np.ndarray, start: int, close: int, cells: int, rules: Rules, final: bool
) -> int:
    """`close`, or -1 if the cell's lines are rows by themselves: all of a few, or most of many.

    Prose can have just as many commas as a row, but puts a space after them. A line that starts
    with a separator is in doubt too, and counts as a row only among many.
    """
    separator, _, width, _ = rules
    at, lines, rows, spaced, first_spaced, length = start, 0, 0, 0, 0, 0
    doubtful = False
    while at <= close or length:
        if at >= len(data) and not final:
            return MORE_DATA
        if at >= len(data) or data[at] in (LF, CR):
            first_spaced = first_spaced if lines else spaced
            prose = separator in (COMMA, SEMICOLON) and spaced == width - 1 and not first_spaced
            lines, rows = lines + (length > 0), rows + (length > 0 and cells == width and not prose)
            cells, spaced, length = 1, 0, 0
        else:
            doubtful |= data[at] == separator and not length
            cells, length = cells + (data[at] == separator), length + 1
            spaced += data[at] == SPACE and data[at - 1] == separator
        at += 1
    are_rows = (
        2 * rows > lines if lines > 3 else rows == lines and not (doubtful and separator == COMMA)
    )
    return -1 if are_rows else close


@numba_kernel
def _is_crlf(data: np.ndarray, at: int) -> bool:
    return at + 1 < len(data) and data[at] == CR and data[at + 1] == LF
