"""Sixteen fp32 values, with the arithmetic that kernels need.

A vector has the same lanes on every processor, in one register or in several, so a sum across them has one order.
Every operation rounds once, in the order written, and a short load or store runs the same arithmetic as a full one.
So a value's bits do not depend on its lane. The CPU backend's batch invariance rests on this.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from latentserve.kernels.cpu.simd.pointer import (
    ELEMENTS,
    F32,
    I32,
    I64,
    ROUNDER,
    Numba,
    address,
    call,
    constant,
    narrow,
    widen,
)

Vector: TypeAlias = Any

LANES = 16
F32S = ir.VectorType(F32, LANES)
I32S = ir.VectorType(I32, LANES)

# The bf16 dot instruction flushes subnormal numbers, and a multiply-add does not. So a bf16 operand below this counts
# as zero: products and their sums are then multiples of 2 ** -126, which are never subnormal.
LEAST_FACTOR = 2.0**-56


class VectorType(types.Type):
    """Numba's type for a SIMD vector."""

    def __init__(self, lanes: int, element: ir.Type = F32) -> None:
        self.lanes = lanes
        self.element = element
        super().__init__(f"vector{lanes}{element}")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Numba, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(kind.element, kind.lanes))


vector = VectorType(LANES)


def shuffled(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, order: Sequence[int]) -> ir.Value:
    """Pick lanes in this order, from those of `a` followed by those of `b`."""
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(order)), list(order)))


def broadcast(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, I32(0))
    return shuffled(builder, first, first, [0] * lanes)


