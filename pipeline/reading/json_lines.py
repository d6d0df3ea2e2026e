"""JSON Lines. Each line is cut into its `"key": value` members, and the distinct ones decoded."""

import difflib
import json
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import pyarrow as pa

from pipeline.errors import UserError, suggest
from pipeline.reading.block import Block, Column, fold, same_name
from pipeline.reading.entries import Entries
from pipeline.reading.framing import NOT_UTF8, SPACE, Piece

QUOTE, ESCAPE, COMMA, OPEN, CLOSE = b'"\\,{}'
EITHER_BRACKET = 0x20  # this bit is all that tells [ from { and ] from }
MEMBERS_AT_ONCE = 1024

# Numbers stay as they were written, so that a 20-digit id keeps its digits.
DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda name: None if name == "NaN" else name
)


class Members:
    """A piece's lines, taken apart. Each distinct member has a key and a value."""

    def __init__(self, piece: Piece) -> None:
        self.lines, not_utf8 = piece.lines, piece.not_utf8()
        self.good = ~piece.blank & ~not_utf8
        spans = _find_members(piece.data, piece.bounds, self.good)
        self.entries = Entries.of(piece.data, spans, len(piece.lines))
        self.rejects = dict.fromkeys(piece.lines[not_utf8].tolist(), NOT_UTF8)
        self.reject(np.flatnonzero(~self.good & ~piece.blank), "not one whole JSON object")
        self.names: dict[str | None, int] = {}
        texts, keys, self.values = self.entries.texts.to_pylist(), [], []
        for start in range(0, len(texts), MEMBERS_AT_ONCE):
            for key, value in _decoded(texts[start : start + MEMBERS_AT_ONCE]):
                keys.append(self.names.setdefault(key, len(self.names)))
                self.values.append(value)
        self.keys = np.array(keys, np.int64)
        if None in self.names:
            self.reject(self.rows_with(self.keys == self.names[None]), "not JSON")

    def rows_with(self, members: np.ndarray) -> np.ndarray:
        return self.entries.rows[members[self.entries.indices]]

    def reject(self, rows: np.ndarray, reason: str) -> None:
        self.good[rows] = False
        self.rejects = dict.fromkeys(self.lines[rows].tolist(), reason) | self.rejects

    def keys_in_use(self) -> list[str]:
        """In the order of the file."""
        return [name for name in self.names if name is not None]


def _decoded(members: list[str]) -> list[tuple[str | None, Any]]:
    """Each member's key and value. One that is not JSON has the key None."""
    try:
        return [found.popitem() for found in DECODER.decode("[{" + "},{".join(members) + "}]")]
    except (ValueError, KeyError, RecursionError):
        half = len(members) // 2
        return _decoded(members[:half]) + _decoded(members[half:]) if half else [(None, None)]


def check_keys(piece: Piece, path: str, columns: Sequence[Column]) -> None:
    """A key may be absent. But rows with none of ours, or with a renamed one, would be misread."""
    members = Members(piece)
    rows, rejects = members.good.any(), members.rejects
    if rejects and not rows:
        raise UserError(
            f"{path} needs one JSON object on each line: {next(iter(rejects.values()))}"
        )
    keys, sources = members.keys_in_use(), {fold(column.source) for column in columns}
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
    members = Members(piece)
    names = members.keys_in_use()
    # Two columns may spell one key differently, and then share its cells.
    spellings = {column.source: tuple(same_name(column.source, names)) for column in columns}
    readers = {spellings[column.source]: column for column in columns}
    sources, places = list(readers.values()), np.full(len(members.names), len(readers))
    for place, own in enumerate(readers):
        places[[members.names[names[index]] for index in own]] = place
    keys, texts = places[members.keys], [""] * len(members.keys)
    faults = np.zeros(len(keys), bool)
    for member, (key, value) in enumerate(zip(keys.tolist(), members.values, strict=True)):
        if key < len(sources):
            try:
                texts[member] = _text(value, sources[key])
            except ValueError:
                faults[member] = True
    found = members.entries.columns(keys, pa.array(texts, pa.string()), [""] * len(sources))
    arrays = dict(zip(readers, found, strict=True))
    table = pa.table({source: arrays[own] for source, own in spellings.items()})
    readable = members.good.copy()
    for key in np.unique(keys[faults]):
        reason = f"{sources[key].source}: a list, an object or broken text, and not one value"
        members.reject(members.rows_with(faults & (keys == key)), reason)
    return Block(table, piece.lines, members.rejects).only(readable)


def _text(cell: Any, column: Column, in_list: bool = False) -> str:
    if isinstance(cell, str):
        return cell if cell.isascii() else cell.encode().decode()  # refuses a lone surrogate
    if isinstance(cell, list) and column.kind == "list" and not in_list:
        return column.separator.join(_text(value, column, in_list=True) for value in cell)
    if isinstance(cell, list | dict):
        raise ValueError
    return "" if cell is None else str(cell).lower()


@numba.njit(cache=True, nogil=True)
def _find_members(data: np.ndarray, bounds: np.ndarray, good: np.ndarray) -> np.ndarray:
    """The start, end and row of each member. Marks the rows that are not one object as not good."""
    spans, count = np.empty((3, bounds[-1] + 1), np.int32), 0
    for row in np.flatnonzero(good):
        at, end, first = bounds[row], bounds[row + 1] - 1, count
        while data[at] <= SPACE:
            at += 1
        while data[end] <= SPACE:
            end -= 1
        whole, depth, start = data[at] == OPEN and data[end] == CLOSE, 0, at + 1
        while whole and at < end:
            at += 1
            byte = data[np.uint64(at)]
            if byte == QUOTE:
                at += 1
                while at < end and data[np.uint64(at)] != QUOTE:
                    at += 2 if data[np.uint64(at)] == ESCAPE else 1
                whole = at < end
            elif depth == 0 and (byte == COMMA or at == end):
                if byte == COMMA or count > first or (data[start:at] > SPACE).any():
                    spans[0, count], spans[1, count], spans[2, count] = start, at, row
                    count += 1
                start = at + 1
            else:
                depth += (byte | EITHER_BRACKET == OPEN) - (byte | EITHER_BRACKET == CLOSE)
                whole = depth >= 0 and at < end
        if not whole:
            good[row], count = False, first
    return spans[:, :count]
