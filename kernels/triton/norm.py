"""RMSNorm and, with a bias, LayerNorm. The GEMM and the KV cache write fuse this module's helpers."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Norm
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, kernel, row_arguments
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows, to_float32

FUSED_NORM_BLOCK = tl.constexpr(policy.FUSED_NORM_BLOCK)
FUSED_NORM_LEVELS = tl.constexpr(policy.FUSED_NORM_BLOCK.bit_length() - 1)


@triton.jit
def sum_rows(x: tl.tensor) -> tl.tensor:
    """Sum each row as a tree of pairs. A plain sum follows the register layout, which differs between kernels."""
    if x.shape[1] > FUSED_NORM_BLOCK:
        total = sum_rows(tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2))
    else:
        # The last levels keep the tile's shape, with each sum in every column that it covers. Triton would give a
        # narrower tile's layout to a GEMM's activations, and several threads would then normalise each value.
        for level in tl.static_range(FUSED_NORM_LEVELS):
            if 2 << level <= x.shape[1]:
                pairs = tl.reshape(x, (x.shape[0], x.shape[1] >> (level + 1), 2, 1 << level))
                x = tl.reshape(tl.broadcast_to(tl.sum(pairs, 2, keep_dims=True), pairs.shape), x.shape)
        total = tl.max(x, 1)
    return total


@triton.jit
def row_statistics(
    x_rows: tl.tensor,
    row_mask: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Return each row's mean, which is 0 unless CENTRED, and the reciprocal of its standard deviation about that."""
    mean = tl.full(x_rows.shape, 0.0, tl.float32)
    if CENTRED:
        sums = tl.full((x_rows.shape[0], BLOCK_N), 0.0, tl.float32)
        for first in range(0, C, BLOCK_N):
            sums += to_float32(load_rows(x_rows, row_mask, first + tl.arange(0, BLOCK_N), C))
        mean = sum_rows(sums) / C
    squares = tl.full((x_rows.shape[0], BLOCK_N), 0.0, tl.float32)
    for first in range(0, C, BLOCK_N):
        columns = first + tl.arange(0, BLOCK_N)
        x = tl.where(columns[None, :] < C, to_float32(load_rows(x_rows, row_mask, columns, C)) - mean[:, None], 0.0)
        squares += x * x
    return mean, tl.rsqrt(sum_rows(squares) / C + eps)


@triton.jit
def normalise(
    x: tl.tensor,
    statistics: tl.tuple,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Normalise some columns of the rows whose `row_statistics` are given."""
    mean, rstd = statistics
    x = (to_float32(x) - mean[:, None]) * rstd[:, None]
    x *= tl.load(norm_weight_ptr + columns, mask=columns < C, other=0.0)[None, :]
    if norm_bias_ptr is not None:
        x += tl.load(norm_bias_ptr + columns, mask=columns < C, other=0.0)[None, :]
    return x


@triton.jit
def norm_rows(
    x_rows: tl.tensor,
    out_rows: tl.tensor,
    row_mask: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    eps: tl.tensor,
    C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    statistics = row_statistics(x_rows, row_mask, eps, norm_bias_ptr is not None, C, BLOCK_N)
    for first in range(0, C, BLOCK_N):
        columns = first + tl.arange(0, BLOCK_N)
        x = load_rows(x_rows, row_mask, columns, C)
        store_rows(out_rows, row_mask, columns, C, normalise(x, statistics, norm_weight_ptr, norm_bias_ptr, columns, C))


@kernel
def norm_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    eps: tl.float32,
    num_tokens: tl.int32,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    x_rows = x_ptr + tokens * X_STRIDE
    out_rows = out_ptr + tokens * OUT_STRIDE
    norm_rows(x_rows, out_rows, tokens < num_tokens, norm_weight_ptr, norm_bias_ptr, eps, C, BLOCK_N)


def norm_arguments(norm: Norm | None) -> dict[str, Any]:
    if norm is None:
        return {"norm_weight_ptr": None, "norm_bias_ptr": None, "eps": 0.0}
    return {"norm_weight_ptr": norm.weight, "norm_bias_ptr": norm.bias, "eps": norm.eps}


@implements(Ops.norm)
def norm(launch: Launcher, x: Tensor, norm: Norm, out: Tensor) -> None:
    num_tokens, width = x.shape
    config = policy.row_config(width)
    launch(
        norm_kernel,
        (cdiv(num_tokens, config.block_m),),
        config,
        **row_arguments("x", x),
        **row_arguments("out", out),
        **norm_arguments(norm),
        num_tokens=num_tokens,
        C=width,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
    )
