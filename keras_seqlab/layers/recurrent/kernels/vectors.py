"""A type for Numba that holds 16 floats, so that a cell's equations are vector code on every CPU.

LLVM maps it to one AVX-512 register, two of AVX2, or four of NEON or SSE.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

LANES = 16
FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
Vector = Any

inlined = register_jitable(forceinline=True, error_model="numpy")
routine = register_jitable(error_model="numpy")


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def broadcast(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    first = builder.insert_element(FLOATS(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _define(function: Callable, emit: Callable[..., ir.Value]) -> None:
    """Gives a function of two arguments its meaning for vectors, of which one may be a number."""

    @type_callable(function)
    def _(context: Any) -> Callable:
        return lambda left, right: _VECTOR if _VECTOR in (left, right) else None

    @lower_builtin(function, _VectorType, _VectorType)
    @lower_builtin(function, _VectorType, types.Number)
    @lower_builtin(function, types.Number, _VectorType)
    def _(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list) -> ir.Value:
        left, right = (
            value
            if kind == _VECTOR
            else broadcast(builder, context.cast(builder, value, kind, types.float32))
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        return emit(builder, left, right)


def at_most(x: Vector, limit: float) -> Vector:
    """It lets NaN through, as the next two do."""


def at_least(x: Vector, limit: float) -> Vector: ...


def flushed(x: Vector, limit: float) -> Vector:
    """Zero where `x` is smaller than the limit in size."""


def _flush(to: ir.IRBuilder, x: ir.Value, limit: ir.Value) -> ir.Value:
    is_small = to.and_(to.fcmp_ordered("<", x, limit), to.fcmp_ordered(">", x, to.fneg(limit)))
    return to.select(is_small, FLOATS(None), x)


_define(operator.add, lambda to, x, y: to.fadd(x, y, flags=["contract"]))
_define(operator.sub, lambda to, x, y: to.fsub(x, y, flags=["contract"]))
_define(operator.mul, lambda to, x, y: to.fmul(x, y, flags=["contract"]))
_define(operator.truediv, lambda to, x, y: to.fdiv(x, y))
_define(at_most, lambda to, x, y: to.select(to.fcmp_ordered(">", x, y), y, x))
_define(at_least, lambda to, x, y: to.select(to.fcmp_ordered("<", x, y), y, x))
_define(flushed, _flush)


def _place(context: Any, builder: ir.IRBuilder, kind: Any, array: ir.Value, index: list) -> ir.Value:
    array = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        last = [*index[:-1], builder.add(index[-1], index[-1].type(LANES - 1))]
        cgutils.get_item_pointer(context, builder, kind, array, last, boundscheck=True)
    return builder.bitcast(
        cgutils.get_item_pointer(context, builder, kind, array, index), FLOATS.as_pointer()
    )


@intrinsic
def load(_: Any, array: Any, row: Any, block: Any, unit: Any) -> Any:
    """`array[row, block, unit : unit + LANES]`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list) -> ir.Value:
        return builder.load(_place(context, builder, array, arguments[0], list(arguments[1:])), align=4)

    return _VECTOR(array, *[types.intp] * 3), emit


@intrinsic
def store(_: Any, array: Any, row: Any, block: Any, unit: Any, vector: Any) -> Any:
    """`array[row, block, unit : unit + LANES] = vector`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list) -> None:
        place = _place(context, builder, array, arguments[0], list(arguments[1:4]))
        builder.store(arguments[4], place, align=4)

    return types.void(array, *[types.intp] * 3, _VECTOR), emit


@inlined
def add(array: np.ndarray, row: int, block: int, unit: int, vector: Vector) -> None:
    store(array, row, block, unit, load(array, row, block, unit) + vector)


@intrinsic
def _as_exponent(_: Any, vector: Any) -> Any:
    """The floats whose exponent fields hold the lowest bits of these."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list) -> ir.Value:
        bits = builder.shl(builder.bitcast(arguments[0], _INTEGERS), _INTEGERS([23] * LANES))
        return builder.bitcast(bits, FLOATS)

    return _VECTOR(_VECTOR), emit


# Adding this rounds a float32 to an integer n, and leaves the exponent field of 2**n in its lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
_LOG_2_HEAD = 355 / 512  # its products with small integers are exact
_LOG_2_TAIL = math.log(2) - _LOG_2_HEAD


@inlined
def _expm1(x: Vector) -> Vector:
    """`exp(x) - 1` to within rounding, from `x = n log 2 + r` and the Taylor series in `r`."""
    x = at_least(at_most(x, 40), -40)  # both activations are flat from there on
    rounded = x * (1 / math.log(2)) + _ROUNDER
    n, power = rounded - _ROUNDER, _as_exponent(rounded)
    r = x - n * _LOG_2_HEAD - n * _LOG_2_TAIL
    tail = 1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))
    return power * (r + r * r * tail) + (power - 1)


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1 / (2 + _expm1(0 - x))


@inlined
def tanh(x: Vector) -> Vector:
    grown = _expm1(x + x)
    return grown / (grown + 2)
