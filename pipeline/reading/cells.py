"""From the cells of any format to text and numbers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config import DataConfig, limits
from pipeline.errors import UserError
from pipeline.reading.block import Block, Column
from pipeline.reading.coded import coded, distinct_of

DECIMAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
NUMBER = rf"^(?:{DECIMAL}|[-+]?inf(?:inity)?)$"
NO_NUMBER = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n"])
DAY_OR_MONTH_FIRST = r"\s*\d{1,2}[/.-]\d{1,2}[/.-]"
FLOAT32_MAX = float(np.finfo(np.float32).max)

Reject = Callable[[np.ndarray, str], None]  # which cells, and their fault


def typed(block: Block, columns: Sequence[Column], data: DataConfig) -> Block:
    """`block` with coded strings or float64 under each column's name, and its faults noted."""
    result = replace(block, rejects=dict(block.rejects))
    arrays = {}
    for column in columns:
        if column.source in block.table.column_names:
            cells = block.table[column.source]
            try:
                arrays[column.name] = _typed_column(cells, column, data, result)
            except pa.ArrowException as error:
                raise UserError(
                    f"cannot read the {cells.type} column {column.source!r} as {column.kind}: "
                    f"{error}"
                ) from None
    result.table = pa.table(arrays)
    return result


def _typed_column(
    cells: pa.ChunkedArray, column: Column, data: DataConfig, block: Block
) -> pa.Array:
    if column.kind == "list" and pa.types.is_nested(cells.type):
        cells = as_text(cells.combine_chunks(), column.separator)
    values, indices = distinct_of(cells)

    def reject(bad: np.ndarray, fault: str) -> None:
        def reason(row: int) -> str:
            return f"{column.source}: {values[indices[row]].as_py() or ''!r:.60} {fault}"

        if bad.any():
            block.reject(bad[indices], reason)

    return coded(_convert(values, column, data, reject), indices)


def _convert(cells: pa.Array, column: Column, data: DataConfig, reject: Reject) -> pa.Array:
    if column.kind == "text":
        return as_text(cells)
    if column.kind == "list":
        text = as_text(cells)
        if (pc.max(pc.binary_length(text)).as_py() or 0) >= limits.VALUES_PER_CELL:
            counts = np.asarray(pc.count_substring(text, column.separator)) + 1
            reject(counts > limits.VALUES_PER_CELL, f"has over {limits.VALUES_PER_CELL:,} values")
        return text
    if column.kind == "time":
        times = as_times(cells, data.time_format)
        reject(
            ~np.isfinite(times), "is not an unambiguous time (data.time_format can give its form)"
        )
        return pa.array(times)
    if column.kind in ("label", "binary"):
        return pa.array(_checked_labels(cells, column, data, reject))
    numbers, unreadable = as_numbers(cells, data.decimal)
    if column.kind == "number":
        if unreadable.any():
            unreadable &= ~_among(cells, data.missing)
            commas = np.asarray(pc.match_substring_regex(as_text(cells), r"^\s*[-+]?\d+,\d+\s*$"))
            reject(unreadable & commas, "is not a number (for a decimal comma, set data.decimal)")
        reject(unreadable, "is not a number (data.missing can name such a word)")
    else:
        reject(~((numbers >= 0) & (numbers <= FLOAT32_MAX)), "is not a weight of 0 or more")
    return pa.array(numbers)


def _checked_labels(
    cells: pa.Array, column: Column, data: DataConfig, reject: Reject
) -> np.ndarray:
    labels = as_labels(cells, data)
    if data.positive or data.negative:
        reject(np.isnan(labels), "is neither data.positive nor data.negative")
    reject(~(np.abs(labels) <= FLOAT32_MAX), "is not a label (data.positive can name a class)")
    low, high = data.label_range or (-np.inf, np.inf)
    reject((labels < low) | (labels > high), "is outside data.label_range")
    if column.kind == "binary":
        hint = "for counts, write `data.negative: 0`; for ratings, `train.objective: squared`"
        reject(~np.isin(labels, (-1, 0, 1)), f"is not 0/1, -1/+1 or true/false ({hint})")
    return labels


def as_labels(cells: pa.Array, data: DataConfig) -> np.ndarray:
    """Numbers, or 1 and 0 for the classes that the config names. NaN for all else."""
    if not (data.positive or data.negative):
        return as_numbers(cells, data.decimal)[0]
    positive = _among(cells, data.positive) if data.positive else as_numbers(cells)[0] > 0
    negative = _among(cells, data.negative) if data.negative else ~positive & ~_among(cells, [""])
    return np.select([negative, positive], [0, 1], np.nan)


