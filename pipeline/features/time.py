"""Time fields, which encode one part of a timestamp as a category."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from pipeline.config.inputs import field_name_for
from pipeline.errors import UserError, suggest
from pipeline.features import time_parsing
from pipeline.features.categorical import Categorical
from pipeline.features.fingerprints import as_tensor, fingerprint
from pipeline.reading import Column
from pipeline.reading.times import UNITS, digit_format
from pipeline.runtime.libraries import tf

if TYPE_CHECKING:
    from pipeline.config import Config


class Time(Categorical):
    """A time part, written as in pandas: hour `13`, weekday `0` for Monday, date `2024-03-05`."""

    reads: ClassVar = "time"
    derived: ClassVar = True
    family: ClassVar = None

    part: Literal["hour", "weekday", "day", "month", "date"]
    zone: str = "UTC"
    format: str | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.format and self.format not in UNITS:
            time_parsing.pattern_of(self.format)
        try:
            ZoneInfo(self.zone)
        except (KeyError, ValueError, OSError):
            hint = suggest(self.zone, sorted(available_timezones()))
            raise ValueError(f"{self.zone!r} is not a time zone. {hint}") from None
        return self

    def within(self, name: str, config: Config) -> Self:
        data = config.data
        is_split_time = (
            not self.table and (self.column or name).casefold() == (data.time or "").casefold()
        )
        inherited = data.time_format if is_split_time else None
        return self.model_validate(self.model_dump() | {"format": self.format or inherited})

    def completed(self, name: str, first_cells: Callable[[], pa.Array]) -> Self:
        if not self.format and (form := digit_format(first_cells())):
            raise UserError(
                f'fields.{name}: write `format: "{form}"`, or `format: s` for Unix times'
            )
        return self

    def input_name(self, name: str) -> str:
        return field_name_for(self.column or name)

    def column_to_read(self, name: str) -> Column:
        return replace(super().column_to_read(name), form=self.format)

    def prepare(self, cells: tf.Tensor) -> tf.Tensor:
        return self._fingerprints(time_parsing.parse(cells, self.format))

    def prepare_distinct(self, cells: pa.Array) -> pa.Array:
        return pa.array(self._fingerprints(tf.constant(cells.to_numpy()[None])).numpy()[0])

    def _fingerprints(self, times: tf.Tensor) -> tf.Tensor:
        texts, picks = self._part_texts(times)
        return tf.gather(fingerprint(texts), picks)

    def _part_texts(self, times: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the time part as a list of texts, and each time's index in that list."""
        present = tf.math.is_finite(times)
        seconds = time_parsing.local_seconds(tf.where(present, times, 0), self.format, self.zone)[0]
        steps, picks = tf.unique(seconds // (3600 if self.part == "hour" else time_parsing.DAY))
        if self.part in ("hour", "weekday"):
            # Day 0, 1970-01-01, was a Thursday, which is weekday 3.
            texts = tf.as_string(steps % 24 if self.part == "hour" else (steps + 3) % 7)
        else:
            year, month, day = time_parsing.civil_from_days(steps)
            padded = [tf.as_string(each, width=2, fill="0") for each in (year, month, day)]
            number = month if self.part == "month" else day
            texts = tf.strings.join(padded, "-") if self.part == "date" else tf.as_string(number)
        return tf.concat([[""], texts], 0), tf.where(present, picks + 1, 0)

    def as_input(self, cells: pa.Array) -> tf.Tensor:
        marked = pc.utf8_replace_slice(cells.cast(pa.string()), 0, 0, "@")
        return as_tensor(pc.if_else(pc.is_finite(cells), marked, ""))

    def shown(self, cell: Any) -> str:
        texts, picks = self._part_texts(tf.constant([[cell]], tf.float64))
        return str(texts[picks[0, 0]].numpy().decode())

    def example_cells(self, count: int) -> np.ndarray:
        return np.array([f"2024-02-29T{row % 24:02}:30:00+01:00" for row in range(count)], object)
