"""Sample data files and detect how to read them, before there is a config."""

import math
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
from pipeline.reading.sources import SPARSE_FORMATS, has_weights, pieces_of, whole_file
from pipeline.runtime import files, listing

SAMPLE_ROWS = 100_000  # enough to infer column types, and quick to analyze
RUN_ROWS = 256  # rows are sampled in consecutive runs, so that groups can be detected
# To keep sampling quick, a larger input is read only from the starts of a few files.
FULL_READ_BYTES, MAX_SAMPLED_FILES = 200_000_000, 16
OVERSAMPLING = 5  # those starts hold this many times the sample, so that it is spread out
SAMPLE_SLACK = 1.5  # halving the sample at this size leaves it near `SAMPLE_ROWS`
ITEM_BREAK = "\x1e"  # separates the items of a stored list
MAX_NESTED_KEYS = 200  # per column, since a map keyed by ids would give endless columns
PROBE_ROWS = 1000  # the first rows of a Parquet file, read to find map keys and vectors


@dataclass
class Sample:
    """Sampled rows, and what reading them showed about the files."""

    settings: dict[str, Any]  # the `data` settings needed to read the files
    table: pa.Table = None  # as text, and evenly spread over the rows that were read
    rows: int = 0  # the number of rows read, including rejects
    rejects: list[str] = field(default_factory=list)
    whole: bool = True  # whether every row of the input was read
    lists: set[str] = field(default_factory=set)  # columns that are stored as lists
    vectors: dict[str, pa.Array] = field(default_factory=dict)  # example cells of float lists


def sample_files(pattern: str, label: str | None) -> Sample:
    """Sample the files. `label` is a required column's name, or its index if there is no header."""
    paths = [path for path in listing.expand([pattern]) if start_of(path).strip()]
    if not paths:
        raise UserError(f"{pattern} is empty")
    settings: dict[str, Any] = {}
    if (file_format := format_of(paths[0], None)) in SPARSE_FORMATS:
        settings["format"], label = file_format, "label"
    elif file_format == "csv" and (names := _positional_names(paths[0], label)):
        settings["columns"], label = names, label and "label"
    sample = _read(paths, settings, label)
    if any("not closed" in reason for reason in sample.rejects):
        unquoted = _read(paths, settings | {"quoted": False}, label)
        sample = min(sample, unquoted, key=lambda each: len(each.rejects))
    if not len(sample.table):
        reason = f": {sample.rejects[0]}" if sample.rejects else ""
        raise UserError(f"{paths[0]} has no readable rows{reason}")
    return sample


def _read(paths: list[str], settings: dict[str, Any], label: str | None) -> Sample:
    data = DataConfig(train=paths, label=label or "label", **settings)
    needed = [Column("_label", label, "text")] if label else []
    chunks = [whole_file(path, data, needed) for path in dict.fromkeys([paths[0], paths[-1]])]
    sample = Sample(dict(settings), whole=sum(files.info(p).size for p in paths) <= FULL_READ_BYTES)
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
    sample.table = _subsample(_blocks(paths, data, columns, sample)).select(range(len(names)))
    sample.table = sample.table.rename_columns(names)
    allows_decimal_commas = chunks[0] and chunks[0].dialect and chunks[0].dialect.separator != ","
    if allows_decimal_commas and any(map(_has_decimal_commas, sample.table.columns)):
        sample.settings["decimal"] = ","
    return sample


def _blocks(
    paths: list[str], data: DataConfig, columns: list[Column], sample: Sample
) -> Iterator[Block]:
    chosen = paths if sample.whole else paths[:: math.ceil(len(paths) / MAX_SAMPLED_FILES)]
    for path in chosen:
        before = sample.rows
        for block in read_files([path], data, columns):
            sample.rows += len(block)
            sample.rejects += block.rejects.values()
            yield block
            if not sample.whole and sample.rows - before > OVERSAMPLING * SAMPLE_ROWS / len(chosen):
                break


