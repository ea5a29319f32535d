"""Expanded attention: each head has its own keys, D + E wide, and values, V wide. Neither is padded to the other."""

import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import TileProbe
from latentserve.kernels.triton.attention import softmax, tile_walk
from latentserve.kernels.triton.attention.query_tiles import list_query_tiles, locate
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, head_rows, kernel, strided
from latentserve.kernels.triton.runtime.numerics import dot, load_rows, narrow, store_rows


@kernel
def attend_expanded_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    out_step: tl.int32,
    OUT_UNIT: tl.constexpr,
    lse_out: tl.tensor,
    lse_stride: tl.int64,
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
    H: tl.constexpr,
    G: tl.constexpr,
    WIDTH: tl.constexpr,
    V: tl.constexpr,
    LEAD: tl.constexpr,
    TAIL: tl.constexpr,
    VALUES: tl.constexpr,
    Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    CLAMP: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = keys_ptr.dtype.element_ty
    # Later tiles see more keys. Starting them first leaves the short ones to fill the card at the end.
    tile, head, block = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    sequence, first_row, r0, r1 = locate(query_tiles, tile, cu_seqlens_q, Q_TILE)
    within = block * ROWS + tl.arange(0, ROWS)
    tokens, live = r0 + within, r0 + within < r1

    first_key = tl.load(cu_seqlens_k + sequence)
    kv_len = tl.load(cu_seqlens_k + sequence + 1) - first_key
    mask, layout = visible_rows + 2 * first_key, bias_layout + sequence * layout_stride
    limit = tile_walk.find_limit(mask, None, tl.full((), 0, tl.int32), kv_len, (r0, r1), CLAMP)
    bias = tile_walk.find_bias(bias_values, layout, first_row, kv_len)

    query_rows = queries_ptr + (tokens.to(tl.int64) * H + head) * WIDTH
    lead, channels = tl.arange(0, LEAD), tl.arange(0, VALUES)
    q_lead = load_rows(query_rows, live, lead, WIDTH)
    if TAIL:
        tail = LEAD + tl.arange(0, TAIL)
        q_tail = load_rows(query_rows, live, tail, WIDTH)

    peak, total, mixed = softmax.begin(ROWS, VALUES)
    for first in range(0, limit, tile_walk.SPAN * KV_TILE):
        turns, plan = tile_walk.classify(mask, None, first, limit, kv_len, (r0, r1), CLAMP, KV_TILE)
        # Addresses hoisted out of the loop would spill.
        for turn in tl.range(turns, disable_licm=True):
            start, stop, full = tile_walk.take_turn(plan, turn, first, limit, KV_TILE)
            # One pass, unless a probe asks for a tile that is wider than the card can hold.
            for offset in range(0, KV_TILE, KEYS):
                keys = start + offset + tl.arange(0, KEYS)
                real, key_heads = keys < stop, (first_key + keys).to(tl.int64) * G + head // (H // G)
                key_rows = keys_ptr + key_heads * WIDTH

                # With no branch between the products, the weights stay in registers from one to the next.
                offsets = tile_walk.load_bias(bias, tokens, head, live, keys, real)
                if ~full | (start + offset + KEYS > stop):
                    offsets = tile_walk.hide(offsets, mask, tokens, keys, real)
                scores = dot(q_lead, tl.trans(load_rows(key_rows, real, lead, WIDTH)), None)
                if TAIL:
                    scores = dot(q_tail, tl.trans(load_rows(key_rows, real, tail, WIDTH)), scores)
                scores = tl.fma(scores, scale, offsets)

                weights, fade, peak, total = softmax.weigh(scores, peak, total)
                values = load_rows(values_ptr + key_heads * V, real, channels, V)
                mixed = dot(narrow(weights, DTYPE), values, mixed * fade[:, None])
            if visits is not None:
                visit = visits + tile * visits_stride + start // KV_TILE * 2
                tile_walk.note_visit(visit, full, stop - start, head + block == 0)

    result, lse = softmax.finish(peak, total, mixed)
    store_rows(head_rows(out_ptr, OUT_STRIDE, out_step, OUT_UNIT, tokens, head), live, channels, V, result)
    if lse_out is not None:
        tl.store(lse_out + tokens * lse_stride + head, lse, mask=live)


def attend_expanded(
    launch: Launcher,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    scale: float,
    *,
    window: int | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
) -> Tensor:
    (_, heads, width), value_width = queries.shape, values.shape[2]
    tiles = policy.expanded_tiles(launch.card, launch.dtype.itemsize, width, value_width)
    q_tile, kv_tile = (probe.q_tile, probe.kv_tile) if probe else (tiles.rows, tiles.columns)
    # Every query tile reads the keys and values again. Rounded once, they can go straight to the tensor cores.
    inputs = (x.to(launch.dtype).contiguous() for x in (queries, keys, values))

    query_tiles, (lead, tail) = list_query_tiles(launch, batch, q_tile), policy.cover(width)
    launch(
        attend_expanded_kernel,
        (len(query_tiles), heads, blocks(q_tile, tiles.rows)),
        tiles,
        *inputs,
        *strided(out),
        lse_out=lse,
        lse_stride=0 if lse is None else lse.stride(0),
        **tile_walk.mask_arguments(launch, batch, window),
        **tile_walk.probe_arguments(probe),
        scale=scale,
        query_tiles=query_tiles,
        H=heads,
        G=keys.shape[1],
        WIDTH=width,
        V=value_width,
        LEAD=lead,
        TAIL=tail,
        VALUES=policy.padded(value_width),
        Q_TILE=q_tile,
        KV_TILE=kv_tile,
        ROWS=tiles.rows,
        KEYS=tiles.columns,
        CLAMP=clamp,
    )
    return out
