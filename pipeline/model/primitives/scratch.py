"""Small scratch matrices that stay in the cache, padded so that loops need no remainder."""

import numpy as np

from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS, read, write, zeros

Array = np.ndarray

TILE_ROWS = 8  # `multiply` is unrolled for this many rows, with one accumulator register each
FLOAT_BYTES = 4
LINE_BYTES = LINE_FLOATS * FLOAT_BYTES


@numba_kernel
def matrix(rows: int, columns: int) -> Array:
    """Allocate cache-aligned zeros, with the shape rounded up to whole tiles and cache lines."""
    rows = (rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
    columns = (columns + LINE_FLOATS - 1) // LINE_FLOATS * LINE_FLOATS
    buffer = np.zeros(rows * columns + LINE_FLOATS, np.float32)
    start = (-np.int64(buffer.ctypes.data) % LINE_BYTES) // FLOAT_BYTES
    return buffer[start : start + rows * columns].reshape(rows, columns)


@numba_kernel
def padded(numbers: Array) -> Array:
    """Copy a matrix into a new scratch matrix."""
    larger = matrix(*numbers.shape)
    larger[: len(numbers), : numbers.shape[1]] = numbers
    return larger


@numba_kernel
def multiply(left: Array, right: Array, out: Array, rows: int, inner: int, add: bool) -> None:
    """Compute left[:rows, :inner] @ right[:inner], and store it in `out` or `add` it to `out`.

    `left` may be a transposed view.
    """
    width = out.shape[1]
    for row in range(0, rows, TILE_ROWS):
        r = np.uint64(row)
        for column in range(0, width, LINE_FLOATS):
            a = b = c = d = e = f = g = h = zeros(LINE_FLOATS)
            for step in range(inner):
                line, k = read(right, step * width + column, LINE_FLOATS), np.uint64(step)
                a, b = a + line * left[r, k], b + line * left[r + np.uint64(1), k]
                c, d = c + line * left[r + np.uint64(2), k], d + line * left[r + np.uint64(3), k]
                e, f = e + line * left[r + np.uint64(4), k], f + line * left[r + np.uint64(5), k]
                g, h = g + line * left[r + np.uint64(6), k], h + line * left[r + np.uint64(7), k]
            at = row * width + column
            for line in (a, b, c, d, e, f, g, h):
                write(out, at, line + read(out, at, LINE_FLOATS) if add else line)
                at += width
