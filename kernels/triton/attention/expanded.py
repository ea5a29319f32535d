"""FlashAttention for MLA's expanded prefill: each head has keys D + E wide and values V wide, with neither padded."""

import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import TileProbe
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.attention import softmax, tiles
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, head_arguments, head_row_ptrs, kernel
from latentserve.kernels.triton.runtime.numerics import dot, load_rows, round_to, store_rows


@kernel
def attend_expanded_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    out_head_units: tl.int32,
    OUT_UNIT: tl.constexpr,
    lse_out: tl.tensor,
    lse_stride: tl.int64,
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
    H: tl.constexpr,
    G: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    V: tl.constexpr,
    LEAD: tl.constexpr,
    TAIL: tl.constexpr,
    PADDED_V: tl.constexpr,
    Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    CLAMP: tl.constexpr,
) -> None:
    """Each program takes a block of one query tile's tokens, for one head, through all their keys."""
    DTYPE: tl.constexpr = keys_ptr.dtype.element_ty
    # Later tiles see more keys. Starting them first leaves the short ones to fill the card at the end.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    head = tl.program_id(1)
    block = tl.program_id(2)
    sequence, first_row, q_start, q_end = tiles.locate_query_tile(query_tiles, tile, cu_seqlens_q, Q_TILE)
    tokens = q_start + (block * BLOCK_M + tl.arange(0, BLOCK_M))
    row_mask = tokens < q_end

    first_key = tl.load(cu_seqlens_k + sequence)
    kv_len = tl.load(cu_seqlens_k + sequence + 1) - first_key
    mask = visible_rows + 2 * first_key
    limit = tiles.causal_clamp(mask, None, tl.full((), 0, tl.int32), kv_len, q_start, q_end, CLAMP)
    bias = tiles.find_bias(bias_values, bias_layout + sequence * bias_layout_stride, first_row, kv_len)

    query_rows = queries_ptr + (tokens.to(tl.int64) * H + head) * KEY_WIDTH
    lead = tl.arange(0, LEAD)
    value_columns = tl.arange(0, PADDED_V)
    q_lead = load_rows(query_rows, row_mask, lead, KEY_WIDTH)
    if TAIL:
        tail = LEAD + tl.arange(0, TAIL)
        q_tail = load_rows(query_rows, row_mask, tail, KEY_WIDTH)

    row_max, row_sum, acc = softmax.empty_state(BLOCK_M, PADDED_V)
    for split_start in range(0, limit, tiles.TILES_PER_SPLIT * KV_TILE):
        num_visits, queue, full_tiles = tiles.classify_key_tiles(
            mask, None, split_start, limit, kv_len, q_start, q_end, CLAMP, KV_TILE
        )
        # Addresses hoisted out of the loop would spill.
        for visit in tl.range(num_visits, disable_licm=True):
            start, stop, is_full = tiles.queued_key_tile(queue, full_tiles, visit, split_start, limit, KV_TILE)
            # This is one pass, unless a probe asks for a tile that is wider than the card can hold.
            for offset in range(0, KV_TILE, BLOCK_N):
                keys = start + offset + tl.arange(0, BLOCK_N)
                key_mask = keys < stop
                kv_heads = (first_key + keys).to(tl.int64) * G + head // (H // G)
                key_rows = keys_ptr + kv_heads * KEY_WIDTH

                # With no branch between the dots, the probabilities stay in registers from one to the next.
                bias_and_mask = tiles.load_bias(bias, tokens, head, row_mask, keys, key_mask)
                if ~is_full | (start + offset + BLOCK_N > stop):
                    bias_and_mask = tiles.apply_mask(bias_and_mask, mask, tokens, keys, key_mask)
                scores = dot(q_lead, tl.trans(load_rows(key_rows, key_mask, lead, KEY_WIDTH)), None)
                if TAIL:
                    scores = dot(q_tail, tl.trans(load_rows(key_rows, key_mask, tail, KEY_WIDTH)), scores)
                scores = tl.fma(scores, scale, bias_and_mask)

                probabilities, alpha, row_max, row_sum = softmax.update(scores, row_max, row_sum)
                values = load_rows(values_ptr + kv_heads * V, key_mask, value_columns, V)
                acc = dot(round_to(probabilities, DTYPE), values, acc * alpha[:, None])
            if visits is not None:
                entry = visits + tile * visits_stride + start // KV_TILE * 2
                tiles.record_visit(entry, is_full, stop - start, head + block == 0)

    output, lse = softmax.finish(row_max, row_sum, acc)
    out_rows = head_row_ptrs(out_ptr, OUT_STRIDE, out_head_units, OUT_UNIT, tokens, head)
    store_rows(out_rows, row_mask, value_columns, V, output)
    if lse_out is not None:
        tl.store(lse_out + tokens * lse_stride + head, lse, mask=row_mask)


@implements(Ops.attend_expanded)
def attend_expanded(
    launch: Launcher,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    scale: float,
    window: int | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
) -> None:
    _, heads, key_width = queries.shape
    value_width = values.shape[2]
    config = policy.expanded_attention_config(launch.card, launch.dtype.itemsize, key_width, value_width)
    q_tile = probe.q_tile if probe else config.block_m
    kv_tile = probe.kv_tile if probe else config.block_n
    lead, tail = policy.split_width(key_width)
    query_tiles = tiles.list_query_tiles(launch, batch, q_tile)
    launch(
        attend_expanded_kernel,
        (len(query_tiles), heads, cdiv(q_tile, config.block_m)),
        config,
        # Every query tile reads the keys and values again. Rounded once, they can go straight to the tensor cores.
        queries_ptr=queries.to(launch.dtype).contiguous(),
        keys_ptr=keys.to(launch.dtype).contiguous(),
        values_ptr=values.to(launch.dtype).contiguous(),
        **head_arguments("out", out),
        lse_out=lse,
        lse_stride=0 if lse is None else lse.stride(0),
        **tiles.mask_arguments(launch, batch, window),
        **tiles.probe_arguments(probe),
        scale=scale,
        query_tiles=query_tiles,
        H=heads,
        G=keys.shape[1],
        KEY_WIDTH=key_width,
        V=value_width,
        LEAD=lead,
        TAIL=tail,
        PADDED_V=policy.padded(value_width),
        Q_TILE=q_tile,
        KV_TILE=kv_tile,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        CLAMP=clamp,
    )
