"""Absorbed attention over the paged cache, for prompt, decode, windowed and sparse rows alike.

A program takes a block of (token, head) pairs of one group through one split of their sequence's keys. Those heads read
the same columns, so a key tile is loaded once and feeds both products for the whole block. Splits have a fixed size,
count from key 0 and are merged in order: a token has the same bits in a long prompt and alone in a decode step.

A group's columns are held as two blocks. The lead is R rounded up to a power of two, and the tail is whatever remains.
With R = 216 and E = 168 they are 256 and 128 wide, with no padding: the lead's last 40 columns are rope, which the
first product needs and whose share of the second is dropped. Where the latent is only a value, the tail is the key.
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
    G: tl.constexpr,
    R: tl.constexpr,
    E: tl.constexpr,
    LEAD: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_AT: tl.constexpr,
    LEAD_IS_KEY: tl.constexpr,
    PAGE: tl.constexpr,
    Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CLAMP: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = queries_ptr.dtype.element_ty
    HEADS: tl.constexpr = H // G
    UNSCORED: tl.constexpr = 0 if LEAD_IS_KEY else R  # the columns before those that a query has
    # The blocks of one query tile are neighbours in the grid, so they find each other's keys in L2.
    BLOCKS: tl.constexpr = (Q_TILE * HEADS + ROWS - 1) // ROWS
    tile, group, block = tl.program_id(0) // (G * BLOCKS), tl.program_id(0) // BLOCKS % G, tl.program_id(0) % BLOCKS
    split = tl.program_id(1)
    sequence, first_token, r0, r1 = tile_walk.locate(query_tiles, first_tile + tile, cu_seqlens_q, Q_TILE)
    own = block * ROWS + tl.arange(0, ROWS)
    tokens, heads = r0 + own // HEADS, group * HEADS + own % HEADS
    pairs = own if G == 1 else own // HEADS * H + heads  # counted through all groups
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
    if (turns == 0) | (r0 + block * ROWS // HEADS >= r1):
        tl.store(partial_lse_ptr + places_out, -float("inf"), mask=live)
        return

    query_rows, lead = queries_ptr + (r0.to(tl.int64) * H + pairs) * (R + E - UNSCORED), tl.arange(0, LEAD)
    if LEAD_IS_KEY:
        q_lead = load_rows(query_rows, live, lead, R + E)
    if TAIL:
        tail = TAIL_AT + tl.arange(0, TAIL)
        q_tail = load_rows(query_rows, live, tail - UNSCORED, R + E - UNSCORED)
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
            key_rows = cache_ptr + ((page * PAGE + keys % PAGE) * G + group) * (R + E)

            scores = tile_walk.load_bias(bias, first_token + own // HEADS, heads, live, keys, real)
            if TAIL:
                k_tail = narrow(load_rows(key_rows, real, tail, R + E), DTYPE)
                scores = tl.fma(dot(q_tail, tl.trans(k_tail), None), scale, scores)
            # Mask the load as well as the score: an unused slot may hold NaN, and 0 * NaN is NaN.
            latent = narrow(load_rows(key_rows, real, lead, R + E), DTYPE)
            if LEAD_IS_KEY:
                scores = tl.fma(dot(q_lead, tl.trans(latent), None), scale, scores)
            # This branch also hides the last product from the first two, so the compiler shares each among all warps.
            if ~full | (start + offset + KEYS > stop):
                scores = tile_walk.hide(scores, mask, tokens, keys, real)

            weights, fade, peak, total = softmax.weigh(scores, peak, total)
            mixed = dot(narrow(weights, DTYPE), latent, mixed * fade[:, None])
        if visits is not None:
            visit = visits + (first_tile + tile) * visits_stride + start // KV_TILE * 2
            tile_walk.note_visit(visit, full, stop - start, group + block == 0)

    result, lse = softmax.finish(peak, total, mixed)
    store_rows(partial_ptr + places_out * R, live, lead, R, result)
    tl.store(partial_lse_ptr + places_out, lse, mask=live)


def attend(
    launch: Launcher,
    q_latent: Tensor | None,
    q_rope: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    groups: int,
    *,
    window: int | None,
    indices: Tensor | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
) -> Tensor:
    (_, heads, rank), rope_width = out.shape, q_rope.shape[2]
    row, together = policy.cover_row(rank, rope_width, latent_is_key=q_latent is not None), heads // groups
    tiles = policy.absorbed_tiles(launch.card, launch.dtype.itemsize, together, row, indices is not None)
    q_tile = probe.q_tile if probe else policy.tokens_per_tile(tiles, together)
    kv_tile, longest = probe.kv_tile if probe else tiles.columns, max(batch.kv_lens)
    if indices is not None:
        # Each token has its own keys, so tokens cannot share a tile.
        q_tile, longest = 1, min(longest, indices.shape[1])

    query_tiles = tile_walk.list_query_tiles(batch.q_lens, q_tile, out.device)
    splits = max(1, blocks(longest, policy.TILES_PER_SPAN * kv_tile))
    at_once = policy.group_size(len(query_tiles), splits * q_tile * heads * rank * 4)
    partial = out.new_empty((at_once, splits, q_tile * heads, rank), dtype=torch.float32)
    partial_lse = partial.new_empty(partial.shape[:3])
    queries = join_queries(launch, q_rope[..., :0] if q_latent is None else q_latent, q_rope)
    for first in range(0, len(query_tiles), at_once):
        some = query_tiles[first : first + at_once]
        launch(
            attend_kernel,
            (len(some) * groups * blocks(q_tile * together, tiles.rows), splits),
            tiles,
            queries_ptr=queries,
            cache_ptr=whole(cache),
            page_table=batch.page_table,
            table_stride=batch.page_table.stride(0),
            indices=indices,
            indices_stride=0 if indices is None else indices.stride(0),
            top_k=0 if indices is None else indices.shape[1],
            **tile_walk.mask_arguments(batch, window),
            **tile_walk.probe_arguments(probe),
            scale=scale,
            query_tiles=query_tiles,
            first_tile=first,
            partial_ptr=partial,
            partial_lse_ptr=partial_lse,
            H=heads,
            G=groups,
            R=rank,
            E=rope_width,
            LEAD=row.lead,
            TAIL=row.tail,
            TAIL_AT=row.tail_at,
            LEAD_IS_KEY=row.lead_is_key,
            PAGE=batch.page_size,
            Q_TILE=q_tile,
            KV_TILE=kv_tile,
            ROWS=tiles.rows,
            KEYS=tiles.columns,
            CLAMP=clamp,
        )
        merge_splits(launch, partial, partial_lse, some, batch, lse, out)
    return out
