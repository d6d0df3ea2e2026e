"""A 63-bit hash of each row of a spilled table, which does not depend on the file format."""

from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.preprocess import spill
from pipeline.preprocess.randomness import ROW_HASHING, splitmix64
from pipeline.reading.vectors import as_matrix

HASH_MULTIPLIER = np.int64(0x2545F4914F6CDD1D)  # odd, so that multiplying loses no bits


def hash_rows(table: pa.Table) -> np.ndarray:
    """Return a hash of all prepared columns, for each row."""
    hashes: Any = 0
    for name in sorted(name for name in table.column_names if not name.endswith("/text")):
        values, indices = spill.distinct_of(table[name])
        hashes = hashes * HASH_MULTIPLIER + _bits(values)[indices]
    return splitmix64(hashes, ROW_HASHING)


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
