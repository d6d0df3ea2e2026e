"""What is asked of a reader, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError, suggest

Kind = Literal["text", "list", "number", "vector", "label", "binary", "weight", "time"]
OWN_WEIGHT = ".weight"  # the source of weights from a side file or `label:weight`; otherwise 1
WRAPPERS = ("list", "bag", "array", "element", "item", "array_element")  # lakes' names for a list


@dataclass(frozen=True)
class Column:
    """A column to read: `source` is its name in the file, and `name` its name in the result."""

    name: str
    source: str
    kind: Kind
    separator: str = "|"
    optional: bool = False
    form: str | int | None = None  # a time's format, or a vector's length


@dataclass
class Block:
    """Consecutive rows of one file. Each is either in `table` or in `rejects`."""

    table: pa.Table
    lines: np.ndarray  # where each row of the table starts; in Parquet, its row number
    rejects: dict[int, str] = field(default_factory=dict)  # line -> reason
    spans: dict[int, int] = field(default_factory=dict)  # the lines of a row that has several
    lost_labels: list[str] = field(default_factory=list)  # of rejects that are not in the table

    def reject(self, bad: np.ndarray, reason: Callable[[int], str]) -> None:
        """Note the rows marked `bad`. They stay in the table, and only their first fault counts."""
        for row in np.flatnonzero(bad):
            self.rejects.setdefault(int(self.lines[row]), reason(int(row)))

    def __len__(self) -> int:
        return len(np.union1d(self.lines, list(self.rejects))) if self.rejects else len(self.lines)

    def only(self, kept: np.ndarray) -> "Block":
        return (
            self
            if kept.all()
            else replace(self, table=self.table.filter(kept), lines=self.lines[kept])
        )

    def after(self, line: int) -> "Block":
        rejects = {number: reason for number, reason in self.rejects.items() if number > line}
        lost = self.lost_labels if len(rejects) == len(self.rejects) else []
        return replace(self, rejects=rejects, lost_labels=lost).only(self.lines > line)

    @property
    def good(self) -> np.ndarray:
        return ~np.isin(self.lines, list(self.rejects))


def fold(name: str) -> str:
    return " ".join(name.split()).casefold()


def same_name(name: str, names: Sequence[str]) -> list[int]:
    """Where `name` is among `names`: exactly, or else whatever the letter case and spacing."""
    exact = [index for index, other in enumerate(names) if other == name]
    return exact or [index for index, other in enumerate(names) if fold(other) == fold(name)]


def inner_name(outer: str, inner: str, siblings: int) -> str:
    """The path of a nested value, without the levels that only wrap a list."""
    return outer if siblings == 1 and inner in WRAPPERS else f"{outer}.{inner}"


def locate(columns: Sequence[Column], names: Sequence[str], path: str) -> dict[str, int]:
    """The position of each column's source among a file's `names`."""
    indices = {}
    for column in columns:
        matches = same_name(column.source, names)
        if len(matches) > 1:
            raise UserError(f"{path} has {len(matches)} columns named {column.source!r}")
        if matches:
            indices[column.source] = matches[0]
        elif not column.optional:
            raise UserError(
                f"{path} has no column {column.source!r}. {suggest(column.source, names)}"
            )
    return indices
