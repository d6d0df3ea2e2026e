"""Finding where the records of a text file end."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.config import limits
from pipeline.errors import UserError
from pipeline.runtime import files
from pipeline.runtime.libraries import compiled

PIECE_BYTES = 1 << 24
STRIDE = 32
NONE = 0xFF  # as a separator or a quote: UTF-8 never has this byte
BROKEN_QUOTE = -1  # as a width
LF, CR, SPACE = 10, 13, 32
NOT_UTF8 = "the bytes are not UTF-8 text"


@dataclass
class Piece:
    """Whole records of a text file."""

    data: np.ndarray  # bytes
    bounds: np.ndarray  # record i is data[bounds[i] : bounds[i + 1]]
    lines: np.ndarray  # the line on which each record starts
    widths: np.ndarray  # cells in each record
    blank: np.ndarray  # nothing but separators and spaces
    irregular: np.ndarray  # a quote in the middle of a cell, or a bare CR for a line end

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
    separator: int = NONE,
    quote: int = NONE,
    size: int | None = None,
) -> Iterator[Piece]:
    """Cut a stream, whose first line has the number `line`, at the ends of records."""
    rest, final = np.empty(0, np.uint8), False
    while not final:
        room = np.empty(len(rest) + (size or PIECE_BYTES), np.uint8)
        room[: len(rest)] = rest
        filled = len(rest) + stream.readinto(room[len(rest) :])
        data, final = room[:filled], filled < len(room)
        ends, breaks, widths, *flags = _scan(data, separator, quote, final, limits.RECORD_BYTES).T
        bounds, lines = np.append(0, ends), line + np.append(0, breaks)
        rest, line = data[bounds[-1] :], int(lines[-1])
        # An open quote is given up after one limit, so a rest of two limits is one long record.
        too_long = np.diff(bounds, append=len(data) - limits.RECORD_BYTES) > limits.RECORD_BYTES
        if too_long.any():
            where = f"{path}, line {lines[too_long.argmax()]}"
            raise UserError(f"{where} is longer than the limit of {limits.RECORD_BYTES:,} bytes")
        if len(ends):
            yield Piece(room, bounds, lines[:-1], widths, *np.array(flags, bool))


@compiled
def _scan(data: np.ndarray, separator: int, quote: int, final: bool, limit: int) -> np.ndarray:
    """For each whole record: its end, the line breaks up to there, its width and its two flags.

    A quote counts only at the start of a cell. One that is not properly closed spoils its own
    line and no other.
    """
    records = np.empty((1024, 5), np.int64)
    count = start = breaks = 0
    while start < len(data):
        at, width, content, quoting, inner = start, 1, 0, quote, 0
        careful_until, stray = start, False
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
            if byte == quoting != NONE and (at == start or data[at - 1] == separator):
                close, crossed = _closing_quote(data, at, separator, limit)
                if close >= len(data) - 1 and not final:
                    return records[:count]
                if 0 <= close < len(data):
                    at, inner = close, inner + crossed
                else:
                    quoting = -1
            elif byte == quote:
                stray = True
            width += byte == separator
            content += (byte > SPACE) & (byte != separator)
            at += 1
        if at >= len(data) - 1 and not final:
            break
        start = min(at + 1 + _is_crlf(data, at), len(data))
        breaks += 1 + inner
        if count == len(records):
            records = np.concatenate((records, records))
        width = width if quoting == quote else BROKEN_QUOTE
        irregular = stray or data[start - 1] == CR
        records[count] = start, breaks, width, int(content == 0), int(irregular)
        count += 1
    return records[:count]


@compiled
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


@compiled
def _closing_quote(data: np.ndarray, start: int, separator: int, limit: int) -> tuple[int, int]:
    """Where the cell opened at `start` closes (-1: not properly), and the line breaks in it."""
    at, breaks = start + 1, 0
    while at < len(data):
        if at - start > limit:
            return -1, 0
        if data[at] == data[start]:
            after = data[at + 1] if at + 1 < len(data) else LF
            if after != data[start]:
                return (at if after in (separator, LF, CR) else -1), breaks
            at += 1
        breaks += data[at] == LF or (data[at] == CR and not _is_crlf(data, at))
        at += 1
    return len(data), 0


@compiled
def _is_crlf(data: np.ndarray, at: int) -> bool:
    return at + 1 < len(data) and data[at] == CR and data[at + 1] == LF
