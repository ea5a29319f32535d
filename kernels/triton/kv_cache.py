"""Writing to the paged KV cache: rows as they are, quantised to int8, or with RoPE and MLA's norm fused in.

A token whose slot is -1 writes nothing.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.caches import HEADROOM, Int8Cache, PagedCache
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Norm, Rope
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.norm import norm_arguments, norm_rows
from latentserve.kernels.triton.rope import rope_arguments, rotate_rows
from latentserve.kernels.triton.runtime.launch import (
    Launcher,
    cdiv,
    contiguous_cache,
    head_arguments,
    head_row_ptrs,
    kernel,
    row_arguments,
)
from latentserve.kernels.triton.runtime.numerics import load_rows, round_to, store_rows, to_float32
from latentserve.kernels.triton.runtime.policy import padded, rope_config, row_config

INT8_HEADROOM = tl.constexpr(HEADROOM)
ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)  # adding it rounds to a whole number, and leaves that in the low bits


@kernel
def scatter_kernel(
    rows_ptr: tl.tensor,
    ROWS_STRIDE: tl.constexpr,
    slots: tl.tensor,
    cache_ptr: tl.tensor,
    num_tokens: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    slot = tl.load(slots + tokens, mask=tokens < num_tokens, other=-1)
    values = load_rows(rows_ptr + tokens * ROWS_STRIDE, slot >= 0, columns, WIDTH)
    store_rows(cache_ptr + slot * WIDTH, slot >= 0, columns, WIDTH, values)


@kernel
def scatter_int8_kernel(
    rows_ptr: tl.tensor,
    ROWS_STRIDE: tl.constexpr,
    slots: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    G: tl.constexpr,
    R: tl.constexpr,
    E: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program quantises one token's latent, or its RoPE key, in one group."""
    token = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) // 2
    is_rope = tl.program_id(1) % 2
    slot = tl.load(slots + token)
    within = tl.arange(0, BLOCK_N)
    columns = group * (R + E) + is_rope * R + within
    mask = within < tl.where(slot >= 0, R + is_rope * (E - R), 0)
    values = to_float32(tl.load(rows_ptr + token * ROWS_STRIDE + columns, mask=mask, other=0.0))
    absmax = tl.max(tl.abs(values), 0)
    nan_if_not_finite = tl.sum(values * 0, 0)
    scale = round_to(absmax * INT8_HEADROOM + nan_if_not_finite, tl.bfloat16)
    scaled = tl.div_rn(values, tl.where(to_float32(scale) > 0, to_float32(scale), 1.0))
    codes = (scaled + ROUNDING_BIAS).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(codes_ptr + slot * G * (R + E) + columns, codes, mask=mask)
    tl.store(scales_ptr + slot * 2 * G + tl.program_id(1), scale, mask=slot >= 0)


@implements(Ops.scatter)
def scatter(launch: Launcher, rows: Tensor, slots: Tensor, cache: PagedCache) -> None:
    if isinstance(cache, Int8Cache):
        _scatter_int8(launch, rows, slots, cache)
        return
    num_tokens, width = rows.shape
    config = row_config(width)
    launch(
        scatter_kernel,
        (cdiv(num_tokens, config.block_m), cdiv(width, config.block_n)),
        config,
        **row_arguments("rows", rows),
        slots=slots,
        cache_ptr=contiguous_cache(cache),
        num_tokens=num_tokens,
        WIDTH=width,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
    )


def _scatter_int8(launch: Launcher, rows: Tensor, slots: Tensor, cache: Int8Cache) -> None:
    num_tokens, width = rows.shape
    rope_width = width // cache.groups - cache.rank
    block_n = triton.next_power_of_2(max(cache.rank, rope_width))
    launch(
        scatter_int8_kernel,
        (num_tokens, 2 * cache.groups),
        row_config(block_n),
        **row_arguments("rows", rows),
        slots=slots,
        codes_ptr=contiguous_cache(cache.codes),
        scales_ptr=contiguous_cache(cache.scales),
        G=cache.groups,
        R=cache.rank,
        E=rope_width,
        BLOCK_N=block_n,
    )


