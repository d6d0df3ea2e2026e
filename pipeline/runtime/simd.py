"""SIMD and prefetch intrinsics for Numba kernels.

Embedding rows are too short for the compiler to vectorize, so kernels `load`, combine and `store`
them one cache line at a time. The intrinsics take indices instead of slices, because each slice
costs two atomic reference count updates.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LINE_BYTES = 64  # the size of a cache line
LINE_FLOATS = LINE_BYTES // 4  # float32 values in a cache line
PREFETCH_DISTANCE = (
    36  # the prefetch distance in rows: far enough ahead to hide the latency of main memory
)
INT32, VECTOR = ir.IntType(32), ir.VectorType(ir.FloatType(), LINE_FLOATS)


class Line(types.Type):
    """A Numba type for a SIMD vector of floats. It supports `+` and `*` with a vector or scalar."""

    def __init__(self, lanes: int) -> None:
        super().__init__(f"Line({lanes})")
        self.lanes = lanes

    @property
    def vector(self) -> Any:
        return ir.VectorType(ir.FloatType(), self.lanes)


LINE = Line(LINE_FLOATS)
register_model(Line)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.vector))


def _address(context: Any, builder: Any, kind: Any, array: Any, row: Any, start: Any) -> Any:
    """Return the address of array[row, start], and the number of values left in the row."""
    assert kind.is_c_contig
    matrix = context.make_array(kind)(context, builder, array)
    width = builder.extract_value(matrix.shape, 1)
    offset = builder.add(builder.mul(row, width), start)
    return builder.gep(matrix.data, [offset]), builder.sub(width, start)


def _broadcast(builder: Any, number: Any, lanes: int = LINE_FLOATS) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, lanes)(None), number, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, lanes)(None))


def _if_full_vector(builder: Any, count: Any) -> Any:
    """Branch on whether a full vector remains, because a mask costs as much as the access."""
    return builder.if_else(builder.icmp_signed(">=", count, count.type(LINE_FLOATS)))


def _masked(builder: Any, name: str, result: Any, *arguments: Any, count: Any) -> Any:
    """Emit LLVM's masked load or store of the first `count` lanes."""
    lanes = ir.VectorType(INT32, LINE_FLOATS)(list(range(LINE_FLOATS)))
    mask = builder.icmp_signed("<", lanes, _broadcast(builder, builder.trunc(count, INT32)))
    operands = [*arguments, INT32(4), mask, *([VECTOR(None)] if name == "load" else [])]
    shape = ir.FunctionType(result, [argument.type for argument in operands])
    function = cgutils.get_or_insert_function(
        builder.module, shape, f"llvm.masked.{name}.v16f32.p0"
    )
    return builder.call(function, operands)


@intrinsic
def load(typing: Any, matrix: Any, row: Any, start: Any) -> Any:
    """Load matrix[row, start : start + LINE_FLOATS], with zeros past the end of the row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, count = _address(context, builder, matrix, *arguments)
        line = cgutils.alloca_once(builder, VECTOR)
        with _if_full_vector(builder, count) as (whole, part):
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
    """Store `line` in matrix[row, start : start + LINE_FLOATS], up to the end of the row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, count = _address(context, builder, matrix, *arguments[:3])
        with _if_full_vector(builder, count) as (whole, part):
            with whole:
                builder.store(arguments[3], builder.bitcast(address, VECTOR.as_pointer()), align=4)
            with part:
                _masked(builder, "store", ir.VoidType(), arguments[3], address, count=count)

    signature = types.void(matrix, types.intp, types.intp, LINE)
    return (signature, generate) if matrix.dtype == types.float32 else None


def _pointer(context: Any, builder: Any, kind: Any, arguments: Any, line: Line) -> Any:
    array, at, _ = arguments
    assert kind.is_c_contig and kind.dtype == types.float32
    start = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [at]), line.vector.as_pointer())


@intrinsic(prefer_literal=True)
def read(typing: Any, array: Any, at: Any, lanes: Any) -> Any:
    """Load array.flat[at : at + lanes], with no bounds check. `lanes` must be a constant."""
    line = Line(lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, array, arguments, line), align=4)

    return line(array, types.intp, lanes), generate


@intrinsic(prefer_literal=True)
def gather_lanes(
    typing: Any, array: Any, starts: Any, first: Any, shift: Any, lanes: Any, count: Any
) -> Any:
    """Concatenate a `read` at `start + shift` for each of starts[first : first + count].

    `count` must be a constant power of two.
    """
    part = Line(lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start_data, parts = context.make_array(starts)(context, builder, arguments[1]).data, []
        for index in range(count.literal_value):
            start = builder.load(
                builder.gep(start_data, [builder.add(arguments[2], arguments[2].type(index))])
            )
            where = arguments[0], builder.add(start, arguments[3]), None
            parts.append(builder.load(_pointer(context, builder, array, where, part), align=4))
        while len(parts) > 1:
            size = 2 * parts[0].type.count
            concatenation = ir.VectorType(INT32, size)(list(range(size)))
            parts = [
                builder.shuffle_vector(*parts[n : n + 2], concatenation)
                for n in range(0, len(parts), 2)
            ]
        return parts[0]

    line = Line(part.lanes * count.literal_value)
    return line(array, starts, types.intp, types.intp, lanes, count), generate


@intrinsic
def write(typing: Any, array: Any, at: Any, line: Any) -> Any:
    """Store `line` in array.flat[at : at + lanes], with no bounds check."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _pointer(context, builder, array, arguments, line), align=4)

    return types.void(array, types.intp, line), generate


@intrinsic(prefer_literal=True)
def zeros(typing: Any, lanes: Any) -> Any:
    line = Line(lanes.literal_value)
    return line(lanes), lambda *_: line.vector(None)


@intrinsic
def total(typing: Any, line: Any) -> Any:
    """Sum the lanes of a vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shape = ir.FunctionType(ir.FloatType(), [ir.FloatType(), line.vector])
        name = f"llvm.vector.reduce.fadd.v{line.lanes}f32"
        function = cgutils.get_or_insert_function(builder.module, shape, name)
        return builder.call(function, [ir.FloatType()(-0.0), *arguments], fastmath=("reassoc",))

    return types.float32(line), generate


@intrinsic
def where_positive(typing: Any, test: Any, line: Any) -> Any:
    """Return `line` in the lanes where `test` is positive, and zero in the others."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero = line.vector(None)
        return builder.select(builder.fcmp_unordered(">", arguments[0], zero), arguments[1], zero)

    return line(test, line), generate


def _overload_operator(operation: Any, instruction: str) -> None:
    """Overload a Python operator for vectors with an LLVM instruction."""

    @intrinsic
    def combine(typing: Any, one: Any, other: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            second = arguments[1] if one == other else _broadcast(builder, arguments[1], one.lanes)
            return getattr(builder, instruction)(arguments[0], second, flags=["contract"])

        return one(one, one if one == other else types.float32), generate

    @overload(operation)
    def implement(one, other):  # type: ignore[no-untyped-def]
        return (lambda one, other: combine(one, other)) if isinstance(one, Line) else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.mul, "fmul")


@intrinsic
def prefetch(typing: Any, table: Any, row: Any) -> Any:
    """Prefetch table[row], since a random embedding row is rarely in the cache."""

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


def aligned_zeros(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Allocate zeros aligned to a cache line, which XLA requires and which reduces cache misses."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % LINE_BYTES
    return raw[start : start + size].view(dtype).reshape(shape)
