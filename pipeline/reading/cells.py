"""Convert the raw cells of any file format to each column's type, and reject invalid ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config import DataConfig, limits
from pipeline.errors import UserError
from pipeline.reading.block import Block, Column
from pipeline.reading.conversions import NO_NUMBER, as_numbers, as_text
from pipeline.reading.dictionaries import dictionary_array, distinct_of
from pipeline.reading.times import as_times
from pipeline.reading.vectors import as_vectors

FLOAT32_MAX = float(np.finfo(np.float32).max)

Reject = Callable[[np.ndarray, str], None]  # takes a mask of bad cells and the reason


def typed(block: Block, columns: Sequence[Column], data: DataConfig) -> Block:
    """Convert each column to dictionary-encoded values of its kind, and record bad rows."""
    result = replace(block, rejects=dict(block.rejects))
    arrays = {}
    converted: dict[Column, pa.Array] = {}
    for column in columns:
        if column.source in block.table.column_names:
            cells = block.table[column.source]
            # Columns that read a source alike share one conversion. `_time` has stricter rules.
            key = replace(column, name="_time" if column.name == "_time" else "")
            try:
                if key not in converted:
                    converted[key] = _convert_column(cells, column, data, result)
                arrays[column.name] = converted[key]
            except pa.ArrowException as error:
                raise UserError(
                    f"cannot read the {cells.type} column {column.source!r} as {column.kind}: "
                    f"{error}"
                ) from None
    result.table = pa.table(arrays)
    return result


def _convert_column(
    cells: pa.ChunkedArray, column: Column, data: DataConfig, block: Block
) -> pa.Array:
    if column.kind == "list" and pa.types.is_nested(cells.type):
        cells = as_text(cells.combine_chunks(), column.separator)
    values, indices = distinct_of(cells)

    def reject(bad: np.ndarray, problem: str) -> None:
        def reason(row: int) -> str:
            return f"{column.source}: {values[indices[row]].as_py() or ''!r:.60} {problem}"

        if bad.any():
            block.reject(bad[indices], reason)

    return dictionary_array(_convert(values, column, data, reject), indices)


def _convert(cells: pa.Array, column: Column, data: DataConfig, reject: Reject) -> pa.Array:
    if column.kind == "text":
        return as_text(cells)
    if column.kind == "list":
        text = as_text(cells)
        if (pc.max(pc.binary_length(text)).as_py() or 0) >= limits.VALUES_PER_CELL:
            counts = np.asarray(pc.count_substring(text, column.separator)) + 1
            reject(counts > limits.VALUES_PER_CELL, f"has over {limits.VALUES_PER_CELL:,} values")
        return text
    if column.kind == "vector":
        vectors, bad = as_vectors(cells, int(column.form or 0))
        reject(bad, f"is not a list of {column.form} numbers")
        return vectors
    if column.kind == "time":
        times = as_times(cells, str(column.form) if column.form else None)
        bad = ~np.isfinite(times)
        key = "data.time_format" if column.name == "_time" else "the field's format"
        if bad.any() and column.name != "_time":  # a time field may be missing, unlike data.time
            bad &= ~_is_one_of(cells, [*NO_NUMBER.to_pylist(), "nat"])
        reject(bad, f"is not an unambiguous time (set {key})")
        return pa.array(times)
    if column.kind in ("label", "binary"):
        return pa.array(_checked_labels(cells, column, data, reject))
    numbers, unreadable = as_numbers(cells, data.decimal)
    if column.kind == "number":
        if unreadable.any():
            unreadable &= ~_is_one_of(cells, data.missing)
            commas = np.asarray(pc.match_substring_regex(as_text(cells), r"^\s*[-+]?\d+,\d+\s*$"))
            reject(unreadable & commas, "is not a number (for a decimal comma, set data.decimal)")
        reject(unreadable, "is not a number")
    else:
        reject(~((numbers >= 0) & (numbers <= FLOAT32_MAX)), "is not a weight of 0 or more")
    return pa.array(numbers)


def _checked_labels(
    cells: pa.Array, column: Column, data: DataConfig, reject: Reject
) -> np.ndarray:
    labels = as_labels(cells, data)
    if data.positive or data.negative:
        reject(np.isnan(labels), "is neither data.positive nor data.negative")
    reject(~(np.abs(labels) <= FLOAT32_MAX), "is not a label (for class names, set data.positive)")
    low, high = data.label_range or (-np.inf, np.inf)
    reject((labels < low) | (labels > high), "is outside data.label_range")
    if column.kind == "binary":
        hint = "for counts, write `data.negative: 0`; for ratings, `train.objective: squared`"
        reject(~np.isin(labels, (-1, 0, 1)), f"is not 0/1, -1/+1 or true/false ({hint})")
    return labels


def as_labels(cells: pa.Array, data: DataConfig) -> np.ndarray:
    """Parse labels as numbers, or as 1 and 0 if the config names classes. Invalid ones are NaN."""
    if not (data.positive or data.negative):
        return as_numbers(cells, data.decimal)[0]
    positive = _is_one_of(cells, data.positive) if data.positive else as_numbers(cells)[0] > 0
    negative = (
        _is_one_of(cells, data.negative) if data.negative else ~positive & ~_is_one_of(cells, [""])
    )
    return np.select([negative, positive], [0, 1], np.nan)


def normalize_text(cells: pa.Array) -> pa.Array:
    """Normalize what data tools often alter: letter case, outer spaces and a trailing `.0`."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(as_text(cells)))
    return pc.replace_substring_regex(text, r"^\+?(-?\d+)(\.0+)?$", r"\1")


def _is_one_of(cells: pa.Array, spellings: Sequence[str] | None) -> np.ndarray:
    wanted = normalize_text(pa.array(spellings or [], pa.string()))
    return np.asarray(pc.is_in(normalize_text(cells), wanted))
