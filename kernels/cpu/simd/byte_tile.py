"""A block of a product of bytes, in registers. A lane holds one output's sum, and takes four steps of the depth.

The sums are whole numbers and never saturate, so every processor's instructions give the same ones.
"""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from latentserve.kernels.cpu.runtime.target import FEATURES, REGISTER_LANES
from latentserve.kernels.cpu.simd.pointer import I8, I16, I32, I64, Numba, PointerType, address, call, constant, widen
from latentserve.kernels.cpu.simd.tile import WORDS, build, entry_address, register_at
from latentserve.kernels.cpu.simd.vector import VectorType, broadcast, fused, shuffled
from latentserve.kernels.rounding import GROUP, LEVELS

REGISTER_BYTES = 4 * REGISTER_LANES
BYTES, SHORTS = ir.VectorType(I8, REGISTER_BYTES), ir.VectorType(I16, REGISTER_BYTES // 2)

VNNI = ("avx512vnni" if REGISTER_LANES == 16 else "avxvnni") in FEATURES
# VNNI's weights are unsigned, so they are stored this much higher, and a sum starts as much lower.
ZERO = 128 if VNNI else 0

# The intrinsics that look bytes up in a table, multiply them in pairs, and add the pairs.
X86 = {
    (16, "avx512bw"): ("avx512.pshuf.b.512", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    (8, "avx2"): ("avx2.pshuf.b", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
}
SHUFFLE, MULTIPLY_PAIRS, ADD_PAIRS = next(
    (names for (lanes, feature), names in X86.items() if lanes == REGISTER_LANES and feature in FEATURES), ("",) * 3
)


def _dot(builder: ir.IRBuilder, total: ir.Value, w: ir.Value, x: ir.Value) -> ir.Value:
    """total + each lane's four products. Neither factor is ever -128."""
    if VNNI:
        w, x = (builder.bitcast(factor, WORDS) for factor in (w, x))
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{8 * REGISTER_BYTES}", WORDS, total, w, x)
    if "dotprod" in FEATURES:
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, total, w, x)
    if MULTIPLY_PAIRS:  # its first factor is unsigned, so the sign moves to the other. Two products then fit 16 bits.
        negative = builder.icmp_signed("<", x, constant(x, 0))
        if REGISTER_LANES == 8:
            signed = call(builder, "llvm.x86.avx2.psign.b", BYTES, w, x)
        else:
            signed = builder.select(negative, builder.neg(w), w)
        pairs = call(builder, f"llvm.x86.{MULTIPLY_PAIRS}", SHORTS, builder.select(negative, builder.neg(x), x), signed)
        return builder.add(total, call(builder, f"llvm.x86.{ADD_PAIRS}", WORDS, pairs, constant(pairs, 1)))
    products = builder.mul(*(builder.sext(factor, ir.VectorType(I32, REGISTER_BYTES)) for factor in (w, x)))
    for step in range(4):
        total = builder.add(total, shuffled(builder, products, products, range(step, REGISTER_BYTES, 4)))
    return total


def _levels(builder: ir.IRBuilder, codes: ir.Value) -> ir.Value:
    """The int8 weight, as it is stored, that each 4-bit code stands for."""
    table = ir.Constant(BYTES, [(level + ZERO + 128) % 256 - 128 for level in LEVELS] * (REGISTER_BYTES // 16))
    if "avx512vbmi" in FEATURES:  # it reads six bits, so with the table repeated the upper two need no mask
        return call(builder, "llvm.x86.avx512.permvar.qi.512", BYTES, table, codes)
    codes = builder.and_(codes, constant(codes, 15))
    if SHUFFLE or "neon" in FEATURES:
        return call(builder, f"llvm.x86.{SHUFFLE}" if SHUFFLE else "llvm.aarch64.neon.tbl1.v16i8", BYTES, table, codes)
    found = BYTES(None)
    for i in map(I32, range(REGISTER_BYTES)):
        found = builder.insert_element(found, builder.extract_element(table, builder.extract_element(codes, i)), i)
    return found


def _bytes_at(builder: ir.IRBuilder, kind: PointerType, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.bitcast(address(builder, kind, pointer, offset), BYTES.as_pointer())


def _weights(builder: ir.IRBuilder, kind: PointerType, w: ir.Value, pitch: ir.Value, j: int, half: int) -> ir.Value:
    """Register j of one half of eight steps. int8 has the halves `pitch` apart, and int4 has them in one byte."""
    offset = builder.add(builder.mul(pitch, I64(half if kind.format == "int8" else 0)), I64(j * REGISTER_BYTES))
    stored = builder.load(_bytes_at(builder, kind, w, offset), align=1)
    if kind.format == "int8":
        return stored
    words = builder.bitcast(stored, WORDS)
    return _levels(builder, builder.bitcast(builder.lshr(words, constant(words, 4 * half)), BYTES))


def _word(builder: ir.IRBuilder, kind: PointerType, pointer: ir.Value, offset: int) -> ir.Value:
    source = builder.bitcast(address(builder, kind, pointer, I64(offset)), I32.as_pointer())
    return broadcast(builder, builder.load(source), REGISTER_LANES)


@intrinsic
def begin_dots(_: Numba, shape: Numba, starts: Numba) -> Numba:
    """Integer sums in the shape of a tile, each row at its start."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        return build(builder, shape, lambda i, j: _word(builder, starts, args[1], i) if ZERO else WORDS(None))

    return types.UniTuple(types.UniTuple(VectorType(REGISTER_LANES, I32), len(shape[0])), len(shape))(
        shape, starts
    ), emit


@intrinsic
def add_dots(_: Numba, dots: Numba, x: Numba, w: Numba, pitch: Numba) -> Numba:
    """Eight steps of the depth. The rows of `x` are a group apart. `w` is int8, or uint8 for pairs of 4-bit codes."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> ir.Value:
        rows, columns = range(len(dots)), range(len(dots[0]))
        sums = {(i, j): builder.extract_value(args[0], [i, j]) for i in rows for j in columns}
        for half in range(2):
            weights = [_weights(builder, w, args[2], args[3], j, half) for j in columns]
            for i in rows:
                inputs = builder.bitcast(_word(builder, x, args[1], i * GROUP + 4 * half), BYTES)
                sums |= {(i, j): _dot(builder, sums[i, j], weights[j], inputs) for j in columns}
        return build(builder, dots, lambda i, j: sums[i, j])

    return dots(dots, x, w, types.int64), emit


@intrinsic
def add_scaled(_: Numba, dots: Numba, p: Numba, stride: Numba, row_scales: Numba, column_scales: Numba) -> Numba:
    """Add each integer sum, times the product of its two scales, to the rows at `p`."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        # Without this barrier LLVM tries to hold the rows in registers too, and spills both.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        stored = (builder.load(register_at(builder, column_scales, args[4], j), align=1) for j in range(len(dots[0])))
        columns = [widen(builder, scales, column_scales.format) for scales in stored]
        for i in range(len(dots)):
            own = builder.bitcast(_word(builder, row_scales, args[3], i), columns[0].type)
            for j, column in enumerate(columns):
                at = entry_address(builder, p, args, i, j)
                dot = builder.sitofp(builder.extract_value(args[0], [i, j]), column.type)
                builder.store(fused(builder, dot, builder.fmul(own, column), builder.load(at, align=1)), at, align=1)

    return types.void(dots, p, types.int64, row_scales, column_scales), emit


@intrinsic
def expand(_: Numba, codes: Numba, out: Numba, pitch: Numba) -> Numba:
    """A register of 4-bit codes becomes two of int8 weights, `pitch` apart."""

    def emit(_: Numba, builder: ir.IRBuilder, signature: Numba, args: Numba) -> None:
        for half in range(2):
            target = _bytes_at(builder, out, args[1], builder.mul(args[2], I64(half)))
            builder.store(_weights(builder, codes, args[0], args[2], 0, half), target, align=1)

    return types.void(codes, out, types.int64), emit
