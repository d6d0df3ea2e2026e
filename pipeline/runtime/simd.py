"""Vector instructions that Numba has no name for.

A table's rows are too short for the compiler to vectorise by itself, so loops `load`, combine
and `store` them a cache line at a time. They take no slices: each costs two atomic operations.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LINE_FLOATS = 16  # floats in a cache line
AHEAD = 36  # rows
INT32, VECTOR = ir.IntType(32), ir.VectorType(ir.FloatType(), LINE_FLOATS)


class Line(types.Type):
    """`LINE_FLOATS` floats in a register. It adds to another, and multiplies by that or a float."""


LINE = Line("Line")
register_model(Line)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))


def _address(context: Any, builder: Any, kind: Any, array: Any, row: Any, start: Any) -> Any:
    """Where array[row, start] is, and how many numbers the row has from there on."""
    assert kind.is_c_contig
    matrix = context.make_array(kind)(context, builder, array)
    width = builder.extract_value(matrix.shape, 1)
    offset = builder.add(builder.mul(row, width), start)
    return builder.gep(matrix.data, [offset]), builder.sub(width, start)


def _spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, LINE_FLOATS)(None), number, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, LINE_FLOATS)(None))


def _if_whole(builder: Any, count: Any) -> Any:
    """A mask costs as much as the load or store itself, so a whole line goes without."""
    return builder.if_else(builder.icmp_signed(">=", count, count.type(LINE_FLOATS)))


def _masked(builder: Any, name: str, result: Any, *arguments: Any, count: Any) -> Any:
    """LLVM's load or store of the first `count` lanes."""
    lanes = ir.VectorType(INT32, LINE_FLOATS)(list(range(LINE_FLOATS)))
    mask = builder.icmp_signed("<", lanes, _spread(builder, builder.trunc(count, INT32)))
    given = [*arguments, INT32(4), mask, *([VECTOR(None)] if name == "load" else [])]
    shape = ir.FunctionType(result, [argument.type for argument in given])
    function = cgutils.get_or_insert_function(
        builder.module, shape, f"llvm.masked.{name}.v16f32.p0"
    )
    return builder.call(function, given)


@intrinsic
def load(typing: Any, matrix: Any, row: Any, start: Any) -> Any:
    """matrix[row, start : start + LINE_FLOATS], with zeros past the end of the row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, count = _address(context, builder, matrix, *arguments)
        line = cgutils.alloca_once(builder, VECTOR)
        with _if_whole(builder, count) as (whole, part):
            with whole:
                builder.store(
                    builder.load(builder.bitcast(address, VECTOR.as_pointer()), align=4), line
                )
            with part:
                builder.store(_masked(builder, "load", VECTOR, address, count=count), line)
        return builder.load(line)

    return (
        (LINE(matrix, types.intp, types.intp), generate) if matrix.dtype == types.float32 else None
    )


@intrinsic
def store(typing: Any, matrix: Any, row: Any, start: Any, line: Any) -> Any:
    """matrix[row, start : start + LINE_FLOATS] = line, up to the end of the row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, count = _address(context, builder, matrix, *arguments[:3])
        with _if_whole(builder, count) as (whole, part):
            with whole:
                builder.store(arguments[3], builder.bitcast(address, VECTOR.as_pointer()), align=4)
            with part:
                _masked(builder, "store", ir.VoidType(), arguments[3], address, count=count)

    signature = types.void(matrix, types.intp, types.intp, LINE)
    return (signature, generate) if matrix.dtype == types.float32 else None


@intrinsic
def filled(typing: Any, number: Any) -> Any:
    """A line with `number` in every lane."""
    return LINE(types.float32), lambda context, builder, _, given: _spread(builder, given[0])


def _define(operation: Any, instruction: str) -> None:
    @intrinsic
    def combine(typing: Any, one: Any, other: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return LINE(LINE, LINE), generate

    @overload(operation)
    def implement(one, other):  # type: ignore[no-untyped-def]
        if one == LINE and other == LINE:
            return lambda one, other: combine(one, other)
        return (lambda one, other: combine(one, filled(other))) if one == LINE else None


_define(operator.add, "fadd")
_define(operator.mul, "fmul")


@intrinsic
def prefetch(typing: Any, table: Any, row: Any) -> Any:
    """Start loading table[row], which is rarely in the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        zero = arguments[1].type(0)
        start, width = _address(context, builder, table, arguments[0], arguments[1], zero)
        address = ir.IntType(8).as_pointer()
        shape = ir.FunctionType(ir.VoidType(), [address, INT32, INT32, INT32])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [address], shape)
        with cgutils.for_range_slice(builder, zero, width, width.type(LINE_FLOATS)) as (k, _):
            line = builder.bitcast(builder.gep(start, [k]), address)
            builder.call(hint, [line, INT32(0), INT32(3), INT32(1)])

    return types.void(table, types.intp), generate