def fused(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Emit a fused multiply-add."""
    return call(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)


def _lanewise(emit: Callable[..., ir.Value], kinds: Numba) -> tuple[Numba, Numba]:
    """Return the signature and code of an operation whose operands are vectors, or numbers to broadcast."""

    def lower(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        return emit(builder, *(value if value.type == F32S else broadcast(builder, value) for value in args))

    return vector(*(vector if kind == vector else types.float32 for kind in kinds)), lower


def _define_operator(function: Numba, emit: Callable[..., ir.Value]) -> None:
    @type_callable(function)
    def infer(_: Numba) -> Numba:
        return lambda a, b: _lanewise(emit, (a, b))[0] if vector in (a, b) else None

    for kinds in ((vector, vector), (vector, types.float32), (types.float32, vector)):
        lower_builtin(function, *kinds)(_lanewise(emit, kinds)[1])


for _function in (operator.add, operator.iadd):
    _define_operator(_function, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def splat(_: Numba, number: Numba) -> Numba:
    """Put a number in every lane."""
    return _lanewise(lambda _, value: value, [number])


@intrinsic
def fma(_: Numba, a: Numba, b: Numba, c: Numba) -> Numba:
    """Compute a * b + c, rounded once."""
    return _lanewise(fused, [a, b, c])


def _if_less(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@intrinsic
def if_less(_: Numba, a: Numba, b: Numba, then: Numba, otherwise: Numba) -> Numba:
    """In each lane, select `then` if a < b, and else `otherwise`."""
    return _lanewise(_if_less, [a, b, then, otherwise])


def _maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return _if_less(builder, a, b, b, a)


@intrinsic
def maximum(_: Numba, a: Numba, b: Numba) -> Numba:
    """Take the larger of each lane, or `a` where either is NaN."""
    return _lanewise(_maximum, [a, b])


@intrinsic
def fabs(_: Numba, x: Numba) -> Numba:
    return _lanewise(lambda builder, x: call(builder, f"llvm.fabs.v{LANES}f32", F32S, x), [x])


@intrinsic
def sqrt(_: Numba, x: Numba) -> Numba:
    return _lanewise(lambda builder, x: call(builder, f"llvm.sqrt.v{LANES}f32", F32S, x), [x])


def _exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    # With x = n ln 2 + r for an integer n, this is 2 ** n times the Taylor series of exp(r).
    rounder = constant(x, ROUNDER)
    capped = _if_less(builder, constant(x, 88), x, constant(x, 88), x)
    shifted = fused(builder, capped, constant(x, math.log2(math.e)), rounder)
    n = builder.fsub(shifted, rounder)
    r = fused(builder, n, constant(x, 0.693359375 - math.log(2)), fused(builder, n, constant(x, -0.693359375), capped))
    series = constant(x, 1 / math.factorial(7))
    for power in range(6, -1, -1):
        series = fused(builder, series, r, constant(x, 1 / math.factorial(power)))
    bits = builder.bitcast(shifted, I32S)
    two_to_n = builder.bitcast(builder.shl(builder.add(bits, constant(bits, 127)), constant(bits, 23)), F32S)
    return _if_less(builder, x, constant(x, -80), constant(x, 0), builder.fmul(series, two_to_n))


@intrinsic
def exp(_: Numba, x: Numba) -> Numba:
    """Compute exp. It is exactly 1 at 0, and exactly 0 below -80, which keeps slow subnormals out of later sums."""
    return _lanewise(_exp, [x])


@intrinsic
def rounded(_: Numba, x: Numba, p: Numba) -> Numba:
    """Round `x` as a GEMM's input in the format of the pointer `p`, and keep it as fp32."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        value = widen(builder, narrow(builder, args[0], p.format), p.format)
        if p.format != "bfloat16":
            return value
        size = call(builder, f"llvm.fabs.v{LANES}f32", F32S, value)
        return _if_less(builder, size, constant(value, LEAST_FACTOR), constant(value, 0), value)

    return vector(vector, p), emit


@intrinsic
def swap_neighbours(_: Numba, x: Numba) -> Numba:
    return _lanewise(lambda builder, x: shuffled(builder, x, x, [i ^ 1 for i in range(LANES)]), [x])


@intrinsic
def lane(_: Numba, x: Numba, index: Numba) -> Numba:
    return types.float32(vector, types.int64), lambda _, builder, __, args: builder.extract_element(*args)


def _reduce(builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    """Reduce across the lanes by a butterfly, whose order is fixed. Every lane gets the result."""
    for half in (8, 4, 2, 1):
        value = combine(builder, value, shuffled(builder, value, value, [i ^ half for i in range(LANES)]))
    return value


@intrinsic
def reduce_add(_: Numba, x: Numba) -> Numba:
    """Sum the lanes."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        return builder.extract_element(_reduce(builder, args[0], ir.IRBuilder.fadd), I32(0))

    return types.float32(vector), emit


@intrinsic
def reduce_max(_: Numba, x: Numba) -> Numba:
    """Put the largest lane in every lane."""
    return _lanewise(lambda builder, x: _reduce(builder, x, _maximum), [x])


def _abs_max(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    sizes = (builder.bitcast(call(builder, f"llvm.fabs.v{LANES}f32", F32S, x), I32S) for x in (a, b))
    return builder.bitcast(call(builder, f"llvm.smax.v{LANES}i32", I32S, *sizes), F32S)


@intrinsic
def abs_max(_: Numba, a: Numba, b: Numba) -> Numba:
    """Take the larger absolute value of each lane. They are compared by their bits, so NaN wins."""
    return _lanewise(_abs_max, [a, b])


@intrinsic
def reduce_abs_max(_: Numba, x: Numba) -> Numba:
    """Put the `abs_max` of all the lanes in every lane."""
    return _lanewise(lambda builder, x: _reduce(builder, x, _abs_max), [x])


def vector_address(
    builder: ir.IRBuilder, kind: Numba, pointer: ir.Value, offset: int = 0, lanes: int = LANES
) -> ir.Value:
    stored = ir.VectorType(ELEMENTS[kind.format], lanes)
    return builder.bitcast(address(builder, kind, pointer, I64(offset)), stored.as_pointer())


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed(
        "<", ir.Constant(I32S, list(range(LANES))), broadcast(builder, builder.trunc(count, I32))
    )


@intrinsic
def load(_: Numba, p: Numba, count: Numba = LANES, fill: Numba = 0.0) -> Numba:
    """Load a vector. If `count` is under its length, no more is read, and the other lanes are `fill`."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        pointer, count, fill = args
        source = vector_address(builder, p, pointer)
        name = f"llvm.masked.load.v{LANES}{ELEMENTS[p.format].intrinsic_name}.p0"
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (full, short):
            with full:
                whole = widen(builder, builder.load(source, align=1), p.format), builder.block
            with short:
                wanted = _first_lanes(builder, count)
                stored = ir.VectorType(ELEMENTS[p.format], LANES)
                some = widen(builder, call(builder, name, stored, source, I32(1), wanted, stored(None)), p.format)
                part = builder.select(wanted, some, broadcast(builder, fill)), builder.block
        result = builder.phi(F32S)
        result.add_incoming(*whole)
        result.add_incoming(*part)
        return result

    return vector(p, types.int64, types.float32), emit


@intrinsic
def store(_: Numba, p: Numba, x: Numba, count: Numba = LANES) -> Numba:
    """Write at most `count` values, rounded to the format of `p`."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        pointer, value, count = args
        target = vector_address(builder, p, pointer)
        name = f"llvm.masked.store.v{LANES}{ELEMENTS[p.format].intrinsic_name}.p0"
        stored = narrow(builder, value, p.format)
        with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (full, short):
            with full:
                builder.store(stored, target, align=1)
            with short:
                call(builder, name, ir.VoidType(), stored, target, I32(1), _first_lanes(builder, count))

    return types.void(p, vector, types.int64), emit
