"""Compiled loops that move rows between a table and a batch. They know no model."""

import numpy as np

from pipeline.runtime.libraries import compiled
from pipeline.runtime.simd import AHEAD, LINE_FLOATS, filled, load, prefetch, store

Array = np.ndarray
Arrays = tuple[Array, ...]


@compiled
def gather(table: Array, ids: Array, out: Array, cached: bool) -> None:
    """out[i] = table[ids[i]]"""
    if out.shape[1] == 1:
        for index in range(len(ids)):
            out[index, 0] = table[np.uint32(ids[index]), 0]
        return
    for index in range(len(ids)):
        if not cached:
            prefetch(table, ids[min(index + AHEAD, len(ids) - 1)])
        for k in range(0, out.shape[1], LINE_FLOATS):
            store(out, index, k, load(table, ids[index], k))


@compiled
def sum_by_index(source: Array, indices: Array, out: Array) -> None:
    """out[p] = the sum of the rows of `source` whose target is p."""
    out.reshape(-1)[:] = 0
    if out.shape[1] == 1:
        for index in range(len(indices)):
            out[np.uint32(indices[index]), 0] += source[index, 0]
        return
    for index in range(len(indices)):
        target = indices[index]
        for k in range(0, out.shape[1], LINE_FLOATS):
            store(out, target, k, load(out, target, k) + load(source, index, k))


@compiled
def sum_slots(indices: Array, values: Array, weights: Array, factors: Array, sums: Arrays) -> None:
    """Fill `sums` with each row's sums of x w, x v and (x v)^2."""
    linear, total, squares = sums
    for row in range(len(indices)):
        weighted = np.float32(0)
        for slot in range(indices.shape[1]):
            weighted += values[row, slot] * weights[np.uint32(indices[row, slot]), 0]
        linear[row] = weighted
        for k in range(0, factors.shape[1], LINE_FLOATS):
            first = second = filled(0)
            for slot in range(indices.shape[1]):
                embedding = load(factors, indices[row, slot], k) * values[row, slot]
                first, second = first + embedding, second + embedding * embedding
            store(total, row, k, first)
            store(squares, row, k, second)


@compiled
def sum_slots_backward(
    indices: Array, values: Array, factors: Array, of_sums: Arrays, out: Arrays
) -> None:
    """From the gradients of the three sums, fill in those of the weights and the factors."""
    (linear, total, squares), (of_weights, of_factors) = of_sums, out
    of_weights.ravel()[:] = of_factors.ravel()[:] = 0
    for row in range(len(indices)):
        slope = linear[row]
        for slot in range(indices.shape[1]):
            of_weights[np.uint32(indices[row, slot]), 0] += values[row, slot] * slope
        for k in range(0, factors.shape[1], LINE_FLOATS):
            first, second = load(total, row, k), load(squares, row, k) * 2
            for slot in range(indices.shape[1]):
                target, x = indices[row, slot], values[row, slot]
                gradient = (first + second * (load(factors, target, k) * x)) * x
                store(of_factors, target, k, load(of_factors, target, k) + gradient)


@compiled
def find_distinct(ids: Array, indices: Array, lookup: Array) -> Array:
    """The distinct ids. Fills `indices` so that ids = distinct[indices].

    `lookup` is scratch space for a hash table: a power of two, longer than `ids`.
    """
    lookup[:] = -1
    distinct, mask, count = np.empty_like(ids), np.uint64(len(lookup) - 1), 0
    for index in range(len(ids)):
        row = ids[index]
        probe = (np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32) & mask
        target = lookup[probe]
        while target >= 0 and distinct[np.uint32(target)] != row:
            probe = (probe + np.uint64(1)) & mask
            target = lookup[probe]
        if target < 0:
            target = lookup[probe] = count
            distinct[count] = row
            count += 1
        indices[index] = target
    return distinct[:count]


@compiled
def count_uses(
    indices: Array, values: Array, weights: Array, penalties: Array, distinct: int
) -> Array:
    """How often each distinct id occurs, by row `weights` and slot `penalties`, but for padding."""
    counts = np.zeros((distinct, 1), np.float32)
    for row in range(len(indices)):
        for slot in range(indices.shape[1]):
            if values[row, slot] != 0:
                counts[np.uint32(indices[row, slot]), 0] += weights[row] * penalties[slot]
    return counts


@compiled
def start_ids(live: Array, factors: Array, ids: Array, scale: float, seed: int) -> Array:
    """Give random factors to those of `ids` that were never used, and return them.

    An id's numbers depend on the seed and the id alone, whichever worker meets it first.
    """
    new = ids[~live[ids]]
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


@compiled
def add_counts(ids: Array, values: Array | None, weights: Array, counts: Array) -> None:
    """Add each row's weight to the counts of its ids, but for padding."""
    for row in range(len(ids)):
        for slot in range(ids.shape[1]):
            if values is None or values[row, slot] != 0:
                counts[np.uint32(ids[row, slot])] += weights[row]


@compiled
def add_noise(rows: Array, scales: Array, noise: Array, start: int) -> None:
    """rows[i] += scales[i] * noise[start + i], going round in `noise`, which has 2^n rows."""
    for index in range(len(scales)):
        drawn, scale = (start + index) & (len(noise) - 1), scales[index]
        for k in range(0, rows.shape[1], LINE_FLOATS):
            store(rows, index, k, load(rows, index, k) + load(noise, drawn, k) * scale)


@compiled
def swap_blending(current: Array, waiting: Array, live: Array, weight: float) -> None:
    """Live rows of `current` go to `waiting`, and become a blend with `weight` on those there."""
    kept = np.float32(weight)
    for row in range(len(live)):
        for k in range(current.shape[1] if live[row] else 0):
            leaving = current[row, k]
            current[row, k] = kept * waiting[row, k] + (np.float32(1) - kept) * leaving
            waiting[row, k] = leaving
