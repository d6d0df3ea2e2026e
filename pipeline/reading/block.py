"""The input and output of a reader: the `Column`s to read, and `Block`s of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError, suggest

Kind = Literal["text", "list", "number", "vector", "label", "binary", "weight", "time"]
# A virtual column: the weight from a side file or from `label:weight`, and otherwise 1.
FILE_WEIGHT = ".weight"
# Names of the extra nesting levels that data lake writers put around a list.
WRAPPERS = ("list", "bag", "array", "element", "item", "array_element")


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
    """Consecutive rows of one file. Every row is in `table`, in `rejects`, or in both."""

    table: pa.Table
    lines: np.ndarray  # the first line of each row of `table`; in Parquet, the row number
    rejects: dict[int, str] = field(default_factory=dict)  # line -> reason
    spans: dict[int, int] = field(default_factory=dict)  # line -> length of a multi-line row
    lost_labels: list[str] = field(default_factory=list)  # labels of rejects not in `table`

    def reject(self, bad: np.ndarray, reason: Callable[[int], str]) -> None:
        """Record the `bad` rows as rejects. They stay in `table`, and keep their first reason."""
        for row in np.flatnonzero(bad):
            self.rejects.setdefault(int(self.lines[row]), reason(int(row)))

    def __len__(self) -> int:
        return len(np.union1d(self.lines, list(self.rejects))) if self.rejects else len(self.lines)

    def only(self, kept: np.ndarray) -> "Block":
        """Filter the rows of `table` by a mask, leaving `rejects` unchanged."""
        if kept.all():
            return self
        return replace(self, table=self.table.filter(kept), lines=self.lines[kept])

    def after(self, line: int) -> "Block":
        """Return the rows and rejects that start after `line`."""
        rejects = {number: reason for number, reason in self.rejects.items() if number > line}
        lost = self.lost_labels if len(rejects) == len(self.rejects) else []
        return replace(self, rejects=rejects, lost_labels=lost).only(self.lines > line)

    @property
    def good(self) -> np.ndarray:
        """A mask of the rows of `table` that are not rejected."""
        return ~np.isin(self.lines, list(self.rejects))


def fold(name: str) -> str:
    """Normalize the letter case and whitespace of a column name."""
    return " ".join(name.split()).casefold()


def matching_indices(name: str, names: Sequence[str]) -> list[int]:
    """Return the indices of `name` in `names`, ignoring case and spacing if none is exact."""
    exact = [index for index, other in enumerate(names) if other == name]
    return exact or [index for index, other in enumerate(names) if fold(other) == fold(name)]


def inner_name(outer: str, inner: str, siblings: int) -> str:
    """Return the dotted path of a nested value, skipping levels that only wrap a list."""
    return outer if siblings == 1 and inner in WRAPPERS else f"{outer}.{inner}"


def locate(columns: Sequence[Column], names: Sequence[str], path: str) -> dict[str, int]:
    """Map each column's source to its index in a file's `names`, or raise if it is missing."""
    indices = {}
    for column in columns:
        matches = matching_indices(column.source, names)
        if len(matches) > 1:
            raise UserError(f"{path} has {len(matches)} columns named {column.source!r}")
        if matches:
            indices[column.source] = matches[0]
        elif not column.optional:
            raise UserError(
                f"{path} has no column {column.source!r}. {suggest(column.source, names)}"
            )
    return indices
