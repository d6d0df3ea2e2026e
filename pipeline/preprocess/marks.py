"""A few hashes by which a file's rows are known again, in any format and among other rows.

Only positive rows count, since they differ from day to day even where the same users come in
the same order. The `ordered` marks are the smallest hashes of stretches of consecutive rows,
which fresh rows do not repeat however few values they have. The `unordered` marks are the
smallest hashes of single rows, each mixed with how often it occurs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.preprocess import spill
from pipeline.preprocess.randomness import MARKING, scramble
from pipeline.runs.ledger import Marks

MARKS = 32
STRETCH_ROWS = 32  # a power of two
ODD = np.int64(0x2545F4914F6CDD1D)


@dataclass(frozen=True)
class BlockMarks:
    stretches: np.ndarray
    rows: np.ndarray
    counts: np.ndarray


def mark_block(table: pa.Table) -> BlockMarks:
    """Of rows as they are spilled."""
    positive = np.flatnonzero(table["_label"].to_numpy() > 0)
    rows = np.zeros(len(positive), np.int64)
    for name in sorted(set(table.column_names) - {"_item/text"}):
        values, indices = spill.distinct_of(table[name])
        rows = rows * ODD + _bits(values)[indices[positive]]
    rows = stretches = scramble(rows, MARKING)
    for width in 2 ** np.arange(int(np.log2(STRETCH_ROWS))):
        stretches = scramble(stretches[:-width] * ODD + stretches[width:], MARKING)
    # A sorted log repeats one row many times over, on any day.
    changes = np.cumsum(np.diff(rows, prepend=0) != 0)
    varied = changes[STRETCH_ROWS - 1 :] - changes[: len(stretches)] >= STRETCH_ROWS // 2
    distinct, counts = np.unique(rows, return_counts=True)
    smallest = np.sort(stretches[varied])[:MARKS]
    return BlockMarks(smallest.copy(), distinct[:MARKS].copy(), counts[:MARKS].copy())


def _bits(values: pa.Array) -> np.ndarray:
    """An integer for each fingerprint, number or list."""
    if pa.types.is_large_list(values.type):
        sums = np.append(0, np.cumsum(spill.bag_of(values).fingerprints))
        return np.diff(sums[values.offsets.to_numpy() - values.offsets[0].as_py()])
    numbers = values.to_numpy()
    if numbers.dtype.kind != "f":
        return numbers
    return scramble(np.nan_to_num(numbers + 0.0, nan=-0.0).view(f"i{numbers.itemsize}"), MARKING)


def merge_marks(blocks: Sequence[BlockMarks]) -> Marks:
    if not blocks:
        return Marks()
    stretches = np.unique(np.concatenate([block.stretches for block in blocks]))
    rows, places = np.unique(np.concatenate([block.rows for block in blocks]), return_inverse=True)
    counts = np.bincount(places, np.concatenate([block.counts for block in blocks]))
    counted = scramble(rows + counts.astype(np.int64), MARKING)
    return Marks(ordered=stretches[:MARKS].tolist(), unordered=counted[:MARKS].tolist())