def plain_spelling(cells: pa.Array) -> pa.Array:
    """Without what tools change unasked: letter case, outer spaces, and `.0` after a number."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(as_text(cells)))
    return pc.replace_substring_regex(text, r"^\+?(-?\d+)(\.0+)?$", r"\1")


def _among(cells: pa.Array, spellings: Sequence[str] | None) -> np.ndarray:
    wanted = plain_spelling(pa.array(spellings or [], pa.string()))
    return np.asarray(pc.is_in(plain_spelling(cells), wanted))


def as_text(cells: pa.Array, separator: str | None = None) -> pa.Array:
    """Cells as a CSV file would spell them; a list is joined by `separator`. Missing is ""."""
    if separator and pa.types.is_nested(cells.type):
        is_list = hasattr(cells.type, "value_type")
        lists = cells.cast(pa.list_(cells.type.value_type)) if is_list else cells
        lengths = pc.list_value_length(lists).fill_null(0)
        offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
        return pc.binary_join(
            pa.ListArray.from_arrays(offsets, as_text(lists.flatten())), separator
        )
    if pa.types.is_decimal(cells.type):  # Arrow would spell 0 as 0E-9
        text = cells.cast(pa.string()).fill_null("")
        odd = pc.match_substring(text, "E")
        spelt = pa.array([f"{number:f}" for number in cells.filter(odd).to_pylist()], pa.string())
        return pc.replace_substring_regex(pc.replace_with_mask(text, odd, spelt), r"\.0+$", "")
    if pa.types.is_floating(cells.type):
        # Ids become floats when pandas meets a gap, and Arrow would spell big ones as 1e+10.
        whole = pc.and_(pc.equal(cells, pc.floor(cells)), pc.less(pc.abs(cells), 2.0**63))
        digits = pc.if_else(whole, cells, 0).cast(pa.int64(), safe=False).cast(pa.string())
        cells = pc.if_else(whole, digits, pc.if_else(pc.is_nan(cells), "", cells.cast(pa.string())))
    return cells.cast(pa.string()).fill_null("")


def as_numbers(cells: pa.Array, decimal: str = ".") -> tuple[np.ndarray, np.ndarray]:
    """Cells as float64 with NaN for missing, and which ones are text that is no number."""
    unreadable = np.zeros(len(cells), bool)
    if pa.types.is_temporal(cells.type):
        raise pa.ArrowInvalid("a date is no number. Make the field categorical")
    if pa.types.is_string(cells.type):
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
    if decimal == "," and pa.types.is_string(cells.type):
        # Beside decimal commas a point groups thousands, or is a slip: neither is guessed at.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    try:
        numbers = cells.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        text = pc.utf8_lower(pc.utf8_trim_whitespace(as_text(cells)))
        for words, digit in ((["true", "yes"], "1"), (["false", "no"], "0")):
            text = pc.if_else(pc.is_in(text, pa.array(words)), digit, text)
        readable = pc.match_substring_regex(text, NUMBER)
        unreadable = ~np.asarray(pc.or_(readable, pc.is_in(text, NO_NUMBER)))
        numbers = pc.if_else(readable, text, None).cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False), unreadable


def as_times(cells: pa.Array, time_format: str | None) -> np.ndarray:
    """Numbers as they are and dates as seconds since 1970; NaN where it is neither."""
    if pa.types.is_temporal(cells.type):
        return _seconds(cells)
    if not (time_format or pa.types.is_string(cells.type)):
        return as_numbers(cells)[0]
    given = pc.if_else(pc.equal(written := as_text(cells), ""), None, written)
    for usual in (
        () if time_format else (pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC"))
    ):
        with suppress(pa.ArrowInvalid):
            given[:10].cast(usual)  # a cast that fails takes long to do so
            return as_times(given.cast(usual), None)
    return _written_times(written, time_format)


def _seconds(stamps: pa.Array) -> np.ndarray:
    micros = stamps.cast(pa.timestamp("us", getattr(stamps.type, "tz", None)), safe=False)
    return micros.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6


def _written_times(written: pa.Array, time_format: str | None) -> np.ndarray:
    import pandas as pd

    text = written.to_pandas().str.strip()
    times = np.full(len(text), np.nan)
    if not time_format:
        times[:] = as_numbers(written)[0]
        text = text.mask(text.str.match(DAY_OR_MONTH_FIRST) | ~text.str.contains(r"\d{4}"))
    for form in [time_format] if time_format else ["ISO8601", "mixed"]:
        open_ = np.isnan(times)
        try:
            dates = pd.to_datetime(text[open_], format=form, utc=True, errors="coerce")
        except ValueError as error:
            raise UserError(f"cannot read times as {form}: {error}") from None
        times[open_] = _seconds(pa.array(dates.to_numpy("datetime64[us]"), from_pandas=True))
    return times
