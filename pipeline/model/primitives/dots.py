"""Kernels for `FacingDots` and `WeightedDots`. Both first add up each group's slots."""

from functools import cache
from typing import Any

import numpy as np

from pipeline.model.primitives.scratch import matrix, multiply
from pipeline.runtime.libraries import compiled
from pipeline.runtime.simd import LINE_FLOATS, load, prefetch, read, store, total, write, zeros

Array = np.ndarray
Pair = tuple[Array, Array]


@compiled
def _pool(slots: Pair, row: int, table: Array, group: Array, pooled: Array) -> None:
    (indices, values), width = slots, pooled.shape[1]
    for slot in range(indices.shape[1]):
        x, at = values[row, slot], group[slot] * width
        starts = slot == 0 or group[slot] != group[slot - 1]
        prefetch(table, indices[min(row + 1, len(indices) - 1), slot])
        for k in range(0, width if x or starts else 0, LINE_FLOATS):
            line = load(table, indices[row, slot], k) * x
            write(pooled, at + k, line if starts else line + read(pooled, at + k, LINE_FLOATS))


@cache
def facing(dim: int) -> tuple[Any, Any]:
    """Compiled for one `dim`, so that a block is one load."""

    @compiled
    def forward(slots: Pair, table: Array, own: Pair, out: Array) -> None:
        (indices, values), group, length = slots, own[0], table.shape[1]
        pooled = matrix(length // dim, length)
        width, (g, h) = pooled.shape[1], np.triu_indices(length // dim, 1)
        firsts, seconds = g * width + h * dim, h * width + g * dim
        for row in range(len(indices)):
            _pool(slots, row, table, group, pooled)
            one = other = within = zeros(dim)
            for pair in range(len(firsts)):  # two sums in turn, so that no addition waits
                first, second = read(pooled, firsts[pair], dim), read(pooled, seconds[pair], dim)
                one, other = other, one + first * second
            for at in range(length // dim):
                block = read(pooled, at * (width + dim), dim)
                within = within + block * block
            for slot in range(indices.shape[1]):
                block = read(table, indices[row, slot] * length + group[slot] * dim, dim)
                within = within + block * block * -(values[row, slot] ** 2)
            out[row, 0] = total(one + other + within * 0.5)

    @compiled
    def backward(
        slots: Pair, table: Array, own: Pair, of_out: Array, of_table: Array, _: Array
    ) -> None:
        (indices, values), group, length = slots, own[0], table.shape[1]
        pooled = matrix(length // dim, length)
        width = pooled.shape[1]
        for row in range(len(indices)):
            _pool(slots, row, table, group, pooled)
            for slot in range(indices.shape[1]):
                prefetch(of_table, indices[min(row + 1, len(indices) - 1), slot])
                slope = of_out[row, 0] * values[row, slot]
                start, down = indices[row, slot] * length, group[slot] * dim
                for h in range(length // dim if slope else 0):
                    at, partner = start + h * dim, read(pooled, down + h * width, dim)
                    write(of_table, at, read(of_table, at, dim) + partner * slope)
                itself = read(table, start + down, dim) * (-slope * values[row, slot])
                write(of_table, start + down, read(of_table, start + down, dim) + itself)

    return forward, backward


@compiled
def _symmetric(triangle: Array, count: int) -> Array:
    strengths, at = matrix(count, count), 0
    for g in range(count):
        for h in range(g, count):
            strengths[g, h] = strengths[h, g] = triangle[at]
            at += 1
    return strengths


@compiled
def weighted(slots: Pair, table: Array, own: Pair, out: Array) -> None:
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


@compiled
def weighted_backward(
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
