"""Writing to the paged cache: rows as they are, rounded to int8, or normed and rotated on the way."""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.caches import HEADROOM, Int8Cache, PagedCache
from latentserve.kernels.operands import Norm, Rope
from latentserve.kernels.triton.attention.rope import rope_arguments, rotate_rows
from latentserve.kernels.triton.norm import norm_arguments, norm_rows
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel, whole
from latentserve.kernels.triton.runtime.numerics import load_rows, narrow, store_rows, widen
from latentserve.kernels.triton.runtime.policy import rope_tiles, row_tiles

INT8_HEADROOM = tl.constexpr(HEADROOM)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to a whole number, and leaves that in the low bits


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
def scatter_int8_kernel(
    rows_ptr: tl.tensor,
    STRIDE: tl.constexpr,
    slots: tl.tensor,
    steps_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    G: tl.constexpr,
    R: tl.constexpr,
    E: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program rounds one group's latent, or its rope key."""
    token, group, is_rope = tl.program_id(0).to(tl.int64), tl.program_id(1) // 2, tl.program_id(1) % 2
    slot, within = tl.load(slots + token), tl.arange(0, COLUMNS)
    columns, live = group * (R + E) + is_rope * R + within, within < tl.where(slot >= 0, R + is_rope * (E - R), 0)
    values = widen(tl.load(rows_ptr + token * STRIDE + columns, mask=live, other=0.0))
    scale = narrow(
        tl.max(tl.abs(values), 0) * INT8_HEADROOM + tl.sum(values * 0, 0), tl.bfloat16
    )  # NaN if any value is
    steps = tl.div_rn(values, tl.where(widen(scale) > 0, widen(scale), 1.0))
    rounded = (steps + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(steps_ptr + slot * G * (R + E) + columns, rounded, mask=live)
    tl.store(scales_ptr + slot * 2 * G + tl.program_id(1), scale, mask=slot >= 0)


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


def scatter(launch: Launcher, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
    tokens, width = rows.shape
    if isinstance(cache, Int8Cache):
        parts = cache.rank, width // cache.groups - cache.rank
        stored, columns = (whole(cache.codes), whole(cache.scales)), triton.next_power_of_2(max(parts))
        operands = rows, rows.stride(0), slots, *stored, cache.groups, *parts, columns
        return launch(scatter_int8_kernel, (tokens, 2 * cache.groups), row_tiles(columns), *operands)
    tiles = row_tiles(width)
    grid = blocks(tokens, tiles.rows), blocks(width, tiles.columns)
    plain = rows, rows.stride(0), slots, whole(cache)
    return launch(scatter_kernel, grid, tiles, *plain, tokens, width, tiles.rows, tiles.columns)


def write_cache(
    launch: Launcher, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor
) -> None:
    tokens, rank, rope_width = len(kv), len(norm.weight), kv.shape[1] - len(norm.weight)
    tiles = row_tiles(rank)  # the norm kernel's, so that the spliced write sums in the same order
    operands = kv, kv.stride(0), slots, whole(cache), *norm_arguments(norm), *rope_arguments(rope, positions)
    sizes = rank, rope_width, tiles.rows, tiles.columns, rope_tiles(rope_width).columns
    launch(write_cache_kernel, (blocks(tokens, tiles.rows),), tiles, *operands, tokens, *sizes)
