"""A look at a file for which there is no config yet."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.config import DataConfig
from pipeline.errors import UserError
from pipeline.reading import delimited, json_lines
from pipeline.reading.block import Column, locate
from pipeline.reading.coded import plain_table
from pipeline.reading.sources import Chunk, format_of, pieces_of, read_files, start_of, whole_file
from pipeline.runtime import files

SAMPLE_ROWS = 100_000


def sample_file(path: str, label: str) -> tuple[pa.Table, str, dict[str, Any]]:
    """The first rows as text, the label's name in the file, and the `data` settings they need."""
    file_format = format_of(path, None)
    settings: dict[str, Any] = {}
    by_position = file_format == "csv" and label.isdecimal()
    if by_position and (names := _positional_names(path, int(label))):
        settings["columns"], label = names, "label"
    data = DataConfig(train=[path], label=label, **settings)
    chunk = whole_file(path, data, [Column("_label", label, "text")])
    if chunk is None:
        raise UserError(f"{path} is empty")
    if file_format in ("libsvm", "libffm"):
        settings["format"], label = file_format, "label"
    names = [name for name in dict.fromkeys(_column_names(chunk)) if name.strip()]
    label = names[locate([Column("_label", label, "text")], names, path)[label]]
    tables, rows = [], 0
    for block in read_files([path], data, [Column(name, name, "list") for name in names]):
        tables.append(plain_table(block.only(block.good).table))
        if (rows := rows + len(tables[-1])) >= SAMPLE_ROWS:
            break
    if not rows:
        raise UserError(f"{path} has no readable rows")
    table = pa.concat_tables(tables)
    commas_are_free = chunk.dialect and chunk.dialect.separator != ","
    if commas_are_free and any(map(_has_decimal_commas, table.columns)):
        settings["decimal"] = ","
    return table, label, settings


def _column_names(chunk: Chunk) -> list[str]:
    if chunk.dialect:
        return list(chunk.dialect.names)
    if chunk.format == "parquet":
        schema = pq.read_schema(files.open_file(chunk.path))
        return [field.name for field in schema if not re.search(r"struct<|map<", str(field.type))]
    if chunk.format != "jsonl":
        return ["label", "qid"]
    objects = json_lines.Objects(next(pieces_of(chunk)))
    cells = objects.values(objects.names)
    return [
        name for name in objects.names if name and not pc.starts_with(cells[name], "{").true_count
    ]


def _positional_names(path: str, label: int) -> list[str] | None:
    """Names for a file with no header, or None if its header is 0, 1, 2 and so on."""
    lines = delimited.readings(start_of(path), path, DataConfig(train=[path], label="label"))
    cells = max((line.names for line in lines), key=len, default=())
    if list(cells) == [str(index) for index in range(len(cells))]:
        return None
    if label >= len(cells):
        raise UserError(f"{path} has {len(cells)} columns, counted from 0, so no column {label}")
    return ["label" if index == label else f"c{index}" for index in range(len(cells))]


def _has_decimal_commas(column: pa.ChunkedArray) -> bool:
    """Every cell is a number with a comma or none, and some comma cannot be grouping thousands."""
    numbers = np.asarray(pc.match_substring_regex(column, r"^(-?\d+(,\d+)?)?$"))
    return bool(
        numbers.all() and pc.any(pc.match_substring_regex(column, r",(\d\d?|\d{4,})$")).as_py()
    )
