"""CSV and TSV."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.config import DataConfig
from pipeline.errors import UserError, suggest
from pipeline.reading.block import Block, Column, fold, locate
from pipeline.reading.framing import BROKEN_QUOTE, NONE, NOT_UTF8, Piece
from pipeline.runtime.libraries import polars

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 50


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    names: tuple[str, ...]
    header_line: int  # 0 when the file has no header

    @property
    def marks(self) -> tuple[int, int]:
        """The separator and the quote, as bytes."""
        return ord(self.separator), ord('"') if self.quoted else NONE


def readings(start: bytes, path: str, data: DataConfig) -> list[Dialect]:
    """Each of the first lines as a header, under each separator that the file may have."""
    first = start.lstrip().splitlines()[:1]
    if not data.separator and first and re.fullmatch(rb"[^,\t;|]*::[^,\t;|]*::.*", first[0]):
        raise UserError(f"{path} has '::' between its cells. Replace that with a tab or a comma")
    quoting: Any = csv.QUOTE_MINIMAL if data.quoted else csv.QUOTE_NONE
    lines, dialects = enumerate(start.splitlines()[:HEADER_SEARCH_LINES], 1), []
    for (number, line), separator in product(lines, data.separator or SEPARATORS):
        with suppress(csv.Error):  # a line with a huge cell is no header
            text = [line.decode(errors="replace")]
            if cells := next(csv.reader(text, delimiter=separator, quoting=quoting)):
                dialects.append(Dialect(separator, data.quoted, tuple(cells), number))
    return dialects or [Dialect(",", data.quoted, ("",), 1)]


def find_dialect(start: bytes, path: str, data: DataConfig, columns: Sequence[Column]) -> Dialect:
    """Find the separator, and the header: the first line that names the most of `columns`."""
    lines, sources = readings(start, path, data), {fold(column.source) for column in columns}

    def named(line: Dialect) -> int:
        return len(sources.intersection(map(fold, line.names)))

    header = max(
        lines,
        key=lambda line: (named(line), len(line.names) > 1, -line.header_line, len(line.names)),
    )
    if data.columns and named(header) < sum(not column.optional for column in columns):
        return _without_header(lines, path, data, columns)
    if not named(header):
        if len(header.names) > 1 and re.fullmatch(r"[-+]?[\d.]*", header.names[0]):
            hint = (
                "For a file with no header, give data.columns, or the label's number to `xfm init`."
            )
        else:
            hint = suggest(columns[0].source, header.names)
        raise UserError(f"{path} has no header that names {columns[0].source!r}. {hint}")
    return header


def _without_header(
    lines: list[Dialect], path: str, data: DataConfig, columns: Sequence[Column]
) -> Dialect:
    layouts = [tuple(data.columns or ())]
    if all(column.source != data.label for column in columns):  # rows to score need no label
        layouts.append(tuple(name for name in layouts[0] if name != data.label))
    fits = Counter(
        (line.separator, names)
        for line in lines
        for names in layouts
        if len(names) == len(line.names)
    )
    if not fits:
        widest = max(len(line.names) for line in lines)
        raise UserError(f"data.columns names {len(layouts[0])} columns, but {path} has {widest}")
    separator, names = fits.most_common(1)[0][0]
    return Dialect(separator, data.quoted, names, 0)


def parse(piece: Piece, path: str, dialect: Dialect, columns: Sequence[Column]) -> Block:
    indices, width = locate(columns, dialect.names, path), len(dialect.names)
    # A line of separators is a spreadsheet's empty row, unless it can be a row of missing values.
    only_fields = len(indices) == width > 1 and not any(
        c.name[0] == "_" for c in columns if c.source in indices
    )
    blank = piece.blank & ~(only_fields & (piece.widths == width))
    counted = ~blank & (piece.lines > dialect.header_line) & ~_repeated_headers(piece, dialect)
    not_utf8 = piece.not_utf8()
    good = counted & (piece.widths == width) & ~not_utf8

    def fault(record: int) -> str:
        if not_utf8[record]:
            return NOT_UTF8
        if piece.widths[record] == BROKEN_QUOTE:
            return "a quoted cell is not closed (if quotes are plain text, set data.quoted: false)"
        return f"{piece.widths[record]} cells, where {width} were expected"

    rejects = {
        int(piece.lines[record]): fault(int(record)) for record in np.flatnonzero(counted & ~good)
    }
    cells = _cut(
        piece.text_of(good), dialect, sorted(set(indices.values())), piece.irregular[good].any()
    )
    table = pa.table({source: cells[str(index)] for source, index in indices.items()})
    return Block(table, piece.lines[good], rejects)


def _cut(records: pa.Array, dialect: Dialect, wanted: list[int], irregular: bool) -> pa.Table:
    """The wanted cells of whole records, as text, under their positions.

    Polars is twice as fast as Arrow, but takes any quote to open a cell and no CR to end a line.
    """
    names = [str(index) for index in range(len(dialect.names))]
    size = pc.sum(pc.binary_length(records), min_count=0).as_py()
    # Under a header of ours, neither library takes a first record's byte-order mark for the file's.
    header = dialect.separator.join(f'"{n}"' if dialect.quoted else n for n in names).encode()
    text = b"".join([header, b"\n", records.buffers()[2][:size]])
    if irregular:
        quote, types = dialect.quoted and '"', dict.fromkeys(names, pa.string())
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator, quote_char=quote, newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(column_types=types),
        )
    marks: dict[str, Any] = {
        "separator": dialect.separator,
        "quote_char": '"' if dialect.quoted else None,
    }
    frame = polars.read_csv(text, columns=wanted, infer_schema=False, **marks)
    return frame.to_arrow(compat_level=polars.CompatLevel.newest())


def _repeated_headers(piece: Piece, dialect: Dialect) -> np.ndarray:
    """Shards joined with `cat` have a header in the middle."""
    openings = [ord('"'), codecs.BOM_UTF8[0], (dialect.names[0] + dialect.separator).encode()[0]]
    repeated = np.isin(piece.data[piece.bounds[:-1]], openings)
    cells = re.escape(dialect.separator).join(f'"?{re.escape(name)}"?' for name in dialect.names)
    records = piece.text_of(repeated)
    repeated[repeated.copy()] = pc.match_substring_regex(records, f"^\ufeff?{cells}\\s*$")
    return repeated
