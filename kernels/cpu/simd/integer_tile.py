"""A register tile of 32-bit integer sums, for attention's GEMMs in int16 and int8.

A step of K is one 32-bit *word* of each operand: two int16 codes, or four int8 codes. The caller scales the codes so
that no sum overflows or saturates, and so every processor's instructions give the same sums.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from latentserve.kernels.cpu.runtime.target import REGISTER_LANES, TRIPLE, VNNI
from latentserve.kernels.cpu.simd.byte_tile import (
    ADD_PAIRS,
    BYTES,
    MULTIPLY_PAIRS,
    REGISTER_BYTES,
    SHORTS,
    dot_bytes,
    pinned,
)
from latentserve.kernels.cpu.simd.pointer import ELEMENTS, I32, I64, Numba, PointerType, address, call, constant
from latentserve.kernels.cpu.simd.tile import FLOATS, WORDS, build, entry_address, register_at
from latentserve.kernels.cpu.simd.vector import VectorType, broadcast, fused, shuffled

# x86 multiplies unsigned bytes by signed ones. There this is added to the keys' codes, and the sums start from a
# correction that cancels it.
BYTE_ZERO_POINT = 128 if MULTIPLY_PAIRS else 0


def _dot_shorts(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Add each lane's two products of int16 to `total`."""
    if VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpwssd.{8 * REGISTER_BYTES}", WORDS, total, a, b)
    a = builder.bitcast(a, SHORTS)
    b = builder.bitcast(b, SHORTS)
    if ADD_PAIRS:
        return builder.add(total, call(builder, f"llvm.x86.{ADD_PAIRS}", WORDS, a, b))
    for first in (0, 1):
        halves = [shuffled(builder, x, x, range(first, 2 * REGISTER_LANES, 2)) for x in (a, b)]
        if TRIPLE.startswith("x86"):
            products = builder.mul(*(builder.sext(half, WORDS) for half in halves))
        else:
            products = call(builder, "llvm.aarch64.neon.smull.v4i32", WORDS, *halves)
        total = builder.add(total, products)
    return total


def _dot_signed_bytes(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Add the products of signed bytes in `a`, and bytes in `b` that have `BYTE_ZERO_POINT` added."""
    return dot_bytes(builder, total, builder.bitcast(b, BYTES), builder.bitcast(a, BYTES))


def _dot_unsigned_bytes(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Add the products of bytes in `a` that are from 0 to 254, and signed bytes in `b`."""
    a = builder.bitcast(a, BYTES)
    b = builder.bitcast(b, BYTES)
    if MULTIPLY_PAIRS:
        return dot_bytes(builder, total, a, b)
    half = builder.lshr(a, constant(a, 1))  # other processors multiply signed bytes, which each half of `a` fits
    return dot_bytes(builder, dot_bytes(builder, total, half, b), builder.sub(a, half), b)


def _in_every_lane(builder: ir.IRBuilder, kind: PointerType, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return broadcast(builder, builder.load(address(builder, kind, pointer, offset)), REGISTER_LANES)


@intrinsic
def start_sums(_: Numba, shape: Numba, starts: Numba) -> Numba:
    """Make an integer tile of the shape of a float one. Row i is `starts[i]`, or 0 if `starts` is None."""
    kind = types.UniTuple(types.UniTuple(VectorType(REGISTER_LANES, I32), len(shape[0])), len(shape))

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        def entry(i: int, j: int) -> ir.Value:
            return WORDS(None) if starts is types.none else _in_every_lane(builder, starts, args[1], I64(i))

        return build(builder, kind, entry)

    return kind(shape, starts), emit


def with_zero_point(builder: ir.IRBuilder, words: ir.Value, format: str) -> ir.Value:
    """Add `BYTE_ZERO_POINT` to each of the keys' codes, if they are bytes."""
    return builder.xor(words, constant(words, 0x80808080)) if format == "int8" and BYTE_ZERO_POINT else words


def _register_row(builder: ir.IRBuilder, count: int, load: Callable[[int], ir.Value]) -> ir.Value:
    return cgutils.pack_array(builder, [load(j) for j in range(count)])


def _load_words(builder: ir.IRBuilder, kind: PointerType, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.load(builder.bitcast(address(builder, kind, pointer, offset), WORDS.as_pointer()), align=1)


@intrinsic
def load_words(_: Numba, sums: Numba, p: Numba) -> Numba:
    """Load a word for each column of a tile."""
    register_size = 8 * REGISTER_BYTES // ELEMENTS[p.format].width

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        return _register_row(builder, len(sums[0]), lambda j: _load_words(builder, p, args[1], I64(j * register_size)))

    return sums[0](sums, p), emit


@intrinsic
def load_key_words(_: Numba, sums: Numba, keys: Numba, offsets: Numba) -> Numba:
    """Load a word for each column of a tile from transposed pages, in which key j's is at `keys + offsets[j]`."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        def register(j: int) -> ir.Value:
            offset = builder.load(address(builder, offsets, args[2], I64(j * REGISTER_LANES)))
            return with_zero_point(builder, _load_words(builder, keys, args[1], offset), keys.format)

        return _register_row(builder, len(sums[0]), register)

    return sums[0](sums, keys, offsets), emit


def _adding_dots(dot_int8: Callable[..., ir.Value]) -> Numba:
    """Make a function that adds one step of K to a tile: the dot product of the words a[i * stride] and b[j].

    `a` is an int32 pointer, and `b` a row of registers. The format of the pointer `codes` says what their words hold.
    """

    def add_dots(_: Numba, tile: Numba, a: Numba, stride: Numba, b: Numba, codes: Numba) -> Numba:
        dot = dot_int8 if codes.format == "int8" else _dot_shorts

        def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
            sums = {}
            for i in range(len(tile)):
                left = _in_every_lane(builder, a, args[1], builder.mul(args[2], I64(i)))
                for j, words in enumerate(cgutils.unpack_tuple(builder, args[3])):
                    sums[i, j] = pinned(builder, dot(builder, builder.extract_value(args[0], [i, j]), left, words))
            return build(builder, tile, lambda i, j: sums[i, j])

        return tile(tile, a, types.int64, b, codes), emit

    return intrinsic(add_dots)


add_signed_dots = _adding_dots(_dot_signed_bytes)
add_unsigned_dots = _adding_dots(_dot_unsigned_bytes)


@intrinsic
def add_dequantized(
    _: Numba, sums: Numba, out: Numba, stride: Numba, alphas: Numba, row_scales: Numba, column_scales: Numba
) -> Numba:
    """Set out[i, j] to alphas[i] * out[i, j] + row_scales[i] * column_scales[j] * sums[i, j].

    `alphas` or `column_scales` may be None, which stands for ones.
    """

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        for i in range(len(sums)):
            row_scale = _in_every_lane(builder, row_scales, args[4], I64(i))
            alpha = None if alphas is types.none else _in_every_lane(builder, alphas, args[3], I64(i))
            for j in range(len(sums[0])):
                target = entry_address(builder, out, args, i, j)
                before = builder.load(target, align=1)
                if alpha:
                    before = builder.fmul(before, alpha)
                scale = row_scale
                if column_scales is not types.none:
                    scale = builder.fmul(scale, builder.load(register_at(builder, column_scales, args[5], j), align=1))
                total = builder.sitofp(builder.extract_value(args[0], [i, j]), FLOATS)
                builder.store(fused(builder, total, scale, before), target, align=1)

    return types.void(sums, out, types.int64, alphas, row_scales, column_scales), emit
