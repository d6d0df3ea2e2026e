"""Finding a text table's separator and header."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.config import DataConfig
from pipeline.errors import UserError, suggest
from pipeline.reading.block import Column, fold
from pipeline.reading.framing import LINES, NONE, LineEnds

SPACES = "spaces"  # as a separator: any number of them
SEPARATORS = (",", "\t", ";", "|", "\x01", "::", " ", SPACES)
HEADER_SEARCH_LINES, HEADER_LINES = 50, 20
NUMERAL = re.compile(r"\s*[-+]?\d[\d.]*\s*")


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    names: tuple[str, ...]
    header_line: int  # its last; 0 when the file has no header
    fit: float = field(default=1, compare=False)  # the share of the next lines that are as wide

    @property
    def marks(self) -> LineEnds:
        """A longer separator is found later, and has no quotes."""
        if len(self.separator) > 1:
            return LINES
        return LineEnds(ord(self.separator), ord('"') if self.quoted else NONE, len(self.names))

    @property
    def likelihood(self) -> tuple[Any, ...]:
        """Of being the first line of a table. Any text has spaces, so those are the last resort."""
        is_table = len(self.names) > 1, self.fit >= 0.5, self.separator not in (" ", SPACES)
        return *is_table, -self.header_line, self.fit, -self.names.count(""), len(self.names)


def pattern_of(separator: str) -> str:
    return " +" if separator == SPACES else re.escape(separator)


def readings(start: bytes, data: DataConfig) -> list[Dialect]:
    """Each of the first lines as a header, under each separator that the file may have."""
    first = start.splitlines(keepends=True)[: HEADER_SEARCH_LINES + HEADER_LINES]
    lines, dialects = [line.decode(errors="replace") for line in first], list[Dialect]()
    used = [
        each for each in SEPARATORS if each == "," or re.search(pattern_of(each), "".join(lines))
    ]
    for separator in [data.separator] if data.separator else used:
        rows = []
        for at in (at for at, line in enumerate(lines[:HEADER_SEARCH_LINES]) if line.strip()):
            cells, count = _first_record(lines[at : at + HEADER_LINES], separator, data.quoted)
            rows.append(Dialect(separator, data.quoted, tuple(cells), at + count))
        for row in rows:
            later = [each for each in rows if each.header_line > row.header_line]
            alike = sum(len(each.names) == len(row.names) for each in later)
            dialects.append(replace(row, fit=(alike + 0.4) / (len(later) + 1)))
    return dialects or [Dialect(",", data.quoted, ("",), 1)]


def _first_record(lines: list[str], separator: str, quoted: bool) -> tuple[list[str], int]:
    """Its cells, and how many lines it takes."""
    if quoted and len(separator) == 1:
        reader = csv.reader(lines, delimiter=separator)
        try:
            cells = next(reader)
            if reader.line_num == 1 or next(csv.reader(lines, delimiter=separator, strict=True)):
                return cells, reader.line_num
        except csv.Error:
            pass
    line = lines[0].strip() if separator == SPACES else lines[0].rstrip("\r\n")
    return re.split(pattern_of(separator), line), 1


def find_dialect(start: bytes, path: str, data: DataConfig, columns: Sequence[Column]) -> Dialect:
    """Find the separator, and the header: the first line that names the most of `columns`."""
    lines, sources = readings(start, data), {fold(column.source) for column in columns}
    needed = {fold(column.source) for column in columns if not column.optional}

    def named(line: Dialect) -> int:
        return len(sources.intersection(map(fold, line.names)))

    header = max(lines, key=lambda line: (named(line), *line.likelihood))
    complete = needed <= set(map(fold, header.names))
    if data.columns and not (named(header) and (complete or _is_reordered(header, data.columns))):
        return _without_header(lines, path, data, columns)
    if needed and not named(header):
        first = next(column.source for column in columns if not column.optional)
        hint = suggest(first, header.names)
        if len(header.names) > 1 and NUMERAL.fullmatch(header.names[0] or "0"):
            hint = (
                "For a file with no header, give data.columns, or the label's number to `xfm init`."
            )
        raise UserError(f"{path} has no header that names {first!r}. {hint}")
    return header


def _is_reordered(line: Dialect, names: list[str]) -> bool:
    """Whether it is a header that would have columns swapped, were they taken by position."""
    ours, theirs = list(map(fold, names)), list(map(fold, line.names))
    moved = [name for name in theirs if name in ours and ours.index(name) != theirs.index(name)]
    return len(moved) > 1 and not any(map(NUMERAL.fullmatch, theirs))


def _without_header(
    lines: list[Dialect], path: str, data: DataConfig, columns: Sequence[Column]
) -> Dialect:
    layouts = [tuple(data.columns or ())]
    if all(column.source != data.label for column in columns):  # rows to score need no label
        layouts.append(tuple(name for name in layouts[0] if name != data.label))
    fits = Counter(
        (line.separator, names)
        for names in layouts
        for line in lines
        if len(names) == len(line.names)
    )
    if not fits:
        width = len(max(lines, key=lambda line: line.likelihood).names)
        raise UserError(f"data.columns names {len(layouts[0])} columns, but {path} has {width}")
    separator, names = fits.most_common(1)[0][0]
    return Dialect(separator, data.quoted, names, 0)
