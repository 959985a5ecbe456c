"""Fixed-width vectors for numba kernels.

numba vectorises a loop but keeps its running sums in memory. A `Vector` is one LLVM value, so a sum over
many rows stays in registers, and LLVM lowers it to AVX-512, AVX2 or NEON. Indices are flat, count
elements, and are not checked. Lane counts must be compile-time constants.

Kernels index their arrays directly where rows are short, because each view costs an atomic reference count,
and cast computed indices to unsigned, which drops the test for a negative index that blocks vectorising.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.misc import unliteral
from numba.extending import intrinsic, models, overload, register_model

Function = TypeVar("Function", bound=Callable[..., Any])
# No "nnan" or "ninf": pixels may be NaN, and the kernels test for it.
_FAST = {"reassoc", "contract", "arcp", "nsz", "afn"}


def kernel(function: Function) -> Function:
    """Compile a serial kernel that releases the GIL, so that Dask's threads run it side by side."""
    return cast(Function, numba.njit(nogil=True, cache=True, fastmath=_FAST, error_model="numpy")(function))


def inlined(function: Function) -> Function:
    """For a few lines in an innermost loop, where passing arrays would cost more than they do."""
    return cast(Function, numba.njit(inline="always", fastmath=_FAST, error_model="numpy")(function))


@kernel
def aligned_zeros(size: int) -> Any:
    """float32 zeros that start on a cache line, so that no vector straddles two."""
    padded = np.zeros(size + 16, np.float32)
    skip = (64 - np.int64(padded.ctypes.data) % 64) % 64 // 4
    return padded[skip : skip + size]


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.dtype, types.Float)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _call(builder: Any, name: str, result: Any, vector: Vector, *args: Any) -> Any:
    suffix = f"v{vector.lanes}{'f' if vector.is_float else 'i'}{vector.dtype.bitwidth}"
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, args, fastmath=("reassoc",) if vector.is_float else ())


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector: Vector) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), context.get_value_type(vector).as_pointer())


def _shuffle(builder: Any, value: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`array.flat[index : index + lanes]`, of a contiguous array."""
    vector = Vector(array.dtype, lanes.literal_value)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, array, args[0], args[1], vector), align=1)

    return vector(array, types.intp, lanes), build


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """`array.flat[index : index + lanes] = vector`, of a contiguous array."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _pointer(context, builder, array, args[0], args[1], vector), align=1)

    return (types.void(array, types.intp, vector), build) if array.dtype == vector.dtype else None


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    """One value in every lane."""
    vector = Vector(unliteral(value), lanes.literal_value)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
        return _shuffle(builder, builder.insert_element(empty, args[0], ir.IntType(32)(0)), [0] * vector.lanes)

    return vector(vector.dtype, lanes), build


@intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """Widen signed integers, or go between them and floats, rounding toward zero."""
    result = Vector(dtype.instance_type, vector.lanes)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if result == vector:
            return args[0]
        cast_to = builder.fptosi if vector.is_float else builder.sitofp if result.is_float else builder.sext
        return cast_to(args[0], context.get_value_type(result))

    return result(vector, dtype), build


@intrinsic
def narrow(_: Any, vector: Any, bits: Any, array: Any) -> Any:
    """Divide integers by `2**bits`, rounding down, and saturate them to the type of `array`."""
    result = Vector(array.dtype, vector.lanes)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if result == vector:
            return args[0]
        kind = args[0].type
        amount = builder.insert_element(kind(None), builder.trunc(args[1], kind.element), ir.IntType(32)(0))
        value = builder.ashr(args[0], _shuffle(builder, amount, [0] * vector.lanes))
        for name, bound in (("smax", array.dtype.minval), ("smin", array.dtype.maxval)):
            value = _call(builder, name, kind, vector, value, kind([bound] * vector.lanes))
        return builder.trunc(value, context.get_value_type(result))

    return result(vector, types.intp, array), build


@intrinsic
def _add(_: Any, left: Any, right: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if left.is_float:
            return builder.fadd(*args, flags=("contract",))
        return _call(builder, "sadd.sat", args[0].type, left, *args)

    return left(left, right), build


@intrinsic
def _multiply(_: Any, left: Any, right: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fmul(*args, flags=("contract",))

    return left(left, right), build


@overload(operator.add, strict=False)
@overload(operator.iadd, strict=False)
def _overload_add(left: Any, right: Any) -> Any:
    """Integer sums saturate, so that no number of terms can wrap around."""
    return (lambda left, right: _add(left, right)) if isinstance(left, Vector) and left == right else None


@overload(operator.mul, strict=False)
def _overload_multiply(left: Any, right: Any) -> Any:
    floats = isinstance(left, Vector) and left == right and left.is_float
    return (lambda left, right: _multiply(left, right)) if floats else None


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """The larger of two integer vectors, lane by lane."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.icmp_signed(">", *args), *args)

    return left(left, right), build


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "sqrt", args[0].type, vector, args[0])

    return vector(vector), build


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of a float vector's lanes."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = args[0].type.element
        return _call(builder, "vector.reduce.fadd", element, vector, element(-0.0), args[0])

    return vector.dtype(vector), build


@intrinsic
def any_greater(_: Any, left: Any, right: Any) -> Any:
    """Whether any lane of one vector exceeds the other's."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        greater = (builder.fcmp_ordered if left.is_float else builder.icmp_signed)(">", *args)
        bits = builder.bitcast(greater, ir.IntType(left.lanes))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(left, right), build


@intrinsic
def repeat_twice(_: Any, vector: Any) -> Any:
    """`numpy.repeat(vector, 2)`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _shuffle(builder, args[0], [lane // 2 for lane in range(2 * vector.lanes)])

    return Vector(vector.dtype, 2 * vector.lanes)(vector), build
