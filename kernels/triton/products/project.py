"""The THD and HTR projections: a product for each head that follows strides, so nothing is transposed or copied."""

import triton.language as tl
from torch import Tensor

from latentserve.kernels.operands import Matrix
from latentserve.kernels.triton.products.linear import multiply, plan_product
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, head_rows, kernel, strided
from latentserve.kernels.triton.runtime.numerics import store_rows


@kernel
def project_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    x_step: tl.int32,
    X_UNIT: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    out_step: tl.int32,
    OUT_UNIT: tl.constexpr,
    weight_ptr: tl.tensor,
    WEIGHT_STRIDE: tl.constexpr,
    num_tokens: tl.int32,
    N: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    head, live = tl.program_id(2), tokens < num_tokens
    rows = head_rows(x_ptr, X_STRIDE, x_step, X_UNIT, tokens, head)
    y = multiply(rows, live, weight_ptr + head.to(tl.int64) * WEIGHT_STRIDE, outputs, N, C, DEPTH, LAYOUT)
    store_rows(head_rows(out_ptr, OUT_STRIDE, out_step, OUT_UNIT, tokens, head), live, outputs, N, y)


def project(launch: Launcher, x: Tensor, weight: Matrix, out: Tensor) -> Tensor:
    """x [T, H, C], weight [H, N, C] -> [T, H, N]."""
    tokens, heads, outputs = out.shape
    tiles, sizes = plan_product(launch, weight)
    grid = blocks(tokens, tiles.rows), blocks(outputs, tiles.columns), heads
    launch(
        project_kernel, grid, tiles, *strided(x), *strided(out), weight.values, weight.values.stride(0), tokens, **sizes
    )
    return out
