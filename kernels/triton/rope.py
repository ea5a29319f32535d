"""RoPE, with positions on one axis or, as in M-RoPE, on three."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Rope
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, head_arguments, head_row_ptrs, kernel
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows, to_float32
from latentserve.kernels.triton.runtime.policy import rope_config


@triton.jit
def rotate_rows(
    x_rows: tl.tensor,
    out_rows: tl.tensor,
    row_mask: tl.tensor,
    position_ptrs: tl.tensor,
    table_ptr: tl.tensor,
    axes_ptr: tl.tensor,
    INTERLEAVED: tl.constexpr,
    E: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Rotate each row by its position. `axes_ptr` gives each pair of channels its axis, if positions have three."""
    pairs = tl.arange(0, PAIRS)
    mask = row_mask[:, None] & (pairs < E // 2)[None, :]
    axes = tl.full((PAIRS,), 0, tl.int32)
    if axes_ptr is not None:
        axes = tl.load(axes_ptr + pairs, mask=pairs < E // 2, other=0)
    positions = tl.load(position_ptrs[:, None] + axes[None, :], mask=mask, other=0)
    cos_ptrs = table_ptr + positions * E + pairs[None, :]
    cos = tl.load(cos_ptrs, mask=mask)
    sin = tl.load(cos_ptrs + E // 2, mask=mask)

    if INTERLEAVED:
        columns = tl.arange(0, 2 * PAIRS)
        x = to_float32(load_rows(x_rows, row_mask, columns, E))
        x1, x2 = tl.split(tl.reshape(x, (x_rows.shape[0], PAIRS, 2)))
        rotated = tl.join(x1 * cos - x2 * sin, x2 * cos + x1 * sin)
        store_rows(out_rows, row_mask, columns, E, tl.reshape(rotated, (x_rows.shape[0], 2 * PAIRS)))
    else:
        x1 = to_float32(load_rows(x_rows, row_mask, pairs, E // 2))
        x2 = to_float32(load_rows(x_rows + E // 2, row_mask, pairs, E // 2))
        store_rows(out_rows, row_mask, pairs, E // 2, x1 * cos - x2 * sin)
        store_rows(out_rows + E // 2, row_mask, pairs, E // 2, x2 * cos + x1 * sin)


@kernel
def rotate_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    x_head_units: tl.int32,
    X_UNIT: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    out_head_units: tl.int32,
    OUT_UNIT: tl.constexpr,
    positions: tl.tensor,
    positions_stride: tl.int32,
    table_ptr: tl.tensor,
    axes_ptr: tl.tensor,
    INTERLEAVED: tl.constexpr,
    num_tokens: tl.int32,
    H: tl.constexpr,
    E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens = rows // H
    heads = rows % H
    x_rows = head_row_ptrs(x_ptr, X_STRIDE, x_head_units, X_UNIT, tokens, heads)
    out_rows = head_row_ptrs(out_ptr, OUT_STRIDE, out_head_units, OUT_UNIT, tokens, heads)
    position_ptrs = positions + tokens * positions_stride
    rotate_rows(x_rows, out_rows, tokens < num_tokens, position_ptrs, table_ptr, axes_ptr, INTERLEAVED, E, PAIRS)


def rope_arguments(rope: Rope, positions: Tensor) -> dict[str, Any]:
    return {
        "positions": positions,
        "positions_stride": positions.stride(0),
        "table_ptr": rope.table.contiguous(),
        "axes_ptr": rope.axes if positions.ndim == 2 else None,
        "INTERLEAVED": rope.interleaved,
    }


@implements(Ops.rotate)
def rotate(launch: Launcher, x: Tensor, rope: Rope, positions: Tensor, out: Tensor) -> None:
    num_tokens, heads, width = x.shape
    config = rope_config(width)
    launch(
        rotate_kernel,
        (cdiv(num_tokens * heads, config.block_m),),
        config,
        **head_arguments("x", x),
        **head_arguments("out", out),
        **rope_arguments(rope, positions),
        num_tokens=num_tokens,
        H=heads,
        E=width,
        BLOCK_M=config.block_m,
        PAIRS=config.block_n,
    )
