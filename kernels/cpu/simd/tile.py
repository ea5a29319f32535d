"""A GEMM microkernel's register tile of accumulators: a tuple of rows, each a tuple of registers.

The shape is part of the type, so one loop serves every shape. Each sum runs over K in order in all of them.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from latentserve.kernels.cpu.runtime.target import FEATURES, REGISTER_LANES, REGISTERS
from latentserve.kernels.cpu.simd.pointer import (
    F32,
    I32,
    I64,
    Numba,
    PointerType,
    address,
    call,
    constant,
    like,
    moved,
    widen,
)
from latentserve.kernels.cpu.simd.vector import VectorType, broadcast, fused, vector_address

Tile: TypeAlias = Any

TILE_REGISTERS = 4 if REGISTERS == 32 else 2  # six rows of this many registers leave room for the operands
TWO_REGISTERS = 2 * REGISTER_LANES  # the columns of two registers, which always lie together
FLOATS = ir.VectorType(F32, REGISTER_LANES)
WORDS = ir.VectorType(I32, REGISTER_LANES)
register = VectorType(REGISTER_LANES)


class BFloat(ir.Type):
    """llvmlite has no name for LLVM's bf16."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloat)

    def __hash__(self) -> int:
        return hash(BFloat)


def build(builder: ir.IRBuilder, kind: Numba, entry: Callable[[int, int], ir.Value]) -> ir.Value:
    """Assemble a tile of this type from the register `entry(i, j)` for each row and column."""
    rows = [[entry(i, j) for j in range(len(kind[0]))] for i in range(len(kind))]
    return cgutils.pack_array(builder, [cgutils.pack_array(builder, entries) for entries in rows])


def register_at(builder: ir.IRBuilder, kind: PointerType, pointer: ir.Value, index: int) -> ir.Value:
    return vector_address(builder, kind, pointer, index * REGISTER_LANES, REGISTER_LANES)


def halves(builder: ir.IRBuilder, words: ir.Value) -> list[ir.Value]:
    """Widen the low and the high bf16 of each 32-bit word."""
    low = builder.shl(words, constant(words, 16))
    high = builder.and_(words, constant(words, -65536))
    return [builder.bitcast(half, like(words, F32)) for half in (low, high)]


def _dot(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    """Emit the bf16 dot: add to each lane the products of two pairs of bf16, the high halves' first."""
    if "avx512bf16" in FEATURES:
        a, b = (builder.bitcast(words, ir.VectorType(BFloat(), 2 * REGISTER_LANES)) for words in (a, b))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, a, b)
    # The same sum spelled out, so that the layout in pairs can be tested on any processor.
    a_low, a_high = halves(builder, a)
    b_low, b_high = halves(builder, b)
    return fused(builder, a_low, b_low, fused(builder, a_high, b_high, total))


def _right_operand(
    builder: ir.IRBuilder, kind: PointerType, pointer: ir.Value, stream_stride: ir.Value, registers: int
) -> list[ir.Value]:
    """Load one step of K of the weights, two registers from each stream."""
    streams = [
        moved(builder, kind, pointer, builder.mul(stream_stride, I64(stream))) for stream in range(registers // 2)
    ]
    if kind.format == "bfloat16":  # two registers are interleaved in one, and a shift and a mask separate them
        sources = (builder.bitcast(register_at(builder, kind, stream, 0), WORDS.as_pointer()) for stream in streams)
        return [half for source in sources for half in halves(builder, builder.load(source, align=1))]
    stored = [builder.load(register_at(builder, kind, stream, j), align=1) for stream in streams for j in range(2)]
    return stored if kind.format == "int32" else [widen(builder, values, kind.format) for values in stored]


@intrinsic(prefer_literal=True)
def zeros(_: Numba, rows: Numba, columns: Numba) -> Numba:
    """Make a tile of zeros. Its rows and its registers across must be literals."""
    kind = types.UniTuple(types.UniTuple(register, columns.literal_value), rows.literal_value)
    return kind(rows, columns), lambda _, builder, *__: build(builder, kind, lambda i, j: FLOATS(None))


def _add_outer(
    builder: ir.IRBuilder, tile: Numba, a: PointerType, args: Numba, right: list[ir.Value], add: Numba = fused
) -> ir.Value:
    """Emit a rank-1 update. `args` start with the tile, `a` and its stride."""
    left = [builder.load(address(builder, a, args[1], builder.mul(args[2], I64(i)))) for i in range(len(tile))]

    def entry(i: int, j: int) -> ir.Value:
        factor = builder.bitcast(broadcast(builder, left[i], REGISTER_LANES), right[j].type)
        return add(builder, factor, right[j], builder.extract_value(args[0], [i, j]))

    return build(builder, tile, entry)


@intrinsic
def add_outer(_: Numba, tile: Numba, a: Numba, stride: Numba, b: Numba, stream_stride: Numba = TWO_REGISTERS) -> Numba:
    """Add one step of K: tile[i, j] + a[i * stride] * b[j]. Each two registers of `b` come from their own stream.

    `b` may be in any float format. int32 stands for pairs of bf16 along K, and `a` then holds pairs too.
    """

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        right = _right_operand(builder, b, args[3], args[4], len(tile[0]))
        return _add_outer(builder, tile, a, args, right, _dot if b.format == "int32" else fused)

    return tile(tile, a, types.int64, b, types.int64), emit


@intrinsic
def load_right(_: Numba, shape: Numba, b: Numba, stream_stride: Numba) -> Numba:
    """Load one step of K of a weight, as a tile of one row. The weight must not be in the bf16 dot's pairs."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        right = _right_operand(builder, b, args[1], args[2], len(shape[0]))
        return build(builder, shape, lambda i, j: builder.bitcast(right[j], FLOATS))

    return shape(shape, b, types.int64), emit


def entry_address(builder: ir.IRBuilder, kind: PointerType, args: Numba, i: int, j: int) -> ir.Value:
    return register_at(builder, kind, moved(builder, kind, args[1], builder.mul(args[2], I64(i))), j)


@intrinsic
def load_tile(_: Numba, tile: Numba, p: Numba, stride: Numba) -> Numba:
    """Load a tile of the shape of `tile`, from rows `stride` apart."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        return build(builder, tile, lambda i, j: builder.load(entry_address(builder, p, args, i, j), align=1))

    return tile(tile, p, types.int64), emit


@intrinsic
def scale_rows(_: Numba, tile: Numba, factors: Numba) -> Numba:
    """Multiply row i of a tile by `factors[i]`."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        def entry(i: int, j: int) -> ir.Value:
            factor = broadcast(builder, builder.load(address(builder, factors, args[1], I64(i))), REGISTER_LANES)
            return builder.fmul(builder.extract_value(args[0], [i, j]), factor)

        return build(builder, tile, entry)

    return tile(tile, factors), emit


@intrinsic
def store_tile(_: Numba, tile: Numba, p: Numba, stride: Numba) -> Numba:
    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        for i in range(len(tile)):
            for j in range(len(tile[0])):
                builder.store(builder.extract_value(args[0], [i, j]), entry_address(builder, p, args, i, j), align=1)

    return types.void(tile, p, types.int64), emit
