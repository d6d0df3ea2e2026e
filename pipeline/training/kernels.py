"""Compiled loops that move rows between a table and a batch. They know no model."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fm_layers.optimizers.base import kernel

LANES = 16


@intrinsic
def _move(context: Any, target: Any, to: Any, source: Any, start: Any, add: Any) -> Any:
    """Copy or add `LANES` floats at once: rows are too short for LLVM to vectorise by itself."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def address(index: int) -> Any:
            array = context.make_array(signature.args[index])(context, builder, arguments[index])
            pointer = builder.gep(array.data, [arguments[index + 1]])
            return builder.bitcast(pointer, ir.VectorType(ir.FloatType(), LANES).as_pointer())

        value = builder.load(address(2), align=4)
        with builder.if_else(arguments[4]) as (adding, copying):
            with adding:
                total = builder.fadd(builder.load(address(0), align=4), value)
                builder.store(total, address(0), align=4)
            with copying:
                builder.store(value, address(0), align=4)

    return types.void(target, types.intp, source, types.intp, types.boolean), generate


@kernel
def _move_row(target: np.ndarray, to: int, source: np.ndarray, start: int, add: bool) -> None:
    width = target.shape[1]
    whole = width - width % LANES
    for k in range(0, whole, LANES):
        _move(target, to * width + k, source, start * width + k, add)
    for k in range(whole, width):
        target[to, k] = source[start, k] + (target[to, k] if add else np.float32(0))


@kernel
def gather(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """out[i] = table[rows[i]]"""
    for index in range(len(rows)):
        _move_row(out, index, table, np.uint32(rows[index]), False)


@kernel
def sum_by_place(source: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """out[p] = the sum of the rows of `source` whose place is p."""
    out[:] = 0
    for index in range(len(places)):
        _move_row(out, np.uint32(places[index]), source, index, True)


@kernel
def find_distinct(
    ids: np.ndarray, distinct: np.ndarray, places: np.ndarray, lookup: np.ndarray
) -> int:
    """Fill `distinct` and `places` so that ids = distinct[places]; return how many there are.

    `lookup` is scratch space for a hash table: a power of two, longer than `ids`.
    """
    lookup[:] = -1
    mask, count = np.uint64(len(lookup) - 1), 0
    for index in range(len(ids)):
        row = ids[index]
        probe = (np.uint64(row) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40) & mask
        place = lookup[probe]
        while place >= 0 and distinct[np.uint32(place)] != row:
            probe = (probe + np.uint64(1)) & mask
            place = lookup[probe]
        if place < 0:
            place = lookup[probe] = count
            distinct[count] = row
            count += 1
        places[index] = place
    return count


@kernel
def start_new_rows(
    live: np.ndarray, factors: np.ndarray, rows: np.ndarray, scale: float, seed: int
) -> np.ndarray:
    """Give random factors to those of `rows` that were never used, and return them.

    A row's numbers depend on the seed and the row alone, whichever worker meets it first.
    """
    new = rows[~live[rows]]
    step = np.float32(scale * 3**0.5 / 2**31)  # uniform, with the standard deviation `scale`
    for row in new:
        live[row] = True
        key = (np.uint64(seed) << np.uint64(32) | np.uint64(row)) * np.uint64(0x9E3779B97F4A7C15)
        for k in range(factors.shape[1]):
            bits = key + np.uint64(k)
            bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            factors[row, k] = np.int32(bits >> np.uint64(32)) * step
    return new
