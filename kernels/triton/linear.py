"""The matrix product, with its norm, bias, gate and residual. The projections and the experts share its loop."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.operands import Matrix, Norm
from latentserve.kernels.triton.launch import Launcher, blocks, kernel
from latentserve.kernels.triton.norm import apply_norm, measure, norm_arguments, normalise
from latentserve.kernels.triton.numerics import dot, load_rows, narrow, store_rows, widen
from latentserve.kernels.triton.policy import FUSED_NORM_WIDTH, Tiles, product_tiles


@triton.jit
def multiply(
    rows: tl.tensor,
    live: tl.tensor,
    weight_ptr: tl.tensor,
    outputs: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr = False,
    bias_ptr: tl.tensor = None,
    gain_ptr: tl.tensor = None,
    shift_ptr: tl.tensor = None,
    eps: tl.tensor = 0.0,
) -> tl.tensor:
    """gate(norm(x) @ weight.T + bias) for some `outputs`, where x's rows start at the pointers `rows`.

    One program walks all C inputs in order, so a row's sum does not depend on how many rows there are.
    """
    if gain_ptr is not None:
        spread = measure(rows, live, eps, shift_ptr is not None, C, DEPTH, IN_PAIRS=False)
    weight_rows = weight_ptr + outputs.to(tl.int64) * C
    y = tl.full((rows.shape[0], outputs.shape[0]), 0.0, tl.float32)
    up = y
    for first in range(0, C, DEPTH):
        inputs = first + tl.arange(0, DEPTH)
        x = load_rows(rows, live, inputs, C)
        if gain_ptr is not None:
            x = normalise(x, spread, gain_ptr, shift_ptr, inputs, C)
        x = narrow(x, weight_ptr.dtype.element_ty)
        y = dot(x, tl.trans(load_rows(weight_rows, outputs < N, inputs, C)), y)
        if GATED:
            up = dot(x, tl.trans(load_rows(weight_rows + N * C, outputs < N, inputs, C)), up)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + outputs, mask=outputs < N)[None, :]
        if GATED:
            up += tl.load(bias_ptr + N + outputs, mask=outputs < N)[None, :]
    if GATED:
        y = y / (1 + tl.exp(-y)) * up
    return y


@kernel
def linear_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    residual_ptr: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    eps: tl.float32,
    num_tokens: tl.int32,
    GATED: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows, live = x_ptr + tokens * X_STRIDE, tokens < num_tokens
    y = multiply(rows, live, weight_ptr, outputs, N, C, DEPTH, GATED, bias_ptr, gain_ptr, shift_ptr, eps)
    if residual_ptr is not None:
        y += widen(load_rows(residual_ptr + tokens * RESIDUAL_STRIDE, live, outputs, N))
    store_rows(out_ptr + tokens * OUT_STRIDE, live, outputs, N, y)


def plan_product(launch: Launcher, weight: Matrix) -> tuple[Tiles, dict[str, int]]:
    """The tiles for a weight, and the constants that tell a kernel of both."""
    outputs, inputs = weight.outputs, weight.shape[-1]
    tiles = product_tiles(launch.card, weight.values.itemsize, outputs, inputs, weight.gated)
    return tiles, {"N": outputs, "C": inputs, "ROWS": tiles.rows, "COLUMNS": tiles.columns, "DEPTH": tiles.depth}


def linear(
    launch: Launcher, x: Tensor, weight: Matrix, norm: Norm | None, residual: Tensor | None, out: Tensor
) -> Tensor:
    if norm and x.shape[1] > FUSED_NORM_WIDTH:
        x, norm = apply_norm(launch, x, norm, x.new_empty(x.shape, dtype=weight.values.dtype)), None
    tiles, sizes = plan_product(launch, weight)
    grid = blocks(len(x), tiles.rows), blocks(out.shape[1], tiles.columns)
    activations = x, x.stride(0), residual, 0 if residual is None else residual.stride(0), out, out.stride(0)
    parameters = weight.values, weight.bias, *norm_arguments(norm)
    launch(linear_kernel, grid, tiles, *activations, *parameters, len(x), weight.gated, **sizes)
    return out
