"""Parse dates, timestamps and Unix times."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from pipeline.reading.conversions import as_numbers, as_text

DAY_OR_MONTH_FIRST = r"\s*\d{1,2}[/.-]\d{1,2}[/.-]"
UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # Unix time formats: ticks per second
# A Unix time with no format is in s, ms, us or ns, by its magnitude: 1e11 is the year 5138 in
# seconds, but 1973 in milliseconds.
UNIT_BOUNDS = [1e11, 1e14, 1e17]
DIGIT_FORMATS = {"%Y%m%d": 8, "%y%m%d%H": 8, "%Y%m%d%H": 10, "%Y%m%d%H%M": 12, "%Y%m%d%H%M%S": 14}
SECONDS_PER_YEAR = 365.25 * 86400
# Digits count as dates only in this range. Two-digit years match ids more easily, so start later.
MIN_YEAR, MIN_TWO_DIGIT_YEAR, MAX_YEAR = 1900, 1990, 2060
PROBE_CELLS = 10  # a failing cast is slow, so each is tried on a few cells first


def digit_format(cells: pa.Array) -> str | None:
    """Detect the format of all-digit times such as 14102100, or return None."""
    text = as_text(cells)
    text = text.filter(pc.not_equal(text, ""))
    for form, width in DIGIT_FORMATS.items():
        if pc.all(pc.match_substring_regex(text, rf"^\d{{{width}}}$")).as_py():
            years = 1970 + as_times(text, form) / SECONDS_PER_YEAR
            min_year = MIN_YEAR if "%Y" in form else MIN_TWO_DIGIT_YEAR
            if years.min() > min_year and years.max() < MAX_YEAR:
                return form
    return None


def as_times(cells: pa.Array, time_format: str | None) -> np.ndarray:
    """Convert dates to Unix time and leave numbers unchanged. Anything else becomes NaN."""
    if pa.types.is_temporal(cells.type):
        return _seconds(cells) * UNITS.get(time_format or "", 1)
    if time_format in UNITS:
        numbers, unreadable = as_numbers(cells)
        dates = as_times(cells, None) * UNITS[time_format or ""] if unreadable.any() else numbers
        return np.where(unreadable, dates, numbers)
    if not (time_format or pa.types.is_string(cells.type)):
        return as_numbers(cells)[0]
    text = as_text(cells)
    if not time_format:
        nullable = pc.if_else(pc.equal(text, ""), None, text)
        for common_type in (pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with suppress(pa.ArrowInvalid):
                nullable[:PROBE_CELLS].cast(common_type)
                return as_times(nullable.cast(common_type), None)
    return _parse_with_pandas(text, time_format)


def _seconds(stamps: pa.Array) -> np.ndarray:
    micros = stamps.cast(pa.timestamp("us", getattr(stamps.type, "tz", None)), safe=False)
    return micros.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6


def _parse_with_pandas(cells: pa.Array, time_format: str | None) -> np.ndarray:
    """Parse text with `time_format` or, without one, in any unambiguous format."""
    import pandas as pd

    text = cells.to_pandas().str.strip()
    times = np.full(len(text), np.nan)
    if not time_format:
        times[:] = as_numbers(cells)[0]
        text = text.mask(text.str.match(DAY_OR_MONTH_FIRST) | ~text.str.contains(r"\d{4}"))
    for form in [time_format, "ISO8601"] if time_format else ["ISO8601", "mixed"]:
        unparsed = np.isnan(times)
        if time_format and form == "ISO8601":  # pandas would accept bare digits as ISO 8601
            unparsed &= text.str.match(r"\d{4}-").to_numpy()
        try:
            dates = pd.to_datetime(text[unparsed], format=form, utc=True, errors="coerce")
        except ValueError as error:
            raise UserError(f"cannot read times as {form}: {error}") from None
        times[unparsed] = _seconds(pa.array(dates.to_numpy("datetime64[us]"), from_pandas=True))
    return times


def unix_seconds(times: np.ndarray, time_format: str | None) -> np.ndarray:
    """Convert `as_times`' results to seconds since 1970."""
    unit = UNITS.get(time_format or "") or 1000.0 ** np.searchsorted(UNIT_BOUNDS, np.abs(times))
    return np.asarray(times / unit)


def day_numbers(times: np.ndarray, time_format: str | None) -> np.ndarray:
    """Return the UTC day of each of `as_times`' results, counted from 1970."""
    return (unix_seconds(times, time_format) // 86400).astype(np.int64)


def day_name(number: int) -> str:
    return str(np.datetime64(number, "D"))
