"""Attention over the paged KV cache: absorbed MLA and GQA, for prefill, decode, sliding windows and sparse rows alike.

A program takes a block of (token, head) pairs of one group, the heads that share a KV head, through their sequence's
keys. So a key tile is loaded once, and feeds both dots for the whole block.

For batch invariance, keys come in splits of a fixed size, which count from key 0 and are merged in order. For a short
chunk each split has a program of its own, as in FlashDecoding. For a prompt one program walks them all, and merges each
into the first, so that its scratch does not grow with the context. The arithmetic is the same, and so are a token's
bits.

A group's columns are held as two blocks. The lead is R rounded up to a power of two, and the tail is whatever remains.
With R = 216 and E = 168 they are 256 and 128 wide, with no padding: the lead's last 40 columns are RoPE's. The QK dot
needs them, and their part of the PV dot is dropped. In GQA the lead is the value, and the tail is the key.
"""

from collections.abc import Iterator
from itertools import takewhile

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.caches import Int8Cache, PagedCache
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Support, TileProbe
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.attention import softmax, tiles
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import (
    Launcher,
    cdiv,
    contiguous_cache,
    head_arguments,
    head_row_ptrs,
    kernel,
)
from latentserve.kernels.triton.runtime.numerics import dequantize_int8, dot, load_rows, round_to, store_rows


