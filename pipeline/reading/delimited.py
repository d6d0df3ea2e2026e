"""CSV and TSV."""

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
    if len(dialect.separator) > 1:
        piece = _with_one_byte_for(dialect.separator, piece)
        dialect = replace(dialect, separator=UNIT_SEPARATOR, quoted=False)
    indices, width = locate(columns, dialect.names, path), len(dialect.names)
    # A line of separators is a spreadsheet's empty row, unless it can be a row of missing values.
    only_fields = len(indices) == width > 1 and not any(
        c.name[0] == "_" for c in columns if c.source in indices
    )
    blank = piece.blank & ~(only_fields & (piece.widths == width))
    counted = ~blank & (piece.lines > dialect.header_line) & ~_repeated_headers(piece, dialect)
    not_utf8 = piece.not_utf8()
    # No cell holds a tab, so there a stray quote leaves no doubt where the cells end.
    in_doubt = piece.unclosed & ((dialect.separator != "\t") | (piece.spans > 1))
    good = counted & (piece.widths == width) & ~not_utf8 & ~in_doubt

    def fault(record: int) -> str:
        if not_utf8[record]:
            return NOT_UTF8
        if in_doubt[record]:
            return "a quoted cell is not closed (if quotes are plain text, set data.quoted: false)"
        return f"{piece.widths[record]} cells, where {width} were expected"

    bad, long = np.flatnonzero(counted & ~good).tolist(), piece.spans > 1
    rejects = {int(piece.lines[record]): fault(record) for record in bad}
    spans = dict(zip(piece.lines[long].tolist(), piece.spans[long].tolist(), strict=True))
    labels = [indices[c.source] for c in columns if c.name == "_label" and c.source in indices]
    lost = [_cell_near(piece.record(record), at, dialect) for at in labels for record in bad]
    wanted, irregular = sorted(set(indices.values())), bool(piece.irregular[good].any())
    cells = _cut(_well_quoted(piece, good), dialect, wanted, irregular)
    table = pa.table({source: cells[str(index)] for source, index in indices.items()})
    return Block(table, piece.lines[good], rejects, spans, lost)


def _with_one_byte_for(separator: str, piece: Piece) -> Piece:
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


def _cell_near(record: bytes, index: int, dialect: Dialect) -> str:
    """A guess at a cell of a broken record, by counting from the nearer end."""
    cells, width = record.decode(errors="replace").split(dialect.separator), len(dialect.names)
    at = index if 2 * index < width else index - width + len(cells)
    return cells[at].strip('" \r\n') if 0 <= at < len(cells) else ""


def _well_quoted(piece: Piece, kept: np.ndarray) -> pa.Array:
    """Those records, with their quotes as RFC 4180 has them."""
    records = piece.text_of(kept)
    for odd, steps in (
        (piece.escaped, [(r'\\(["\\])', r"\1\1"), (r"\\\\", r"\\")]),
        (piece.unclosed, [('"', '""'), (r'([^\t\r\n]*"[^\t\r\n]*)', r'"\1"')]),
    ):
        if odd[kept].any():
            mended = records.filter(odd[kept])
            for pattern, replacement in steps:
                mended = pc.replace_substring_regex(mended, pattern, replacement)
            records = pc.replace_with_mask(records, odd[kept], mended)
    return records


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
