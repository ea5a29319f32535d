"""Absorbed attention over the paged cache, for prompt, decode, windowed and sparse rows alike.

A program takes a block of (token, head) pairs through one split of their sequence's keys. Every head reads the same
cache row, so a key tile is loaded once and feeds both products for the whole block. Splits have a fixed size, count
from key 0 and are merged in order: a token has the same bits in a long prompt and alone in a decode step.

A cache row is held as two blocks. The lead is R rounded up to a power of two, and the tail is whatever remains. With
R = 216 and E = 168 they are 256 and 128 wide, with no padding: the lead's last 40 columns are rope, which the first
product needs and whose share of the second is dropped.
"""

import torch
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import TileProbe
from latentserve.kernels.triton import policy, softmax, tile_walk
from latentserve.kernels.triton.join_queries import join_queries
from latentserve.kernels.triton.launch import Launcher, blocks, kernel, whole
from latentserve.kernels.triton.merge import merge_splits
from latentserve.kernels.triton.numerics import dot, load_rows, narrow, store_rows


@kernel
def attend_kernel(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.int32,
    indices: tl.tensor,
    indices_stride: tl.int64,
    top_k: tl.int32,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    visible_rows: tl.tensor,
    bias_values: tl.tensor,
    bias_layout: tl.tensor,
    layout_stride: tl.int32,
    visits: tl.tensor,
    visits_stride: tl.int64,
    scale: tl.float32,
    query_tiles: tl.tensor,
    first_tile: tl.int32,
    partial_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    H: tl.constexpr,
    R: tl.constexpr,
    E: tl.constexpr,
    LEAD: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE: tl.constexpr,
    Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CLAMP: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = queries_ptr.dtype.element_ty
    # The blocks of one query tile are neighbours in the grid, so they find each other's keys in L2.
    BLOCKS: tl.constexpr = (Q_TILE * H + ROWS - 1) // ROWS
    tile, block, split = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS, tl.program_id(1)
    sequence, first_token, r0, r1 = tile_walk.locate(query_tiles, first_tile + tile, cu_seqlens_q, Q_TILE)
    pairs = block * ROWS + tl.arange(0, ROWS)
    tokens, heads = r0 + pairs // H, pairs % H
    live = tokens < r1
    places_out = (tile.to(tl.int64) * tl.num_programs(1) + split) * (Q_TILE * H) + pairs

    first_key = tl.load(cu_seqlens_k + sequence)
    kv_len = tl.load(cu_seqlens_k + sequence + 1) - first_key
    mask, pages = visible_rows + 2 * first_key, page_table + sequence * table_stride
    chosen = None if indices is None else indices + r0 * indices_stride
    count = kv_len if indices is None else top_k
    first = split * (tile_walk.SPAN * KV_TILE)
    limit = tile_walk.find_limit(mask, chosen, first, count, (r0, r1), CLAMP)
    turns, plan = tile_walk.classify(mask, chosen, first, limit, count, (r0, r1), CLAMP, KV_TILE)
    if (turns == 0) | (r0 + block * ROWS // H >= r1):
        tl.store(partial_lse_ptr + places_out, -float("inf"), mask=live)
        return

    query_rows, lead = queries_ptr + (r0.to(tl.int64) * H + pairs) * (R + E), tl.arange(0, LEAD)
    q_lead = load_rows(query_rows, live, lead, R + E)
    if TAIL:
        tail = LEAD + tl.arange(0, TAIL)
        q_tail = load_rows(query_rows, live, tail, R + E)
    bias = tile_walk.find_bias(bias_values, bias_layout + sequence * layout_stride, kv_len)

    peak, total, mixed = softmax.begin(ROWS, LEAD)
    # Beside a 64-row accumulator, addresses hoisted out of the loop would spill.
    for turn in tl.range(turns, disable_licm=ROWS >= 64):
        start, stop, full = tile_walk.take_turn(plan, turn, first, limit, KV_TILE)
        # One pass, unless a probe asks for a tile that is wider than the card can hold.
        for offset in range(0, KV_TILE, KEYS):
            places = start + offset + tl.arange(0, KEYS)
            keys, real = tile_walk.keys_at(places, places < stop, chosen)
            page = tl.load(pages + keys // PAGE, mask=real, other=0).to(tl.int64)
            key_rows = cache_ptr + (page * PAGE + keys % PAGE) * (R + E)

            scores = tile_walk.load_bias(bias, first_token + pairs // H, heads, live, keys, real)
            if TAIL:
                k_tail = narrow(load_rows(key_rows, real, tail, R + E), DTYPE)
                scores = tl.fma(dot(q_tail, tl.trans(k_tail), None), scale, scores)
            # Mask the load as well as the score: an unused slot may hold NaN, and 0 * NaN is NaN.
            latent = narrow(load_rows(key_rows, real, lead, R + E), DTYPE)
            scores = tl.fma(dot(q_lead, tl.trans(latent), None), scale, scores)
            # This branch also hides the last product from the first two, so the compiler shares each among all warps.
            if ~full | (start + offset + KEYS > stop):
                scores = tile_walk.hide(scores, mask, tokens, keys, real)

            weights, fade, peak, total = softmax.weigh(scores, peak, total)
            mixed = dot(narrow(weights, DTYPE), latent, mixed * fade[:, None])
        if visits is not None:
            visit = visits + (first_tile + tile) * visits_stride + start // KV_TILE * 2
            tile_walk.note_visit(visit, full, stop - start, block == 0)

    result, lse = softmax.finish(peak, total, mixed)
    store_rows(partial_ptr + places_out * R, live, lead, R, result)
    tl.store(partial_lse_ptr + places_out, lse, mask=live)


def attend(
    launch: Launcher,
    q_latent: Tensor,
    q_rope: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    *,
    window: int | None,
    indices: Tensor | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
) -> Tensor:
    (_, heads, rank), rope_width = q_latent.shape, q_rope.shape[2]
    tiles = policy.absorbed_tiles(launch.card, launch.dtype.itemsize, heads, rank, rope_width, indices is not None)
    q_tile, kv_tile = (probe.q_tile, probe.kv_tile) if probe else (policy.tokens_per_tile(tiles, heads), tiles.columns)
    longest = max(batch.kv_lens)
    sparse = (None, 0, 0) if indices is None else (indices, indices.stride(0), indices.shape[1])
    if indices is not None:
        # Each token has its own keys, so tokens cannot share a tile.
        q_tile, longest = 1, min(longest, indices.shape[1])

    query_tiles = tile_walk.list_query_tiles(batch.q_lens, q_tile, out.device)
    splits = max(1, blocks(longest, policy.TILES_PER_SPAN * kv_tile))
    group = policy.group_size(len(query_tiles), splits * q_tile * heads * rank * 4)
    partial = out.new_empty((group, splits, q_tile * heads, rank), dtype=torch.float32)
    partial_lse = partial.new_empty(partial.shape[:3])

    pages = whole(cache), batch.page_table, batch.page_table.stride(0)
    masks = *tile_walk.mask_arguments(batch, window), *tile_walk.probe_arguments(probe)
    operands = join_queries(launch, q_latent, q_rope), *pages, *sparse, *masks, scale, query_tiles
    widths = heads, rank, rope_width, *policy.cover(rank + rope_width, rank), batch.page_size
    constants = *widths, q_tile, kv_tile, tiles.rows, tiles.columns, clamp
    for first in range(0, len(query_tiles), group):
        count = min(group, len(query_tiles) - first)
        grid = count * blocks(q_tile * heads, tiles.rows), splits
        launch(attend_kernel, grid, tiles, *operands, first, partial, partial_lse, *constants)
        merge_splits(launch, partial, partial_lse, query_tiles[first : first + count], batch, lse, out)
    return out
