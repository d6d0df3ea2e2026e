"""The kernel for `FieldAwareDots`.

A row's groups form a square of blocks, which is multiplied by its own transpose. A few
neighbouring blocks are taken at a time, so that they fill a vector register.
"""

from functools import cache
from typing import Any

import numpy as np

from pipeline.model.primitives.scratch import matrix
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS, load, prefetch, read, read_apart, total, write, zeros

Array = np.ndarray
Pair = tuple[Array, Array]


@numba_kernel
def _locate(slots: Pair, row: int, table: Array, group: Array, found: tuple[Any, ...]) -> None:
    """Group g's sum is scales[g] times the numbers from table.flat[starts[g]] on.

    A group of one slot stays in the table. Others are added up in `pooled`, and their starts are
    still counted from the table's.
    """
    (indices, values), (starts, scales, pooled, ones), last = slots, found, len(group) - 1
    apart = (np.int64(pooled.ctypes.data) - np.int64(table.ctypes.data)) // 4
    for slot in range(last + 1):
        g, x, index = group[slot], values[row, slot], indices[row, slot]
        prefetch(table, indices[min(row + 1, len(indices) - 1), slot])
        first, at = slot == 0 or g != group[slot - 1], g * pooled.shape[1]
        alone = first and (slot == last or g != group[slot + 1])
        starts[g] = index * table.shape[1] if alone else apart + at
        write(scales, g * scales.shape[1], ones * (x if alone else np.float32(1)))
        for k in range(0, table.shape[1] if not alone and (x or first) else 0, LINE_FLOATS):
            line = load(table, index, k) * x
            write(pooled, at + k, line if first else line + read(pooled, at + k, LINE_FLOATS))


@numba_kernel
def _room(count: int, dim: int, lanes: int) -> tuple[Array, ...]:
    """For `_locate`; and zeros, then ones, to blank the blocks that a last line repeats."""
    starts, scales = np.zeros(count, np.int64), np.zeros((count, dim), np.float32)
    ramp = (np.arange(2 * lanes) >= lanes).astype(np.float32)
    return starts, scales, matrix(count, count * dim), ramp


def dots(dim: int, count: int) -> tuple[Any, Any]:
    """For `count` groups."""
    return _compiled_for(dim, 1 << max(min(LINE_FLOATS // dim, count), 1).bit_length() - 1)


@cache
def _compiled_for(dim: int, blocks: int) -> tuple[Any, Any]:
    lanes = dim * blocks

    @numba_kernel
    def forward(slots: Pair, table: Array, own: Pair, out: Array) -> None:
        (indices, values), group, length = slots, own[0], table.shape[1]
        count = length // dim
        starts, scales, pooled, ramp = _room(count, dim, lanes)
        found = starts, scales, pooled, read(ramp, lanes, dim)
        for row in range(len(indices)):
            _locate(slots, row, table, group, found)
            pairs, itself = zeros(lanes), zeros(dim)
            for low in range(0, count, blocks):
                h, one, other = min(low, count - blocks), zeros(lanes), zeros(lanes)
                for g in range(low, count):  # two sums in turn, so that no addition waits
                    x = scales[np.uint64(g), 0] * np.float32(0.5 if g < low + blocks else 1)
                    line = read(table, starts[np.uint64(g)] + h * dim, lanes) * x
                    facing = read_apart(table, starts, h, g * dim, dim, blocks)
                    one, other = other, one + line * facing
                scale = read(scales, h * dim, lanes) * read(ramp, lanes - (low - h) * dim, lanes)
                pairs = pairs + (one + other) * scale
            for slot in range(indices.shape[1]):
                block = read(table, indices[row, slot] * length + group[slot] * dim, dim)
                itself = itself + block * block * values[row, slot] ** 2
            out[row, 0] = total(pairs) - total(itself) / 2

    @numba_kernel
    def backward(
        slots: Pair, table: Array, own: Pair, of_out: Array, of_table: Array, _: Array
    ) -> None:
        (indices, values), group, length = slots, own[0], table.shape[1]
        count = length // dim
        starts, scales, pooled, ramp = _room(count, dim, lanes)
        found = starts, scales, pooled, read(ramp, lanes, dim)
        for row in range(len(indices)):
            _locate(slots, row, table, group, found)
            for slot in range(indices.shape[1]):
                prefetch(of_table, indices[min(row + 1, len(indices) - 1), slot])
                slope = of_out[row, 0] * values[row, slot]
                start, down = indices[row, slot] * length, group[slot] * dim
                for h in range(0, count - blocks + 1 if slope else 0, blocks):
                    at, facing = start + h * dim, read_apart(table, starts, h, down, dim, blocks)
                    scale = read(scales, h * dim, lanes) * slope
                    write(of_table, at, read(of_table, at, lanes) + facing * scale)
                for h in range(count - count % blocks, count):
                    at, block = start + h * dim, read(table, starts[np.uint64(h)] + down, dim)
                    block = block * (slope * scales[np.uint64(h), 0])
                    write(of_table, at, read(of_table, at, dim) + block)
                itself = read(table, start + down, dim) * (-slope * values[row, slot])
                write(of_table, start + down, read(of_table, start + down, dim) + itself)

    return forward, backward
