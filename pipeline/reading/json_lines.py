"""JSON Lines. DuckDB takes each line apart, and only the distinct values are decoded."""

import difflib
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError, suggest
from pipeline.reading.block import WRAPPERS, Block, Column, fold, inner_name, same_name
from pipeline.reading.dictionaries import coded, distinct_of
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

    def find(self, sources: Sequence[str]) -> dict[str, pa.Array]:
        """`values` by a key in any letter case, or by a path such as `device.model`."""
        names = self.names
        keys = {source: [names[at] for at in same_name(source, names)] for source in sources}
        paths = [source for source in sources if not keys[source]]
        outer = [key for key in names if any(fold(p).startswith(f"{fold(key)}.") for p in paths)]
        cells = self.values(list({*chain(*keys.values()), *outer}))
        found = {s: pc.coalesce(*map(cells.get, keys[s])) for s in sources if keys[s]}
        for key in outer:
            values, indices = distinct_of(cells[key])
            inner = inner_paths(key, values)
            for source, at in ((s, at) for s in paths for at in same_name(s, list(inner))[:1]):
                path = list(inner.values())[at]
                found[source] = _query(values, "to_json(json_extract(line, $1))", path).take(
                    indices
                )
        return found


def inner_paths(key: str, values: pa.Array) -> dict[str, str]:
    """The JSONPath of each thing that is nested in a key's values, by its dotted name."""

    def leaves(name: str, path: str, structure: Any) -> Iterator[tuple[str, str]]:
        if isinstance(structure, dict):
            for inner, below in structure.items():
                named = inner_name(name, inner, len(structure))
                yield from leaves(named, f"{path}.{json.dumps(inner, ensure_ascii=False)}", below)
        elif isinstance(structure, list) and isinstance(structure[0], dict):
            yield from leaves(name, f"{path}[*]", structure[0])
        else:
            yield name, path

    objects = values.filter(pc.starts_with(values, "{"))
    if not len(nested := objects if len(objects) else values.filter(pc.starts_with(values, "["))):
        return {key: "$"}
    return dict(
        leaves(key, "$", json.loads(_query(nested, "json_group_structure(line::JSON)")[0].as_py()))
    )


def _query(lines: pa.Array, expression: str, *parameters: object) -> pa.Array:
    with duckdb.connect(config={"threads": 1}) as database:
        database.register("lines", pa.table({"line": lines}))
        result = database.sql(f"SELECT {expression} FROM lines", params=parameters)
        return result.to_arrow_table()[0].combine_chunks()


def check_keys(piece: Piece, path: str, columns: Sequence[Column]) -> list[str]:
    """The sources that it has. Rows with none of ours, or with a renamed one, would be misread."""
    objects = Objects(piece)
    rows, keys, rejects = len(objects.lines), objects.names, list(objects.rejects.values())
    if rejects and not rows:
        raise UserError(f"{path} needs one JSON object on each line: {rejects[0]}")
    found = objects.find([column.source for column in columns])
    absent = [c.source for c in columns if not (c.optional or c.source in found)]
    used = {fold(source) for source in found} | {fold(source).split(".")[0] for source in found}
    unused = [key for key in keys if fold(key) not in used]
    if rows and absent and not found:
        raise UserError(
            f"{path} has none of the keys needed, such as {absent[0]!r}. {suggest(absent[0], keys)}"
        )
    for source in absent:
        for similar in difflib.get_close_matches(source, unused, n=1, cutoff=0.7):
            raise UserError(
                f"{path} has the key {similar!r} and no {source!r}. If it was renamed, set the "
                f"field's `column`; if not, give the first row a {source!r} of null"
            )
    return list(found)


def parse(piece: Piece, columns: Sequence[Column]) -> Block:
    """A key that is absent is a missing value."""
    objects = Objects(piece)
    block, arrays = Block(None, objects.lines, objects.rejects), {}
    cells = objects.find([column.source for column in columns])
    for column in columns:
        absent = pa.nulls(len(block.lines), pa.string())
        values, indices = distinct_of(cells.get(column.source, absent))
        texts = _texts(values.fill_null("null"), column)
        reason = f"{column.source}: a list or an object, and not one value"
        block.reject(np.asarray(texts.is_null())[indices], lambda _: reason)  # noqa: B023
        arrays[column.source] = coded(texts, indices)
    block.table = pa.table(arrays)
    return block


def _texts(values: pa.Array, column: Column) -> pa.Array:
    """JSON values as a CSV file would spell them, or null. Few need more than their quotes off."""
    texts = pc.if_else(pc.is_in(values, pa.array(["null", "NaN"])), "", pc.ascii_trim(values, '"'))
    if column.kind == "vector":  # the text of a list of numbers is read as it is
        values = pc.if_else(pc.starts_with(values, "["), "", values)
    complicated = pc.match_substring_regex(values, r"^[\[{]|\\")
    decoded = [_text(DECODER.decode(each), column) for each in values.filter(complicated).tolist()]
    return pc.replace_with_mask(texts, complicated, pa.array(decoded, pa.string()))


def _text(cell: Any, column: Column | None) -> str | None:
    while isinstance(cell, dict) and len(cell) == 1 and next(iter(cell)) in WRAPPERS:
        [cell] = cell.values()
    if isinstance(cell, list) and column and column.kind in ("list", "vector"):
        items: list[Any] = [_text(item, None) for item in cell]
        return None if None in items else column.separator.join(items)
    if isinstance(cell, list | dict):
        return None
    return cell if isinstance(cell, str) else "" if cell is None else str(cell).lower()
