"""What works value by value. It is one kernel, which is compiled with only the steps that a call has."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.operands import Gate
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows, widen
from latentserve.kernels.triton.runtime.policy import row_tiles

UNLIMITED = tl.constexpr(float("inf"))


@triton.jit
def gated(g: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    if GATE.limit < UNLIMITED:  # `minimum` would drop a NaN
        g, up = tl.where(g > GATE.limit, GATE.limit, g), tl.where(up > GATE.limit, GATE.limit, up)
        up = tl.where(up < -GATE.limit, -GATE.limit, up)
    slope = GATE.slope + GATE.cubic * g * g if GATE.cubic != 0 else GATE.slope
    return g / (1 + tl.exp(-g * slope)) * (up + GATE.shift if GATE.shift != 0 else up)


@kernel
def elementwise_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    other_ptr: tl.tensor,
    OTHER_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    factor: tl.float32,
    gains: tl.tensor,
    period: tl.int32,
    positions: tl.tensor,
    position_stride: tl.int32,
    num_tokens: tl.int32,
    GATE: tl.constexpr,
    LIMIT: tl.constexpr,
    FACTORS: tl.constexpr,
    SIGMOID: tl.constexpr,
    GELU: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The other operand is the up-projections under a GATE, or so many FACTORS for a token, or else a residual."""
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, live = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tokens < num_tokens
    x = widen(load_rows(x_ptr + tokens * X_STRIDE, live, columns, C)) * factor
    if gains is not None:
        x *= tl.load(gains + tl.load(positions + tokens * position_stride, mask=live, other=0) // period)[:, None]
    if LIMIT is not None:
        x = LIMIT - 2 * LIMIT / (1 + tl.exp(x * (2 / LIMIT)))
    if GELU:
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    if FACTORS is not None:
        by = widen(load_rows(other_ptr + tokens * OTHER_STRIDE, live, columns if FACTORS > 1 else columns * 0, C))
        x *= 1 / (1 + tl.exp(-by)) if SIGMOID else by
    elif other_ptr is not None:
        other = widen(load_rows(other_ptr + tokens * OTHER_STRIDE, live, columns, C))
        x = x + other if GATE is None else gated(x, other, GATE)
    store_rows(out_ptr + tokens * OUT_STRIDE, live, columns, C, x)


def apply(
    launch: Launcher,
    x: Tensor,
    out: Tensor,
    *,
    factor: float = 1.0,
    residual: Tensor | None = None,
    gate: Gate | None = None,
    up: Tensor | None = None,
    by: Tensor | None = None,
    sigmoid: bool = False,
    gelu: bool = False,
    limit: float | None = None,
    gains: Tensor | None = None,
    period: int = 1,
    positions: Tensor | None = None,
) -> Tensor:
    (tokens, width), other, tiles = x.shape, up if gate else residual if by is None else by, row_tiles(x.shape[1])
    grid = blocks(tokens, tiles.rows), blocks(width, tiles.columns)
    rows = x, x.stride(0), other, 0 if other is None else other.stride(0), out, out.stride(0)
    scales = float(factor), gains, period, positions, 0 if positions is None else positions.stride(0)
    steps = gate, limit, None if by is None else by.shape[1], sigmoid, gelu
    launch(elementwise_kernel, grid, tiles, *rows, *scales, tokens, *steps, width, tiles.rows, tiles.columns)
    return out
