"""What a column holds, judged from its name and a sample of its cells."""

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
from pipeline.features.time_parsing import ISO
from pipeline.reading.conversions import DECIMAL, as_numbers
from pipeline.reading.dictionaries import distinct_of
from pipeline.reading.sample import ITEM_BREAK
from pipeline.reading.times import DAY_OR_MONTH_FIRST, UNIT_BOUNDS, as_times, digit_format
from pipeline.reading.vectors import as_lists, usual_length

ID_NAME = re.compile(r"(?i:(^|[^a-z])(id|user|item|zip|code|key|uid|sku)s?$)|[a-z]I[dD]$")
TIME_NAME = re.compile(r"(?i)time|date|hour|(^|_)(ts|at|dt|day)$")
AMOUNT_NAME = re.compile(
    r"(?i)(^|[^a-z])(age|amount|count|distance|duration|length|price|size|time|year|hour)s?$"
)
FLOATS = rf"^[\[({{]?\s*{DECIMAL}([,;|\s{ITEM_BREAK}]+{DECIMAL})+\s*[\])}}]?$"
FOR_PEOPLE = r"^[-+]?[$€£¥]? ?(\d{1,3}([,. \xa0']\d{3})+|\d+)([.,]\d\d?)? ?[$€£¥%]?$"
ONLY_IN_AMOUNTS = r"[$€£¥%]|\d([, \xa0']\d{3}\.|[. \xa0]\d{3},)\d"
FEW_INTEGERS = 32
LEAK_ROWS = 20  # in each group of rows whose labels are compared
LOOKED_AT = 5000  # distinct cells, where a test is slow

Settings = dict[str, Any]


@dataclass
class Guess:
    note: str  # why
    settings: Settings | None = None  # of a field
    role: str | None = None  # key or time
    data: Settings = field(default_factory=dict)  # what it takes to read the column
    parts: dict[str, Settings] = field(default_factory=dict)  # a time's fields


