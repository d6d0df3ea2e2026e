"""Time parsing, time zones and calendar arithmetic in TensorFlow ops, for use in an export."""

from __future__ import annotations

import calendar
import re
from bisect import bisect
from datetime import datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np

from pipeline.reading.conversions import DECIMAL
from pipeline.reading.times import UNIT_BOUNDS, UNITS
from pipeline.runtime.libraries import tf

DAY = 86400
ROUNDING_SECONDS = 5e-7  # float64 rounds nanosecond times, which must not fall short of the hour
OFFSET_YEARS = (1830, 2200)  # the span in which a zone's offset changes are tabulated
SCAN_SECONDS = 4 * DAY  # a zone is assumed to change its offset at most once in this time
OFFSET = r"Z|UTC|GMT|[-+]\d\d(?::?\d\d)?"
ISO = (
    r"(?P<Y>\d{4})[-/](?P<m>\d\d?)[-/](?P<d>\d\d?)"
    rf"(?:[T ](?P<H>\d\d?)(?::(?P<M>\d\d)(?::(?P<S>\d\d)(?:\.\d+)?)?)?)?\s*(?P<z>{OFFSET})?"
)
DIRECTIVES = {key: rf"(?P<{key}>\d\d?)" for key in "mdHIMS"} | {
    "Y": r"(?P<Y>\d{4})",
    "y": r"(?P<y>\d\d)",
    "p": "(?P<p>[ap])m",
    "z": f"(?P<z>{OFFSET})",
    "Z": "(?:UTC|GMT)",
    "f": r"\d+",
    "%": "%",
    **dict.fromkeys("bB", "(?P<b>[a-z]{3})[a-z]*"),
    **dict.fromkeys("aA", "[a-z]+"),
}
MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"


def pattern_of(time_format: str) -> str:
    """Translate a `strptime` format to a regular expression."""
    pieces = re.findall(r"%.?|\s+|.", time_format)
    unknown = [piece for piece in pieces if piece[0] == "%" and piece[1:] not in DIRECTIVES]
    if unknown or not {"%Y", "%y"} & set(pieces) or max(map(pieces.count, ("%Y", "%m", "%d"))) > 1:
        known = " ".join(f"%{key}" for key in DIRECTIVES)
        raise ValueError(f"a format is one of {', '.join(UNITS)}, or has a year and only {known}")

    def translated(piece: str) -> str:
        if piece[0] == "%":
            return DIRECTIVES[piece[1]]
        return r"\s+" if piece.isspace() else re.escape(piece)

    return "".join(map(translated, pieces))


def parse(text: tf.Tensor, time_format: str | None) -> tf.Tensor:
    """Parse times as the file readers do: numbers unchanged, dates as Unix times, "" as NaN.

    An `@` prefix marks a number as a Unix time, even if the format would read it as a date.
    """
    text = tf.strings.strip(text)
    has_date_format = bool(time_format and time_format not in UNITS)
    is_number = tf.strings.regex_full_match(text, f"@{'' if has_date_format else '?'}{DECIMAL}")
    numbers = tf.where(is_number, tf.strings.regex_replace(text, "^@", ""), "nan")
    times = tf.strings.to_number(numbers, tf.float64)

    def with_dates() -> tf.Tensor:
        found = times
        for pattern in [pattern_of(time_format or ""), ISO] if has_date_format else [ISO]:
            seconds = _date(text, pattern) * UNITS.get(time_format or "", 1)
            found = tf.where(tf.math.is_nan(found), seconds, found)
        bad = tf.boolean_mask(text, tf.math.is_nan(found) & (text != ""))
        hint = "is not a time. Send a Unix time, ISO 8601"
        if has_date_format:
            hint += f" or {time_format}"
        with tf.control_dependencies(
            [tf.raw_ops.Assert(condition=tf.size(bad) == 0, data=[bad, hint])]
        ):
            return tf.identity(found)

    return tf.cond(tf.reduce_all(is_number), lambda: times, with_dates)


