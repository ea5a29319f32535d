"""int8 dot products in registers: VNNI, AVX2's `pmaddubsw` or Arm's `sdot`.

A lane holds one output's sum, and takes a quad of inputs (four steps of K) at a time.
The sums are integers that never saturate, so every processor's instructions give the same ones.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from llvmlite import ir

from latentserve.kernels.cpu.runtime.target import FEATURES, REGISTER_LANES, VNNI
from latentserve.kernels.cpu.simd.pointer import I8, I16, I32, call, constant
from latentserve.kernels.cpu.simd.tile import WORDS
from latentserve.kernels.cpu.simd.vector import shuffled

REGISTER_BYTES = 4 * REGISTER_LANES
BYTES = ir.VectorType(I8, REGISTER_BYTES)
SHORTS = ir.VectorType(I16, REGISTER_BYTES // 2)

Sums: TypeAlias = dict[tuple[int, int], ir.Value]  # by row and register
Quad: TypeAlias = tuple[Sequence[ir.Value], Iterator[ir.Value]]  # the weights' registers, and each row's inputs

# The intrinsics that look bytes up in a table, multiply them in pairs, and add the pairs.
X86 = {
    (16, "avx512bw"): ("avx512.pshuf.b.512", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
    (8, "avx2"): ("avx2.pshuf.b", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
}
SHUFFLE, MULTIPLY_PAIRS, ADD_PAIRS = next(
    (names for (lanes, feature), names in X86.items() if lanes == REGISTER_LANES and feature in FEATURES), ("",) * 3
)


def add_quads(builder: ir.IRBuilder, sums: Sums, quads: Iterator[Quad], max_level: int) -> Sums:
    """Add each quad's dot products to the sums.

    No weight is over `max_level`, and on x86 none is negative. Each two neighbouring products add up within 16 bits.
    """
    # Without VNNI, this is how many quads can be added in 16 bits before they must be widened. 0 widens each at once.
    quads_per_widening = 32767 // (2 * 127 * max_level) if MULTIPLY_PAIRS and not VNNI else 0
    sums = dict(sums)
    pairs = Sums()
    for number, (weights, rows) in enumerate(quads, start=1):
        for i, x in enumerate(rows):
            for j, w in enumerate(weights):
                if quads_per_widening:
                    product = call(builder, f"llvm.x86.{MULTIPLY_PAIRS}", SHORTS, w, x)
                    pairs[i, j] = pinned(builder, builder.add(pairs[i, j], product) if (i, j) in pairs else product)
                else:
                    sums[i, j] = pinned(builder, dot_bytes(builder, sums[i, j], w, x))
        if quads_per_widening and number % quads_per_widening == 0:
            sums = _with_pairs(builder, sums, pairs)
            pairs = {}
    return _with_pairs(builder, sums, pairs)


def pinned(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Force a value to be computed at this point. LLVM would delay the sums, and spill their operands meanwhile."""
    register = "w" if "neon" in FEATURES else "v" if REGISTER_LANES == 16 else "x"
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], side_effect=True)


def _with_pairs(builder: ir.IRBuilder, sums: Sums, pairs: Sums) -> Sums:
    """Widen the 16-bit sums of pairs, and add them to the 32-bit sums."""
    wide = {at: call(builder, f"llvm.x86.{ADD_PAIRS}", WORDS, value, constant(value, 1)) for at, value in pairs.items()}
    return sums | {at: builder.add(sums[at], value) for at, value in wide.items()}


def dot_bytes(builder: ir.IRBuilder, total: ir.Value, w: ir.Value, x: ir.Value) -> ir.Value:
    """Add each lane's four products to `total`."""
    if VNNI:
        w, x = (builder.bitcast(factor, WORDS) for factor in (w, x))
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{8 * REGISTER_BYTES}", WORDS, total, w, x)
    if "dotprod" in FEATURES:
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, total, x, w)
    if MULTIPLY_PAIRS:
        pairs = call(builder, f"llvm.x86.{MULTIPLY_PAIRS}", SHORTS, w, x)
        return builder.add(total, call(builder, f"llvm.x86.{ADD_PAIRS}", WORDS, pairs, constant(pairs, 1)))
    products = builder.mul(*(builder.sext(factor, ir.VectorType(I32, REGISTER_BYTES)) for factor in (w, x)))
    for step in range(4):
        total = builder.add(total, shuffled(builder, products, products, range(step, REGISTER_BYTES, 4)))
    return total


def looked_up(builder: ir.IRBuilder, entries: Sequence[int], codes: ir.Value) -> ir.Value:
    """Look up the low nibble of each code in a table of 16 bytes."""
    table = ir.Constant(BYTES, [(entry + 128) % 256 - 128 for entry in entries] * (REGISTER_BYTES // 16))
    if "avx512vbmi" in FEATURES:  # it reads six bits, so with the table repeated the upper two need no mask
        return call(builder, "llvm.x86.avx512.permvar.qi.512", BYTES, table, codes)
    codes = builder.and_(codes, constant(codes, 15))
    if SHUFFLE or "neon" in FEATURES:
        return call(builder, f"llvm.x86.{SHUFFLE}" if SHUFFLE else "llvm.aarch64.neon.tbl1.v16i8", BYTES, table, codes)
    found = BYTES(None)
    for i in map(I32, range(REGISTER_BYTES)):
        found = builder.insert_element(found, builder.extract_element(table, builder.extract_element(codes, i)), i)
    return found
