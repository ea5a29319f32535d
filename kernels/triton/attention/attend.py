"""Absorbed attention over the paged cache, for prompt, decode, windowed and sparse rows alike.

A program takes a block of (token, head) pairs of one group through their sequence's keys. Those heads read the same
columns, so a key tile is loaded once and feeds both products for the whole block.

Keys come in splits of a fixed size, which count from key 0 and are merged in order. For a short chunk each split has a
program of its own. For a prompt one program walks them all, and folds each into the first, so that its scratch does not
grow with the depth. The arithmetic is the same, and so are a token's bits.

A group's columns are held as two blocks. The lead is R rounded up to a power of two, and the tail is whatever remains.
With R = 216 and E = 168 they are 256 and 128 wide, with no padding: the lead's last 40 columns are rope, which the
first product needs and whose share of the second is dropped. Where the latent is only a value, the tail is the key.
"""

from collections.abc import Iterator
from itertools import takewhile

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.caches import Int8Cache, PagedCache
from latentserve.kernels.operands import TileProbe
from latentserve.kernels.triton.attention import softmax, tile_walk
from latentserve.kernels.triton.attention.join_queries import join_queries
from latentserve.kernels.triton.attention.merge import fold, merge_splits, store_stats
from latentserve.kernels.triton.attention.query_tiles import count_query_tiles, list_query_tiles, locate
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel, whole
from latentserve.kernels.triton.runtime.numerics import dot, load_rows, narrow, scaled, store_rows


