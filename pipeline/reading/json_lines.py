"""JSON Lines."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError, suggest
from pipeline.reading.block import Block, Column, same_name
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
    """Rows that have nothing to do with the config would all read as missing values."""
    rows = objects(piece)[0]
    keys = sorted(set().union(*rows))
    if rows and not any(same_name(column.source, keys) for column in columns):
        first = columns[0].source
        raise UserError(
            f"{path} has none of the keys needed, such as {first!r}. {suggest(first, keys)}"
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
