"""What is asked of a reader, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa

from pipeline.errors import UserError, suggest


@dataclass(frozen=True)
class Column:
    """A column to read: `source` is its name in the file, and `name` its name in the result."""

    name: str
    source: str
    kind: Literal["text", "list", "number", "label", "binary", "weight", "time"]
    separator: str = "|"
    optional: bool = False


@dataclass
class Block:
    """Consecutive rows of one file. Each is either in `table` or in `rejects`."""

    table: pa.Table
    lines: np.ndarray  # where each row of the table starts; in Parquet, its row number
    rejects: dict[int, str] = field(default_factory=dict)  # line -> reason

    def reject(self, bad: np.ndarray, reason: Callable[[int], str]) -> None:
        """Note the rows marked `bad`. They stay in the table, and only their first fault counts."""
        for row in np.flatnonzero(bad):
            self.rejects.setdefault(int(self.lines[row]), reason(int(row)))

    def __len__(self) -> int:
        return len(np.union1d(self.lines, list(self.rejects))) if self.rejects else len(self.lines)

    def only(self, kept: np.ndarray) -> "Block":
        return (
            self if kept.all() else Block(self.table.filter(kept), self.lines[kept], self.rejects)
        )

    def after(self, line: int) -> "Block":
        rejects = {number: reason for number, reason in self.rejects.items() if number > line}
        return Block(self.table, self.lines, rejects).only(self.lines > line)

    @property
    def good(self) -> np.ndarray:
        return ~np.isin(self.lines, list(self.rejects))


def fold(name: str) -> str:
    return name.strip().casefold()


def same_name(name: str, names: Sequence[str]) -> list[int]:
    """Where `name` is among `names`: exactly, or else whatever the letter case and spacing."""
    exact = [index for index, other in enumerate(names) if other == name]
    return exact or [index for index, other in enumerate(names) if fold(other) == fold(name)]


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
