"""The indexer of DeepSeek's sparse attention: score every key, then find each token's top k by a radix select.

Between the two launches, scores are kept as integers that sort as they do.
"""

import torch
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.dispatch import implements
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.attention import masks, tiles
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import (
    TYPES,
    Launcher,
    cdiv,
    contiguous_cache,
    head_arguments,
    head_row_ptrs,
    kernel,
)
from latentserve.kernels.triton.runtime.numerics import dot, load_rows, round_to, sort_key, to_float32

TILES_PER_PROGRAM = tl.constexpr(16)
HIDDEN_SCORE = tl.constexpr(-(2**31))  # below that of any visible key


@kernel
def grade_keys_kernel(
    queries_ptr: tl.tensor,
    QUERIES_STRIDE: tl.constexpr,
    queries_head_units: tl.int32,
    QUERIES_UNIT: tl.constexpr,
    head_weights: tl.tensor,
    head_weights_stride: tl.int64,
    cache_ptr: tl.tensor,
    page_table: tl.tensor,
    page_table_stride: tl.int32,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    visible_rows: tl.tensor,
    bias_values: tl.tensor,
    bias_layout: tl.tensor,
    query_tiles: tl.tensor,
    scores_ptr: tl.tensor,
    scores_stride: tl.int64,
    H: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Each program computes the indexer's scores for one token and `TILES_PER_PROGRAM` tiles of its keys."""
    SPLIT: tl.constexpr = TILES_PER_PROGRAM * BLOCK_N
    tile = tl.program_id(0)
    split_start = tl.program_id(1) * SPLIT
    sequence, token, _ = tiles.load_query_tile(query_tiles, tile)
    first_key = tl.load(cu_seqlens_k + sequence)
    kv_len = tl.load(cu_seqlens_k + sequence + 1) - first_key
    if bias_values is not None:
        has_bias, bias, _, bias_stride = masks.find_bias(bias_values, bias_layout, cu_seqlens_q, cu_seqlens_k, sequence)

    heads = tl.arange(0, BLOCK_M)
    columns = tl.arange(0, PADDED_WIDTH)
    query_rows = head_row_ptrs(queries_ptr, QUERIES_STRIDE, queries_head_units, QUERIES_UNIT, token, heads)
    queries = round_to(load_rows(query_rows, heads < H, columns, WIDTH), DTYPE)
    weights = to_float32(tl.load(head_weights + token * head_weights_stride + heads, mask=heads < H, other=0.0))

    for start in range(split_start, tl.minimum(split_start + SPLIT, kv_len), BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        key_mask = keys < kv_len
        page = tl.load(page_table + sequence * page_table_stride + keys // PAGE_SIZE, mask=key_mask, other=0)
        key_rows = cache_ptr + (page.to(tl.int64) * PAGE_SIZE + keys % PAGE_SIZE) * WIDTH
        key_tile = round_to(load_rows(key_rows, key_mask, columns, WIDTH), DTYPE)
        # The op's two constant factors are positive and change no ranking, so they are left out.
        scores = tl.sum(tl.maximum(dot(key_tile, tl.trans(queries), None), 0.0) * weights[None, :], 1)

        start_row, end_row = masks.load_visible_rows(visible_rows + 2 * first_key, keys, key_mask)
        is_visible = (start_row <= token) & (token < end_row)
        if bias_values is not None:
            is_visible &= (
                tl.load(bias + token * bias_stride + keys, mask=tl.where(has_bias, key_mask, False), other=0.0)
                > masks.HIDDEN
            )
        sortable = tl.where(is_visible, sort_key(scores), HIDDEN_SCORE)
        tl.store(scores_ptr + tile * scores_stride + keys, sortable, mask=key_mask)


@kernel
def top_keys_kernel(
    query_tiles: tl.tensor,
    scores_ptr: tl.tensor,
    scores_stride: tl.int64,
    cu_seqlens_k: tl.tensor,
    out_ptr: tl.tensor,
    top_k: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Each program lists one token's best keys in the order of their indices, and pads the list with -1."""
    sequence, token, _ = tiles.load_query_tile(query_tiles, tl.program_id(0))
    kv_len = tl.load(cu_seqlens_k + sequence + 1) - tl.load(cu_seqlens_k + sequence)
    scores_ptr += tl.program_id(0) * scores_stride
    out_ptr += token.to(tl.int64) * top_k
    lanes = tl.arange(0, BLOCK)
    digits = tl.arange(0, 16)

    # Find the highest threshold that top_k scores reach, one hexadecimal digit at a time, and how many exceed it.
    threshold = tl.full((), HIDDEN_SCORE, tl.int32)
    num_above = tl.full((), 0, tl.int32)
    for digit_index in range(8):
        candidates = (threshold + (digits.to(tl.int64) << (28 - 4 * digit_index))).to(tl.int32)
        lane_counts = tl.full((16, BLOCK), 0, tl.int32)
        for first in range(0, kv_len, BLOCK):
            scores = tl.load(scores_ptr + first + lanes, mask=first + lanes < kv_len, other=HIDDEN_SCORE)
            lane_counts += (scores[None, :] >= candidates[:, None]).to(tl.int32)
        counts = tl.sum(lane_counts, 1)
        threshold = tl.max(tl.where(counts >= top_k, candidates, threshold), 0)
        num_above = tl.maximum(num_above, tl.max(tl.where(candidates > threshold, counts, 0), 0))

    # Keep the keys above the threshold, and fill the room that is left with the first of those at it.
    num_kept = tl.full((), 0, tl.int32)
    room_for_ties = tl.where(threshold == HIDDEN_SCORE, 0, top_k - num_above)
    for first in range(0, kv_len, BLOCK):
        scores = tl.load(scores_ptr + first + lanes, mask=first + lanes < kv_len, other=HIDDEN_SCORE)
        is_tied = (scores == threshold).to(tl.int32)
        keep = ((scores > threshold) | ((scores == threshold) & (tl.cumsum(is_tied, 0) <= room_for_ties))).to(tl.int32)
        tl.store(out_ptr + num_kept + tl.cumsum(keep, 0) - 1, first + lanes, mask=keep == 1)
        num_kept += tl.sum(keep, 0)
        room_for_ties -= tl.sum(is_tied, 0)
    for first in range(num_kept, top_k, BLOCK):
        tl.store(out_ptr + first + lanes, -1, mask=first + lanes < top_k)


@implements(Ops.select_keys)
def select_keys(
    launch: Launcher,
    queries: Tensor,
    head_weights: Tensor,
    cache: Tensor,
    batch: Batch,
    top_k: int,
    window: int | None,
    out: Tensor,
) -> None:
    num_tokens, heads, width = queries.shape
    max_keys = batch.key_capacity if batch.bucketed else max(1, *batch.kv_lens)
    config = policy.indexer_config(launch.dtype.itemsize, heads)
    num_splits = cdiv(max_keys, TILES_PER_PROGRAM.value * config.block_n)
    scores = queries.new_empty((policy.rows_within_scratch(num_tokens, 4 * max_keys), max_keys), dtype=torch.int32)
    for query_tiles in tiles.list_query_tiles(launch, batch, 1).split(len(scores)):
        scratch = {"query_tiles": query_tiles, "scores_ptr": scores, "scores_stride": max_keys}
        launch(
            grade_keys_kernel,
            (len(query_tiles), num_splits),
            config,
            **head_arguments("queries", queries),
            head_weights=head_weights,
            head_weights_stride=head_weights.stride(0),
            cache_ptr=contiguous_cache(cache),
            page_table=batch.page_table,
            page_table_stride=batch.page_table.stride(0),
            visible_rows=batch.visible_rows[window],
            **masks.bias_arguments(batch),
            **scratch,
            H=heads,
            WIDTH=width,
            PAGE_SIZE=batch.page_size,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            PADDED_WIDTH=policy.padded(width),
            DTYPE=TYPES[launch.dtype],
        )
        launch(
            top_keys_kernel,
            (len(query_tiles),),
            policy.LIST_CONFIG,
            **scratch,
            cu_seqlens_k=batch.cu_seqlens_k,
            out_ptr=out,
            top_k=top_k,
            BLOCK=policy.LIST_CONFIG.block_n,
        )