@triton.jit
def load_keys(
    rows: tl.tensor,
    real: tl.tensor,
    columns: tl.tensor,
    scales: tl.tensor,
    R: tl.constexpr,
    E: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Under an int8 cache, `scales` point to each key's two."""
    keys = load_rows(rows, real, columns, R + E)
    if scales is not None:
        latent, rope = tl.load(scales, mask=real, other=0.0), tl.load(scales + 1, mask=real, other=0.0)
        keys = scaled(keys, tl.where(columns[None, :] < R, latent[:, None], rope[:, None]), DTYPE)
    return narrow(keys, DTYPE)


@kernel
def attend_kernel(
    queries_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    scales_ptr: tl.tensor,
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
    splits_each: tl.int32,
    states: tl.int32,
    mixed_ptr: tl.tensor,
    stats_ptr: tl.tensor,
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
    sequence, first_row, r0, r1 = locate(query_tiles, first_tile + tile, cu_seqlens_q, Q_TILE)
    own = block * ROWS + tl.arange(0, ROWS)
    tokens, heads = r0 + own // HEADS, group * HEADS + own % HEADS
    live = tokens < r1
    state = ((tile * states + tl.program_id(1)) * G + group) * (Q_TILE * HEADS) + block * ROWS
    rows = (r1 - r0) * HEADS - block * ROWS

    first_key = tl.load(cu_seqlens_k + sequence)
    kv_len = tl.load(cu_seqlens_k + sequence + 1) - first_key
    mask, pages = visible_rows + 2 * first_key, page_table + sequence * table_stride
    chosen = None if indices is None else indices + r0 * indices_stride
    count = kv_len if indices is None else top_k
    SPLIT: tl.constexpr = tile_walk.SPAN * KV_TILE
    begin = tl.program_id(1) * splits_each * SPLIT
    limit = tile_walk.find_limit(mask, chosen, begin, tl.where(r0 < r1, count, begin), (r0, r1), CLAMP)
    limit = tl.minimum(limit, begin + splits_each * SPLIT)
    store_stats(stats_ptr, state + tl.arange(0, ROWS), live, -float("inf"), 0.0)
    if (limit <= begin) | (rows <= 0):
        return

    query_rows, lead = queries_ptr + (tokens.to(tl.int64) * H + heads) * (R + E - UNSCORED), tl.arange(0, LEAD)
    if LEAD_IS_KEY:
        q_lead = load_rows(query_rows, live, lead, R + E)
    if TAIL:
        tail = TAIL_AT + tl.arange(0, TAIL)
        q_tail = load_rows(query_rows, live, tail - UNSCORED, R + E - UNSCORED)
    bias = tile_walk.find_bias(bias_values, bias_layout + sequence * layout_stride, first_row, kv_len)

    spare = tl.full((), 0, tl.int32)  # from the first split's state to that of each later one
    # Beside a large accumulator, addresses hoisted out of either loop would spill.
    for first in tl.range(begin, limit, SPLIT, disable_licm=True):
        turns, plan = tile_walk.classify(mask, chosen, first, limit, count, (r0, r1), CLAMP, KV_TILE)
        peak, total, mixed = softmax.begin(ROWS, LEAD)
        for turn in tl.range(turns, disable_licm=ROWS * LEAD >= 16_384):
            start, stop, full = tile_walk.take_turn(plan, turn, first, limit, KV_TILE)
            # One pass, unless a probe asks for a tile that is wider than the card can hold.
            for offset in range(0, KV_TILE, KEYS):
                places = start + offset + tl.arange(0, KEYS)
                keys, real = tile_walk.keys_at(places, places < stop, chosen)
                page = tl.load(pages + keys // PAGE, mask=real, other=0).to(tl.int64)
                stored = (page * PAGE + keys % PAGE) * G + group
                key_rows = cache_ptr + stored * (R + E)
                scales = None if scales_ptr is None else scales_ptr + 2 * stored

                scores = tile_walk.load_bias(bias, tokens, heads, live, keys, real)
                if TAIL:
                    k_tail = load_keys(key_rows, real, tail, scales, R, E, DTYPE)
                    scores = tl.fma(dot(q_tail, tl.trans(k_tail), None), scale, scores)
                # Mask the load as well as the score: an unused slot may hold NaN, and 0 * NaN is NaN.
                latent = load_keys(key_rows, real, lead, scales, R, E, DTYPE)
                if LEAD_IS_KEY:
                    scores = tl.fma(dot(q_lead, tl.trans(latent), None), scale, scores)
                # This branch also hides the last product from the others, so the compiler shares each among all warps.
                if ~full | (start + offset + KEYS > stop):
                    scores = tile_walk.hide(scores, mask, tokens, keys, real)

                weights, fade, peak, total = softmax.weigh(scores, peak, total)
                mixed = dot(narrow(weights, DTYPE), latent, mixed * fade[:, None])
            if visits is not None:
                visit = visits + (first_tile + tile) * visits_stride + start // KV_TILE * 2
                tile_walk.note_visit(visit, full, stop - start, group + block == 0)
        if turns > 0:
            tl.debug_barrier()
            pairs = spare + tl.arange(0, ROWS)
            store_rows(mixed_ptr + (state + pairs) * R, pairs < spare + rows, lead, R, mixed)
            store_stats(stats_ptr, state + pairs, pairs < spare + rows, peak, total)
            if spare > 0:
                fold(mixed_ptr + state * R, stats_ptr + state * 2, rows, Q_TILE * H, ROWS, R)
            spare = tl.full((), Q_TILE * H, tl.int32)


def attend(
    launch: Launcher,
    q_latent: Tensor | None,
    q_rope: Tensor,
    cache: PagedCache,
    batch: Batch,
    scale: float,
    groups: int,
    *,
    window: int | None,
    indices: Tensor | None,
    sink_logits: Tensor | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
) -> Tensor:
    (_, heads, rank), rope_width = out.shape, q_rope.shape[2]
    stored, scales = (cache.codes, whole(cache.scales)) if isinstance(cache, Int8Cache) else (cache, None)
    row, together = policy.cover_row(rank, rope_width, latent_is_key=q_latent is not None), heads // groups
    tiles = policy.absorbed_tiles(
        launch.card, launch.dtype.itemsize, together, row, indices is not None, scales is not None
    )
    q_tile = probe.q_tile if probe else policy.tokens_per_tile(tiles, together)
    kv_tile = probe.kv_tile if probe else tiles.columns
    longest = batch.key_capacity if batch.bucketed else max(batch.kv_lens)
    if indices is not None:
        # Each token has its own keys, so tokens cannot share a tile.
        q_tile, longest = 1, min(longest, indices.shape[1])

    queries = join_queries(launch, q_rope[..., :0] if q_latent is None else q_latent, q_rope)
    splits = max(1, blocks(longest, policy.TILES_PER_SPAN * kv_tile))
    query_tiles = list_query_tiles(launch, batch, q_tile)
    short_chunks = takewhile(lambda q_len: q_len <= policy.SHORT_CHUNK, batch.q_lens)  # a step has them first
    short = len(query_tiles) if batch.bucketed else count_query_tiles(short_chunks, q_tile)
    for some, programs in _launches(len(query_tiles), short, splits, q_tile * heads * rank * 4):
        states = max(programs, min(splits, 2))
        mixed = out.new_empty((len(some), states, q_tile * heads, rank), dtype=torch.float32)
        stats = mixed.new_empty((*mixed.shape[:3], 2))
        launch(
            attend_kernel,
            (len(some) * groups * blocks(q_tile * together, tiles.rows), programs),
            tiles,
            queries_ptr=queries,
            cache_ptr=whole(stored),
            scales_ptr=scales,
            page_table=batch.page_table,
            table_stride=batch.page_table.stride(0),
            indices=indices,
            indices_stride=0 if indices is None else indices.stride(0),
            top_k=0 if indices is None else indices.shape[1],
            **tile_walk.mask_arguments(launch, batch, window),
            **tile_walk.probe_arguments(probe),
            scale=scale,
            query_tiles=query_tiles,
            first_tile=some.start,
            splits_each=splits // programs,
            states=states,
            mixed_ptr=mixed,
            stats_ptr=stats,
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
        own = query_tiles[some.start : some.stop]
        merge_splits(launch, mixed, stats, programs, groups, own, batch, sink_logits, lse, out)
    return out


def _launches(count: int, short: int, splits: int, state_bytes: int) -> Iterator[tuple[range, int]]:
    """Runs of query tiles, and the programs that share each tile's keys. That is one, but for the first `short`."""
    for query_tiles, programs in ((range(short), splits), (range(short, count), 1)):
        at_once = policy.group_size(len(query_tiles), max(programs, 2) * state_bytes)
        for first in range(0, len(query_tiles), at_once):
            yield query_tiles[first : first + at_once], programs
