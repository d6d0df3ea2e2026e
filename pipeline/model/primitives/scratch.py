"""Small matrices that stay in the cache. Their rows are whole lines, and come in eights."""

import numpy as np

from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import LINE_FLOATS, read, write, zeros

Array = np.ndarray


@numba_kernel
def matrix(rows: int, columns: int) -> Array:
    """Zeros, of at least that shape, starting on a cache line."""
    rows, columns = -(-rows // 8) * 8, -(-columns // LINE_FLOATS) * LINE_FLOATS
    room = np.zeros(rows * columns + LINE_FLOATS, np.float32)
    start = (-np.int64(room.ctypes.data) % 64) // 4
    return room[start : start + rows * columns].reshape(rows, columns)


@numba_kernel
def padded(numbers: Array) -> Array:
    larger = matrix(*numbers.shape)
    larger[: len(numbers), : numbers.shape[1]] = numbers
    return larger


@numba_kernel
def multiply(left: Array, right: Array, out: Array, rows: int, inner: int, add: bool) -> None:
    """out[:rows] = left[:rows, :inner] @ right[:inner], or += that. `left` may be transposed."""
    width = out.shape[1]
    for row in range(0, rows, 8):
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
