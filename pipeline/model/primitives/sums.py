"""Kernels for `PowerSums` and `GroupSums`."""

import numpy as np

from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS, load, store, zeros

Array = np.ndarray
Pair = tuple[Array, Array]


@numba_kernel
def powers(slots: Pair, table: Array, params: Pair, out: Array) -> None:
    indices, values = slots
    degree = params[0][0]
    width = table.shape[1]
    sums = out.reshape(len(out) * degree, width)
    for row in range(len(indices)):
        if width == degree == 1:  # the linear term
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
    slots: Pair, table: Array, params: Pair, grad_out: Array, grad_table: Array, _: Array
) -> None:
    indices, values = slots
    degree = params[0][0]
    width = table.shape[1]
    grad_sums = grad_out.reshape(len(grad_out) * degree, width)
    for row in range(len(indices)):
        if width == degree == 1:  # the linear term
            grad = grad_sums[row, 0]
            for slot in range(indices.shape[1]):
                grad_table[np.uint32(indices[row, slot]), 0] += values[row, slot] * grad
            continue
        for k in range(0, width, LINE_FLOATS):
            for low in range(0, degree, 2):
                first = load(grad_sums, row * degree + low, k) * (low + 1)
                second = zeros(LINE_FLOATS)
                if low + 1 < degree:
                    second = load(grad_sums, row * degree + low + 1, k) * (low + 2)
                for slot in range(indices.shape[1]):
                    target, x = indices[row, slot], values[row, slot]
                    embedding = load(table, target, k) * x
                    gradient = first + second * embedding
                    for _power in range(low):
                        gradient = gradient * embedding
                    store(grad_table, target, k, load(grad_table, target, k) + gradient * x)


@numba_kernel
def groups(slots: Pair, table: Array, params: Pair, out: Array) -> None:
    indices, values = slots
    group = params[0]
    count = group.max() + 1
    dim = out.shape[1] // count
    sums, blocks = out.reshape(len(out) * count, dim), table.shape[1] // dim
    vectors = table.reshape(len(table) * blocks, dim)
    block_scale = np.float32(1 / blocks)
    for row in range(len(indices)):
        for k in range(0, dim, LINE_FLOATS):
            for block in range(blocks):
                previous = -1
                for slot in range(indices.shape[1]):
                    at, x = row * count + group[slot], values[row, slot] * block_scale
                    line = load(vectors, indices[row, slot] * blocks + block, k) * x
                    if block or at == previous:  # the first write overwrites stale output
                        line = line + load(sums, at, k)
                    store(sums, at, k, line)
                    previous = at


@numba_kernel
def groups_backward(
    slots: Pair, table: Array, params: Pair, grad_out: Array, grad_table: Array, _: Array
) -> None:
    indices, values = slots
    group = params[0]
    count = group.max() + 1
    dim = grad_out.shape[1] // count
    grad_sums, blocks = grad_out.reshape(len(grad_out) * count, dim), table.shape[1] // dim
    grad_vectors = grad_table.reshape(len(grad_table) * blocks, dim)
    block_scale = np.float32(1 / blocks)
    for row in range(len(indices)):
        for k in range(0, dim, LINE_FLOATS):
            for block in range(blocks):
                for slot in range(indices.shape[1]):
                    at, x = indices[row, slot] * blocks + block, values[row, slot] * block_scale
                    gradient = load(grad_sums, row * count + group[slot], k) * x
                    store(grad_vectors, at, k, load(grad_vectors, at, k) + gradient)
