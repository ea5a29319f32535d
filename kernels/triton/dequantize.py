"""Dequantising a tile of weights in registers, in the layout in which the tensor cores take it. L is the `Layout`.

Of each 64 inputs of one output, a tensor-core instruction wants 16 from each of four threads, a few at a time. So
that no value has to move between threads, each thread unpacks a *run* of 16 neighbouring inputs, and the GEMM's
activations are permuted to match. Until `dequantize_tile` returns, tensors have the axes [outputs, runs, ...].
"""

import triton
import triton.language as tl

from latentserve.kernels.triton import quantization
from latentserve.kernels.triton.runtime.numerics import (
    load_rows,
    multiply_bfloat16,
    permute_bytes,
    permute_with_constant,
    round_to,
    to_float32,
)

TILE_K = tl.constexpr(quantization.TILE_K)
TILE_N = tl.constexpr(quantization.TILE_N)
RUN = tl.constexpr(16)
# No float holds the 2 ** 133 that undoes `load_level_pairs`, so it is applied as two factors.
LEVEL_GAIN = tl.constexpr(2.0**101)
SUM_GAIN = tl.constexpr(2.0**32)
SIGNS = tl.constexpr(-0x7F7F7F80)  # 0x80808080 as an int32


@triton.jit
def part_ptr(weight_ptr: tl.tensor, START: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return (weight_ptr + START // (weight_ptr.dtype.element_ty.primitive_bitwidth // 8)).to(tl.pointer_type(TYPE))


@triton.jit
def to_tensor_core_order(x: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Permute each 64 columns, so that its four runs take turns. Both operands of a GEMM pass through it."""
    turns = tl.reshape(x, (x.shape[0], x.shape[1] // TILE_K, TILE_K // RUN, RUN // L.k_width, L.k_width))
    return tl.reshape(tl.permute(turns, (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def hadamard_transform(x: tl.tensor) -> tl.tensor:
    """Multiply each 64 columns by the orthonormal Hadamard matrix. Every sum has two terms, so no layout changes it."""
    signs = (1 - 2 * tl.arange(0, 2)).to(tl.float32)[None, None, :, None]
    for stage in tl.static_range(6):
        halves = tl.reshape(x, (x.shape[0], x.shape[1] >> (stage + 1), 2, 1 << stage))
        sums = tl.sum(halves, 2, keep_dims=True)
        differences = tl.sum(halves * signs, 2, keep_dims=True)
        x = tl.reshape(tl.where(signs > 0, sums, differences), x.shape)
    return x * 0.125


# Loading. A `tile` is the tuple (weight_ptr, its first input channel, its outputs, their mask).


@triton.jit
def load_words(tile: tl.tuple, C: tl.constexpr, BLOCK_K: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Load the codes, but for any fifth and sixth bits, as [outputs, runs, words]."""
    weight_ptr, k_start, outputs, output_mask = tile
    WORDS: tl.constexpr = TILE_K // (4 if L.bits == 8 else 8)
    # The load has a row for each tile of K and output, so that shared memory has them in the order of global memory.
    k_tiles = tl.arange(0, BLOCK_K // TILE_K)[:, None]
    ROWS: tl.constexpr = BLOCK_K // TILE_K * outputs.shape[0]
    rows = tl.reshape((outputs // TILE_N * (L.k_tiles * TILE_N) + outputs % TILE_N)[None, :] + k_tiles * TILE_N, ROWS)
    row_mask = tl.reshape((k_start + k_tiles * TILE_K < C) & output_mask[None, :], ROWS)
    first_word = part_ptr(weight_ptr, L.words, tl.int32) + k_start * (TILE_N * WORDS // TILE_K)
    words = load_rows(first_word + rows.to(tl.int64) * WORDS, row_mask, tl.arange(0, WORDS), WORDS)
    words = tl.permute(tl.reshape(words, (BLOCK_K // TILE_K, outputs.shape[0], WORDS)), (1, 0, 2))
    return tl.reshape(words, (outputs.shape[0], BLOCK_K // RUN, WORDS * RUN // TILE_K))


@triton.jit
def load_by_run(
    tile: tl.tuple,
    START: tl.constexpr,
    TYPE: tl.constexpr,
    SPAN: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Load [outputs, runs] from a part that has a value for every SPAN inputs of each output."""
    weight_ptr, k_start, outputs, output_mask = tile
    COUNT: tl.constexpr = max(4, BLOCK_K // SPAN)  # some may repeat, as Triton does not pipeline a smaller load
    k = k_start + tl.arange(0, COUNT)[:, None] * (BLOCK_K // COUNT)
    ptrs = part_ptr(weight_ptr, START, TYPE) + (k // SPAN).to(tl.int64) * L.rows + outputs[None, :]
    values = tl.trans(tl.load(ptrs, mask=(k // SPAN * SPAN < C) & output_mask[None, :], other=0))
    repeated = tl.broadcast_to(values[:, :, None], (outputs.shape[0], COUNT, BLOCK_K // RUN // COUNT))
    return tl.reshape(repeated, (outputs.shape[0], BLOCK_K // RUN))


@triton.jit
def load_scales(
    tile: tl.tuple,
    START: tl.constexpr,
    TYPE: tl.constexpr,
    FACTORS: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Load [outputs, runs, 1] scales or offsets, whichever are at START, times their groups' factors."""
    values = to_float32(load_by_run(tile, START, TYPE, L.block, C, BLOCK_K, L))
    if FACTORS is not None:
        factors = load_by_run(tile, FACTORS, tl.int8, L.group, C, BLOCK_K, L)
        if L.fp8_factors:
            values *= from_e4m3(factors.to(tl.int32) << 24)
        else:
            values *= factors.to(tl.float32)
    return values[:, :, None]


# Unpacking


@triton.jit
def interleave(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(a, b), (a.shape[0], a.shape[1], 2 * a.shape[2]))


@triton.jit
def spread_bytes(quads: tl.tensor, FILLER: tl.constexpr, PLACE: tl.constexpr) -> tl.tensor:
    """Give each byte a word of its own: FILLER, with that byte in the place of its byte number PLACE."""
    SELECTORS: tl.constexpr = 0x3210 & ~(15 << 4 * PLACE)
    first = permute_with_constant(FILLER, quads, SELECTORS | 4 << 4 * PLACE)
    second = permute_with_constant(FILLER, quads, SELECTORS | 5 << 4 * PLACE)
    third = permute_with_constant(FILLER, quads, SELECTORS | 6 << 4 * PLACE)
    fourth = permute_with_constant(FILLER, quads, SELECTORS | 7 << 4 * PLACE)
    return interleave(interleave(first, third), interleave(second, fourth))


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Widen the E4M3 floats in the top bytes of int32 values. Cards before sm_89 have no instruction for it.

    Moved into a float32's fields, a code's bits stand for its value over 2 ** 120, even if it is subnormal.
    """
    return (codes >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def load_level_pairs(tile: tl.tuple, C: tl.constexpr, BLOCK_K: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Load codes in sign-magnitude form, as pairs of bf16 values, [outputs, runs, 8] int32.

    A magnitude is the low byte of its bf16, and a sign the high byte. That is subnormal: the level over 2 ** 133.
    """
    words = load_words(tile, C, BLOCK_K, L)
    indices = words & 0x77777777
    magnitudes = permute_with_constant(L.magnitudes[0], L.magnitudes[1], interleave(indices, indices >> 16))
    signs = interleave(words, words << 4) & SIGNS
    return interleave(permute_bytes(magnitudes, signs, 0x5140), permute_bytes(magnitudes, signs, 0x7362))


@triton.jit
def look_up_levels(quads: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Replace the 4-bit code in each byte by its entry in the table of levels."""
    nibbles = permute_bytes(quads | quads >> 4, 0, 0x4420)
    lower_half = permute_with_constant(L.level_table[0], L.level_table[1], nibbles & 0x7777)
    upper_half = permute_with_constant(L.level_table[2], L.level_table[3], nibbles & 0x7777)
    return permute_bytes(lower_half, upper_half, nibbles >> 1 & 0x4444 | 0x3210)


@triton.jit
def load_quads(tile: tl.tuple, C: tl.constexpr, BLOCK_K: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Load the codes with one in each byte, as [outputs, runs, 4] int32."""
    quads = load_words(tile, C, BLOCK_K, L)
    if L.bits < 8:
        quads = interleave(quads, quads >> 4) & 0x0F0F0F0F
    if L.high_bits is not None:
        EXTRA: tl.constexpr = L.bits - 4
        high = load_by_run(tile, L.high_bits, tl.int32, 32 // EXTRA, C, BLOCK_K, L)[:, :, None]
        if EXTRA == 1:  # a word then serves two runs
            high >>= tl.arange(0, BLOCK_K // RUN)[None, :, None] % 2 * 4
        high = interleave(interleave(high, high >> 2 * EXTRA), interleave(high >> EXTRA, high >> 3 * EXTRA))
        quads |= high << 4 & ((1 << EXTRA) - 1) * 0x10101010
    return quads


@triton.jit
def load_levels(tile: tl.tuple, C: tl.constexpr, BLOCK_K: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Load the levels that the codes stand for, as [outputs, runs, 16] fp32."""
    if L.magnitudes is not None:
        pairs = load_level_pairs(tile, C, BLOCK_K, L)
        levels = interleave(pairs << 16, pairs & -0x10000).to(tl.float32, bitcast=True) * LEVEL_GAIN * SUM_GAIN
    elif L.fp8:
        levels = from_e4m3(spread_bytes(load_quads(tile, C, BLOCK_K, L), 0, PLACE=3))
    else:
        quads = load_quads(tile, C, BLOCK_K, L)
        if L.level_table is not None:
            quads = look_up_levels(quads, L)
        LOWEST: tl.constexpr = L.lowest_level if L.level_table is None else -128
        # As the low byte of the float 2 ** 23, a code adds its own value. That takes no slow conversion instruction.
        levels = spread_bytes(quads, 0x4B000000, PLACE=0).to(tl.float32, bitcast=True) - (2.0**23 - LOWEST)
    return levels


@triton.jit
def load_values(
    tile: tl.tuple, C: tl.constexpr, BLOCK_K: tl.constexpr, L: tl.constexpr, UNROTATE: tl.constexpr = False
) -> tl.tensor:
    """Load the scaled levels, as [outputs, BLOCK_K] fp32. UNROTATE undoes the Hadamard rotation while that is exact."""
    levels = load_levels(tile, C, BLOCK_K, L)
    if UNROTATE:
        levels = tl.reshape(hadamard_transform(tl.reshape(levels, (levels.shape[0], BLOCK_K))), levels.shape)
    values = levels * load_scales(tile, L.scales, L.scale_type, L.factors, C, BLOCK_K, L)
    if L.offsets is not None:
        values += load_scales(tile, L.offsets, L.offset_type, L.offset_factors, C, BLOCK_K, L)
    return tl.reshape(values, (levels.shape[0], BLOCK_K))


@triton.jit
def dequantize_tile(tile: tl.tuple, C: tl.constexpr, BLOCK_K: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Return [outputs, BLOCK_K] weights in the GEMM's input type and the tensor cores' order. A rotation stays.

    If the layout `scales_pairs`, they are the weights over SUM_GAIN, and the caller multiplies its sums by that.
    """
    DTYPE: tl.constexpr = tile[0].dtype.element_ty
    if L.scales_pairs:  # it rounds as the fp32 product below is rounded
        pairs = load_level_pairs(tile, C, BLOCK_K, L)
        scales = load_by_run(tile, L.scales, L.scale_type, L.block, C, BLOCK_K, L).to(tl.int16, bitcast=True)
        scales = multiply_bfloat16(scales, round_to(tl.full((1, 1), LEVEL_GAIN, tl.float32), DTYPE))
        weights = multiply_bfloat16(interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)), scales[:, :, None])
        weights = tl.reshape(weights, (weights.shape[0], BLOCK_K))
    else:
        weights = round_to(load_values(tile, C, BLOCK_K, L), DTYPE)
    return to_tensor_core_order(weights, L)


# What a matrix asks of its inputs


@triton.jit
def input_channels(weight_ptr: tl.tensor, k: tl.tensor, C: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Return the input channels that some indices along K stand for. GPTQ's activation order permutes them."""
    if L is not None and L.order is not None:
        k = tl.load(part_ptr(weight_ptr, L.order, tl.int32) + k, mask=k < C, other=C)
    return k


@triton.jit
def load_balance(weight_ptr: tl.tensor, k: tl.tensor, C: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """Load the per-channel scales that were divided out of a matrix before its rotation, as [1, k]."""
    return tl.load(part_ptr(weight_ptr, L.balance, tl.float32) + k, mask=k < C, other=0.0)[None, :]
