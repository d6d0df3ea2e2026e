"""Infer a column's field type from its name and a sample of its values."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from time import time
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from pipeline.config import limits
from pipeline.features import leakage
from pipeline.features.time_parsing import ISO
from pipeline.reading.conversions import DECIMAL, as_numbers
from pipeline.reading.dictionaries import distinct_of
from pipeline.reading.sample import ITEM_BREAK
from pipeline.reading.times import DAY_OR_MONTH_FIRST, UNIT_BOUNDS, as_times, digit_format
from pipeline.reading.vectors import as_lists, most_common_length

ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|user|item|zip|code|key|uid|sku)s?$)|[a-z]I[dD]$")
TIME_NAME = re.compile(r"(?i)time|date|hour|(^|_)(ts|at|dt|day)$")
AMOUNT_NAME = re.compile(
    r"(?i)(^|[^a-z])(age|amount|count|distance|duration|length|ms|price|size|time|year|hour)s?$"
)
FLOAT_LIST = rf"^[\[({{]?\s*{DECIMAL}([,;|\s{ITEM_BREAK}]+{DECIMAL})+\s*[\])}}]?$"
FORMATTED_AMOUNT = r"^[-+]?[$€£¥]? ?(\d{1,3}([,. \xa0']\d{3})+|\d+)([.,]\d\d?)? ?[$€£¥%]?$"
CURRENCY_OR_GROUPING = r"[$€£¥%]|\d([, \xa0']\d{3}\.|[. \xa0]\d{3},)\d"
FEW_INTEGERS = 32  # up to this many distinct integers are categories, such as days of the month
MAX_PROBED = 5000  # distinct values that the slow tests examine
MAX_PLACEHOLDERS = 3  # a numeric column has only a few ways to write "missing"
MAX_UNREADABLE = 0.005  # share of text in a numeric column that is put down to bad rows
MOST, NEARLY_ALL = 0.9, 0.99  # shares that must match a pattern, allowing for dirty values
DAY = 86400  # seconds

Settings = dict[str, Any]


@dataclass
class Guess:
    """The inferred use of a column. With no `settings` or `parts`, it is not a field."""

    note: str  # the reason, printed as a YAML comment
    settings: Settings | None = None  # the field's settings
    role: str | None = None  # "key" or "time"
    data: Settings = field(default_factory=dict)  # `data` settings needed to read the column
    parts: dict[str, Settings] = field(default_factory=dict)  # fields derived from a timestamp


class Cells:
    """The sampled values of one column, with the heuristics that infer its type."""

    def __init__(self, name: str, text: pa.Array, decimal: str = ".") -> None:
        self.name, self.decimal = name, decimal
        self.text = pc.utf8_trim(text, " \t")
        self.present = self.text.filter(pc.not_equal(self.text, ""))
        self.distinct = self.present.unique()
        self.probe = self.distinct[:: max(len(self.distinct) // MAX_PROBED, 1)]
        numbers, unreadable = as_numbers(self.present, decimal)
        self.numbers = numbers[np.isfinite(numbers)]
        self.words = self.present.filter(unreadable)

    @cached_property
    def placeholders(self) -> list[str]:
        """Words such as `?` that stand for a missing number."""
        words = self.words.unique()
        many_numbers = len(np.unique(self.numbers)) > MAX_PLACEHOLDERS + FEW_INTEGERS / 2
        few = many_numbers and len(words) <= MAX_PLACEHOLDERS
        return words.to_pylist() if few and not _match_share(words, r"^[^#]*\d") else []

    @cached_property
    def numeric(self) -> bool:
        readable = self.placeholders or len(self.words) <= MAX_UNREADABLE * len(self.present)
        return bool(len(self.numbers) and readable)

    @cached_property
    def is_integer(self) -> bool:
        return self.numeric and not (self.numbers % 1).any()

    @property
    def unique(self) -> bool:
        """Whether (nearly) every row has a different value, as a row key does."""
        rows, distinct = len(self.text), len(self.distinct)
        return distinct == rows >= 10 or distinct > max(0.98 * rows, 1000)

    def guess(self, is_list: bool = False) -> Guess:
        """Infer the column's use. The first rule that matches decides."""
        missing = 1 - len(self.present) / len(self.text)
        note = f"{len(self.distinct):,} values"
        if missing >= 0.005:  # less would print as 0%
            note += f", {missing:.0%} missing"
        amount = Guess(note, {"type": "numeric"}, data={"missing": self.placeholders})
        if len(self.text.unique()) == 1:
            return Guess("it is the same in every row")
        many = len(self.probe) > FEW_INTEGERS and not self.numeric
        if (
            many
            and _match_share(self.probe, FORMATTED_AMOUNT) > 0.95
            and _match_share(self.probe, CURRENCY_OR_GROUPING)
        ):
            return Guess("its amounts have units or grouped digits; save them as plain numbers")
        head = self.probe[:100]
        if _match_share(head, FLOAT_LIST) > MOST and not self.numeric:
            vector = guess_vector(pc.replace_substring(head, ITEM_BREAK, " "))
            if vector.settings:
                return vector
        if is_list:
            unused = (
                each for each in "|;,^~\t" if not _match_share(self.distinct, re.escape(each))
            )
            return Guess(note, {"type": "multi", "separator": next(unused, ITEM_BREAK)})
        if time_guess := self._time():
            return time_guess
        if self.numeric and not self.is_integer:
            return amount
        if many and len(self.words) < 0.05 * len(self.present) and (self.numbers % 1).any():
            return amount  # preprocessing reports the rows that are not numbers
        if _match_share(self.probe, r"^\[.*\]$") > MOST:
            return Guess("it holds printed lists; save them as Parquet lists, or join them with |")
        if not self.numeric and (multi := self._multi()):
            return Guess(note, multi)
        if self.unique and not (self.numeric and AMOUNT_NAME.search(self.name)):
            return Guess("it is different in every row", role="key")
        few, named = len(self.distinct) <= FEW_INTEGERS, ID_NAME.search(self.name)
        if not self.numeric or few or named or _match_share(self.probe, r"^0\d"):
            return Guess(note, {"type": "categorical"})
        if AMOUNT_NAME.search(self.name) or self._looks_like_counts():
            amount.note += "; make it categorical if these are ids"
            return amount
        return Guess(f"{note}; make it numeric if these are amounts", {"type": "categorical"})

    def is_id(self, named: bool) -> bool:
        """Check whether a label column looks like an id. If it is `named`, rely on the name."""
        if not self.is_integer or len(self.distinct) <= 2 or AMOUNT_NAME.search(self.name):
            return False
        span = self.numbers.max() - self.numbers.min() + 1
        if ID_NAME.search(self.name) or (self.unique and span < 1.01 * len(self.distinct)):
            return True
        many = len(self.distinct) > FEW_INTEGERS and 0 <= self.numbers.min() < span
        return not named and many and not self._looks_like_counts()

    def _time(self) -> Guess | None:
        if not len(self.distinct) or ID_NAME.search(self.name):
            return None
        if self.numeric:
            form = digit_format(self.probe)
            return self._time_guess(form) if form or self._is_unix_time() else None
        day_first = _match_share(self.probe, f"^{DAY_OR_MONTH_FIRST}") > NEARLY_ALL
        if not day_first and _match_share(self.probe, r"\d{4}") < NEARLY_ALL:
            return None
        if _match_share(self.probe, f"(?i)^{ISO}$") > NEARLY_ALL:
            return self._time_guess(None)
        forms = {
            form
            for cell in self.probe[:20].to_pylist()
            for order in ((False, True) if day_first else (False,))
            if (form := guess_datetime_format(cell, dayfirst=order)) and "%d" in form
        }
        if short := re.fullmatch(r"\d+(.)\d+.\d\d( \d+:\d+(:\d+)?)?", self.probe[0].as_py()):
            separator, clock, seconds = short.groups()  # a date with a two-digit year
            rest = f"{separator}%y" + (" %H:%M" if clock else "") + (":%S" if seconds else "")
            forms = {f"%d{separator}%m{rest}", f"%m{separator}%d{rest}"}
        fitting = sorted(
            form for form in forms if np.isfinite(as_times(self.probe, form)).mean() > NEARLY_ALL
        )
        if day_first and len(fitting) > 1:
            return Guess("it is a time, but the order of day and month is ambiguous")
        return self._time_guess(fitting[0]) if fitting else None

    def _time_guess(self, form: str | None) -> Guess:
        """Derive a field for each part of the time (hour, weekday, month) that the data spans."""
        times = as_times(self.probe, form)
        times = times[np.isfinite(times)]
        seconds = times / 1000 ** np.searchsorted(UNIT_BOUNDS, np.abs(times))
        days = np.ptp(seconds) / DAY
        has_hours = len(np.unique(seconds % DAY // 3600)) > 2
        wanted = {"hour": has_hours and days > 0.9, "weekday": days >= 13, "month": days >= 2 * 365}
        given = {"format": form} if form else {}
        parts = {part: {"type": "time", "part": part} | given for part in wanted if wanted[part]}
        return Guess(
            "it is a time", role="time", data={"time_format": form} if form else {}, parts=parts
        )

    def _is_unix_time(self) -> bool:
        """Check for Unix times from 1990 to about ten years ahead that do not look like ids."""
        low, high, distinct = self.numbers.min(), self.numbers.max(), len(self.distinct)
        unit = 1000.0 ** np.searchsorted(UNIT_BOUNDS, low)
        if not pd.Timestamp("1990").timestamp() < low / unit <= high / unit < time() + 3e8:
            return False
        # Ids in this range count up from a round number, or repeat in no particular order.
        is_counter = low / unit % 1e8 < 1e6 and high - low < 1e6 * unit
        steps = np.diff(self.numbers)
        ordered = max((steps >= 0).mean(), (steps <= 0).mean()) > MOST
        is_time_like = distinct > 0.3 * len(self.numbers) or not (self.numbers / unit % 60).any()
        return bool(TIME_NAME.search(self.name) or (not is_counter and (ordered or is_time_like)))

    def _multi(self) -> Settings | None:
        """Detect a multi-valued column and its separator.

        The tokens of a list recur across rows and positions. Those of a name or code that merely
        contains punctuation do not.
        """
        punctuation = Counter(
            m.strip(" ") or " "
            for c in self.probe.to_pylist()
            for m in set(re.findall(r"[\W_]+", c))
        )
        punctuation += Counter(
            char for mark in punctuation.elements() if len(mark) > 1 for char in set(mark)
        )
        candidates = []
        for separator in [
            mark for mark, count in punctuation.most_common(8) if count >= 0.05 * len(self.probe)
        ]:
            lists = pc.split_pattern(self.probe, separator)
            tokens = pc.utf8_trim_whitespace(lists.flatten())
            settings = {"type": "multi", "separator": separator}
            if (
                ":" not in separator
                and _match_share(tokens, f"^[^:]+:{DECIMAL}$") > MOST
                and len(tokens.unique()) > 1
            ):
                return settings | {"weighted": True}
            values, indices = distinct_of(tokens)
            first = np.isin(np.arange(len(tokens)), lists.offsets)
            any_position = np.isin(indices[~first], indices[first]).mean() > 0.3
            varying = np.ptp(np.diff(lists.offsets)) > 0 and separator != "."
            shapes = pc.replace_substring_regex(values, r"\d+", "0").unique()
            same_pattern = len(shapes) <= 3 and len(self.probe) > FEW_INTEGERS
            reused = len(values) < len(self.probe) / 2 or (same_pattern and varying)
            is_conventional = separator in ("|", ";", ",", " ") and (reused or separator == "|")
            repeats = reused or len(values) < len(tokens) / 2
            is_list_like = varying and (any_position or same_pattern) and repeats
            if is_conventional or (is_list_like and separator != " "):
                candidates.append((len(values), -len(separator), separator))
        return {"type": "multi", "separator": min(candidates)[2]} if candidates else None

    def _looks_like_counts(self) -> bool:
        """Tell amounts from ids: they have a long upper tail, or are mostly 0 and spread out."""
        values, counts = np.unique(self.numbers, return_counts=True)
        if values[counts.argmax()] == 0 and 2 * counts.max() > counts.sum() and values[-1] < 1e6:
            return bool(np.ptp(values) > 10 * len(values)) or self._has_long_tail(counts)
        return self._has_long_tail(counts)

    def _has_long_tail(self, counts: np.ndarray) -> bool:
        """Check for a right-skewed histogram that is smooth, unlike the frequencies of ids."""
        sums, gaps = counts[1:] + counts[:-1], np.diff(counts)
        # Chi-squared for neighboring counts, which is about 1 if they differ only by chance.
        chi_squared = (gaps**2 / sums)[sums >= 20]
        rough = len(chi_squared) >= 5 and np.median(chi_squared) > 3
        low, middle, high = np.quantile(self.numbers, [0.001, 0.5, 0.999])
        return bool(not rough and high - middle > 2 * (middle - low))

    def leaks_label(self, labels: np.ndarray, vector_length: int | None = None) -> bool:
        """Check whether the column's values, bins or presence nearly determine the label."""
        known = np.isfinite(labels)
        labels, text = labels[known], self.text.filter(known)
        if vector_length:
            lengths, numbers = as_lists(text)
            vectors, whole = np.zeros((len(text), vector_length)), lengths == vector_length
            vectors[whole] = np.nan_to_num(numbers[whole.repeat(lengths)]).reshape(
                -1, vector_length
            )
            bins = leakage.vector_groups(vectors, labels)
        else:
            numbers = as_numbers(text, self.decimal)[0]
            bins = np.searchsorted(np.sort(numbers)[:: leakage.MIN_GROUP], numbers)
        present = pc.not_equal(text, "").to_numpy(zero_copy_only=False)
        return leakage.leaks_label(labels, present, distinct_of(text)[1], bins)


def guess_vector(cells: pa.Array) -> Guess:
    """Infer a vector field from lists of numbers that have a constant length."""
    lengths, numbers = as_lists(cells)
    length = most_common_length(cells)
    if not length or (lengths[lengths > 0] == length).mean() < MOST:
        return Guess("it holds lists of numbers whose lengths differ")
    decimals = np.isfinite(numbers).mean() > MOST and (numbers % 1 > 0).any()
    is_vector = length <= limits.VECTOR_LENGTH and (decimals or pa.types.is_nested(cells.type))
    return Guess(f"{length:,} numbers", {"type": "vector", "length": length} if is_vector else None)


def _match_share(text: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0)
