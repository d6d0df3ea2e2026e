"""The kernel for `WeightedDots`."""

import numpy as np

from pipeline.model.primitives.scratch import matrix, multiply
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS, load, prefetch, read, store, total, write, zeros

Array = np.ndarray
Pair = tuple[Array, Array]


@numba_kernel
def _pool(slots: Pair, row: int, table: Array, group: Array, pooled: Array) -> None:
    (indices, values), width = slots, pooled.shape[1]
    for slot in range(indices.shape[1]):
        x, at = values[row, slot], group[slot] * width
        starts = slot == 0 or group[slot] != group[slot - 1]
        prefetch(table, indices[min(row + 1, len(indices) - 1), slot])
        for k in range(0, width if x or starts else 0, LINE_FLOATS):
            line = load(table, indices[row, slot], k) * x
            write(pooled, at + k, line if starts else line + read(pooled, at + k, LINE_FLOATS))


@numba_kernel
def _symmetric(triangle: Array, count: int) -> Array:
    strengths, at = matrix(count, count), 0
    for g in range(count):
        for h in range(g, count):
            strengths[g, h] = strengths[h, g] = triangle[at]
            at += 1
    return strengths


@numba_kernel
def dots(slots: Pair, table: Array, own: Pair, out: Array) -> None:
    (indices, values), group, count = slots, own[0], own[0].max() + 1
    strengths, width = _symmetric(own[1], count), table.shape[1]
    pooled, partners = matrix(count, width), matrix(count, width)
    for row in range(len(indices)):
        _pool(slots, row, table, group, pooled)
        multiply(strengths, pooled, partners, count, count, False)
        found = zeros(LINE_FLOATS)
        for slot in range(indices.shape[1]):
            g, x = group[slot], values[row, slot]
            for k in range(0, width if x else 0, LINE_FLOATS):
                embedding = load(table, indices[row, slot], k) * x
                found = found + embedding * (load(partners, g, k) + embedding * -strengths[g, g])
        out[row, 0] = total(found) / 2


@numba_kernel
def dots_backward(
    slots: Pair, table: Array, own: Pair, of_out: Array, of_table: Array, of_triangle: Array
) -> None:
    (indices, values), group, count = slots, own[0], own[0].max() + 1
    strengths, width = _symmetric(own[1], count), table.shape[1]
    pooled, partners, squares = matrix(count, width), matrix(count, width), matrix(count, 1)
    turned, of_strengths = matrix(width, count), matrix(count, count)
    for row in range(len(indices)):
        _pool(slots, row, table, group, pooled)
        multiply(strengths, pooled, partners, count, count, False)
        slope = of_out[row, 0]
        for slot in range(indices.shape[1]):
            g, x, target = group[slot], values[row, slot], indices[row, slot]
            for k in range(0, width if x else 0, LINE_FLOATS):
                embedding = load(table, target, k) * x
                partner = load(partners, g, k) + embedding * -strengths[g, g]
                store(of_table, target, k, load(of_table, target, k) + partner * (slope * x))
                store(squares, g, 0, load(squares, g, 0) + embedding * embedding * slope)
        for g in range(count):
            for k in range(width):
                turned[k, g] = pooled[g, k] * slope
        multiply(pooled, turned, of_strengths, count, width, True)
    at = 0
    for g in range(count):
        of_strengths[g, g] = (of_strengths[g, g] - total(load(squares, g, 0))) / 2
        of_triangle[at : at + count - g] += of_strengths[g, g:count]
        at += count - g
