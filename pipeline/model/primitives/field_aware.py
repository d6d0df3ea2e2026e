"""The kernels for `FieldAwareDots`, which FFM uses.

A row's pooled embeddings form a (groups, groups) matrix of blocks, which is multiplied element-wise
by its own transpose. Several adjacent blocks are processed at once, to fill a SIMD register.
"""

from functools import cache
from typing import Any

import numpy as np

from pipeline.model.primitives.scratch import FLOAT_BYTES, matrix
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import (
    LINE_FLOATS,
    gather_lanes,
    load,
    prefetch,
    read,
    total,
    write,
    zeros,
)

Array = np.ndarray
Pair = tuple[Array, Array]


@numba_kernel
def _locate(slots: Pair, row: int, table: Array, group: Array, scratch: tuple[Any, ...]) -> None:
    """Fill `starts` and `scales` so that group g's sum is scales[g] * table.flat[starts[g]:].

    A group with one slot is read from the table without a copy. Other groups are summed in
    `pooled`, and their starts are also given as offsets from the table's address.
    """
    indices, values = slots
    starts, scales, pooled, ones = scratch
    last = len(group) - 1
    pooled_offset = (np.int64(pooled.ctypes.data) - np.int64(table.ctypes.data)) // FLOAT_BYTES
    for slot in range(last + 1):
        g, x, index = group[slot], values[row, slot], indices[row, slot]
        prefetch(table, indices[min(row + 1, len(indices) - 1), slot])
        at = g * pooled.shape[1]
        is_first = slot == 0 or g != group[slot - 1]
        is_single = is_first and (slot == last or g != group[slot + 1])
        starts[g] = index * table.shape[1] if is_single else pooled_offset + at
        write(scales, g * scales.shape[1], ones * (x if is_single else np.float32(1)))
        if is_single or (x == 0 and not is_first):
            continue
        for k in range(0, table.shape[1], LINE_FLOATS):
            line = load(table, index, k) * x
            write(pooled, at + k, line if is_first else line + read(pooled, at + k, LINE_FLOATS))


@numba_kernel
def _allocate(count: int, dim: int, lanes: int) -> tuple[Array, ...]:
    """Allocate the scratch arrays of `_locate`, and a mask of `lanes` zeros and `lanes` ones.

    The last SIMD vector of a row overlaps the one before it, and the mask zeroes the overlap.
    """
    starts, scales = np.zeros(count, np.int64), np.zeros((count, dim), np.float32)
    lane_mask = (np.arange(2 * lanes) >= lanes).astype(np.float32)
    return starts, scales, matrix(count, count * dim), lane_mask


def dots(dim: int, count: int) -> tuple[Any, Any]:
    """Return the forward and backward kernels for `count` groups with blocks of length `dim`."""
    blocks_per_line = max(min(LINE_FLOATS // dim, count), 1)
    power_of_two = 1 << (blocks_per_line.bit_length() - 1)
    return _compiled_for(dim, power_of_two)


@cache
def _compiled_for(dim: int, blocks: int) -> tuple[Any, Any]:
    """Specialize the kernels, because the width of a SIMD vector must be a constant."""
    lanes = dim * blocks

    @numba_kernel
    def forward(slots: Pair, table: Array, params: Pair, out: Array) -> None:
        indices, values = slots
        group = params[0]
        length = table.shape[1]
        count = length // dim
        starts, scales, pooled, lane_mask = _allocate(count, dim, lanes)
        scratch = starts, scales, pooled, read(lane_mask, lanes, dim)
        for row in range(len(indices)):
            _locate(slots, row, table, group, scratch)
            pairs, self_term = zeros(lanes), zeros(dim)
            for low in range(0, count, blocks):
                h = min(low, count - blocks)
                one = other = zeros(lanes)  # two accumulators hide the latency of an addition
                for g in range(low, count):
                    # A tile on the diagonal holds each of its pairs twice.
                    x = scales[np.uint64(g), 0] * np.float32(0.5 if g < low + blocks else 1)
                    line = read(table, starts[np.uint64(g)] + h * dim, lanes) * x
                    transposed = gather_lanes(table, starts, h, g * dim, dim, blocks)
                    one, other = other, one + line * transposed
                scale = read(scales, h * dim, lanes) * read(
                    lane_mask, lanes - (low - h) * dim, lanes
                )
                pairs = pairs + (one + other) * scale
            for slot in range(indices.shape[1]):
                block = read(table, indices[row, slot] * length + group[slot] * dim, dim)
                self_term = self_term + block * block * values[row, slot] ** 2
            out[row, 0] = total(pairs) - total(self_term) / 2

    @numba_kernel
    def backward(
        slots: Pair, table: Array, params: Pair, grad_out: Array, grad_table: Array, _: Array
    ) -> None:
        indices, values = slots
        group = params[0]
        length = table.shape[1]
        count = length // dim
        starts, scales, pooled, lane_mask = _allocate(count, dim, lanes)
        scratch = starts, scales, pooled, read(lane_mask, lanes, dim)
        for row in range(len(indices)):
            _locate(slots, row, table, group, scratch)
            for slot in range(indices.shape[1]):
                prefetch(grad_table, indices[min(row + 1, len(indices) - 1), slot])
                grad = grad_out[row, 0] * values[row, slot]
                start, own_block = indices[row, slot] * length, group[slot] * dim
                stop = count - blocks + 1 if grad else 0  # skip the loop for padding
                for h in range(0, stop, blocks):
                    at = start + h * dim
                    transposed = gather_lanes(table, starts, h, own_block, dim, blocks)
                    scale = read(scales, h * dim, lanes) * grad
                    write(grad_table, at, read(grad_table, at, lanes) + transposed * scale)
                for h in range(count - count % blocks, count):
                    at = start + h * dim
                    block = read(table, starts[np.uint64(h)] + own_block, dim)
                    block = block * (grad * scales[np.uint64(h), 0])
                    write(grad_table, at, read(grad_table, at, dim) + block)
                self_term = read(table, start + own_block, dim) * (-grad * values[row, slot])
                write(
                    grad_table,
                    start + own_block,
                    read(grad_table, start + own_block, dim) + self_term,
                )

    return forward, backward
