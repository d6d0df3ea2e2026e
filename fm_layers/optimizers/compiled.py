"""Numba settings and the two machine instructions that it has no name for.

Loops over rows index whole arrays and take no slices: each slice costs two atomic operations.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16  # floats in a cache line
AHEAD = 12  # rows

# Reordering sums lets loops vectorise; NaN and infinity keep their meaning.
kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})


def _row(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> tuple[Any, Any]:
    """The address and the width of a row of a contiguous matrix."""
    matrix = context.make_array(kind)(context, builder, array)
    width = builder.extract_value(matrix.shape, 1)
    return builder.gep(matrix.data, [builder.mul(index, width)]), width


def _times(builder: Any, factor: Any, address: Any, vector: Any) -> Any:
    """The vector at `address`, times a number."""
    first = builder.insert_element(vector(None), factor, ir.IntType(32)(0))
    spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), vector.count)(None))
    return builder.fmul(spread, builder.load(address, align=4))


@intrinsic
def prefetch(typing: Any, table: Any, row: Any) -> Any:
    """Start loading table[row], which is rarely in the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start, width = _row(context, builder, table, *arguments)
        number, address = ir.IntType(32), ir.IntType(8).as_pointer()
        shape = ir.FunctionType(ir.VoidType(), [address, number, number, number])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [address], shape)
        with cgutils.for_range_slice(builder, width.type(0), width, width.type(LANES)) as (k, _):
            line = builder.bitcast(builder.gep(start, [k]), address)
            builder.call(hint, [line, number(0), number(3), number(1)])

    return types.void(table, types.intp), generate


@intrinsic
def blend(typing: Any, target: Any, to: Any, keep: Any, source: Any, row: Any, add: Any) -> Any:
    """target[to] = keep * target[to] + add * source[row], a cache line at a time.

    Rows are too short for the compiler to vectorise by itself. A `keep` of None overwrites.
    """
    if not all(array.dtype == types.float32 and array.is_c_contig for array in (target, source)):
        return None
    overwrite = keep == types.none

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        written, width = _row(context, builder, target, *arguments[0:2])
        read, _ = _row(context, builder, source, *arguments[3:5])

        def move(k: Any, lanes: int) -> None:
            vector = ir.VectorType(ir.FloatType(), lanes)
            into, out_of = (
                builder.bitcast(builder.gep(start, [k]), vector.as_pointer())
                for start in (written, read)
            )
            value = _times(builder, arguments[5], out_of, vector)
            if not overwrite:
                value = builder.fadd(value, _times(builder, arguments[2], into, vector))
            builder.store(value, into, align=4)

        done = width.type(0)
        with builder.if_else(builder.icmp_signed("==", width, width.type(LANES))) as (usual, other):
            with usual:
                move(done, LANES)
            with other:
                for lanes in (LANES, 4, 1):
                    end = builder.and_(width, width.type(-lanes))
                    with cgutils.for_range_slice(builder, done, end, width.type(lanes)) as (k, _):
                        move(k, lanes)
                    done = end

    kept = types.none if overwrite else types.float32
    return types.void(target, types.intp, kept, source, types.intp, types.float32), generate