def _date(text: tf.Tensor, pattern: str) -> tf.Tensor:
    """Parse dates to Unix seconds, with NaN where the text is not a valid date of this pattern."""
    groups = re.compile(pattern).groupindex
    pattern = f"(?i)^{pattern}$"
    matches = tf.strings.regex_full_match(text, pattern)
    text = tf.where(matches, text, "")

    def part(key: str) -> tf.Tensor:
        return tf.strings.lower(tf.strings.regex_replace(text, pattern, f"\\{groups[key]}"))

    def number(key: str, absent: int = 0) -> tf.Tensor:
        return _integer(part(key)) if key in groups else tf.constant(absent, tf.int64)

    # As in `strptime`, a two-digit year is in 1969 to 2068.
    year = number("Y") if "Y" in groups else (number("y") + 31) % 100 + 1969
    month, day, hour, minute = number("m", 1), number("d", 1), number("H"), number("M")
    if "b" in groups:
        named = tf.cast(part("b")[..., None] == MONTHS.split(), tf.int64)
        month = tf.reduce_sum(named * np.arange(1, 13), -1)
    if "I" in groups:
        hour = number("I") % 12 + (12 * tf.cast(part("p") == "p", tf.int64) if "p" in groups else 0)
    days = _days_from_civil(year, month, day)
    seconds = days * DAY + hour * 3600 + minute * 60 + number("S")
    if "z" in groups:
        digits = tf.strings.regex_replace(part("z"), r"\D", "")
        offset = _integer(tf.strings.substr(digits + "0000", 0, 4))
        sign = tf.where(tf.strings.regex_full_match(part("z"), "-.*"), np.int64(-60), np.int64(60))
        seconds -= sign * (offset // 100 * 60 + offset % 100)
    valid = (civil_from_days(days)[1] == month) & (hour < 24) & (minute < 60)
    return tf.where(matches & valid, tf.cast(seconds, tf.float64), np.float64("nan"))


def _integer(digits: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_number("0" + digits, tf.int64)


def _days_from_civil(year: tf.Tensor, month: tf.Tensor, day: tf.Tensor) -> tf.Tensor:
    """Return days since 1970. Years are counted from March, so that a leap day comes last."""
    year, month = year + (month - 3) // 12, (month - 3) % 12
    return (
        365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719469
    )


def civil_from_days(days: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the year, month and day for days since 1970: the inverse of `_days_from_civil`."""
    # Counted from 0000-03-01. 400 years have 146097 days, 4 years 1461, and 5 months 153.
    quarters = 4 * (days + 719468) + 3
    century, quarters = quarters // 146097, quarters % 146097 // 4 * 4 + 3
    fifths = 5 * (quarters % 1461 // 4) + 2
    month = fifths // 153 + 2
    return 100 * century + quarters // 1461 + month // 12, month % 12 + 1, fifths % 153 // 5 + 1


def local_seconds(times: tf.Tensor, time_format: str | None, zone: str) -> tf.Tensor:
    """Return whole seconds in local time. With no unit given, it is inferred from the size."""
    unit = UNITS.get(time_format or "")
    if unit is None:
        larger = tf.cast(tf.abs(times)[..., None] >= UNIT_BOUNDS, tf.int32)
        unit = tf.gather(np.array([*UNITS.values()], float), tf.reduce_sum(larger, -1))
    seconds = tf.cast(tf.floor(times / unit + ROUNDING_SECONDS), tf.int64)
    changes, offsets = _offsets(zone)
    if not len(changes):
        return seconds + offsets[0]
    after = tf.raw_ops.UpperBound(sorted_inputs=changes[None], values=seconds)
    return seconds + tf.gather(offsets, after)


@cache
def _offsets(zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the times at which the zone's UTC offset changes, and the offsets around them."""
    epoch, zone_info = datetime.fromisoformat("1970-01-01T00:00Z"), ZoneInfo(zone)

    def offset(seconds: int) -> int:
        utc_offset = (epoch + timedelta(seconds=seconds)).astimezone(zone_info).utcoffset()
        return int(utc_offset.total_seconds()) if utc_offset else 0

    first, last = (calendar.timegm((year, 1, 1, 0, 0, 0)) for year in OFFSET_YEARS)
    changes, offsets = [], [offset(first)]
    for start in range(first, first if zone == "UTC" else last, SCAN_SECONDS):
        if offset(start + SCAN_SECONDS) != offsets[-1]:
            window = range(start, start + SCAN_SECONDS)
            changes.append(start + bisect(window, False, key=lambda s: offset(s) != offsets[-1]))
            offsets.append(offset(changes[-1]))
    return np.array(changes, np.int64), np.array(offsets, np.int64)
