"""Compiled loops that move rows between a table and a batch. They know no model."""

import numpy as np

from fm_layers.optimizers.compiled import AHEAD, blend, kernel, prefetch


@kernel
def fetch(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """out[i] = table[rows[i]], for a table too large for the cache."""
    for index in range(len(rows)):
        prefetch(table, rows[min(index + 2 * AHEAD, len(rows) - 1)])
        blend(out, index, None, table, rows[index], 1)


@kernel
def expand(compact: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """out[i] = compact[places[i]]"""
    if out.shape[1] == 1:
        for index in range(len(places)):
            out[index, 0] = compact[np.uint32(places[index]), 0]
    else:
        for index in range(len(places)):
            blend(out, index, None, compact, places[index], 1)


@kernel
def sum_by_place(source: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """out[p] = the sum of the rows of `source` whose place is p."""
    out.reshape(-1)[:] = 0
    if out.shape[1] == 1:
        for index in range(len(places)):
            out[np.uint32(places[index]), 0] += source[index, 0]
    else:
        for index in range(len(places)):
            blend(out, places[index], 1, source, index, 1)


@kernel
def find_distinct(
    ids: np.ndarray, distinct: np.ndarray, places: np.ndarray, lookup: np.ndarray
) -> int:
    """Fill `distinct` and `places` so that ids = distinct[places]; return how many there are.

    `lookup` is scratch space for a hash table: a power of two, longer than `ids`.
    """
    lookup[:] = -1
    mask, count = np.uint64(len(lookup) - 1), 0
    for index in range(len(ids)):
        row = ids[index]
        probe = (np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40) & mask
        place = lookup[probe]
        while place >= 0 and distinct[np.uint32(place)] != row:
            probe = (probe + np.uint64(1)) & mask
            place = lookup[probe]
        if place < 0:
            place = lookup[probe] = count
            distinct[count] = row
            count += 1
        places[index] = place
    return count


@kernel
def start_new_rows(
    live: np.ndarray, factors: np.ndarray, rows: np.ndarray, scale: float, seed: int
) -> np.ndarray:
    """Give random factors to those of `rows` that were never used, and return them.

    A row's numbers depend on the seed and the row alone, whichever worker meets it first.
    """
    new = rows[~live[rows]]
    step = np.float32(scale * 3**0.5 / 2**31)  # uniform, with the standard deviation `scale`
    for row in new:
        live[row] = True
        key = (np.uint64(seed) << np.uint64(32) | np.uint64(row)) * np.uint64(0x9E3779B97F4A7C15)
        for k in range(factors.shape[1]):
            bits = key + np.uint64(k)
            bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            factors[row, k] = np.int32(bits >> np.uint64(32)) * step
    return new
