"""Transposing a tile of keys into the layout that the QK GEMM reads: [column, key], in fp32.

Lanes then run across keys, so they are full however few queries there are, and a score is one plain sum over the
columns, the same for one query as for a hundred.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.simd.pointer import (
    F32,
    I16,
    I32,
    I64,
    Numba,
    Pointer,
    PointerType,
    address,
    constant,
    itemsize,
    like,
    moved,
    widen,
)
from latentserve.kernels.cpu.simd.tile import halves
from latentserve.kernels.cpu.simd.vector import I32S, LANES, shuffled, vector, vector_address

KEY_BLOCK = 4 * LANES  # keys that one pass of the GEMM covers
QUAD = ir.VectorType(I32, 4)  # every processor can transpose four of these within its registers


def staged_stride(width: int) -> int:
    """Return a stride for rows in scratch: whole blocks plus a cache line, so that rows use different cache sets."""
    return width + -width % KEY_BLOCK + LANES


def _joined(builder: ir.IRBuilder, *parts: ir.Value) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    left = _joined(builder, *parts[: len(parts) // 2])
    right = _joined(builder, *parts[len(parts) // 2 :])
    return shuffled(builder, left, right, range(2 * left.type.count))


def _within_quads(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, order: tuple[int, ...]) -> ir.Value:
    """Shuffle each quad of `a` with the same quad of `b`, whose lanes are numbered 4 to 7."""
    return shuffled(builder, a, b, [quad + i % 4 + i // 4 * LANES for quad in range(0, LANES, 4) for i in order])


def _columns(builder: ir.IRBuilder, words: ir.Value, format: str) -> list[ir.Value]:
    """Widen the one, two or four values in each 32-bit word, each into a vector of its own."""
    if format == "float32":
        return [builder.bitcast(words, like(words, F32))]
    if format == "bfloat16":
        return halves(builder, words)
    if format == "int8":
        raised = (builder.shl(words, constant(words, 24 - 8 * byte)) for byte in range(4))
        return [builder.sitofp(builder.ashr(byte, constant(byte, 24)), like(words, F32)) for byte in raised]
    bits = (builder.trunc(half, like(words, I16)) for half in (words, builder.lshr(words, constant(words, 16))))
    return [widen(builder, builder.bitcast(half, like(words, ir.HalfType())), format) for half in bits]


def _load_transposed(
    builder: ir.IRBuilder, keys: PointerType, start: ir.Value, offset_of: Callable[[int], ir.Value]
) -> list[ir.Value]:
    """Load the next 16 bytes of each of 16 keys, as a vector for each column."""

    def quad(key: int) -> ir.Value:
        source = vector_address(builder, keys, moved(builder, keys, start, offset_of(key)))
        return builder.load(builder.bitcast(source, QUAD.as_pointer()), align=1)

    a, b, c, d = (_joined(builder, *map(quad, range(first, LANES, 4))) for first in range(4))
    words = [
        _within_quads(builder, _within_quads(builder, a, b, zipped), _within_quads(builder, c, d, zipped), paired)
        for zipped in ((0, 4, 1, 5), (2, 6, 3, 7))
        for paired in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
    return [column for word in words for column in _columns(builder, word, keys.format)]


@intrinsic
def transpose_block(_: Numba, keys: Numba, offsets: Numba, out: Numba, pitch: Numba) -> Numba:
    """Write the next 16 bytes of 16 keys as rows of `out`. `offsets` is the keys' stride, or lists their offsets."""
    listed = isinstance(offsets, PointerType)

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        def offset_of(key: int) -> ir.Value:
            return (
                builder.load(address(builder, offsets, args[1], I64(key))) if listed else builder.mul(args[1], I64(key))
            )

        for index, column in enumerate(_load_transposed(builder, keys, args[0], offset_of)):
            target = moved(builder, out, args[2], builder.mul(args[3], I64(index)))
            builder.store(column, vector_address(builder, out, target), align=1)

    return types.void(keys, offsets if listed else types.int64, out, types.int64), emit


@intrinsic
def load_pairs(_: Numba, p: Numba) -> Numba:
    """Load 16 pairs of bf16. Returns a vector of the first of each pair, and one of the second."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        words = builder.load(builder.bitcast(vector_address(builder, p, args[0]), I32S.as_pointer()), align=1)
        return cgutils.pack_array(builder, halves(builder, words))

    return types.UniTuple(vector, 2)(p), emit


@inline
def transpose(keys: Pointer, stride: int, width: int, out: Pointer, pitch: int) -> None:
    """Write 16 keys as columns of out [width, pitch]. Up to 15 more rows are overwritten."""
    for c in range(0, width, 16 // itemsize(keys)):
        transpose_block(keys + c, stride, out + c * pitch, pitch)
