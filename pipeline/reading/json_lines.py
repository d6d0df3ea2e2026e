"""JSON Lines."""

import difflib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError, suggest
from pipeline.reading.block import Block, Column, fold, same_name
from pipeline.reading.delimited import NOT_UTF8
from pipeline.reading.framing import Piece

# Numbers stay as they were written, so that a 20-digit id keeps its digits.
DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda name: None if name == "NaN" else name
)


def objects(piece: Piece) -> tuple[list[dict[str, Any]], np.ndarray, dict[int, str]]:
    """The piece's objects, their lines, and the lines that hold no object."""
    found, lines, rejects = [], [], {}
    records = zip(piece.records().to_pylist(), piece.lines.tolist(), piece.blank, strict=True)
    for record, line, blank in records:
        if blank:
            continue
        try:
            value = DECODER.decode(record.decode())
        except UnicodeDecodeError:
            rejects[line] = NOT_UTF8
        except (ValueError, RecursionError) as error:
            rejects[line] = f"not JSON: {getattr(error, 'msg', 'nested too deeply')}"
        else:
            if isinstance(value, dict):
                found.append(value)
                lines.append(line)
            else:
                rejects[line] = "not a JSON object"
    return found, np.array(lines, np.int64), rejects


def check_keys(piece: Piece, path: str, columns: Sequence[Column]) -> None:
    """A key may be absent. But rows with none of ours, or with a renamed one, would be misread."""
    rows, _, rejects = objects(piece)
    if rejects and not rows:
        raise UserError(
            f"{path} needs one JSON object on each line: {next(iter(rejects.values()))}"
        )
    keys, sources = sorted(set().union(*rows)), {fold(column.source) for column in columns}
    absent = [c.source for c in columns if not (c.optional or same_name(c.source, keys))]
    unused = [key for key in keys if fold(key) not in sources]
    if rows and len(unused) == len(keys):
        raise UserError(
            f"{path} has none of the keys needed, such as {absent[0]!r}. {suggest(absent[0], keys)}"
        )
    for source in absent:
        for similar in difflib.get_close_matches(source, unused, n=1, cutoff=0.7):
            raise UserError(
                f"{path} has the key {similar!r} and no {source!r}. If it was renamed, set the "
                f"field's `column`; if not, give the first row a {source!r} of null"
            )


def parse(piece: Piece, columns: Sequence[Column]) -> Block:
    """A key that is absent is a missing value."""
    rows, lines, rejects = objects(piece)
    keys = sorted(set().union(*rows))
    arrays = {}
    for column in columns:
        spellings = [keys[place] for place in same_name(column.source, keys)] or [column.source]
        cells = [row.get(spellings[0]) for row in rows]
        try:
            arrays[column.source] = pa.array(cells, pa.string())
        except (pa.ArrowException, UnicodeEncodeError):
            for place, cell in enumerate(cells):
                try:
                    cells[place] = _text(cell, column)
                except ValueError as error:
                    rejects.setdefault(int(lines[place]), f"{column.source}: {error}")
                    cells[place] = None
            arrays[column.source] = pa.array(cells, pa.string())
    return Block(pa.table(arrays), lines, rejects)


def _text(cell: Any, column: Column, in_list: bool = False) -> str:
    if isinstance(cell, list) and column.kind == "list" and not in_list:
        return column.separator.join(_text(value, column, in_list=True) for value in cell)
    if isinstance(cell, list | dict):
        raise ValueError("a list or object where one value was expected")
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if cell is None else str(cell.encode().decode())  # refuses a lone surrogate
