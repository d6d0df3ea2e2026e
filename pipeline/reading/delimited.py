"""Parse CSV, TSV and other delimited text."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pipeline.reading.block import Block, Column, locate
from pipeline.reading.dialects import SPACES, Dialect, pattern_of
from pipeline.reading.framing import NOT_UTF8, Piece
from pipeline.runtime.libraries import polars

UNIT_SEPARATOR = "\x1f"


def parse(piece: Piece, path: str, dialect: Dialect, columns: Sequence[Column]) -> Block:
    """Parse the requested columns as text, skipping headers and rejecting malformed records."""
    if len(dialect.separator) > 1:
        piece = _replace_separator(dialect.separator, piece)
        dialect = replace(dialect, separator=UNIT_SEPARATOR, quoted=False)
    indices, width = locate(columns, dialect.names, path), len(dialect.names)
    # A line of separators is a spreadsheet's empty row, unless it can be a row of missing values.
    # Label, weight and other special columns have names that start with an underscore.
    has_special = any(c.name[0] == "_" for c in columns if c.source in indices)
    only_fields = len(indices) == width > 1 and not has_special
    blank = piece.blank & ~(only_fields & (piece.widths == width))
    is_data = ~blank & (piece.lines > dialect.header_line) & ~_repeated_headers(piece, dialect)
    not_utf8 = piece.not_utf8()
    # In TSV no cell contains a tab, so a stray quote does not make cell boundaries ambiguous.
    ambiguous = piece.unclosed & ((dialect.separator != "\t") | (piece.spans > 1))
    good = is_data & (piece.widths == width) & ~not_utf8 & ~ambiguous

    def reject_reason(record: int) -> str:
        if not_utf8[record]:
            return NOT_UTF8
        if ambiguous[record]:
            return "a quoted cell is not closed (if quotes are plain text, set data.quoted: false)"
        return f"{piece.widths[record]} cells, where {width} were expected"

    bad = np.flatnonzero(is_data & ~good).tolist()
    multiline = piece.spans > 1
    rejects = {int(piece.lines[record]): reject_reason(record) for record in bad}
    spans = dict(zip(piece.lines[multiline].tolist(), piece.spans[multiline].tolist(), strict=True))
    labels = [indices[c.source] for c in columns if c.name == "_label" and c.source in indices]
    lost = [
        _guess_cell(piece.record(record), position, dialect)
        for position in labels
        for record in bad
    ]
    wanted = sorted(set(indices.values()))
    irregular = bool(piece.irregular[good].any())
    cells = _split_cells(_repair_quotes(piece, good), dialect, wanted, irregular)
    table = pa.table({source: cells[str(index)] for source, index in indices.items()})
    return Block(table, piece.lines[good], rejects, spans, lost)


def _replace_separator(separator: str, piece: Piece) -> Piece:
    """Replace a multi-character separator with a single byte, which CSV parsers require."""
    records = piece.records()
    if separator == SPACES:
        records = pc.replace_substring_regex(records, r"^ +| +([\r\n]*)$", r"\1")
    records = pc.replace_substring_regex(records, pattern_of(separator), UNIT_SEPARATOR)
    _, bounds, data = records.buffers()
    return replace(
        piece,
        data=np.append(np.frombuffer(data, np.uint8), np.uint8(0)),
        bounds=np.frombuffer(bounds, np.int64, len(records) + 1),
        widths=1 + pc.count_substring(records, UNIT_SEPARATOR).to_numpy(),
        blank=np.asarray(pc.match_substring_regex(records, rf"^[\s{UNIT_SEPARATOR}]*$")),
    )


def _guess_cell(record: bytes, index: int, dialect: Dialect) -> str:
    """Guess a cell of a malformed record by counting from the nearer end of the line."""
    cells, width = record.decode(errors="replace").split(dialect.separator), len(dialect.names)
    position = index if 2 * index < width else index - width + len(cells)
    return cells[position].strip('" \r\n') if 0 <= position < len(cells) else ""


def _repair_quotes(piece: Piece, kept: np.ndarray) -> pa.Array:
    """Return the `kept` records with their quoting repaired to follow RFC 4180."""
    records = piece.text_of(kept)
    for affected, steps in (
        (piece.escaped, [(r'\\(["\\])', r"\1\1"), (r"\\\\", r"\\")]),
        (piece.unclosed, [('"', '""'), (r'([^\t\r\n]*"[^\t\r\n]*)', r'"\1"')]),
    ):
        if affected[kept].any():
            repaired = records.filter(affected[kept])
            for pattern, replacement in steps:
                repaired = pc.replace_substring_regex(repaired, pattern, replacement)
            records = pc.replace_with_mask(records, affected[kept], repaired)
    return records


def _split_cells(
    records: pa.Array, dialect: Dialect, wanted: list[int], irregular: bool
) -> pa.Table:
    """Split valid records into text columns, named by their index.

    Polars is twice as fast as Arrow, but it treats every quote as opening a cell and does not
    accept a bare CR as a line end. Arrow therefore parses `irregular` records.
    """
    names = [str(index) for index in range(len(dialect.names))]
    size = pc.sum(pc.binary_length(records), min_count=0).as_py()
    # Prepend a header, so that neither library strips a byte-order mark from the first record.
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
    options: dict[str, Any] = {
        "separator": dialect.separator,
        "quote_char": '"' if dialect.quoted else None,
    }
    frame = polars.read_csv(text, columns=wanted, infer_schema=False, **options)
    return frame.to_arrow(compat_level=polars.CompatLevel.newest())


def _repeated_headers(piece: Piece, dialect: Dialect) -> np.ndarray:
    """Mark header lines in the middle of a file, as left by joining files with `cat`."""
    first_bytes = [ord('"'), codecs.BOM_UTF8[0], (dialect.names[0] + dialect.separator).encode()[0]]
    repeated = np.isin(piece.data[piece.bounds[:-1]], first_bytes)
    cells = re.escape(dialect.separator).join(f'"?{re.escape(name)}"?' for name in dialect.names)
    records = piece.text_of(repeated)
    repeated[repeated.copy()] = pc.match_substring_regex(records, f"^\ufeff?{cells}\\s*$")
    return repeated
