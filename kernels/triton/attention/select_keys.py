"""The sparse-attention indexer: score every key, then find each token's best with no sort."""

import torch
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.triton.attention import tile_walk
from latentserve.kernels.triton.attention.query_tiles import list_query_tiles, locate
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import TYPES, Launcher, blocks, head_rows, kernel, strided, whole
from latentserve.kernels.triton.runtime.numerics import dot, grade, load_rows, narrow, widen

UNSEEN = tl.constexpr(-(2**31))  # the grade of a hidden key, below that of any score


@kernel
def grade_keys_kernel(
    queries_ptr: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    query_step: tl.int32,
    QUERY_UNIT: tl.constexpr,
    head_weights: tl.tensor,
    weights_stride: tl.int64,
    cache_ptr: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.int32,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    visible_rows: tl.tensor,
    bias_values: tl.tensor,
    bias_layout: tl.tensor,
    layout_stride: tl.int32,
    query_tiles: tl.tensor,
    grades_ptr: tl.tensor,
    grades_stride: tl.int64,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Grade a span of one token's keys: a grade is an integer that sorts as the score does."""
    tile, first = tl.program_id(0), tl.program_id(1) * (tile_walk.SPAN * KEYS)
    sequence, first_row, row, _ = locate(query_tiles, tile, cu_seqlens_q, 1)
    first_key = tl.load(cu_seqlens_k + sequence)
    kv_len = tl.load(cu_seqlens_k + sequence + 1) - first_key
    layout = bias_layout + sequence * layout_stride
    biased, bias, _, row_stride = tile_walk.find_bias(bias_values, layout, first_row, kv_len)

    heads, channels = tl.arange(0, ROWS), tl.arange(0, CHANNELS)
    query_rows = head_rows(queries_ptr, QUERY_STRIDE, query_step, QUERY_UNIT, row, heads)
    queries = narrow(load_rows(query_rows, heads < H, channels, WIDTH), DTYPE)
    weights = widen(tl.load(head_weights + row * weights_stride + heads, mask=heads < H, other=0.0))

    for start in range(first, tl.minimum(first + tile_walk.SPAN * KEYS, kv_len), KEYS):
        keys = start + tl.arange(0, KEYS)
        real = keys < kv_len
        page = tl.load(page_table + sequence * table_stride + keys // PAGE, mask=real, other=0).to(tl.int64)
        key_tile = narrow(load_rows(cache_ptr + (page * PAGE + keys % PAGE) * WIDTH, real, channels, WIDTH), DTYPE)
        # The contract's two positive factors change no order, so they are left out.
        scores = tl.sum(tl.maximum(dot(key_tile, tl.trans(queries), None), 0.0) * weights[None, :], 1)

        start_row, end_row = tile_walk.rows_that_see(visible_rows + 2 * first_key, keys, real)
        seen = (start_row <= row) & (row < end_row)
        if biased:
            seen &= tl.load(bias + row * row_stride + keys, mask=real) > tile_walk.HIDDEN
        tl.store(grades_ptr + tile * grades_stride + keys, tl.where(seen, grade(scores), UNSEEN), mask=real)


@kernel
def top_keys_kernel(
    query_tiles: tl.tensor,
    grades_ptr: tl.tensor,
    grades_stride: tl.int64,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    out_ptr: tl.tensor,
    top_k: tl.int32,
    STEP: tl.constexpr,
) -> None:
    sequence, _, row, _ = locate(query_tiles, tl.program_id(0), cu_seqlens_q, 1)
    kv_len = tl.load(cu_seqlens_k + sequence + 1) - tl.load(cu_seqlens_k + sequence)
    grades_ptr += tl.program_id(0) * grades_stride
    out_ptr += row.to(tl.int64) * top_k
    lanes, digits = tl.arange(0, STEP), tl.arange(0, 16)

    # Find the highest bar that top_k grades reach, one hexadecimal digit at a time, and how many exceed it.
    bar, above = tl.full((), UNSEEN, tl.int32), tl.full((), 0, tl.int32)
    for place in range(8):
        bars = (bar + (digits.to(tl.int64) << (28 - 4 * place))).to(tl.int32)
        tallies = tl.full((16, STEP), 0, tl.int32)
        for first in range(0, kv_len, STEP):
            grades = tl.load(grades_ptr + first + lanes, mask=first + lanes < kv_len, other=UNSEEN)
            tallies += (grades[None, :] >= bars[:, None]).to(tl.int32)
        reach = tl.sum(tallies, 1)
        bar = tl.max(tl.where(reach >= top_k, bars, bar), 0)
        above = tl.maximum(above, tl.max(tl.where(bars > bar, reach, 0), 0))

    # Keep the keys above the bar, and fill the room that is left with the first of those at it.
    kept, room = tl.full((), 0, tl.int32), tl.where(bar == UNSEEN, 0, top_k - above)
    for first in range(0, kv_len, STEP):
        grades = tl.load(grades_ptr + first + lanes, mask=first + lanes < kv_len, other=UNSEEN)
        tied = (grades == bar).to(tl.int32)
        keep = ((grades > bar) | ((grades == bar) & (tl.cumsum(tied, 0) <= room))).to(tl.int32)
        tl.store(out_ptr + kept + tl.cumsum(keep, 0) - 1, first + lanes, mask=keep == 1)
        kept, room = kept + tl.sum(keep, 0), room - tl.sum(tied, 0)
    for first in range(kept, top_k, STEP):
        tl.store(out_ptr + first + lanes, -1, mask=first + lanes < top_k)


def select_keys(
    launch: Launcher, queries: Tensor, head_weights: Tensor, cache: Tensor, batch: Batch, top_k: int, window: int | None
) -> Tensor:
    (tokens, heads, width), longest = queries.shape, batch.key_capacity if batch.bucketed else max(1, *batch.kv_lens)
    tiles, flat = policy.indexer_tiles(launch.dtype.itemsize, heads), policy.FLAT_TILES
    spans = blocks(longest, policy.TILES_PER_SPAN * tiles.columns)
    grades = queries.new_empty((policy.group_size(tokens, 4 * longest), longest), dtype=torch.int32)
    out = grades.new_empty(tokens, top_k)

    operands = *strided(queries), head_weights, head_weights.stride(0), whole(cache)
    places = batch.page_table, batch.page_table.stride(0), *tile_walk.mask_arguments(launch, batch, window).values()
    constants = heads, width, batch.page_size, tiles.rows, tiles.columns, policy.padded(width), TYPES[launch.dtype]
    offsets = batch.cu_seqlens_q, batch.cu_seqlens_k
    for group in list_query_tiles(launch, batch, 1).split(len(grades)):
        scratch = group, grades, longest
        launch(grade_keys_kernel, (len(group), spans), tiles, *operands, *places, *scratch, *constants)
        launch(top_keys_kernel, (len(group),), flat, *scratch, *offsets, out, top_k, flat.columns)
    return out
