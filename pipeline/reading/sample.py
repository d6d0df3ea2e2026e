"""A look at files for which there is no config yet."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.config import DataConfig, limits
from pipeline.errors import UserError
from pipeline.reading import Block, Chunk, Column, dialects, json_lines, parquet, read_files
from pipeline.reading.block import locate
from pipeline.reading.dictionaries import plain_table
from pipeline.reading.formats import format_of, start_of
from pipeline.reading.sources import SPARSE, has_weights, pieces_of, whole_file
from pipeline.runtime import files, listing

SAMPLE_ROWS, RUN_ROWS = 100_000, 256  # neighbours stay together, so that groups can be seen
WHOLE_BYTES, LARGE_FILES = 200_000_000, 16  # of a larger input, the starts of that many are read
ITEM_BREAK = "\x1e"  # between the items of a stored list
INNER_NAMES = 200


@dataclass
class Sample:
    settings: dict[str, Any]  # those of `data` that it takes to read the files
    table: pa.Table = None  # as text, and evenly spread over the rows that were read
    rows: int = 0  # read, the bad ones included
    rejects: list[str] = field(default_factory=list)
    whole: bool = True  # whether that is all of them
    lists: set[str] = field(default_factory=set)  # columns that are stored as lists
    vectors: dict[str, pa.Array] = field(default_factory=dict)  # some cells of lists of floats


def sample_files(pattern: str, label: str | None) -> Sample:
    """`label` is a column that must be there, or its number in a file with no header."""
    paths = [path for path in listing.expand([pattern]) if start_of(path).strip()]
    if not paths:
        raise UserError(f"{pattern} is empty")
    settings: dict[str, Any] = {}
    if (file_format := format_of(paths[0], None)) in SPARSE:
        settings["format"], label = file_format, "label"
    elif file_format == "csv" and (names := _positional_names(paths[0], label)):
        settings["columns"], label = names, label and "label"
    sample = _read(paths, settings, label)
    if any("not closed" in reason for reason in sample.rejects):
        unquoted = _read(paths, settings | {"quoted": False}, label)
        sample = min(sample, unquoted, key=lambda each: len(each.rejects))
    if not len(sample.table):
        raise UserError(
            f"{paths[0]} has no readable rows" + "".join(f": {r}" for r in sample.rejects[:1])
        )
    return sample


def _read(paths: list[str], settings: dict[str, Any], label: str | None) -> Sample:
    data = DataConfig(train=paths, label=label or "label", **settings)
    needed = [Column("_label", label, "text")] if label else []
    chunks = [whole_file(path, data, needed) for path in dict.fromkeys([paths[0], paths[-1]])]
    sample = Sample(dict(settings), whole=sum(files.info(p).size for p in paths) <= WHOLE_BYTES)
    first, last = (_column_names(chunk, sample) for chunk in (chunks[0], chunks[-1]) if chunk)
    is_json = chunks[0] and chunks[0].format == "jsonl"
    shared = first + last if is_json else [name for name in first if name in last]
    names = [name for name in dict.fromkeys(shared) if name.strip() and name not in sample.vectors]
    if len(names) > limits.FIELDS:
        raise UserError(f"there are {len(names):,} columns; the limit is {limits.FIELDS:,} fields")
    if label:
        sample.settings["label"] = names[locate(needed, names, paths[0])[label]]
    if data.format == "libsvm" and has_weights(paths, data):
        sample.settings["weight"] = "weight"
    columns = [Column(f"_{name}", name, "list", ITEM_BREAK, bool(is_json)) for name in names]
    columns += [Column("_weight", "weight", "text")] if "weight" in sample.settings else []
    sample.table = _spread(_blocks(paths, data, columns, sample)).select(range(len(names)))
    sample.table = sample.table.rename_columns(names)
    commas_are_free = chunks[0] and chunks[0].dialect and chunks[0].dialect.separator != ","
    if commas_are_free and any(map(_has_decimal_commas, sample.table.columns)):
        sample.settings["decimal"] = ","
    return sample


def _blocks(
    paths: list[str], data: DataConfig, columns: list[Column], sample: Sample
) -> Iterator[Block]:
    chosen = paths if sample.whole else paths[:: -(-len(paths) // LARGE_FILES)]
    for path in chosen:
        before = sample.rows
        for block in read_files([path], data, columns):
            sample.rows += len(block)
            sample.rejects += block.rejects.values()
            yield block
            if not sample.whole and sample.rows - before > 5 * SAMPLE_ROWS / len(chosen):
                break


def _spread(blocks: Iterator[Block]) -> pa.Table:
    """Every n-th run of good rows, where n doubles whenever they become too many."""
    parts: list[tuple[pa.Table, np.ndarray]] = []
    seen, stride = 0, 1
    for block in blocks:
        table = block.only(block.good).table
        parts.append((table, (seen + np.arange(len(table))) // RUN_ROWS))
        seen += len(table)
        while seen / stride > SAMPLE_ROWS * 1.5:
            stride *= 2
        kept = [(table, runs, runs % stride == 0) for table, runs in parts]
        parts = [(t, runs) if k.all() else (t.filter(k), runs[k]) for t, runs, k in kept]
        parts[-1] = plain_table(parts[-1][0]), parts[-1][1]
    if not parts:
        raise UserError("there is a header, but no row")
    return pa.concat_tables([table for table, _ in parts])


def _column_names(chunk: Chunk, sample: Sample) -> list[str]:
    """Also notes the lists and vectors among them."""
    outside = [
        *listing.partition_values(chunk.path),
        *({"qid"} & set(listing.side_files(chunk.path))),
    ]
    if chunk.format in SPARSE:
        return ["label", "qid"]
    if chunk.dialect:
        return [*chunk.dialect.names, *outside]
    if chunk.format == "parquet":
        file = pq.ParquetFile(files.open_file(chunk.path))
        start = next(file.iter_batches(1000), None) or file.schema_arrow.empty_table()
        maps = [
            (leaf.name, leaf.cells)
            for leaf in parquet.leaves(start, None)
            if pa.types.is_map(leaf.cells.type)
        ]
        keys = [
            f"{name}.{key}"
            for name, cells in maps
            for key in cells.keys.unique()[:INNER_NAMES].tolist()
        ]
        names = []
        for name, _, cells in parquet.leaves(start, keys):
            items = cells.flatten() if pa.types.is_nested(cells.type) else cells
            if items is not cells and pa.types.is_floating(items.type):
                sample.vectors[name] = cells
            elif items is not cells:
                sample.lists.add(name)
            names += [name] if _is_text(items) else []
        return names + outside
    objects = json_lines.Objects(next(pieces_of(chunk, limits.RECORD_BYTES)))
    nested = (json_lines.inner_paths(*pair) for pair in objects.values(objects.names).items())
    found = objects.find([name for paths in nested for name in list(paths)[:INNER_NAMES]])
    for name, cells in list(found.items()):
        if pc.match_substring_regex(cells, r"^\[\s*\[").true_count:
            del found[name]
        elif pc.match_substring_regex(cells, r"^[\[{]").true_count:
            sample.lists.add(name)
    return [*found, *outside]


def _is_text(cells: pa.Array) -> bool:
    """Lists of lists are not, nor are pictures and other bytes."""
    try:
        return len(cells.cast(pa.string())) == len(cells)
    except pa.ArrowException:
        return False


def _positional_names(path: str, label: str | None) -> list[str] | None:
    """Names for the columns of a file with no header. None if it has one."""
    if label and not label.isdecimal():
        return None
    lines, at = (
        dialects.readings(start_of(path), DataConfig(train=[path], label="label")),
        int(label or -1),
    )

    def likelihood(line: dialects.Dialect) -> tuple[Any, ...]:
        cell = line.names[at] if at < len(line.names) else " "
        is_table, fits, *rest = line.likelihood
        return is_table, fits, not (label and re.search(r"[\s;|]|::|,.*,", cell.strip())), *rest

    first = max(lines, key=likelihood)
    cells = list(first.names)
    later = (
        n.names
        for n in lines
        if n.separator == first.separator and n.header_line > first.header_line
    )
    shapes = {re.sub(r"\d+", "0", " ".join(names)) for names in later}
    is_row = all(map(dialects.NUMERAL.fullmatch, cells)) or (
        re.search(r"\d", "".join(cells)) and re.sub(r"\d+", "0", " ".join(cells)) in shapes
    )
    if cells == [str(index) for index in range(len(cells))] or not (label or is_row):
        return None
    if at >= len(cells):
        raise UserError(f"{path} has {len(cells)} columns, counted from 0, so no column {at}")
    return ["label" if index == at else f"c{index}" for index in range(len(cells))]


def _has_decimal_commas(column: pa.ChunkedArray) -> bool:
    """Every cell is a number with a comma or none, and some comma cannot be grouping thousands."""
    numbers = np.asarray(pc.match_substring_regex(column, r"^(-?\d+(,\d+)?)?$"))
    return bool(
        numbers.all() and pc.any(pc.match_substring_regex(column, r",(\d\d?|\d{4,})$")).as_py()
    )
