"""Writing to the paged cache: rows as they are, or normed and rotated on the way."""

import triton.language as tl
from torch import Tensor

from latentserve.kernels.operands import Norm, Rope
from latentserve.kernels.triton.launch import Launcher, blocks, kernel, whole
from latentserve.kernels.triton.norm import norm_arguments, norm_rows
from latentserve.kernels.triton.numerics import load_rows, store_rows
from latentserve.kernels.triton.policy import rope_tiles, row_tiles
from latentserve.kernels.triton.rope import rope_arguments, rotate_rows


@kernel
def scatter_kernel(
    rows_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    slots: tl.tensor,
    cache_ptr: tl.tensor,
    num_tokens: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    slot = tl.load(slots + tokens, mask=tokens < num_tokens, other=-1)
    values = load_rows(rows_ptr + tokens * STRIDE, slot >= 0, columns, WIDTH)
    store_rows(cache_ptr + slot * WIDTH, slot >= 0, columns, WIDTH, values)


@kernel
def write_cache_kernel(
    kv_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    slots: tl.tensor,
    cache_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    eps: tl.float32,
    positions: tl.tensor,
    position_stride: tl.int32,
    table_ptr: tl.tensor,
    axes_ptr: tl.tensor,
    INTERLEAVED: tl.constexpr,
    num_tokens: tl.int32,
    R: tl.constexpr,
    E: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slot = tl.load(slots + tokens, mask=tokens < num_tokens, other=-1)
    rows, cache_rows, live = kv_ptr + tokens * STRIDE, cache_ptr + slot * (R + E), slot >= 0
    norm_rows(rows, cache_rows, live, gain_ptr, shift_ptr, eps, R, STEP)
    row_positions = positions + tokens * position_stride
    rotate_rows(rows + R, cache_rows + R, live, row_positions, table_ptr, axes_ptr, INTERLEAVED, E, PAIRS)


def scatter(launch: Launcher, rows: Tensor, slots: Tensor, cache: Tensor) -> None:
    tokens, width = rows.shape
    tiles = row_tiles(width)
    grid = blocks(tokens, tiles.rows), blocks(width, tiles.columns)
    operands = rows, rows.stride(0), slots, whole(cache)
    launch(scatter_kernel, grid, tiles, *operands, tokens, width, tiles.rows, tiles.columns)


def write_cache(
    launch: Launcher, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor
) -> None:
    tokens, rank, rope_width = len(kv), len(norm.weight), kv.shape[1] - len(norm.weight)
    tiles = row_tiles(rank)  # the norm kernel's, so that the spliced write sums in the same order
    operands = kv, kv.stride(0), slots, whole(cache), *norm_arguments(norm), *rope_arguments(rope, positions)
    sizes = rank, rope_width, tiles.rows, tiles.columns, rope_tiles(rope_width).columns
    launch(write_cache_kernel, (blocks(tokens, tiles.rows),), tiles, *operands, tokens, *sizes)
