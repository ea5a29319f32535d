"""A tile of keys, turned into the layout that products read: [column, key], in fp32.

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

KEY_BLOCK = 4 * LANES  # keys that one pass of a product covers
QUAD = ir.VectorType(I32, 4)  # every processor can transpose four of these within its registers


def staged_stride(width: int) -> int:
    """Between staged rows of `width` values: whole blocks, and a cache line more, so that rows do not collide."""
    return width + -width % KEY_BLOCK + LANES


def _joined(builder: ir.IRBuilder, *parts: ir.Value) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    left, right = _joined(builder, *parts[: len(parts) // 2]), _joined(builder, *parts[len(parts) // 2 :])
    return shuffled(builder, left, right, range(2 * left.type.count))


def _within_quads(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, order: tuple[int, ...]) -> ir.Value:
    """Shuffle each quad of `a` with the same quad of `b`, whose lanes are numbered 4 to 7."""
    return shuffled(builder, a, b, [quad + i % 4 + i // 4 * LANES for quad in range(0, LANES, 4) for i in order])


def _columns(builder: ir.IRBuilder, words: ir.Value, format: str) -> list[ir.Value]:
    if format == "float32":
        return [builder.bitcast(words, like(words, F32))]
    if format == "bfloat16":
        return halves(builder, words)
    if format == "int8":
        raised = (builder.shl(words, constant(words, 24 - 8 * place)) for place in range(4))
        return [builder.sitofp(builder.ashr(byte, constant(byte, 24)), like(words, F32)) for byte in raised]
    bits = (builder.trunc(half, like(words, I16)) for half in (words, builder.lshr(words, constant(words, 16))))
    return [widen(builder, builder.bitcast(half, like(words, ir.HalfType())), format) for half in bits]


def turned(
    builder: ir.IRBuilder, keys: PointerType, start: ir.Value, place: Callable[[int], ir.Value]
) -> list[ir.Value]:
    """The next 16 bytes of each of 16 keys, as a vector for each column. `place` gives a key's offset."""

    def quad(key: int) -> ir.Value:
        own = vector_address(builder, keys, moved(builder, keys, start, place(key)))
        return builder.load(builder.bitcast(own, QUAD.as_pointer()), align=1)

    a, b, c, d = (_joined(builder, *map(quad, range(first, LANES, 4))) for first in range(4))
    words = [
        _within_quads(builder, _within_quads(builder, a, b, zipped), _within_quads(builder, c, d, zipped), paired)
        for zipped in ((0, 4, 1, 5), (2, 6, 3, 7))
        for paired in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]
    return [column for word in words for column in _columns(builder, word, keys.format)]


@intrinsic
def transpose_block(_: Numba, keys: Numba, places: Numba, out: Numba, pitch: Numba) -> Numba:
    """Those columns become rows of `out`. `places` is the keys' stride, or lists their offsets."""
    listed = isinstance(places, PointerType)

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        def place(key: int) -> ir.Value:
            return (
                builder.load(address(builder, places, args[1], I64(key))) if listed else builder.mul(args[1], I64(key))
            )

        for index, column in enumerate(turned(builder, keys, args[0], place)):
            target = moved(builder, out, args[2], builder.mul(args[3], I64(index)))
            builder.store(column, vector_address(builder, out, target), align=1)

    return types.void(keys, places if listed else types.int64, out, types.int64), emit


@intrinsic
def load_pairs(_: Numba, p: Numba) -> Numba:
    """Of the next 16 pairs of bf16, the first of each and then the second."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        words = builder.load(builder.bitcast(vector_address(builder, p, args[0]), I32S.as_pointer()), align=1)
        return cgutils.pack_array(builder, halves(builder, words))

    return types.UniTuple(vector, 2)(p), emit


@inline
def transpose(keys: Pointer, stride: int, width: int, out: Pointer, pitch: int) -> None:
    """16 keys become columns of out [width, pitch]. Up to 15 more rows are overwritten."""
    for c in range(0, width, 16 // itemsize(keys)):
        transpose_block(keys + c, stride, out + c * pitch, pitch)
