"""Loads, stores, conversions and products: the only kernel code that knows of the interpreter.

The interpreter holds bf16 as integers: it multiplies them as integers, and its cast truncates.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to nearest even."""
    if INTERPRETED and x.dtype != DTYPE:
        x = widen(x)
        if tl.bfloat16 == DTYPE:
            bits = x.to(tl.uint32, bitcast=True)
            bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
            x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def scaled(steps: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """int8 times bf16, to be narrowed. The product in bf16 rounds alike, in half the registers."""
    if not INTERPRETED and tl.bfloat16 == DTYPE:
        product = steps.to(DTYPE) * scales
    else:
        product = steps.to(tl.float32) * widen(scales)
    return product


@triton.jit
def grade(x: tl.tensor) -> tl.tensor:
    """An int32 that sorts as the fp32 value does. -0 and +0 tie."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, summed in fp32. Inputs in fp32 keep all their bits."""
    if INTERPRETED:
        a, b = widen(a), widen(b)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def load_rows(rows: tl.tensor, live: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The given columns of the rows that start at the pointers `rows`, with zeros where there is nothing."""
    return tl.load(rows[:, None] + columns[None, :], mask=live[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def store_rows(rows: tl.tensor, live: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor) -> None:
    values = narrow(values, rows.dtype.element_ty)
    tl.store(rows[:, None] + columns[None, :], values, mask=live[:, None] & (columns < WIDTH)[None, :])
