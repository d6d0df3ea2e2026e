"""Find record boundaries in a text file, allowing for quoted cells that span lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.config import limits
from pipeline.errors import UserError
from pipeline.runtime import files
from pipeline.runtime.libraries import numba_kernel

PIECE_BYTES = 1 << 24  # bounds a task's memory, yet is large enough to amortize its overhead
STRIDE = 32  # bytes that the fast path checks at once: one 256-bit vector
NONE = 0xFF  # means "no separator" or "no quote"; UTF-8 never contains this byte
LF, CR, SPACE, BACKSLASH, COMMA, SEMICOLON = b"\n\r \\,;"
BLANK, IRREGULAR, UNCLOSED, ESCAPED = 1, 2, 4, 8  # record flags; see `Piece`
MORE_DATA = -2  # returned instead of a position that cannot be found without more input
FEW_LINES = 3  # in so short a quoted cell, a majority of row-like lines could be chance
NOT_UTF8 = "the bytes are not UTF-8 text"


class CsvSyntax(NamedTuple):
    """The separator byte, the quote byte, and the expected number of cells in a row."""

    separator: int = NONE
    quote: int = NONE
    width: int = 0


PLAIN_LINES = CsvSyntax()


@dataclass
class Piece:
    """A buffer of complete records from a text file, with one array element per record."""

    data: np.ndarray  # bytes
    bounds: np.ndarray  # record i is data[bounds[i] : bounds[i + 1]]
    lines: np.ndarray  # the line on which each record starts
    spans: np.ndarray  # the number of lines in each record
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
        """Return the `kept` records, which must be UTF-8, as strings with their line ends."""
        records = self.records() if kept.all() else self.records().filter(kept)
        return records.view(pa.large_string())

    def not_utf8(self) -> np.ndarray:
        """Return a mask of the records that are not valid UTF-8."""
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
    syntax: CsvSyntax = PLAIN_LINES,
    size: int | None = None,
) -> Iterator[Piece]:
    """Read a stream in pieces that end on record boundaries. `line` numbers its first line."""
    remainder, final = np.empty(0, np.uint8), False
    while not final:
        buffer = np.empty(len(remainder) + (size or PIECE_BYTES), np.uint8)
        buffer[: len(remainder)] = remainder
        filled = len(remainder) + stream.readinto(buffer[len(remainder) :])
        data, final = buffer[:filled], filled < len(buffer)
        ends, spans, widths, flags = _scan(data, (*syntax, limits.RECORD_BYTES), final).T
        bounds, lines = np.append(0, ends), line + np.append(0, spans.cumsum())
        remainder, line = data[bounds[-1] :], int(lines[-1])
        # The search for a closing quote stops at the size limit, so a remainder of twice the
        # limit must be one oversized record.
        too_long = np.diff(bounds, append=len(data) - limits.RECORD_BYTES) > limits.RECORD_BYTES
        if too_long.any():
            where = f"{path}, line {lines[too_long.argmax()]}"
            raise UserError(f"{where} is longer than the limit of {limits.RECORD_BYTES:,} bytes")
        if len(ends):
            kinds = (flags & kind > 0 for kind in (BLANK, IRREGULAR, UNCLOSED, ESCAPED))
            yield Piece(buffer, bounds, lines[:-1], spans, widths, *kinds)


Rules = tuple[int, int, int, int]  # the fields of `CsvSyntax`, then the size limit of a cell


@numba_kernel
def _scan(data: np.ndarray, rules: Rules, final: bool) -> np.ndarray:
    """Return (end, lines, cells, flags) for each complete record. `final` marks the last data."""
    records = np.empty((1024, 4), np.int64)
    _, quote, width, _ = rules
    count = start = 0
    while start < len(data):
        record = _scan_record(data, start, rules, False, final)
        end, lines, cells, flags = record
        fits = cells == width and not flags & UNCLOSED
        if quote != NONE and end != MORE_DATA and (lines > 1 or not fits):
            # Try again with backslash escapes, and keep that reading if it fits better.
            retry = _scan_record(data, start, rules, True, final)
            retry_end, retry_lines, retry_cells, retry_flags = retry
            better = retry_cells == width and (retry_lines < lines or not fits)
            cleanly_escaped = retry_flags & (ESCAPED | UNCLOSED) == ESCAPED
            if retry_end == MORE_DATA or (better and cleanly_escaped):
                record = retry
        if record[0] == MORE_DATA:
            break
        if count == len(records):
            records = np.concatenate((records, records))
        records[count], start = record, record[0]
        count += 1
    return records[:count]


@numba_kernel
def _scan_record(
    data: np.ndarray, start: int, rules: Rules, escapes: bool, final: bool
) -> tuple[int, int, int, int]:
    """Scan one record, and return (end, lines, cells, flags).

    A quote is special only at the start of a cell. A quote that is not properly closed, or that
    would swallow other rows, invalidates only its own line.
    """
    separator, quote, _, _ = rules
    at = bytewise_until = start
    lines = width = 1
    content = flags = 0
    while at < len(data):
        # Fast path: skip a whole stride if it has no quote or line end.
        if bytewise_until <= at <= len(data) - STRIDE:
            separators, text, special = _scan_stride(data, at, separator, quote)
            if not special:
                at, width, content = at + STRIDE, width + separators, content + text
                continue
            bytewise_until = at + STRIDE
        byte = data[np.uint64(at)]
        if byte == LF or byte == CR:  # noqa: SIM109
            break
        if byte == quote != NONE:
            if flags & UNCLOSED or (at > start and data[at - 1] != separator):
                flags |= IRREGULAR
            else:
                close, line_breaks, escaped = _closing_quote(data, at, rules, escapes, final)
                if close >= 0 and line_breaks:
                    close = _check_multiline_cell(data, at, close, width, rules, final)
                if close == MORE_DATA:
                    return MORE_DATA, 0, 0, 0
                if close < 0:
                    flags |= UNCLOSED
                else:
                    at, lines, flags = close, lines + line_breaks, flags | escaped
        width += byte == separator
        content += (byte > SPACE) & (byte != separator)
        at += 1
    if at >= len(data) - 1 and not final:
        return MORE_DATA, 0, 0, 0
    end = min(at + 1 + _is_crlf(data, at), len(data))
    if content == 0:
        flags |= BLANK
    if data[end - 1] == CR:
        flags |= IRREGULAR
    return end, lines, width, flags


@numba_kernel
def _scan_stride(data: np.ndarray, start: int, separator: int, quote: int) -> tuple[int, int, int]:
    """Summarize one stride of bytes, in a branch-free loop that vectorizes.

    Returns the number of separators, whether there is other visible text, and whether there is a
    line end or a quote.
    """
    separators = text = special = np.uint8(0)
    for offset in range(STRIDE):
        byte = data[np.uint64(start + offset)]
        is_separator = byte == np.uint8(separator)
        separators = np.uint8(separators + is_separator)
        text = np.uint8(text | ((byte > np.uint8(SPACE)) & ~is_separator))
        special = np.uint8(
            special | (byte == np.uint8(LF)) | (byte == np.uint8(CR)) | (byte == np.uint8(quote))
        )
    return int(separators), int(text), int(special)


@numba_kernel
def _closing_quote(
    data: np.ndarray, start: int, rules: Rules, escapes: bool, final: bool
) -> tuple[int, int, int]:
    """Find the quote that closes the cell at `start`.

    Returns its position (-1 if the cell is malformed), the number of line breaks in the cell, and
    the `ESCAPED` flag or 0.
    """
    separator, quote, _, limit = rules
    at, breaks, flag = start + 1, 0, 0
    stop = len(data) if final else len(data) - 1  # each step looks one byte ahead
    while at < stop:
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
def _check_multiline_cell(
    data: np.ndarray, start: int, close: int, cells: int, rules: Rules, final: bool
) -> int:
    """Return `close`, or -1 if the lines of a multi-line quoted cell look like separate rows.

    That is the case if all of a few lines, or most of many, have the width of a row. Prose can have
    as many commas as a row, but puts a space after them. A line that starts with a comma is
    ambiguous, and counts as a row only among many lines.
    """
    separator, _, width, _ = rules
    at, lines, rows, spaced, first_spaced, length = start, 0, 0, 0, 0, 0
    ambiguous = False
    while at <= close or length:
        if at >= len(data) and not final:
            return MORE_DATA
        if at >= len(data) or data[at] in (LF, CR):
            first_spaced = first_spaced if lines else spaced
            prose = separator in (COMMA, SEMICOLON) and spaced == width - 1 and not first_spaced
            if length > 0:
                lines += 1
                rows += cells == width and not prose
            cells, spaced, length = 1, 0, 0
        else:
            ambiguous |= data[at] == separator and not length
            cells, length = cells + (data[at] == separator), length + 1
            spaced += data[at] == SPACE and data[at - 1] == separator
        at += 1
    if lines > FEW_LINES:
        are_rows = 2 * rows > lines
    else:
        are_rows = rows == lines and not (ambiguous and separator == COMMA)
    return -1 if are_rows else close


@numba_kernel
def _is_crlf(data: np.ndarray, at: int) -> bool:
    return at + 1 < len(data) and data[at] == CR and data[at + 1] == LF