def _subsample(blocks: Iterator[Block]) -> pa.Table:
    """Keep every n-th run of good rows, doubling n whenever the sample grows too large."""
    parts: list[tuple[pa.Table, np.ndarray]] = []
    seen, stride = 0, 1
    for block in blocks:
        table = block.only(block.good).table
        parts.append((table, (seen + np.arange(len(table))) // RUN_ROWS))
        seen += len(table)
        while seen / stride > SAMPLE_ROWS * SAMPLE_SLACK:
            stride *= 2
        kept = [(table, runs, runs % stride == 0) for table, runs in parts]
        parts = [(t, runs) if k.all() else (t.filter(k), runs[k]) for t, runs, k in kept]
        parts[-1] = plain_table(parts[-1][0]), parts[-1][1]
    if not parts:
        raise UserError("the data has a header but no rows")
    return pa.concat_tables([table for table, _ in parts])


def _column_names(chunk: Chunk, sample: Sample) -> list[str]:
    """List a file's usable columns, and record its list and vector columns in `sample`."""
    external = [
        *listing.partition_values(chunk.path),
        *({"qid"} & set(listing.side_files(chunk.path))),
    ]
    if chunk.format in SPARSE_FORMATS:
        return ["label", "qid"]
    if chunk.dialect:
        return [*chunk.dialect.names, *external]
    if chunk.format == "parquet":
        file = pq.ParquetFile(files.open_file(chunk.path))
        start = next(file.iter_batches(PROBE_ROWS), None) or file.schema_arrow.empty_table()
        maps = [
            (leaf.name, leaf.cells)
            for leaf in parquet.leaves(start, None)
            if pa.types.is_map(leaf.cells.type)
        ]
        keys = [
            f"{name}.{key}"
            for name, cells in maps
            for key in cells.keys.unique()[:MAX_NESTED_KEYS].tolist()
        ]
        names = []
        for name, _, cells in parquet.leaves(start, keys):
            items = cells.flatten() if pa.types.is_nested(cells.type) else cells
            if items is not cells and pa.types.is_floating(items.type):
                sample.vectors[name] = cells
            elif items is not cells:
                sample.lists.add(name)
            if _is_text(items):
                names.append(name)
        return names + external
    objects = json_lines.Objects(next(pieces_of(chunk, limits.RECORD_BYTES)))
    nested = (json_lines.inner_paths(*pair) for pair in objects.values(objects.names).items())
    found = objects.find([name for paths in nested for name in list(paths)[:MAX_NESTED_KEYS]])
    for name, cells in list(found.items()):
        if pc.match_substring_regex(cells, r"^\[\s*\[").true_count:
            del found[name]
        elif pc.match_substring_regex(cells, r"^[\[{]").true_count:
            sample.lists.add(name)
    return [*found, *external]


def _is_text(cells: pa.Array) -> bool:
    """Return whether the cells cast to text, which nested lists and binary data do not."""
    try:
        return len(cells.cast(pa.string())) == len(cells)
    except pa.ArrowException:
        return False


def _positional_names(path: str, label: str | None) -> list[str] | None:
    """Generate column names for a file with no header. Return None if it has a header."""
    if label and not label.isdecimal():
        return None
    candidates = dialects.candidate_dialects(
        start_of(path), DataConfig(train=[path], label="label")
    )
    label_index = int(label or -1)

    def likelihood(line: dialects.Dialect) -> tuple[Any, ...]:
        cell = line.names[label_index] if label_index < len(line.names) else " "
        is_table, fits, *rest = line.likelihood
        # A separator inside the label's cell suggests that the line was split on the wrong one.
        label_is_clean = not (label and re.search(r"[\s;|]|::|,.*,", cell.strip()))
        return is_table, fits, label_is_clean, *rest

    first = max(candidates, key=likelihood)
    cells = list(first.names)
    later = (
        n.names
        for n in candidates
        if n.separator == first.separator and n.header_line > first.header_line
    )
    # The first line is data if it is all numbers, or equals a later line apart from its digits.
    shapes = {re.sub(r"\d+", "0", " ".join(names)) for names in later}
    is_row = all(map(dialects.NUMERAL.fullmatch, cells)) or (
        re.search(r"\d", "".join(cells)) and re.sub(r"\d+", "0", " ".join(cells)) in shapes
    )
    if cells == [str(index) for index in range(len(cells))] or not (label or is_row):
        return None
    if label_index >= len(cells):
        raise UserError(
            f"{path} has {len(cells)} columns, numbered from 0, so no column {label_index}"
        )
    return ["label" if index == label_index else f"c{index}" for index in range(len(cells))]


def _has_decimal_commas(column: pa.ChunkedArray) -> bool:
    """Return whether all cells are numbers, and some comma cannot be a thousands separator."""
    numbers = np.asarray(pc.match_substring_regex(column, r"^(-?\d+(,\d+)?)?$"))
    return bool(
        numbers.all() and pc.any(pc.match_substring_regex(column, r",(\d\d?|\d{4,})$")).as_py()
    )
