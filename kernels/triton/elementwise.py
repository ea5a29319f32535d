"""The elementwise ops: scaling, residuals, gated activations, GELU and soft caps.

They are one kernel, which is compiled with only the steps that a call has.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Gate
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, kernel, row_arguments
from latentserve.kernels.triton.runtime.numerics import load_rows, soft_cap, store_rows, to_float32
from latentserve.kernels.triton.runtime.policy import row_config

UNLIMITED = tl.constexpr(float("inf"))
SQRT_HALF = tl.constexpr(0.5**0.5)


@triton.jit
def gated_activation(gate: tl.tensor, up: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """Apply SwiGLU, GeGLU or gpt-oss's clamped form, as the constants of a `Gate` say."""
    if GATE.limit < UNLIMITED:  # `minimum` would drop a NaN
        gate = tl.where(gate > GATE.limit, GATE.limit, gate)
        up = tl.where(up > GATE.limit, GATE.limit, up)
        up = tl.where(up < -GATE.limit, -GATE.limit, up)
    slope = GATE.slope + GATE.cubic * gate * gate if GATE.cubic != 0 else GATE.slope
    activated = gate / (1 + tl.exp(-gate * slope))
    return activated * (up + GATE.shift if GATE.shift != 0 else up)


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
    positions_stride: tl.int32,
    num_tokens: tl.int32,
    GATE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    SIGMOID: tl.constexpr,
    GELU: tl.constexpr,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Apply the elementwise steps that the constants select to a tile of x.

    With a GATE, `other` is the up projection. With MULTIPLIERS, it has that many factors for each token, 1 or C.
    Otherwise it is a residual.
    """
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row_mask = tokens < num_tokens
    x = to_float32(load_rows(x_ptr + tokens * X_STRIDE, row_mask, columns, C)) * factor
    if gains is not None:
        token_positions = tl.load(positions + tokens * positions_stride, mask=row_mask, other=0)
        x *= tl.load(gains + token_positions // period)[:, None]
    if SOFT_CAP is not None:
        x = soft_cap(x, SOFT_CAP)
    if GELU:
        x *= 0.5 + 0.5 * tl.erf(x * SQRT_HALF)
    if MULTIPLIERS is not None:
        other_columns = columns if MULTIPLIERS > 1 else columns * 0
        multipliers = to_float32(load_rows(other_ptr + tokens * OTHER_STRIDE, row_mask, other_columns, C))
        x *= 1 / (1 + tl.exp(-multipliers)) if SIGMOID else multipliers
    elif other_ptr is not None:
        other = to_float32(load_rows(other_ptr + tokens * OTHER_STRIDE, row_mask, columns, C))
        x = x + other if GATE is None else gated_activation(x, other, GATE)
    store_rows(out_ptr + tokens * OUT_STRIDE, row_mask, columns, C, x)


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
    """Run the elementwise steps that the keywords name. At most one of `residual`, `up` and `by` is given."""
    num_tokens, width = x.shape
    config = row_config(width)
    other = next((tensor for tensor in (residual, up, by) if tensor is not None), None)
    launch(
        elementwise_kernel,
        (cdiv(num_tokens, config.block_m), cdiv(width, config.block_n)),
        config,
        **row_arguments("x", x),
        **row_arguments("other", other),
        **row_arguments("out", out),
        factor=float(factor),
        gains=gains,
        period=period,
        positions=positions,
        positions_stride=0 if positions is None else positions.stride(0),
        num_tokens=num_tokens,
        GATE=gate,
        SOFT_CAP=limit,
        MULTIPLIERS=None if by is None else by.shape[1],
        SIGMOID=sigmoid,
        GELU=gelu,
        C=width,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
    )
    return out


@implements(Ops.scale)
def scale(launch: Launcher, x: Tensor, factor: float, residual: Tensor | None, out: Tensor) -> None:
    apply(launch, x, out, factor=factor, residual=residual)


@implements(Ops.gate)
def gate(launch: Launcher, x: Tensor, up: Tensor, gate: Gate, out: Tensor) -> None:
    apply(launch, x, out, gate=gate, up=up)


@implements(Ops.gelu)
def gelu(launch: Launcher, x: Tensor, out: Tensor) -> None:
    apply(launch, x, out, gelu=True)


@implements(Ops.modulate)
def modulate(launch: Launcher, x: Tensor, by: Tensor, sigmoid: bool, out: Tensor) -> None:
    apply(launch, x, out, by=by, sigmoid=sigmoid)


@implements(Ops.cap)
def cap(launch: Launcher, x: Tensor, limit: float, out: Tensor) -> None:
    apply(launch, x, out, limit=limit)


@implements(Ops.scale_by_position)
def scale_by_position(launch: Launcher, x: Tensor, gains: Tensor, period: int, positions: Tensor, out: Tensor) -> None:
    apply(launch, x, out, gains=gains, period=period, positions=positions)
