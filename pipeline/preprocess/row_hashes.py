"""MinHash sketches that recognize a file's rows in another file, whatever its format.

Only positive rows are hashed, since they differ from day to day even if the same users arrive in
the same order. `ordered` holds the smallest hashes of windows of consecutive rows, which new data
does not repeat even if it has few distinct values. `unordered` holds the smallest hashes of single
rows, each mixed with its number of occurrences. `total` is the sum of all row hashes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.features.profiles import tally
from pipeline.preprocess import spill
from pipeline.preprocess.randomness import ROW_HASHING, splitmix64
from pipeline.reading.vectors import as_matrix
from pipeline.runs.ledger import RowHashes

SKETCH_HASHES = 32  # few, because the ledger stores a sketch for every input file
WINDOW_ROWS = 32  # a power of two, because windows are built by doubling
HASH_MULTIPLIER = np.int64(0x2545F4914F6CDD1D)  # odd, so that multiplying loses no bits
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class BlockHashes:
    windows: np.ndarray
    rows: np.ndarray
    counts: np.ndarray
    total: int


def hash_rows(table: pa.Table, picks: np.ndarray | slice = ALL_ROWS) -> np.ndarray:
    """Return a hash of all prepared columns, for each of those rows."""
    hashes: Any = 0
    for name in sorted(name for name in table.column_names if not name.endswith("/text")):
        values, indices = spill.distinct_of(table[name])
        hashes = hashes * HASH_MULTIPLIER + _bits(values)[indices[picks]]
    return splitmix64(hashes, ROW_HASHING)


def hash_block(table: pa.Table) -> BlockHashes:
    """Sketch the positive rows of a prepared block."""
    positive = np.flatnonzero(table["_label"].to_numpy() > 0)
    rows = windows = hash_rows(table, positive)
    for width in 2 ** np.arange(int(np.log2(WINDOW_ROWS))):
        windows = splitmix64(windows[:-width] * HASH_MULTIPLIER + windows[width:], ROW_HASHING)
    # Skip windows of mostly repeated rows: a sorted log has the same ones every day.
    changes = np.cumsum(np.diff(rows, prepend=0) != 0)
    varied = changes[WINDOW_ROWS - 1 :] - changes[: len(windows)] >= WINDOW_ROWS // 2
    smallest = np.sort(windows[varied])[:SKETCH_HASHES].copy()
    return BlockHashes(smallest, *tally(rows, np.ones(len(rows)), SKETCH_HASHES), int(rows.sum()))


def _bits(values: pa.Array) -> np.ndarray:
    """Map each fingerprint, number, vector or list to an integer."""
    if pa.types.is_fixed_size_list(values.type):
        values = pa.array(as_matrix(values)[:, 0])
    if pa.types.is_large_list(values.type):
        sums = np.append(0, np.cumsum(values.flatten().field(0)))
        return np.diff(sums[values.offsets.to_numpy() - values.offsets[0].as_py()])
    numbers = values.to_numpy()
    if numbers.dtype.kind != "f":
        return numbers
    # Adding 0.0 turns -0.0 into 0.0, which frees -0.0 to stand for NaN.
    return splitmix64(
        np.nan_to_num(numbers + 0.0, nan=-0.0).view(f"i{numbers.itemsize}"), ROW_HASHING
    )


def merge_hashes(blocks: Sequence[BlockHashes]) -> RowHashes:
    """Merge the sketches of a file's blocks."""
    if not blocks:
        return RowHashes()
    windows = np.unique(np.concatenate([block.windows for block in blocks]))
    rows = np.concatenate([block.rows for block in blocks])
    rows, counts = tally(rows, np.concatenate([block.counts for block in blocks]), SKETCH_HASHES)
    counted = splitmix64(rows + counts, ROW_HASHING)
    total = sum(block.total for block in blocks) % 2**63
    return RowHashes(
        ordered=windows[:SKETCH_HASHES].tolist(), unordered=counted.tolist(), total=total
    )
