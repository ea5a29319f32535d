"""Loads, stores, conversions and dots: the only kernel code that knows of Triton's interpreter.

The interpreter holds bf16 as integers: it multiplies them as integers, and its cast truncates.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
PERMUTE = tl.constexpr("prmt.b32 $0, $1, $2, $3;")
# An instruction takes one immediate, and ptxas copies a second constant into a register before each use. It keeps this
# one in a register for the whole loop, as it cannot tell that the top bit of a thread's mask of lower lanes is 0.
PERMUTE_WITH_CONSTANT = tl.constexpr(
    "mov.u32 $0, %lanemask_lt; shr.u32 $0, $0, 31; xor.b32 $0, $0, $1; prmt.b32 $0, $0, $2, $3;"
)


@triton.jit
def to_float32(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert to a float type, with ties to even."""
    if INTERPRETED and x.dtype != DTYPE:
        x = to_float32(x)
        if tl.bfloat16 == DTYPE:
            bits = x.to(tl.uint32, bitcast=True)
            bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
            x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def dequantize_int8(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Multiply int8 codes by bf16 scales. The caller rounds the result to DTYPE.

    If DTYPE is bf16, multiplying in bf16 gives the same bits as in fp32, and takes half the registers.
    """
    if not INTERPRETED and tl.bfloat16 == DTYPE:
        values = codes.to(DTYPE) * scales
    else:
        values = codes.to(tl.float32) * to_float32(scales)
    return values


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor, PTX: tl.constexpr = PERMUTE) -> tl.tensor:
    """Build an int32 from the eight bytes of two others. Each of the selectors' four low nibbles, 0 to 7, picks one."""
    low = tl.cast(low, tl.int32)
    high = tl.cast(high, tl.int32)
    selectors = tl.cast(selectors, tl.int32)
    if INTERPRETED:
        choices = high.to(tl.int64) << 32 | low.to(tl.int64) & 0xFFFFFFFF
        result = 0
        for byte in tl.static_range(4):
            result |= (choices >> (selectors >> 4 * byte & 7) * 8 & 255).to(tl.int32) << 8 * byte
    else:
        result = tl.inline_asm_elementwise(PTX, "=&r,r,r,r", (low, high, selectors), tl.int32, is_pure=True, pack=1)
    return result


@triton.jit
def permute_with_constant(LOW: tl.constexpr, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Do as `permute_bytes` does, where the first operand and one other are constants."""
    return permute_bytes(LOW, high, selectors, PERMUTE_WITH_CONSTANT)


@triton.jit
def multiply_bfloat16(a_bits: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiply bf16 values, two in each instruction.

    The first operand is given as int16, as only then does the compiler see that two halves of a word need no packing.
    """
    if INTERPRETED:
        product = round_to(to_float32(a_bits.to(tl.bfloat16, bitcast=True)) * to_float32(b), tl.bfloat16)
    else:
        operands = a_bits, b, tl.cast(-0x8000, tl.int16)  # sm_80 has no plain multiplication, so this adds -0
        product = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.bfloat16, True, 2)
    return product


@triton.jit
def sort_key(x: tl.tensor) -> tl.tensor:
    """Return an int32 that sorts as the fp32 value does. -0 and +0 tie."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return acc + a @ b, summed in fp32. Inputs in fp32 keep all their bits."""
    if INTERPRETED:
        a = to_float32(a)
        b = to_float32(b)
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def load_rows(row_ptrs: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load some columns of the rows that start at `row_ptrs`, with zeros for masked rows and past WIDTH."""
    return tl.load(row_ptrs[:, None] + columns[None, :], mask=row_mask[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def load_columns(row_ptrs: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load as `load_rows` does, from rows that all exist."""
    return tl.load(row_ptrs[:, None] + columns[None, :], mask=(columns < WIDTH)[None, :], other=0.0)


@triton.jit
def store_rows(
    row_ptrs: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    """Round `values` to the rows' type, and store them where `load_rows` would load."""
    values = round_to(values, row_ptrs.dtype.element_ty)
    tl.store(row_ptrs[:, None] + columns[None, :], values, mask=row_mask[:, None] & (columns < WIDTH)[None, :])


@triton.jit
def soft_cap(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Compute LIMIT * tanh(x / LIMIT)."""
    return LIMIT - 2 * LIMIT / (1 + tl.exp(x * (2 / LIMIT)))
