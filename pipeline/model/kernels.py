"""Model-independent Numba kernels that move rows between an embedding table and a batch."""

import numpy as np

from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS, PREFETCH_DISTANCE, load, prefetch, store

Array = np.ndarray

# Runs of 2^6 ids share a partition, so that two threads rarely write to the same cache line.
PARTITION_RUN_BITS = 6
# Multipliers for Fibonacci hashing: 2^32 and 2^64 divided by the golden ratio.
GOLDEN_32, GOLDEN_64 = 0x9E3779B1, 0x9E3779B97F4A7C15


@numba_kernel
def gather(table: Array, ids: Array, out: Array, cached: bool) -> None:
    """Set out[i] = table[ids[i]]. Rows are prefetched unless the table is already `cached`."""
    if out.shape[1] == 1:
        for index in range(len(ids)):
            out[index, 0] = table[np.uint32(ids[index]), 0]
        return
    for index in range(len(ids)):
        if not cached:
            prefetch(table, ids[min(index + PREFETCH_DISTANCE, len(ids) - 1)])
        for k in range(0, out.shape[1], LINE_FLOATS):
            store(out, index, k, load(table, ids[index], k))


def rows_at(matrix: Array, picks: Array) -> Array:
    """Return matrix[picks] for any four-byte dtype, using the `gather` kernel."""
    out = np.empty((len(picks), matrix.shape[1]), matrix.dtype)
    gather(np.ascontiguousarray(matrix).view(np.float32), picks, out.view(np.float32), False)
    return out


@numba_kernel
def sum_by_index(source: Array, indices: Array, out: Array) -> None:
    """Scatter-add: out[indices[i]] += source[i]."""
    if out.shape[1] == 1:
        for index in range(len(indices)):
            out[np.uint32(indices[index]), 0] += source[index, 0]
        return
    for index in range(len(indices)):
        target = indices[index]
        for k in range(0, out.shape[1], LINE_FLOATS):
            store(out, target, k, load(out, target, k) + load(source, index, k))


@numba_kernel
def find_distinct(
    ids: Array, indices: Array, scratch: Array, partitions: int
) -> tuple[Array, Array]:
    """Return the distinct ids, grouped by table partition, and the bounds of each partition.

    It also fills `indices` so that ids = distinct[indices]. `scratch` needs one entry per id in the
    table. Several branch-free passes are several times faster than one that mispredicts branches,
    so counters are advanced by adding a comparison's result.
    """
    for index in range(len(ids)):
        scratch[np.uint32(ids[index])] = index
    for index in range(len(ids)):
        indices[index] = scratch[np.uint32(ids[index])]  # the last position of the same id
    last_positions, count = np.empty(len(ids) + 1, np.uint32), 0
    for index in range(len(ids)):
        last_positions[np.uint32(count)] = index
        count += indices[index] == index
    owners, ordered = np.empty(count, np.uint32), np.empty(count + 1, np.uint32)
    for index in range(count):
        run = np.uint32(ids[last_positions[index]] >> PARTITION_RUN_BITS)
        hashed = np.uint32(run * np.uint32(GOLDEN_32))
        owners[index] = np.uint64(hashed) * np.uint64(partitions) >> np.uint64(32)
    bounds, placed = np.zeros(partitions + 1, np.int32), 0
    for partition in range(partitions):
        for index in range(count):
            ordered[np.uint32(placed)] = last_positions[index]
            placed += owners[index] == partition
        bounds[partition + 1] = placed
    distinct = np.empty(count, np.int32)
    for index in range(count):
        position = ordered[index]
        distinct[index] = ids[position]
        last_positions[position] = index  # reused to map a last position to its distinct index
    for index in range(len(ids)):
        indices[index] = last_positions[np.uint32(indices[index])]
    return distinct, bounds


@numba_kernel
def count_uses(
    indices: Array, values: Array, weights: Array, l2_scales: Array, distinct_count: int
) -> Array:
    """Count each distinct id's non-padding uses, weighted by row weight and slot L2 scale."""
    counts = np.zeros(distinct_count, np.float32)
    for row in range(len(indices)):
        weight = weights[row]
        for slot in range(indices.shape[1]):
            if values[row, slot] != 0:
                counts[np.uint32(indices[row, slot])] += weight * l2_scales[slot]
    return counts


@numba_kernel
def initialize_ids(live: Array, factors: Array, ids: Array, scale: float, seed: int) -> Array:
    """Give random factors to the `ids` that are not yet live, mark them live, and return them.

    The factors are a SplitMix64 hash of the seed and the id, so every worker computes the same.
    """
    new, count = np.empty(len(ids) + 1, np.int32), 0
    for row in ids:
        new[np.uint32(count)] = row
        count += not live[np.uint32(row)]
    new = new[:count]
    step = np.float32(scale * 3**0.5 / 2**31)  # uniform, with the standard deviation `scale`
    for row in new:
        live[row] = True
        key = (np.uint64(seed) << np.uint64(32) | np.uint64(row)) * np.uint64(GOLDEN_64)
        for k in range(factors.shape[1]):
            bits = key + np.uint64(k)
            bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            factors[row, k] = np.int32(bits >> np.uint64(32)) * step
    return new


@numba_kernel
def add_counts(ids: Array, values: Array | None, weights: Array, counts: Array) -> None:
    """Add each row's weight to the counts of its ids, skipping padding."""
    for row in range(len(ids)):
        for slot in range(ids.shape[1]):
            if values is None or values[row, slot] != 0:
                counts[np.uint32(ids[row, slot])] += weights[row]


@numba_kernel
def add_noise(rows: Array, scales: Array, noise: Array, start: int) -> None:
    """Add scales[i] * noise[start + i] to rows[i], wrapping around `noise`, which has 2^n rows."""
    for index in range(len(scales)):
        drawn, scale = (start + index) & (len(noise) - 1), scales[index]
        for k in range(0, rows.shape[1], LINE_FLOATS):
            store(rows, index, k, load(rows, index, k) + load(noise, drawn, k) * scale)


@numba_kernel
def swap_and_blend(current: Array, saved: Array, live: Array, weight: float) -> None:
    """For live rows, set saved, current = current, weight * saved + (1 - weight) * current."""
    saved_share = np.float32(weight)
    for row in range(len(live)):
        if not live[row]:
            continue
        for k in range(current.shape[1]):
            previous = current[row, k]
            current[row, k] = saved_share * saved[row, k] + (np.float32(1) - saved_share) * previous
            saved[row, k] = previous
