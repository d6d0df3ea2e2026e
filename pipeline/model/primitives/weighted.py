"""The kernels for `WeightedDots`, which FwFM uses."""

import numpy as np

from pipeline.model.primitives.scratch import matrix, multiply
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS, load, prefetch, read, store, total, write, zeros

Array = np.ndarray
Pair = tuple[Array, Array]


@numba_kernel
def _pool(slots: Pair, row: int, table: Array, group: Array, pooled: Array) -> None:
    """Sum one row's embeddings by group into `pooled`, and prefetch those of the next row."""
    indices, values = slots
    width = pooled.shape[1]
    for slot in range(indices.shape[1]):
        x, at = values[row, slot], group[slot] * width
        is_first = slot == 0 or group[slot] != group[slot - 1]
        prefetch(table, indices[min(row + 1, len(indices) - 1), slot])
        if x == 0 and not is_first:
            continue
        for k in range(0, width, LINE_FLOATS):
            line = load(table, indices[row, slot], k) * x
            write(pooled, at + k, line if is_first else line + read(pooled, at + k, LINE_FLOATS))


@numba_kernel
def _symmetric(triangle: Array, count: int) -> Array:
    """Expand a flattened upper triangle into a symmetric matrix."""
    weights, at = matrix(count, count), 0
    for g in range(count):
        for h in range(g, count):
            weights[g, h] = weights[h, g] = triangle[at]
            at += 1
    return weights


@numba_kernel
def dots(slots: Pair, table: Array, params: Pair, out: Array) -> None:
    indices, values = slots
    group = params[0]
    count = group.max() + 1
    weights, width = _symmetric(params[1], count), table.shape[1]
    pooled, partners = matrix(count, width), matrix(count, width)
    for row in range(len(indices)):
        _pool(slots, row, table, group, pooled)
        multiply(weights, pooled, partners, count, count, False)
        dot_sum = zeros(LINE_FLOATS)
        for slot in range(indices.shape[1]):
            g, x = group[slot], values[row, slot]
            if x == 0:  # padding
                continue
            for k in range(0, width, LINE_FLOATS):
                embedding = load(table, indices[row, slot], k) * x
                dot_sum = dot_sum + embedding * (load(partners, g, k) + embedding * -weights[g, g])
        out[row, 0] = total(dot_sum) / 2


@numba_kernel
def dots_backward(
    slots: Pair,
    table: Array,
    params: Pair,
    grad_out: Array,
    grad_table: Array,
    grad_triangle: Array,
) -> None:
    indices, values = slots
    group = params[0]
    count = group.max() + 1
    weights, width = _symmetric(params[1], count), table.shape[1]
    pooled, partners, squares = matrix(count, width), matrix(count, width), matrix(count, 1)
    scaled_transpose, grad_weights = matrix(width, count), matrix(count, count)
    for row in range(len(indices)):
        _pool(slots, row, table, group, pooled)
        multiply(weights, pooled, partners, count, count, False)
        grad = grad_out[row, 0]
        for slot in range(indices.shape[1]):
            g, x, target = group[slot], values[row, slot], indices[row, slot]
            if x == 0:  # padding
                continue
            for k in range(0, width, LINE_FLOATS):
                embedding = load(table, target, k) * x
                partner = load(partners, g, k) + embedding * -weights[g, g]
                store(grad_table, target, k, load(grad_table, target, k) + partner * (grad * x))
                store(squares, g, 0, load(squares, g, 0) + embedding * embedding * grad)
        for g in range(count):
            for k in range(width):
                scaled_transpose[k, g] = pooled[g, k] * grad
        multiply(pooled, scaled_transpose, grad_weights, count, width, True)
    at = 0
    for g in range(count):
        grad_weights[g, g] = (grad_weights[g, g] - total(load(squares, g, 0))) / 2
        grad_triangle[at : at + count - g] += grad_weights[g, g:count]
        at += count - g
