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
def sum_slots(
    places: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    spare: np.ndarray,
    linear: np.ndarray,
    total: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Fill the last three with each row's sums of x w, x v and (x v)^2."""
    squared, flat, flat_squared = spare[0], factors.ravel(), spare[0].ravel()
    for index in range(len(flat)):
        flat_squared[index] = flat[index] * flat[index]
    linear[:] = total.ravel()[:] = squares.ravel()[:] = 0
    # A few rows take turns, so that no addition has to wait for the one before it.
    for first in range(0, len(places), 8):
        for slot in range(places.shape[1]):
            for row in range(np.uint32(first), np.uint32(min(first + 8, len(places)))):
                place, x = np.uint32(places[row, slot]), values[row, slot]
                if x != 0:
                    linear[row] += x * weights[place, 0]
                    blend(total, row, 1, factors, place, x)
                    blend(squares, row, 1, squared, place, x * x)


@kernel
def sum_slots_backward(
    places: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    spare: np.ndarray,
    linear: np.ndarray,
    total: np.ndarray,
    squares: np.ndarray,
) -> None:
    """From the gradients of the three sums, replace `weights` and `factors` with their own."""
    direct, through_squares, flat = spare[0], spare[1], factors.ravel()
    flat_direct, flat_through = direct.ravel()[: len(flat)], through_squares.ravel()[: len(flat)]
    weights.ravel()[:] = flat_direct[:] = flat_through[:] = 0
    for row in range(len(places)):
        for slot in range(places.shape[1]):
            place, x = np.uint32(places[row, slot]), values[row, slot]
            if x != 0:
                weights[place, 0] += x * linear[row]
                blend(direct, place, 1, total, row, x)
                blend(through_squares, place, 1, squares, row, x * x)
    for index in range(len(flat)):
        flat[index] = flat_direct[index] + np.float32(2) * flat[index] * flat_through[index]


@kernel
def find_distinct(ids: np.ndarray, places: np.ndarray, lookup: np.ndarray) -> np.ndarray:
    """The distinct ids. Fills `places` so that ids = distinct[places].

    `lookup` is scratch space for a hash table: a power of two, longer than `ids`.
    """
    lookup[:] = -1
    distinct, mask, count = np.empty_like(ids), np.uint64(len(lookup) - 1), 0
    for index in range(len(ids)):
        row = ids[index]
        probe = (np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32) & mask
        place = lookup[probe]
        while place >= 0 and distinct[np.uint32(place)] != row:
            probe = (probe + np.uint64(1)) & mask
            place = lookup[probe]
        if place < 0:
            place = lookup[probe] = count
            distinct[count] = row
            count += 1
        places[index] = place
    return distinct[:count]


@kernel
def count_uses(
    places: np.ndarray, values: np.ndarray, weights: np.ndarray, shares: np.ndarray, distinct: int
) -> np.ndarray:
    """How often each distinct row occurs, by row `weights` and slot `shares`. Padding does not."""
    counts = np.zeros((distinct, 1), np.float32)
    for row in range(len(places)):
        for slot in range(places.shape[1]):
            if values[row, slot] != 0:
                counts[np.uint32(places[row, slot]), 0] += weights[row] * shares[slot]
    return counts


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