@kernel
def join_queries_kernel(
    latent_ptr: tl.tensor,
    LATENT_STRIDE: tl.constexpr,
    latent_head_units: tl.int32,
    LATENT_UNIT: tl.constexpr,
    rope_ptr: tl.tensor,
    ROPE_STRIDE: tl.constexpr,
    rope_head_units: tl.int32,
    ROPE_UNIT: tl.constexpr,
    out_ptr: tl.tensor,
    num_tokens: tl.int32,
    H: tl.constexpr,
    R: tl.constexpr,
    E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PADDED_R: tl.constexpr,
    PADDED_E: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens = pairs // H
    heads = pairs % H
    row_mask = tokens < num_tokens
    latent_columns = tl.arange(0, PADDED_R)
    rope_columns = tl.arange(0, PADDED_E)
    out_rows = out_ptr + pairs.to(tl.int64) * (R + E)
    latent_rows = head_row_ptrs(latent_ptr, LATENT_STRIDE, latent_head_units, LATENT_UNIT, tokens, heads)
    rope_rows = head_row_ptrs(rope_ptr, ROPE_STRIDE, rope_head_units, ROPE_UNIT, tokens, heads)
    store_rows(out_rows, row_mask, latent_columns, R, load_rows(latent_rows, row_mask, latent_columns, R))
    store_rows(out_rows + R, row_mask, rope_columns, E, load_rows(rope_rows, row_mask, rope_columns, E))


def join_queries(launch: Launcher, q_latent: Tensor, q_rope: Tensor) -> Tensor:
    """Lay out queries as cache rows are, in the dots' type. q_latent [T, H, R], q_rope [T, H, E] -> [T, H, R + E].

    Attention reads each query once for every split. Hopper's tensor cores also take an operand from shared memory only
    if it is loaded as it is used: a query rounded inside the attention kernel would fill the registers instead.
    """
    num_tokens, heads, rank = q_latent.shape
    rope_width = q_rope.shape[2]
    config = policy.head_rows_config(rank or rope_width)
    out = q_latent.new_empty((num_tokens, heads, rank + rope_width), dtype=launch.dtype)
    launch(
        join_queries_kernel,
        (cdiv(num_tokens * heads, config.block_m),),
        config,
        **head_arguments("latent", q_latent),
        **head_arguments("rope", q_rope),
        out_ptr=out,
        num_tokens=num_tokens,
        H=heads,
        R=rank,
        E=rope_width,
        BLOCK_M=config.block_m,
        PADDED_R=policy.padded(rank),
        PADDED_E=policy.padded(rope_width),
    )
    return out


@triton.jit
def load_keys(
    key_rows: tl.tensor,
    key_mask: tl.tensor,
    columns: tl.tensor,
    scale_ptrs: tl.tensor,
    R: tl.constexpr,
    E: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Load some columns of a key tile. For an int8 cache, `scale_ptrs` point to each key's two scales."""
    keys = load_rows(key_rows, key_mask, columns, R + E)
    if scale_ptrs is not None:
        latent_scales = tl.load(scale_ptrs, mask=key_mask, other=0.0)
        rope_scales = tl.load(scale_ptrs + 1, mask=key_mask, other=0.0)
        scales = tl.where(columns[None, :] < R, latent_scales[:, None], rope_scales[:, None])
        keys = dequantize_int8(keys, scales, DTYPE)
    return round_to(keys, DTYPE)


@kernel
def attend_kernel(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    page_table: tl.tensor,
    page_table_stride: tl.int32,
    indices: tl.tensor,
    indices_stride: tl.int64,
    top_k: tl.int32,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    visible_rows: tl.tensor,
    bias_values: tl.tensor,
    bias_layout: tl.tensor,
    bias_layout_stride: tl.int32,
    visits: tl.tensor,
    visits_stride: tl.int64,
    scale: tl.float32,
    query_tiles: tl.tensor,
    first_tile: tl.int32,
    splits_per_program: tl.int32,
    states_per_tile: tl.int32,
    acc_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    R: tl.constexpr,
    E: tl.constexpr,
    LEAD: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_START: tl.constexpr,
    LEAD_IS_KEY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CLAMP: tl.constexpr,
) -> None:
    """The grid's first axis is (query tile, group, block of pairs), and its second shares out the splits."""
    DTYPE: tl.constexpr = queries_ptr.dtype.element_ty
    HEADS_PER_GROUP: tl.constexpr = H // G
    KEY_START: tl.constexpr = 0 if LEAD_IS_KEY else R  # the first column of a cache row that a query has
    SPLIT: tl.constexpr = tiles.TILES_PER_SPLIT * KV_TILE
    # The blocks of one query tile are neighbours in the grid, so they find each other's keys in L2.
    BLOCKS: tl.constexpr = (Q_TILE * HEADS_PER_GROUP + BLOCK_M - 1) // BLOCK_M
    tile = tl.program_id(0) // (G * BLOCKS)
    group = tl.program_id(0) // BLOCKS % G
    block = tl.program_id(0) % BLOCKS

    # This program's rows
    sequence, first_row, q_start, q_end = tiles.locate_query_tile(query_tiles, first_tile + tile, cu_seqlens_q, Q_TILE)
    pairs = block * BLOCK_M + tl.arange(0, BLOCK_M)
    tokens = q_start + pairs // HEADS_PER_GROUP
    heads = group * HEADS_PER_GROUP + pairs % HEADS_PER_GROUP
    row_mask = tokens < q_end
    state = (tile * states_per_tile + tl.program_id(1)) * G + group
    state_start = state * (Q_TILE * HEADS_PER_GROUP) + block * BLOCK_M  # its first row in `acc` and `stats`
    num_rows = (q_end - q_start) * HEADS_PER_GROUP - block * BLOCK_M

    # This program's keys
    first_key = tl.load(cu_seqlens_k + sequence)
    kv_len = tl.load(cu_seqlens_k + sequence + 1) - first_key
    mask = visible_rows + 2 * first_key
    pages = page_table + sequence * page_table_stride
    selected = None if indices is None else indices + q_start * indices_stride
    num_keys = kv_len if indices is None else top_k
    begin = tl.program_id(1) * splits_per_program * SPLIT
    limit = tiles.causal_clamp(mask, selected, begin, tl.where(q_start < q_end, num_keys, begin), q_start, q_end, CLAMP)
    limit = tl.minimum(limit, begin + splits_per_program * SPLIT)
    softmax.store_stats(stats_ptr, state_start + tl.arange(0, BLOCK_M), row_mask, -float("inf"), 0.0)
    if (limit <= begin) | (num_rows <= 0):
        return

    query_rows = queries_ptr + (tokens.to(tl.int64) * H + heads) * (R + E - KEY_START)
    lead = tl.arange(0, LEAD)
    if LEAD_IS_KEY:
        q_lead = load_rows(query_rows, row_mask, lead, R + E)
    if TAIL:
        tail = TAIL_START + tl.arange(0, TAIL)
        q_tail = load_rows(query_rows, row_mask, tail - KEY_START, R + E - KEY_START)
    bias = tiles.find_bias(bias_values, bias_layout + sequence * bias_layout_stride, first_row, kv_len)

    # The first split stores its softmax state at offset 0. Later ones store theirs in the next state, and merge it in.
    state_offset = tl.full((), 0, tl.int32)
    # Beside a large accumulator, addresses hoisted out of either loop would spill.
    for split_start in tl.range(begin, limit, SPLIT, disable_licm=True):
        num_visits, queue, full_tiles = tiles.classify_key_tiles(
            mask, selected, split_start, limit, num_keys, q_start, q_end, CLAMP, KV_TILE
        )
        row_max, row_sum, acc = softmax.empty_state(BLOCK_M, LEAD)
        for visit in tl.range(num_visits, disable_licm=BLOCK_M * LEAD >= 16_384):
            start, stop, is_full = tiles.queued_key_tile(queue, full_tiles, visit, split_start, limit, KV_TILE)
            # This is one pass, unless a probe asks for a tile that is wider than the card can hold.
            for offset in range(0, KV_TILE, BLOCK_N):
                positions = start + offset + tl.arange(0, BLOCK_N)
                keys, key_mask = tiles.keys_at(positions, positions < stop, selected)
                page = tl.load(pages + keys // PAGE_SIZE, mask=key_mask, other=0).to(tl.int64)
                kv_heads = (page * PAGE_SIZE + keys % PAGE_SIZE) * G + group
                key_rows = cache_ptr + kv_heads * (R + E)
                scale_ptrs = None if scales_ptr is None else scales_ptr + 2 * kv_heads

                scores = tiles.load_bias(bias, tokens, heads, row_mask, keys, key_mask)
                if TAIL:
                    k_tail = load_keys(key_rows, key_mask, tail, scale_ptrs, R, E, DTYPE)
                    scores = tl.fma(dot(q_tail, tl.trans(k_tail), None), scale, scores)
                # Mask the load as well as the score: an unused slot may hold NaN, and 0 * NaN is NaN.
                latent = load_keys(key_rows, key_mask, lead, scale_ptrs, R, E, DTYPE)
                if LEAD_IS_KEY:
                    scores = tl.fma(dot(q_lead, tl.trans(latent), None), scale, scores)
                # This branch also keeps the compiler from chaining the PV dot to QK's, so all warps share each dot.
                if ~is_full | (start + offset + BLOCK_N > stop):
                    scores = tiles.apply_mask(scores, mask, tokens, keys, key_mask)

                probabilities, alpha, row_max, row_sum = softmax.update(scores, row_max, row_sum)
                acc = dot(round_to(probabilities, DTYPE), latent, acc * alpha[:, None])
            if visits is not None:
                entry = visits + (first_tile + tile) * visits_stride + start // KV_TILE * 2
                tiles.record_visit(entry, is_full, stop - start, group + block == 0)
        if num_visits > 0:
            tl.debug_barrier()
            rows = state_offset + tl.arange(0, BLOCK_M)
            store_rows(acc_ptr + (state_start + rows) * R, rows < state_offset + num_rows, lead, R, acc)
            softmax.store_stats(stats_ptr, state_start + rows, rows < state_offset + num_rows, row_max, row_sum)
            if state_offset > 0:
                softmax.merge_in_place(
                    acc_ptr + state_start * R, stats_ptr + state_start * 2, num_rows, Q_TILE * H, BLOCK_M, R
                )
            state_offset = tl.full((), Q_TILE * H, tl.int32)


@implements(Ops.attend_grouped)
def attend_grouped(
    launch: Launcher,
    q_latent: Tensor | None,
    q_rope: Tensor,
    cache: PagedCache,
    batch: Batch,
    scale: float,
    groups: int,
    window: int | None,
    indices: Tensor | None,
    support: Support | None,
    sink_logits: Tensor | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
) -> None:
    """Run paged attention. With no `q_latent`, the cache's latent is only the value, as in GQA.

    `support` goes unused: the heads of a block share each key tile, so no column can be left out for one of them.
    """
    _, heads, rank = out.shape
    rope_width = q_rope.shape[2]
    heads_per_group = heads // groups
    cache_rows = contiguous_cache(cache.codes if isinstance(cache, Int8Cache) else cache)
    cache_scales = contiguous_cache(cache.scales) if isinstance(cache, Int8Cache) else None
    blocks = policy.key_blocks(rank, rope_width, latent_is_key=q_latent is not None)
    config = policy.paged_attention_config(
        launch.card,
        launch.dtype.itemsize,
        heads_per_group,
        blocks,
        sparse=indices is not None,
        int8=cache_scales is not None,
    )
    q_tile = probe.q_tile if probe else policy.tokens_per_query_tile(config, heads_per_group)
    kv_tile = probe.kv_tile if probe else config.block_n
    max_keys = batch.key_capacity if batch.bucketed else max(batch.kv_lens)
    if indices is not None:
        q_tile = 1  # each token has its own keys, so tokens cannot share a tile
        max_keys = min(max_keys, indices.shape[1])
    num_splits = max(1, cdiv(max_keys, policy.TILES_PER_SPLIT * kv_tile))

    queries = join_queries(launch, q_rope[..., :0] if q_latent is None else q_latent, q_rope)
    query_tiles = tiles.list_query_tiles(launch, batch, q_tile)
    short_chunks = takewhile(lambda q_len: q_len <= policy.MAX_SHORT_CHUNK, batch.q_lens)  # a step has them first
    num_short = len(query_tiles) if batch.bucketed else tiles.count_query_tiles(short_chunks, q_tile)
    state_bytes = 4 * q_tile * heads * rank
    for launched, programs in _plan_launches(len(query_tiles), num_short, num_splits, state_bytes):
        states_per_tile = max(programs, min(num_splits, 2))
        acc = out.new_empty((len(launched), states_per_tile, q_tile * heads, rank), dtype=torch.float32)
        stats = acc.new_empty((*acc.shape[:3], 2))
        launch(
            attend_kernel,
            (len(launched) * groups * cdiv(q_tile * heads_per_group, config.block_m), programs),
            config,
            queries_ptr=queries,
            cache_ptr=cache_rows,
            scales_ptr=cache_scales,
            page_table=batch.page_table,
            page_table_stride=batch.page_table.stride(0),
            indices=indices,
            indices_stride=0 if indices is None else indices.stride(0),
            top_k=0 if indices is None else indices.shape[1],
            **tiles.mask_arguments(launch, batch, window),
            **tiles.probe_arguments(probe),
            scale=scale,
            query_tiles=query_tiles,
            first_tile=launched.start,
            splits_per_program=num_splits // programs,
            states_per_tile=states_per_tile,
            acc_ptr=acc,
            stats_ptr=stats,
            H=heads,
            G=groups,
            R=rank,
            E=rope_width,
            LEAD=blocks.lead,
            TAIL=blocks.tail,
            TAIL_START=blocks.tail_start,
            LEAD_IS_KEY=blocks.lead_is_key,
            PAGE_SIZE=batch.page_size,
            Q_TILE=q_tile,
            KV_TILE=kv_tile,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            CLAMP=clamp,
        )
        launched_tiles = query_tiles[launched.start : launched.stop]
        softmax.merge_splits(launch, acc, stats, programs, groups, launched_tiles, batch, sink_logits, lse, out)


def _plan_launches(num_tiles: int, num_short: int, num_splits: int, state_bytes: int) -> Iterator[tuple[range, int]]:
    """Yield runs of query tiles whose scratch fits, and how many programs share each tile's keys.

    The first `num_short` tiles have a program for each split. In the others, one program walks all the splits.
    """
    for query_tiles, programs in ((range(num_short), num_splits), (range(num_short, num_tiles), 1)):
        at_once = policy.rows_within_scratch(len(query_tiles), max(programs, 2) * state_bytes)
        for first in range(0, len(query_tiles), at_once):
            yield query_tiles[first : first + at_once], programs
