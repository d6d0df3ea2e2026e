"""JSON Lines. DuckDB takes each line apart, and only the distinct values are decoded."""

import difflib
import json
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError, suggest
from pipeline.reading.block import Block, Column, fold, same_name
from pipeline.reading.coded import coded, distinct_of
from pipeline.reading.framing import NOT_UTF8, Piece
from pipeline.runtime.libraries import duckdb

DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda name: None if name == "NaN" else name
)


class Objects:
    """A piece's lines that are one JSON object each, and the keys that they use."""

    def __init__(self, piece: Piece) -> None:
        not_utf8 = piece.not_utf8()
        lines, text = piece.lines[kept := ~piece.blank & ~not_utf8], piece.text_of(kept)
        layouts, indices = distinct_of(_query(text, "try(to_json(json_keys(line)))"))
        keys = [json.loads(layout) if layout else None for layout in layouts.to_pylist()]
        self.names = list(dict.fromkeys(chain(*filter(None, keys))))  # in the order of the file
        once = np.array([each is not None and len(set(each)) == len(each) for each in keys], bool)
        good = once[indices] & np.asarray(pc.match_substring_regex(text, r"^\s*\{"))
        self.rejects = dict.fromkeys(piece.lines[not_utf8].tolist(), NOT_UTF8)
        self.rejects |= dict.fromkeys(lines[~good].tolist(), "not one JSON object, each key once")
        self.lines, self.text = lines[good], text if good.all() else text.filter(good)

    def values(self, keys: Sequence[str]) -> dict[str, pa.Array]:
        """As JSON text, so that a 20-digit id keeps its digits and a column can mix types."""
        # The members of one struct cannot differ in letter case alone.
        if not (
            struct := dict.fromkeys({key.lower(): key for key in keys if key}.values(), "JSON")
        ):
            return {}
        cells = _query(self.text, "json_transform(line, $1)", json.dumps(struct)).flatten()
        others = self.values([key for key in keys if key not in struct])
        return dict(zip(struct, cells, strict=True)) | others


def _query(lines: pa.Array, expression: str, *parameters: object) -> pa.Array:
    with duckdb.connect(config={"threads": 1}) as database:
        database.register("lines", pa.table({"line": lines}))
        result = database.sql(f"SELECT {expression} FROM lines", params=parameters)
        return result.to_arrow_table()[0].combine_chunks()


def check_keys(piece: Piece, path: str, columns: Sequence[Column]) -> None:
    """A key may be absent. But rows with none of ours, or with a renamed one, would be misread."""
    objects = Objects(piece)
    rows, keys, rejects = len(objects.lines), objects.names, list(objects.rejects.values())
    if rejects and not rows:
        raise UserError(f"{path} needs one JSON object on each line: {rejects[0]}")
    sources = {fold(column.source) for column in columns}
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
    objects = Objects(piece)
    names, block, arrays = objects.names, Block(None, objects.lines, objects.rejects), {}
    spellings = [[names[at] for at in same_name(column.source, names)] for column in columns]
    cells = objects.values(list({key for keys in spellings for key in keys}))
    for column, keys in zip(columns, spellings, strict=True):
        given = [cells[key] for key in keys] or [pa.nulls(len(block.lines), pa.string())]
        values, indices = distinct_of(pc.coalesce(*given))
        texts = _texts(values.fill_null("null"), column)
        reason = f"{column.source}: a list or an object, and not one value"
        block.reject(np.asarray(texts.is_null())[indices], lambda _: reason)  # noqa: B023
        arrays[column.source] = coded(texts, indices)
    block.table = pa.table(arrays)
    return block


def _texts(values: pa.Array, column: Column) -> pa.Array:
    """JSON values as a CSV file would spell them, or null. Few need more than their quotes off."""
    texts = pc.if_else(pc.is_in(values, pa.array(["null", "NaN"])), "", pc.ascii_trim(values, '"'))
    complicated = pc.match_substring_regex(values, r"^[\[{]|\\")
    decoded = [_text(DECODER.decode(each), column) for each in values.filter(complicated).tolist()]
    return pc.replace_with_mask(texts, complicated, pa.array(decoded, pa.string()))


def _text(cell: Any, column: Column | None) -> str | None:
    if isinstance(cell, list) and column and column.kind == "list":
        items: list[Any] = [_text(item, None) for item in cell]
        return None if None in items else column.separator.join(items)
    if isinstance(cell, list | dict):
        return None
    return cell if isinstance(cell, str) else "" if cell is None else str(cell).lower()
