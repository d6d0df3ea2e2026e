"""Detect the separator and the header of a delimited text file."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.config import DataConfig
from pipeline.errors import UserError, suggest
from pipeline.reading.block import Column, fold
from pipeline.reading.framing import NONE, PLAIN_LINES, CsvSyntax

SPACES = "spaces"  # the separator that stands for any run of spaces
SEPARATORS = (",", "\t", ";", "|", "\x01", "::", " ", SPACES)
HEADER_SEARCH_LINES = 50  # a title or comments may come before the header
HEADER_LINES = 20  # quoted column names may contain line breaks
# A line with no lines after it gets this fit, just too low to count as the start of a table.
PRIOR_FIT, MIN_FIT = 0.4, 0.5
NUMERAL = re.compile(r"\s*[-+]?\d[\d.]*\s*")


@dataclass(frozen=True)
class Dialect:
    """The separator, quoting and header of a delimited file."""

    separator: str
    quoted: bool
    names: tuple[str, ...]
    header_line: int  # the header's last line; 0 when the file has no header
    fit: float = field(default=1, compare=False)  # the share of later lines of the same width

    @property
    def syntax(self) -> CsvSyntax:
        """The syntax for framing. Multi-character separators are handled later, without quoting."""
        if len(self.separator) > 1:
            return PLAIN_LINES
        return CsvSyntax(ord(self.separator), ord('"') if self.quoted else NONE, len(self.names))

    @property
    def likelihood(self) -> tuple[Any, ...]:
        """A sort key for how likely this line is to be the first line of a table.

        Spaces rank last as a separator, because any text contains them.
        """
        is_table = len(self.names) > 1, self.fit >= MIN_FIT, self.separator not in (" ", SPACES)
        return *is_table, -self.header_line, self.fit, -self.names.count(""), len(self.names)


def pattern_of(separator: str) -> str:
    """Return the regular expression that matches a separator."""
    return " +" if separator == SPACES else re.escape(separator)


def candidate_dialects(start: bytes, data: DataConfig) -> list[Dialect]:
    """List candidate dialects: each leading line as the header, with each plausible separator."""
    first = start.splitlines(keepends=True)[: HEADER_SEARCH_LINES + HEADER_LINES]
    lines = [line.decode(errors="replace") for line in first]
    dialects: list[Dialect] = []
    used = [
        each for each in SEPARATORS if each == "," or re.search(pattern_of(each), "".join(lines))
    ]
    for separator in [data.separator] if data.separator else used:
        rows = []
        for at, line in enumerate(lines[:HEADER_SEARCH_LINES]):
            if not line.strip():
                continue
            cells, count = _first_record(lines[at : at + HEADER_LINES], separator, data.quoted)
            rows.append(Dialect(separator, data.quoted, tuple(cells), at + count))
        for row in rows:
            later = [each for each in rows if each.header_line > row.header_line]
            same_width = sum(len(each.names) == len(row.names) for each in later)
            dialects.append(replace(row, fit=(same_width + PRIOR_FIT) / (len(later) + 1)))
    return dialects or [Dialect(",", data.quoted, ("",), 1)]


def _first_record(lines: list[str], separator: str, quoted: bool) -> tuple[list[str], int]:
    """Return the cells of the first record, and the number of lines that it spans."""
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
    candidates, sources = (
        candidate_dialects(start, data),
        {fold(column.source) for column in columns},
    )
    needed = {fold(column.source) for column in columns if not column.optional}

    def match_count(candidate: Dialect) -> int:
        return len(sources.intersection(map(fold, candidate.names)))

    header = max(candidates, key=lambda candidate: (match_count(candidate), *candidate.likelihood))
    complete = needed <= set(map(fold, header.names))
    if data.columns and not (
        match_count(header) and (complete or _is_reordered(header, data.columns))
    ):
        return _without_header(candidates, path, data, columns)
    if needed and not match_count(header):
        first = next(column.source for column in columns if not column.optional)
        hint = suggest(first, header.names)
        if len(header.names) > 1 and NUMERAL.fullmatch(header.names[0] or "0"):
            hint = (
                "For a file with no header, give data.columns, or the label's number to `xfm init`."
            )
        raise UserError(f"{path} has no header that names {first!r}. {hint}")
    return header


def _is_reordered(line: Dialect, names: list[str]) -> bool:
    """Return whether `line` is a header that lists `names` in a different order."""
    configured, in_file = list(map(fold, names)), list(map(fold, line.names))
    moved = [
        name
        for name in in_file
        if name in configured and configured.index(name) != in_file.index(name)
    ]
    return len(moved) > 1 and not any(map(NUMERAL.fullmatch, in_file))


def _without_header(
    candidates: list[Dialect], path: str, data: DataConfig, columns: Sequence[Column]
) -> Dialect:
    """Build the dialect of a headerless file from `data.columns`."""
    layouts = [tuple(data.columns or ())]
    if all(column.source != data.label for column in columns):  # rows to score need no label
        layouts.append(tuple(name for name in layouts[0] if name != data.label))
    votes = Counter(
        (candidate.separator, names)
        for names in layouts
        for candidate in candidates
        if len(names) == len(candidate.names)
    )
    if not votes:
        width = len(max(candidates, key=lambda candidate: candidate.likelihood).names)
        raise UserError(f"data.columns names {len(layouts[0])} columns, but {path} has {width}")
    separator, names = votes.most_common(1)[0][0]
    return Dialect(separator, data.quoted, names, 0)
