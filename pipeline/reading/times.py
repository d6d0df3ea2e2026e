"""Cells as times."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from pipeline.reading.conversions import as_numbers, as_text

DAY_OR_MONTH_FIRST = r"\s*\d{1,2}[/.-]\d{1,2}[/.-]"
UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # as formats of a Unix time
UNIT_BOUNDS = [1e11, 1e14, 1e17]  # between those, for a time that names none
DIGIT_FORMATS = {"%Y%m%d": 8, "%y%m%d%H": 8, "%Y%m%d%H": 10, "%Y%m%d%H%M": 12, "%Y%m%d%H%M%S": 14}
YEAR = 365.25 * 86400


def digit_format(cells: pa.Array) -> str | None:
    """The format of times such as 14102100, which look like numbers."""
    text = as_text(cells)
    text = text.filter(pc.not_equal(text, ""))
    for form, width in DIGIT_FORMATS.items():
        if pc.all(pc.match_substring_regex(text, rf"^\d{{{width}}}$")).as_py():
            years = 1970 + as_times(text, form) / YEAR
            if years.min() > (1900 if "%Y" in form else 1990) and years.max() < 2060:
                return form
    return None


def as_times(cells: pa.Array, time_format: str | None) -> np.ndarray:
    """Numbers as they are and dates as seconds since 1970; NaN where it is neither."""
    if pa.types.is_temporal(cells.type):
        return _seconds(cells) * UNITS.get(time_format or "", 1)
    if time_format in UNITS:
        numbers, unreadable = as_numbers(cells)
        dates = as_times(cells, None) * UNITS[time_format or ""] if unreadable.any() else numbers
        return np.where(unreadable, dates, numbers)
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
    for form in [time_format, "ISO8601"] if time_format else ["ISO8601", "mixed"]:
        open_ = np.isnan(times)
        if time_format and form == "ISO8601":  # pandas takes bare digits for that too
            open_ &= text.str.match(r"\d{4}-").to_numpy()
        try:
            dates = pd.to_datetime(text[open_], format=form, utc=True, errors="coerce")
        except ValueError as error:
            raise UserError(f"cannot read times as {form}: {error}") from None
        times[open_] = _seconds(pa.array(dates.to_numpy("datetime64[us]"), from_pandas=True))
    return times
