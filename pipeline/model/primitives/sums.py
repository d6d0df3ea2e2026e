"""Kernels for `PowerSums` and `GroupSums`."""

import numpy as np

from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS, load, store, zeros

Array = np.ndarray
Pair = tuple[Array, Array]


@numba_kernel
def powers(slots: Pair, table: Array, own: Pair, out: Array) -> None:
    (indices, values), degree, width = slots, own[0][0], table.shape[1]
    sums = out.reshape(len(out) * degree, width)
    for row in range(len(indices)):
        if width == degree == 1:
            number = np.float32(0)
            for slot in range(indices.shape[1]):
                number += values[row, slot] * table[np.uint32(indices[row, slot]), 0]
            sums[row, 0] = number
            continue
        for k in range(0, width, LINE_FLOATS):
            for low in range(0, degree, 2):  # two powers at a time stay in registers
                first = second = zeros(LINE_FLOATS)
                for slot in range(indices.shape[1]):
                    power = embedding = load(table, indices[row, slot], k) * values[row, slot]
                    for _ in range(low):
                        power = power * embedding
                    first, second = first + power, second + power * embedding
                store(sums, row * degree + low, k, first)
                if low + 1 < degree:
                    store(sums, row * degree + low + 1, k, second)


@numba_kernel
def powers_backward(
    slots: Pair, table: Array, own: Pair, of_out: Array, of_table: Array, _: Array
) -> None:
    (indices, values), degree, width = slots, own[0][0], table.shape[1]
    of_sums = of_out.reshape(len(of_out) * degree, width)
    for row in range(len(indices)):
        if width == degree == 1:
            slope = of_sums[row, 0]
            for slot in range(indices.shape[1]):
                of_table[np.uint32(indices[row, slot]), 0] += values[row, slot] * slope
            continue
        for k in range(0, width, LINE_FLOATS):
            for low in range(0, degree, 2):
                first = load(of_sums, row * degree + low, k) * (low + 1)
                second = zeros(LINE_FLOATS)
                if low + 1 < degree:
                    second = load(of_sums, row * degree + low + 1, k) * (low + 2)
                for slot in range(indices.shape[1]):
                    target, x = indices[row, slot], values[row, slot]
                    embedding = load(table, target, k) * x
                    gradient = first + second * embedding
                    for _power in range(low):
                        gradient = gradient * embedding
                    store(of_table, target, k, load(of_table, target, k) + gradient * x)


@numba_kernel
def groups(slots: Pair, table: Array, own: Pair, out: Array) -> None:
    (indices, values), group, count = slots, own[0], own[0].max() + 1
    dim = out.shape[1] // count
    sums, blocks = out.reshape(len(out) * count, dim), table.shape[1] // dim
    vectors = table.reshape(len(table) * blocks, dim)
    share = np.float32(1 / blocks)
    for row in range(len(indices)):
        for k in range(0, dim, LINE_FLOATS):
            for block in range(blocks):
                last = -1
                for slot in range(indices.shape[1]):
                    at, x = row * count + group[slot], values[row, slot] * share
                    line = load(vectors, indices[row, slot] * blocks + block, k) * x
                    store(sums, at, k, line + load(sums, at, k) if block or at == last else line)
                    last = at


@numba_kernel
def groups_backward(
    slots: Pair, table: Array, own: Pair, of_out: Array, of_table: Array, _: Array
) -> None:
    (indices, values), group, count = slots, own[0], own[0].max() + 1
    dim = of_out.shape[1] // count
    of_sums, blocks = of_out.reshape(len(of_out) * count, dim), table.shape[1] // dim
    of_vectors = of_table.reshape(len(of_table) * blocks, dim)
    share = np.float32(1 / blocks)
    for row in range(len(indices)):
        for k in range(0, dim, LINE_FLOATS):
            for block in range(blocks):
                for slot in range(indices.shape[1]):
                    at, x = indices[row, slot] * blocks + block, values[row, slot] * share
                    gradient = load(of_sums, row * count + group[slot], k) * x
                    store(of_vectors, at, k, load(of_vectors, at, k) + gradient)
