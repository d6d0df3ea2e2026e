"""A few hashes by which a file's rows are known again, in any format and among other rows.

Only positive rows count, since they differ from day to day even where the same users come in
the same order. The `ordered` marks are the smallest hashes of windows of consecutive rows,
which fresh rows do not repeat however few values they have. The `unordered` marks are the
smallest hashes of single rows, each mixed with how often it occurs; `total` is the sum of all.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.features.profiles import tally
from pipeline.preprocess import spill
from pipeline.preprocess.randomness import MARKING, splitmix64
from pipeline.reading.vectors import as_matrix
from pipeline.runs.ledger import RowHashes

MARKS = 32
WINDOW_ROWS = 32  # a power of two
ODD = np.int64(0x2545F4914F6CDD1D)


@dataclass(frozen=True)
class BlockHashes:
    windows: np.ndarray
    rows: np.ndarray
    counts: np.ndarray
    total: int


def hash_block(table: pa.Table) -> BlockHashes:
    """Of rows as they are spilled."""
    positive = np.flatnonzero(table["_label"].to_numpy() > 0)
    rows = np.zeros(len(positive), np.int64)
    for name in sorted(set(table.column_names) - {"_item/text", "_group/text"}):
        values, indices = spill.distinct_of(table[name])
        rows = rows * ODD + _bits(values)[indices[positive]]
    rows = windows = splitmix64(rows, MARKING)
    for width in 2 ** np.arange(int(np.log2(WINDOW_ROWS))):
        windows = splitmix64(windows[:-width] * ODD + windows[width:], MARKING)
    # A sorted log repeats one row many times over, on any day.
    changes = np.cumsum(np.diff(rows, prepend=0) != 0)
    varied = changes[WINDOW_ROWS - 1 :] - changes[: len(windows)] >= WINDOW_ROWS // 2
    smallest = np.sort(windows[varied])[:MARKS].copy()
    return BlockHashes(smallest, *tally(rows, np.ones(len(rows)), MARKS), int(rows.sum()))


def _bits(values: pa.Array) -> np.ndarray:
    """An integer for each fingerprint, number or list."""
    if pa.types.is_fixed_size_list(values.type):
        values = pa.array(as_matrix(values)[:, 0])
    if pa.types.is_large_list(values.type):
        sums = np.append(0, np.cumsum(values.flatten().field(0)))
        return np.diff(sums[values.offsets.to_numpy() - values.offsets[0].as_py()])
    numbers = values.to_numpy()
    if numbers.dtype.kind != "f":
        return numbers
    return splitmix64(np.nan_to_num(numbers + 0.0, nan=-0.0).view(f"i{numbers.itemsize}"), MARKING)


def merge_hashes(blocks: Sequence[BlockHashes]) -> RowHashes:
    if not blocks:
        return RowHashes()
    windows = np.unique(np.concatenate([block.windows for block in blocks]))
    rows = np.concatenate([block.rows for block in blocks])
    rows, counts = tally(rows, np.concatenate([block.counts for block in blocks]), MARKS)
    counted = splitmix64(rows + counts, MARKING)
    total = sum(block.total for block in blocks) % 2**63
    return RowHashes(ordered=windows[:MARKS].tolist(), unordered=counted.tolist(), total=total)
