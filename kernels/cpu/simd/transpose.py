"""Transposing a tile of keys into the layout that the QK GEMM reads: [column, key].

Lanes then run across keys, so they are full however few queries there are, and a score is one plain sum over the
columns, the same for one query as for a hundred. Floats are widened to fp32. Integer codes are moved a 32-bit word at
a time, as one lane of a dot product instruction takes them.
"""

from collections.abc import Iterable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES
from latentserve.kernels.cpu.simd.integer_tile import with_zero_point
from latentserve.kernels.cpu.simd.pointer import (
    ELEMENTS,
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
from latentserve.kernels.cpu.simd.vector import I32S, LANES, broadcast, fused, shuffled, vector, vector_address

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
    """Widen the one or two values in each 32-bit word, each into a vector of its own."""
    if format == "float32":
        return [builder.bitcast(words, like(words, F32))]
    if format == "bfloat16":
        return halves(builder, words)
    bits = (builder.trunc(half, like(words, I16)) for half in (words, builder.lshr(words, constant(words, 16))))
    return [widen(builder, builder.bitcast(half, like(words, ir.HalfType())), format) for half in bits]


def _transposed_quads(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value, d: ir.Value) -> list[ir.Value]:
    """Transpose the four 4 by 4 matrices of words whose rows are the quads of a, b, c and d."""
    return [
        _within_quads(builder, _within_quads(builder, a, b, zipped), _within_quads(builder, c, d, zipped), paired)
        for zipped in ((0, 4, 1, 5), (2, 6, 3, 7))
        for paired in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def _four_words(builder: ir.IRBuilder, keys: list[ir.Value], quad: int) -> list[ir.Value]:
    """Load a quad of 32-bit words from each of 16 keys' addresses, as a vector for each word."""
    quads = [builder.load(builder.gep(builder.bitcast(key, QUAD.as_pointer()), [I64(quad)]), align=1) for key in keys]
    return _transposed_quads(builder, *(_joined(builder, *quads[first::4]) for first in range(4)))


def _sixteen_words(builder: ir.IRBuilder, keys: list[ir.Value]) -> list[ir.Value]:
    """Do as `_four_words` for four quads at once, with one load for each key. It needs registers of 16 lanes."""

    def every_other_quad(a: ir.Value, b: ir.Value, first: int) -> ir.Value:
        return shuffled(builder, a, b, [i for i in range(2 * LANES) if i // 4 % 2 == first])

    def by_quad(a: ir.Value, b: ir.Value, c: ir.Value, d: ir.Value) -> list[ir.Value]:
        halves = [(every_other_quad(a, b, first), every_other_quad(c, d, first)) for first in (0, 1)]
        return [every_other_quad(*halves[quad % 2], quad // 2) for quad in range(4)]

    lines = [builder.load(builder.bitcast(key, I32S.as_pointer()), align=1) for key in keys]
    quads = zip(*(by_quad(*lines[first::4]) for first in range(4)), strict=True)
    return [word for rows in quads for word in _transposed_quads(builder, *rows)]


def _key_addresses(builder: ir.IRBuilder, keys: PointerType, offsets: Numba, args: Numba) -> list[ir.Value]:
    """Find 16 keys. `args` start with the keys' pointer, and then their stride or a pointer to their offsets."""
    if isinstance(offsets, PointerType):
        each_offset = [builder.load(address(builder, offsets, args[1], I64(key))) for key in range(LANES)]
    else:
        each_offset = [builder.mul(args[1], I64(key)) for key in range(LANES)]
    return [address(builder, keys, args[0], offset) for offset in each_offset]


def _store_rows(builder: ir.IRBuilder, out: PointerType, args: Numba, rows: Iterable[ir.Value]) -> None:
    """Store vectors one below another. `args` end with the pointer `out` and its pitch."""
    for index, vector_row in enumerate(rows):
        target = moved(builder, out, args[-2], builder.mul(args[-1], I64(index)))
        builder.store(vector_row, vector_address(builder, out, target), align=1)


@intrinsic
def transpose_block(_: Numba, keys: Numba, offsets: Numba, out: Numba, pitch: Numba) -> Numba:
    """Write the next 16 bytes of 16 keys as rows of `out`. `offsets` is the keys' stride, or lists their offsets."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        words = _four_words(builder, _key_addresses(builder, keys, offsets, args), quad=0)
        _store_rows(builder, out, args, [column for word in words for column in _columns(builder, word, keys.format)])

    return types.void(keys, offsets if isinstance(offsets, PointerType) else types.int64, out, types.int64), emit


def _line_of_words(builder: ir.IRBuilder, keys: list[ir.Value]) -> Iterable[ir.Value]:
    """Load 16 words from each of 16 keys' addresses, as a vector for each word."""
    if REGISTER_LANES == LANES:
        return _sixteen_words(builder, keys)
    return (word for quad in range(4) for word in _four_words(builder, keys, quad))


@intrinsic
def transpose_line(_: Numba, keys: Numba, offsets: Numba, out: Numba, pitch: Numba) -> Numba:
    """Do as `transpose_block` for the next 64 bytes, which takes fewer instructions than four blocks do."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        words = _line_of_words(builder, _key_addresses(builder, keys, offsets, args))
        _store_rows(builder, out, args, (column for word in words for column in _columns(builder, word, keys.format)))

    return types.void(keys, offsets, out, types.int64), emit


@intrinsic
def add_line_dots(_: Numba, keys: Numba, offsets: Numba, query: Numba, total: Numba) -> Numba:
    """Add to each lane of `total` the dot product of an fp32 query with the next 64 bytes of that lane's key."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        words = _line_of_words(builder, _key_addresses(builder, keys, offsets, args))
        total = args[3]
        for index, column in enumerate(column for word in words for column in _columns(builder, word, keys.format)):
            factor = broadcast(builder, builder.load(address(builder, query, args[2], I64(index))))
            total = fused(builder, factor, column, total)
        return total

    return vector(keys, offsets, query, vector), emit


@intrinsic
def transpose_words(_: Numba, keys: Numba, offsets: Numba, out: Numba, pitch: Numba) -> Numba:
    """Write the next 16 words of 16 keys' codes as rows of `out`. Bytes have `BYTE_ZERO_POINT` added."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        words = _line_of_words(builder, _key_addresses(builder, keys, offsets, args))
        _store_rows(builder, out, args, (with_zero_point(builder, word, keys.format) for word in words))

    return types.void(keys, offsets, out, types.int64), emit


@intrinsic
def interleave_block(_: Numba, values: Numba, offsets: Numba, out: Numba) -> Numba:
    """Write 64 columns of two keys' int16 codes, or of four keys' int8 codes, as a 32-bit word for each column."""
    element = ELEMENTS[values.format]
    num_keys = 32 // element.width

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        def codes_of(key: int) -> ir.Value:
            start = moved(builder, values, args[0], builder.load(address(builder, offsets, args[1], I64(key))))
            return builder.load(vector_address(builder, values, start, lanes=KEY_BLOCK), align=1)

        parts = [codes_of(key) for key in range(num_keys)]
        while len(parts) > 1:
            parts = [_zipped(builder, *pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
        builder.store(parts[0], vector_address(builder, out, args[2], lanes=KEY_BLOCK), align=1)

    return types.void(values, offsets, out), emit


def _zipped(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Join each lane of `a` with that of `b`, into a lane of twice the width."""
    count = a.type.count
    order = [lane + side * count for lane in range(count) for side in (0, 1)]
    return builder.bitcast(shuffled(builder, a, b, order), ir.VectorType(ir.IntType(2 * a.type.element.width), count))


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