class Cells:
    """A sampled column."""

    def __init__(self, name: str, text: pa.Array, decimal: str = ".") -> None:
        self.name, self.decimal, self.text = name, decimal, pc.utf8_trim(text, " \t")
        self.present = self.text.filter(pc.not_equal(self.text, ""))
        self.distinct = self.present.unique()
        self.some = self.distinct[:: max(len(self.distinct) // LOOKED_AT, 1)]
        numbers, unreadable = as_numbers(self.present, decimal)
        self.numbers, self.words = numbers[np.isfinite(numbers)], self.present.filter(unreadable)

    @cached_property
    def placeholders(self) -> list[str]:
        """Words such as `?` that stand for a missing number."""
        words = self.words.unique()
        few = len(words) <= 3 < len(np.unique(self.numbers)) - FEW_INTEGERS / 2
        return words.to_pylist() if few and not _share(words, r"^[^#]*\d") else []

    @cached_property
    def numeric(self) -> bool:
        readable = self.placeholders or len(self.words) <= 0.005 * len(self.present)
        return bool(len(self.numbers) and readable)

    @cached_property
    def whole(self) -> bool:
        return self.numeric and not (self.numbers % 1).any()

    @property
    def unique(self) -> bool:
        rows, distinct = len(self.text), len(self.distinct)
        return distinct == rows >= 10 or distinct > max(0.98 * rows, 1000)

    def guess(self, is_list: bool = False) -> Guess:
        missing = 1 - len(self.present) / len(self.text)
        note = f"{len(self.distinct):,} values" + (f", {missing:.0%} missing" * (missing >= 0.005))
        amount = Guess(note, {"type": "numeric"}, data={"missing": self.placeholders})
        if len(self.text.unique()) == 1:
            return Guess("it is the same in every row")
        many = len(self.some) > FEW_INTEGERS and not self.numeric
        if many and _share(self.some, FOR_PEOPLE) > 0.95 and _share(self.some, ONLY_IN_AMOUNTS):
            return Guess("its amounts have units or grouped digits; save them as plain numbers")
        if (
            _share(self.some[:100], FLOATS) > 0.9
            and not self.numeric
            and (
                vector := guess_vector(pc.replace_substring(self.some[:100], ITEM_BREAK, " "))
            ).settings
        ):
            return vector
        if is_list:
            unused = (each for each in "|;,^~\t" if not _share(self.distinct, re.escape(each)))
            return Guess(note, {"type": "multi", "separator": next(unused, ITEM_BREAK)})
        if moment := self._time():
            return moment
        if self.numeric and not self.whole:
            return amount
        if many and len(self.words) < 0.05 * len(self.present) and (self.numbers % 1).any():
            return amount  # the run names the rows that are no numbers
        if _share(self.some, r"^\[.*\]$") > 0.9:
            return Guess("it holds printed lists; save them as Parquet lists, or join them with |")
        if not self.numeric and (multi := self._multi()):
            return Guess(note, multi)
        if self.unique and not (self.numeric and AMOUNT_NAME.search(self.name)):
            return Guess("it is different in every row", role="key")
        few, named = len(self.distinct) <= FEW_INTEGERS, ID_NAME.search(self.name)
        if not self.numeric or few or named or _share(self.some, r"^0\d"):
            return Guess(note, {"type": "categorical"})
        if AMOUNT_NAME.search(self.name) or self._looks_like_counts():
            amount.note += "; make it categorical if these are ids"
            return amount
        return Guess(f"{note}; make it numeric if these are amounts", {"type": "categorical"})

    def is_id(self, named: bool) -> bool:
        """Of a label. Where a column has a name of its own, that has the last word."""
        if not self.whole or len(self.distinct) <= 2 or AMOUNT_NAME.search(self.name):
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
            form = digit_format(self.some)
            return self._time_in(form) if form or self._is_unix_time() else None
        day_first = _share(self.some, f"^{DAY_OR_MONTH_FIRST}") > 0.99
        if not day_first and _share(self.some, r"\d{4}") < 0.99:
            return None
        if _share(self.some, f"(?i)^{ISO}$") > 0.99:
            return self._time_in(None)
        forms = {
            form
            for cell in self.some[:20].to_pylist()
            for order in (False, True)[: 1 + day_first]
            if (form := guess_datetime_format(cell, dayfirst=order)) and "%d" in form
        }
        if short := re.fullmatch(r"\d+(.)\d+.\d\d( \d+:\d+(:\d+)?)?", self.some[0].as_py()):
            rest = f"{short[1]}%y" + " %H:%M" * bool(short[2]) + ":%S" * bool(short[3])
            forms = {f"%d{short[1]}%m{rest}", f"%m{short[1]}%d{rest}"}
        fitting = sorted(
            form for form in forms if np.isfinite(as_times(self.some, form)).mean() > 0.99
        )
        if day_first and len(fitting) > 1:
            return Guess("it is a time, but may have the day or the month first")
        return self._time_in(fitting[0]) if fitting else None

    def _time_in(self, form: str | None) -> Guess:
        """With a field for each part that varies, and that has come round several times."""
        times = as_times(self.some, form)
        times = times[np.isfinite(times)]
        seconds = times / 1000 ** np.searchsorted(UNIT_BOUNDS, np.abs(times))
        days, timed = np.ptp(seconds) / 86400, len(np.unique(seconds % 86400 // 3600)) > 2
        wanted = {"hour": timed and days > 0.9, "weekday": days >= 13, "month": days >= 2 * 365}
        given = {"format": form} if form else {}
        parts = {part: {"type": "time", "part": part} | given for part in wanted if wanted[part]}
        return Guess(
            "it is a time", role="time", data={"time_format": form} if form else {}, parts=parts
        )

    def _is_unix_time(self) -> bool:
        low, high, distinct = self.numbers.min(), self.numbers.max(), len(self.distinct)
        unit = 1000.0 ** np.searchsorted(UNIT_BOUNDS, low)
        if not pd.Timestamp("1990").timestamp() < low / unit <= high / unit < time() + 3e8:
            return False
        # Ids are counted up from a round number, or come back in no order.
        counted = low / unit % 1e8 < 1e6 and high - low < 1e6 * unit
        steps = np.diff(self.numbers)
        ordered = max((steps >= 0).mean(), (steps <= 0).mean()) > 0.9
        fresh = distinct > 0.3 * len(self.numbers) or not (self.numbers / unit % 60).any()
        return bool(TIME_NAME.search(self.name) or (not counted and (ordered or fresh)))

    def _multi(self) -> Settings | None:
        """Lists reuse their values, in any place. Names and codes that hold a comma do not."""
        marks = Counter(
            m.strip(" ") or " "
            for c in self.some.to_pylist()
            for m in set(re.findall(r"[\W_]+", c))
        )
        marks += Counter(char for mark in marks.elements() if len(mark) > 1 for char in set(mark))
        found = []
        for separator in [
            mark for mark, count in marks.most_common(8) if count >= 0.05 * len(self.some)
        ]:
            lists = pc.split_pattern(self.some, separator)
            tokens, settings = (
                pc.utf8_trim_whitespace(lists.flatten()),
                {"type": "multi", "separator": separator},
            )
            if (
                ":" not in separator
                and _share(tokens, f"^[^:]+:{DECIMAL}$") > 0.9
                and len(tokens.unique()) > 1
            ):
                return settings | {"weighted": True}
            values, indices = distinct_of(tokens)
            first = np.isin(np.arange(len(tokens)), lists.offsets)
            anywhere = np.isin(indices[~first], indices[first]).mean() > 0.3
            varying = np.ptp(np.diff(lists.offsets)) > 0 and separator != "."
            shapes = pc.replace_substring_regex(values, r"\d+", "0").unique()
            alike = len(shapes) <= 3 and len(self.some) > FEW_INTEGERS
            reused = len(values) < len(self.some) / 2 or (alike and varying)
            usual = separator in ("|", ";", ",", " ") and (reused or separator == "|")
            if usual or (
                varying
                and (anywhere or alike)
                and (reused or len(values) < len(tokens) / 2)
                and separator != " "
            ):
                found.append((len(values), -len(separator), separator))
        return {"type": "multi", "separator": min(found)[2]} if found else None

    def _looks_like_counts(self) -> bool:
        """Amounts have a long upper tail, or are mostly 0 and otherwise scattered."""
        values, counts = np.unique(self.numbers, return_counts=True)
        if values[counts.argmax()] == 0 and 2 * counts.max() > counts.sum() and values[-1] < 1e6:
            return bool(np.ptp(values) > 10 * len(values)) or self._has_long_tail(counts)
        return self._has_long_tail(counts)

    def _has_long_tail(self, counts: np.ndarray) -> bool:
        """With neighbouring values about equally common."""
        both, gaps = counts[1:] + counts[:-1], np.diff(counts)
        rough = (both >= 20).sum() >= 5 and np.median((gaps**2 / both)[both >= 20]) > 3
        low, middle, high = np.quantile(self.numbers, [0.001, 0.5, 0.999])
        return bool(not rough and high - middle > 2 * (middle - low))

    def gives_away(self, labels: np.ndarray) -> bool:
        """Whether its common values, or its rank as a number, explain nearly all of the label."""
        known = np.isfinite(labels)
        labels, text = labels[known], self.text.filter(known)
        if len(labels) < 10 * LEAK_ROWS:
            return False
        values = distinct_of(text)[1] + 1
        values[np.bincount(values)[values] < LEAK_ROWS] = 0
        numbers = as_numbers(text, self.decimal)[0]
        edges = np.sort(numbers)[::LEAK_ROWS]
        for groups in (values, np.searchsorted(edges, numbers)):
            means = np.bincount(groups, labels) / np.maximum(np.bincount(groups), 1)
            if np.var(labels - means[groups]) < 0.02 * np.var(labels):
                return True
        return False


def guess_vector(cells: pa.Array) -> Guess:
    """For lists of floats."""
    (lengths, numbers), length = as_lists(cells), usual_length(cells)
    if not length or (lengths[lengths > 0] == length).mean() < 0.9:
        return Guess("it holds lists of numbers whose lengths differ")
    decimals = np.isfinite(numbers).mean() > 0.9 and (numbers % 1 > 0).any()
    is_vector = length <= limits.VECTOR_LENGTH and (decimals or pa.types.is_nested(cells.type))
    return Guess(f"{length:,} numbers", {"type": "vector", "length": length} if is_vector else None)


def _share(text: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0)
