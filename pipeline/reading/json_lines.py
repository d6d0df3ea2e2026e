"""Parse JSON Lines. DuckDB extracts the keys, and only distinct values are decoded."""

import difflib
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError, suggest
from pipeline.reading.block import WRAPPERS, Block, Column, fold, inner_name, matching_indices
from pipeline.reading.dictionaries import dictionary_array, distinct_of
from pipeline.reading.framing import NOT_UTF8, Piece
from pipeline.runtime.libraries import duckdb

RENAME_SIMILARITY = 0.7  # stricter than difflib's default, because a match is an error
# Numbers stay text, so that long ids keep all their digits.
DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda name: None if name == "NaN" else name
)


class Objects:
    """The lines of a piece that are valid JSON objects, and the keys that they use."""

    def __init__(self, piece: Piece) -> None:
        not_utf8 = piece.not_utf8()
        kept = ~piece.blank & ~not_utf8
        lines, text = piece.lines[kept], piece.text_of(kept)
        layouts, indices = distinct_of(_query(text, "try(to_json(json_keys(line)))"))
        keys = [json.loads(layout) if layout else None for layout in layouts.to_pylist()]
        self.names = list(dict.fromkeys(chain(*filter(None, keys))))  # in the order of the file
        unique_keys = np.array(
            [each is not None and len(set(each)) == len(each) for each in keys], bool
        )
        good = unique_keys[indices] & np.asarray(pc.match_substring_regex(text, r"^\s*\{"))
        self.rejects = dict.fromkeys(piece.lines[not_utf8].tolist(), NOT_UTF8)
        self.rejects |= dict.fromkeys(lines[~good].tolist(), "not one JSON object with unique keys")
        self.lines, self.text = lines[good], text if good.all() else text.filter(good)

    def values(self, keys: Sequence[str]) -> dict[str, pa.Array]:
        """Extract each key as JSON text, so that long ids keep their digits and types can mix."""
        # DuckDB's struct members ignore case, so keys that differ only in case need another query.
        struct = dict.fromkeys({key.lower(): key for key in keys if key}.values(), "JSON")
        if not struct:
            return {}
        cells = _query(self.text, "json_transform(line, $1)", json.dumps(struct)).flatten()
        others = self.values([key for key in keys if key not in struct])
        return dict(zip(struct, cells, strict=True)) | others

    def find(self, sources: Sequence[str]) -> dict[str, pa.Array]:
        """Like `values`, but ignore letter case and accept paths such as `device.model`."""
        names = self.names
        keys = {source: [names[at] for at in matching_indices(source, names)] for source in sources}
        paths = [source for source in sources if not keys[source]]
        outer = [key for key in names if any(fold(p).startswith(f"{fold(key)}.") for p in paths)]
        cells = self.values(list({*chain(*keys.values()), *outer}))
        found = {s: pc.coalesce(*map(cells.get, keys[s])) for s in sources if keys[s]}
        for key in outer:
            values, indices = distinct_of(cells[key])
            inner = inner_paths(key, values)
            for source in paths:
                if matches := matching_indices(source, list(inner)):
                    path = list(inner.values())[matches[0]]
                    extracted = _query(values, "to_json(json_extract(line, $1))", path)
                    found[source] = extracted.take(indices)
        return found


def inner_paths(key: str, values: pa.Array) -> dict[str, str]:
    """Map the dotted name of each leaf nested under `key` to its JSONPath."""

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
    nested = objects if len(objects) else values.filter(pc.starts_with(values, "["))
    if not len(nested):
        return {key: "$"}
    structure = json.loads(_query(nested, "json_group_structure(line::JSON)")[0].as_py())
    return dict(leaves(key, "$", structure))


def _query(lines: pa.Array, expression: str, *parameters: object) -> pa.Array:
    with duckdb.connect(config={"threads": 1}) as database:
        database.register("lines", pa.table({"line": lines}))
        result = database.sql(f"SELECT {expression} FROM lines", params=parameters)
        return result.to_arrow_table()[0].combine_chunks()


def check_keys(piece: Piece, path: str, columns: Sequence[Column]) -> list[str]:
    """Return the sources that the piece has. Raise if it has none, or if one looks renamed."""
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
        for similar in difflib.get_close_matches(source, unused, n=1, cutoff=RENAME_SIMILARITY):
            raise UserError(
                f"{path} has the key {similar!r} and no {source!r}. If it was renamed, set the "
                f"field's `column`; if not, give the first row a {source!r} of null"
            )
    return list(found)


def parse(piece: Piece, columns: Sequence[Column]) -> Block:
    """Parse the requested columns as text. An absent key is a missing value."""
    objects = Objects(piece)
    block, arrays = Block(None, objects.lines, objects.rejects), {}
    cells = objects.find([column.source for column in columns])
    for column in columns:
        absent = pa.nulls(len(block.lines), pa.string())
        values, indices = distinct_of(cells.get(column.source, absent))
        texts = _texts(values.fill_null("null"), column)
        reason = f"{column.source}: expected one value, but got a list or an object"
        block.reject(np.asarray(texts.is_null())[indices], lambda _: reason)  # noqa: B023
        arrays[column.source] = dictionary_array(texts, indices)
    block.table = pa.table(arrays)
    return block


def _texts(values: pa.Array, column: Column) -> pa.Array:
    """Format JSON values as CSV text, or null if impossible. Most only need unquoting."""
    texts = pc.if_else(pc.is_in(values, pa.array(["null", "NaN"])), "", pc.ascii_trim(values, '"'))
    if column.kind == "vector":  # `as_vectors` parses the JSON text of a list directly
        values = pc.if_else(pc.starts_with(values, "["), "", values)
    needs_decoding = pc.match_substring_regex(values, r"^[\[{]|\\")
    decoded = [
        _text(DECODER.decode(each), column) for each in values.filter(needs_decoding).tolist()
    ]
    return pc.replace_with_mask(texts, needs_decoding, pa.array(decoded, pa.string()))


def _text(cell: Any, column: Column | None) -> str | None:
    """Format one decoded value, or return None if its nesting does not suit the column."""
    while isinstance(cell, dict) and len(cell) == 1 and next(iter(cell)) in WRAPPERS:
        [cell] = cell.values()
    if isinstance(cell, list) and column and column.kind in ("list", "vector"):
        items: list[Any] = [_text(item, None) for item in cell]
        return None if None in items else column.separator.join(items)
    if isinstance(cell, list | dict):
        return None
    if cell is None:
        return ""
    return cell if isinstance(cell, str) else str(cell).lower()
