"""Rotary positions, on one axis or three."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.operands import Rope
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, head_rows, kernel, strided
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows, widen
from latentserve.kernels.triton.runtime.policy import rope_tiles


@triton.jit
def rotate_rows(
    rows: tl.tensor,
    out_rows: tl.tensor,
    live: tl.tensor,
    row_positions: tl.tensor,
    table_ptr: tl.tensor,
    axes_ptr: tl.tensor,
    INTERLEAVED: tl.constexpr,
    E: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Turn each row by its position, to which `row_positions` points. With no `axes_ptr` a position has one axis."""
    pairs = tl.arange(0, PAIRS)
    real = live[:, None] & (pairs < E // 2)[None, :]
    axes = tl.full((PAIRS,), 0, tl.int32)
    if axes_ptr is not None:
        axes = tl.load(axes_ptr + pairs, mask=pairs < E // 2, other=0)
    angles = table_ptr + tl.load(row_positions[:, None] + axes[None, :], mask=real, other=0) * E + pairs[None, :]
    cos, sin = tl.load(angles, mask=real), tl.load(angles + E // 2, mask=real)

    if INTERLEAVED:
        columns = tl.arange(0, 2 * PAIRS)
        a, b = tl.split(tl.reshape(widen(load_rows(rows, live, columns, E)), (rows.shape[0], PAIRS, 2)))
        turned = tl.join(a * cos - b * sin, b * cos + a * sin)
        store_rows(out_rows, live, columns, E, tl.reshape(turned, (rows.shape[0], 2 * PAIRS)))
    else:
        a, b = widen(load_rows(rows, live, pairs, E // 2)), widen(load_rows(rows + E // 2, live, pairs, E // 2))
        store_rows(out_rows, live, pairs, E // 2, a * cos - b * sin)
        store_rows(out_rows + E // 2, live, pairs, E // 2, b * cos + a * sin)


@kernel
def rotate_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    x_step: tl.int32,
    X_UNIT: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    out_step: tl.int32,
    OUT_UNIT: tl.constexpr,
    positions: tl.tensor,
    position_stride: tl.int32,
    table_ptr: tl.tensor,
    axes_ptr: tl.tensor,
    INTERLEAVED: tl.constexpr,
    num_tokens: tl.int32,
    H: tl.constexpr,
    E: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tokens, heads = numbers // H, numbers % H
    rows = head_rows(x_ptr, X_STRIDE, x_step, X_UNIT, tokens, heads)
    out_rows = head_rows(out_ptr, OUT_STRIDE, out_step, OUT_UNIT, tokens, heads)
    row_positions = positions + tokens * position_stride
    rotate_rows(rows, out_rows, tokens < num_tokens, row_positions, table_ptr, axes_ptr, INTERLEAVED, E, PAIRS)


def rope_arguments(rope: Rope, positions: Tensor) -> tuple[Any, ...]:
    """`positions`, `position_stride`, `table_ptr`, `axes_ptr` and `INTERLEAVED`."""
    axes = rope.axes if positions.ndim == 2 else None
    return positions, positions.stride(0), rope.table.contiguous(), axes, rope.interleaved


def rotate(launch: Launcher, x: Tensor, rope: Rope, positions: Tensor, out: Tensor) -> Tensor:
    tokens, heads, width = x.shape
    tiles = rope_tiles(width)
    grid = (blocks(tokens * heads, tiles.rows),)
    operands = *strided(x), *strided(out), *rope_arguments(rope, positions)
    launch(rotate_kernel, grid, tiles, *operands, tokens, heads, width, tiles.rows, tiles.columns)
    return out
