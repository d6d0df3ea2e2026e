"""Compiled loops that move rows between a table and a batch. They know no model."""

import numpy as np

from fm_layers.optimizers.compiled import AHEAD, LANES, filled, kernel, load, prefetch, store


@kernel
def gather(table: np.ndarray, rows: np.ndarray, out: np.ndarray, cached: bool) -> None:
    """out[i] = table[rows[i]]"""
    if out.shape[1] == 1:
        for index in range(len(rows)):
            out[index, 0] = table[np.uint32(rows[index]), 0]
        return
    for index in range(len(rows)):
        if not cached:
            prefetch(table, rows[min(index + AHEAD, len(rows) - 1)])
        for k in range(0, out.shape[1], LANES):
            store(out, index, k, load(table, rows[index], k))


@kernel
def sum_by_place(source: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """out[p] = the sum of the rows of `source` whose place is p."""
    out.reshape(-1)[:] = 0
    if out.shape[1] == 1:
        for index in range(len(places)):
            out[np.uint32(places[index]), 0] += source[index, 0]
        return
    for index in range(len(places)):
        place = places[index]
        for k in range(0, out.shape[1], LANES):
            store(out, place, k, load(out, place, k) + load(source, index, k))


@kernel
def sum_slots(
    places: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray,
    linear: np.ndarray,
    total: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Fill the last three with each row's sums of x w, x v and (x v)^2."""
    for row in range(len(places)):
        weighted = np.float32(0)
        for slot in range(places.shape[1]):
            weighted += values[row, slot] * weights[np.uint32(places[row, slot]), 0]
        linear[row] = weighted
        for k in range(0, factors.shape[1], LANES):
            first = second = filled(0)
            for slot in range(places.shape[1]):
                embedding = load(factors, places[row, slot], k) * values[row, slot]
                first, second = first + embedding, second + embedding * embedding
            store(total, row, k, first)
            store(squares, row, k, second)


@kernel
def sum_slots_backward(
    places: np.ndarray,
    values: np.ndarray,
    factors: np.ndarray,
    of_weights: np.ndarray,
    of_factors: np.ndarray,
    linear: np.ndarray,
    total: np.ndarray,
    squares: np.ndarray,
) -> None:
    """From the gradients of the three sums, fill in those of the weights and the factors."""
    of_weights.ravel()[:] = of_factors.ravel()[:] = 0
    for row in range(len(places)):
        slope = linear[row]
        for slot in range(places.shape[1]):
            of_weights[np.uint32(places[row, slot]), 0] += values[row, slot] * slope
        for k in range(0, factors.shape[1], LANES):
            first, second = load(total, row, k), load(squares, row, k) * 2
            for slot in range(places.shape[1]):
                place, x = places[row, slot], values[row, slot]
                gradient = (first + second * (load(factors, place, k) * x)) * x
                store(of_factors, place, k, load(of_factors, place, k) + gradient)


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
