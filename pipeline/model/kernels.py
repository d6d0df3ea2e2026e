"""Compiled loops that move rows between a table and a batch. They know no model."""

import numpy as np

from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import AHEAD, LINE_FLOATS, load, prefetch, store

Array = np.ndarray


@numba_kernel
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


def rows_at(matrix: Array, picks: Array) -> Array:
    """matrix[picks], for numbers of four bytes."""
    out = np.empty((len(picks), matrix.shape[1]), matrix.dtype)
    gather(np.ascontiguousarray(matrix).view(np.float32), picks, out.view(np.float32), False)
    return out


@numba_kernel
def sum_by_index(source: Array, indices: Array, out: Array) -> None:
    """Add to out[p] the rows of `source` whose target is p."""
    if out.shape[1] == 1:
        for index in range(len(indices)):
            out[np.uint32(indices[index]), 0] += source[index, 0]
        return
    for index in range(len(indices)):
        target = indices[index]
        for k in range(0, out.shape[1], LINE_FLOATS):
            store(out, target, k, load(out, target, k) + load(source, index, k))


@numba_kernel
def find_distinct(ids: Array, indices: Array, marks: Array, shards: int) -> tuple[Array, Array]:
    """The distinct ids, shard by shard, and each shard's bounds. ids = distinct[indices].

    `marks` is scratch space, with a number for every id. These short passes have no branch to
    mispredict, and are several times faster than one that has.
    """
    for index in range(len(ids)):
        marks[np.uint32(ids[index])] = index
    for index in range(len(ids)):
        indices[index] = marks[np.uint32(ids[index])]  # the last place of the same id
    lasts, count = np.empty(len(ids) + 1, np.uint32), 0
    for index in range(len(ids)):
        lasts[np.uint32(count)] = index
        count += indices[index] == index
    owners, ordered = np.empty(count, np.uint32), np.empty(count + 1, np.uint32)
    for index in range(count):  # neighbours share cache lines, and so a shard
        mixed = np.uint32(np.uint32(ids[lasts[index]] >> 6) * np.uint32(0x9E3779B1))
        owners[index] = np.uint64(mixed) * np.uint64(shards) >> np.uint64(32)
    bounds, placed = np.zeros(shards + 1, np.int32), 0
    for shard in range(shards):
        for index in range(count):
            ordered[np.uint32(placed)] = lasts[index]
            placed += owners[index] == shard
        bounds[shard + 1] = placed
    distinct = np.empty(count, np.int32)
    for index in range(count):
        distinct[index], lasts[ordered[index]] = ids[ordered[index]], index
    for index in range(len(ids)):
        indices[index] = lasts[np.uint32(indices[index])]
    return distinct, bounds


@numba_kernel
def count_uses(
    indices: Array, values: Array, weights: Array, penalties: Array, distinct: int
) -> Array:
    """How often each distinct id occurs, by row `weights` and slot `penalties`, but for padding."""
    counts = np.zeros(distinct, np.float32)
    for row in range(len(indices)):
        weight = weights[row]
        for slot in range(indices.shape[1]):
            if values[row, slot] != 0:
                counts[np.uint32(indices[row, slot])] += weight * penalties[slot]
    return counts


@numba_kernel
def start_ids(live: Array, factors: Array, ids: Array, scale: float, seed: int) -> Array:
    """Give random factors to those of `ids` that were never used, and return them.

    An id's numbers depend on the seed and the id alone, whichever worker meets it first.
    """
    new, count = np.empty(len(ids) + 1, np.int32), 0
    for row in ids:
        new[np.uint32(count)] = row
        count += not live[np.uint32(row)]
    new = new[:count]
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


@numba_kernel
def add_counts(ids: Array, values: Array | None, weights: Array, counts: Array) -> None:
    """Add each row's weight to the counts of its ids, but for padding."""
    for row in range(len(ids)):
        for slot in range(ids.shape[1]):
            if values is None or values[row, slot] != 0:
                counts[np.uint32(ids[row, slot])] += weights[row]


@numba_kernel
def add_noise(rows: Array, scales: Array, noise: Array, start: int) -> None:
    """rows[i] += scales[i] * noise[start + i], going round in `noise`, which has 2^n rows."""
    for index in range(len(scales)):
        drawn, scale = (start + index) & (len(noise) - 1), scales[index]
        for k in range(0, rows.shape[1], LINE_FLOATS):
            store(rows, index, k, load(rows, index, k) + load(noise, drawn, k) * scale)


@numba_kernel
def swap_blending(current: Array, waiting: Array, live: Array, weight: float) -> None:
    """Live rows of `current` go to `waiting`, and become a blend with `weight` on those there."""
    kept = np.float32(weight)
    for row in range(len(live)):
        for k in range(current.shape[1] if live[row] else 0):
            leaving = current[row, k]
            current[row, k] = kept * waiting[row, k] + (np.float32(1) - kept) * leaving
            waiting[row, k] = leaving