@kernel
def write_cache_kernel(
    kv_ptr: tl.tensor,
    KV_STRIDE: tl.constexpr,
    slots: tl.tensor,
    cache_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    eps: tl.float32,
    positions: tl.tensor,
    positions_stride: tl.int32,
    table_ptr: tl.tensor,
    axes_ptr: tl.tensor,
    INTERLEAVED: tl.constexpr,
    num_tokens: tl.int32,
    R: tl.constexpr,
    E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Each program normalises some tokens' latents and rotates their RoPE keys, straight into the cache."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    slot = tl.load(slots + tokens, mask=tokens < num_tokens, other=-1)
    kv_rows = kv_ptr + tokens * KV_STRIDE
    cache_rows = cache_ptr + slot * (R + E)
    row_mask = slot >= 0
    norm_rows(kv_rows, cache_rows, row_mask, norm_weight_ptr, norm_bias_ptr, eps, R, BLOCK_N)
    position_ptrs = positions + tokens * positions_stride
    rotate_rows(kv_rows + R, cache_rows + R, row_mask, position_ptrs, table_ptr, axes_ptr, INTERLEAVED, E, PAIRS)


@implements(Ops.write_cache)
def write_cache(
    launch: Launcher, kv: Tensor, norm: Norm, rope: Rope, positions: Tensor, slots: Tensor, cache: Tensor
) -> None:
    rank = len(norm.weight)
    rope_width = kv.shape[1] - rank
    config = row_config(rank)  # the norm kernel's, so that the unfused write sums in the same order
    launch(
        write_cache_kernel,
        (cdiv(len(kv), config.block_m),),
        config,
        **row_arguments("kv", kv),
        slots=slots,
        cache_ptr=contiguous_cache(cache),
        **norm_arguments(norm),
        **rope_arguments(rope, positions),
        num_tokens=len(kv),
        R=rank,
        E=rope_width,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        PAIRS=rope_config(rope_width).block_n,
    )


@kernel
def rotate_and_scatter_kernel(
    queries_ptr: tl.tensor,
    QUERIES_STRIDE: tl.constexpr,
    queries_head_units: tl.int32,
    QUERIES_UNIT: tl.constexpr,
    rows_ptr: tl.tensor,
    ROWS_STRIDE: tl.constexpr,
    slots: tl.tensor,
    cache_ptr: tl.tensor,
    positions: tl.tensor,
    positions_stride: tl.int32,
    table_ptr: tl.tensor,
    axes_ptr: tl.tensor,
    INTERLEAVED: tl.constexpr,
    num_tokens: tl.int32,
    H: tl.constexpr,
    G: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """The first programs rotate queries. The others rotate keys, and copy them to the cache with their values."""
    query_programs = tl.cdiv(num_tokens * H, BLOCK_M)
    if tl.program_id(0) < query_programs:
        pairs = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        tokens = pairs // H
        queries = head_row_ptrs(queries_ptr, QUERIES_STRIDE, queries_head_units, QUERIES_UNIT, tokens, pairs % H)
        position_ptrs = positions + tokens * positions_stride
        rotate_rows(
            queries, queries, tokens < num_tokens, position_ptrs, table_ptr, axes_ptr, INTERLEAVED, ROTATED, PAIRS
        )
    else:
        pairs = (tl.program_id(0) - query_programs) * BLOCK_M + tl.arange(0, BLOCK_M)
        tokens = pairs // G
        groups = rows_ptr + tokens.to(tl.int64) * ROWS_STRIDE + pairs % G * GROUP_WIDTH
        keys = groups + GROUP_WIDTH // 2
        position_ptrs = positions + tokens * positions_stride
        rotate_rows(keys, keys, tokens < num_tokens, position_ptrs, table_ptr, axes_ptr, INTERLEAVED, ROTATED, PAIRS)
        tl.debug_barrier()
        slot = tl.load(slots + tokens, mask=tokens < num_tokens, other=-1)
        columns = tl.arange(0, BLOCK_N)
        values = load_rows(groups, slot >= 0, columns, GROUP_WIDTH)
        store_rows(cache_ptr + (slot * G + pairs % G) * GROUP_WIDTH, slot >= 0, columns, GROUP_WIDTH, values)


def rotate_and_scatter(
    launch: Launcher,
    queries: Tensor,
    keys: Tensor,
    rows: Tensor,
    rope: Rope,
    positions: Tensor,
    slots: Tensor,
    cache: Tensor,
) -> None:
    """Run the op in one launch. `queries` and `keys` are views of the columns that rotate."""
    num_tokens, heads, rotated = queries.shape
    groups = keys.shape[1]
    group_width = rows.shape[1] // groups
    config = rope_config(rotated)
    launch(
        rotate_and_scatter_kernel,
        (cdiv(num_tokens * heads, config.block_m) + cdiv(num_tokens * groups, config.block_m),),
        config,
        **head_arguments("queries", queries),
        **row_arguments("rows", rows),
        slots=slots,
        cache_ptr=contiguous_cache(cache),
        **rope_arguments(rope, positions),
        num_tokens=num_tokens,
        H=heads,
        G=groups,
        GROUP_WIDTH=group_width,
        ROTATED=rotated,
        BLOCK_M=config.block_m,
        BLOCK_N=padded(group_width),
        PAIRS=config.block_n,
    )
