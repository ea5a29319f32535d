"""FlashAttention for MLA's expanded prefill: each head has keys D + E wide and values V wide, with neither padded.

Triton's blocks are powers of two, so a key is held as two of them: its first `LEAD` columns, and a `TAIL` for the rest.
"""

from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import TileProbe
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.attention import masks, paged, softmax, splits, tiles
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, head_row_ptrs, kernel
from latentserve.kernels.triton.runtime.numerics import dot, load_columns, load_rows, round_to, soft_cap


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
    bias_values: tl.tensor,
    bias_layout: tl.tensor,
    visits: tl.tensor,
    visits_stride: tl.int64,
    sink_logits: tl.tensor,
    scale: tl.float32,
    query_tiles: tl.tensor,
    split_counts: tl.tensor,
    split_entries: tl.tensor,
    max_splits: tl.int32,
    mask_bits: tl.tensor,
    words_per_token: tl.int32,
    H: tl.constexpr,
    G: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    V: tl.constexpr,
    LEAD: tl.constexpr,
    TAIL: tl.constexpr,
    PADDED_V: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_TILE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program takes a block of one query tile's tokens, for one head, through all their keys."""
    DTYPE: tl.constexpr = keys_ptr.dtype.element_ty
    # Later tiles see more keys. Starting them first leaves the short ones to fill the card at the end.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    head = tl.program_id(1)
    block = tl.program_id(2)
    sequence, q_start, q_end = tiles.load_query_tile(query_tiles, tile)
    tokens = q_start + (block * BLOCK_M + tl.arange(0, BLOCK_M))
    row_mask = tokens < q_end

    query_rows = queries_ptr + (tokens.to(tl.int64) * H + head) * KEY_WIDTH
    lead = tl.arange(0, LEAD)
    value_columns = tl.arange(0, PADDED_V)
    q_lead = load_rows(query_rows, row_mask, lead, KEY_WIDTH)
    if TAIL:
        tail = LEAD + tl.arange(0, TAIL)
        q_tail = load_rows(query_rows, row_mask, tail, KEY_WIDTH)

    first_key = tl.load(cu_seqlens_k + sequence)
    if bias_values is not None:
        bias = masks.find_bias(bias_values, bias_layout, cu_seqlens_q, cu_seqlens_k, sequence)

    row_max, row_sum, acc = softmax.initial_state(sink_logits, tl.full((BLOCK_M,), head, tl.int32), row_mask, PADDED_V)
    # Addresses hoisted out of these loops would spill.
    for index in tl.range(tl.load(split_counts + tile), disable_licm=True):
        num_visits, split = splits.load_split(split_entries, tile * max_splits + index)
        for visit in tl.range(num_visits, disable_licm=True):
            start, stop, is_masked, is_full = splits.queued_key_tile(split, visit, KV_TILE)
            # This is one pass, unless a probe asks for a tile that is wider than the card can hold.
            for offset in range(0, KV_TILE, BLOCK_N):
                keys = tl.minimum(start + offset + tl.arange(0, BLOCK_N), stop - 1)  # the last fills any spare columns
                kv_heads = ((first_key + keys) * G + head // (H // G)).to(tl.uint32).to(tl.int64)
                key_rows = keys_ptr + kv_heads * KEY_WIDTH

                if bias_values is not None:
                    biases = masks.load_bias(bias, tokens, head, row_mask, start + offset, stop, None, BLOCK_N)
                scores = dot(q_lead, tl.trans(load_columns(key_rows, lead, KEY_WIDTH)), None)
                if TAIL:
                    scores = dot(q_tail, tl.trans(load_columns(key_rows, tail, KEY_WIDTH)), scores)
                scores *= scale
                if SOFTCAP is not None:
                    scores = soft_cap(scores, SOFTCAP)
                if bias_values is not None:
                    scores += biases
                if is_masked:
                    words = masks.tile_words(mask_bits, words_per_token, tokens, start, KV_TILE)
                    scores = masks.apply_mask(scores, words, row_mask, offset, KV_TILE)

                probabilities, alpha, row_max, row_sum = softmax.add_keys(scores, row_max, row_sum)
                values = load_columns(values_ptr + kv_heads * V, value_columns, V)
                acc = dot(round_to(probabilities, DTYPE), values, acc * alpha[:, None])
            if visits is not None:
                entry = visits + tile * visits_stride + start // KV_TILE * 2
                tiles.record_visit(entry, is_full, stop - start, head + block == 0)

    out_rows = head_row_ptrs(out_ptr, OUT_STRIDE, out_head_units, OUT_UNIT, tokens, head)
    lse_ptrs = None if lse_out is None else lse_out + tokens * lse_stride + head
    softmax.store_result(out_rows, lse_ptrs, row_mask, row_max, row_sum, acc, V)


def _with_a_page_for_each_key(batch: Batch) -> Batch:
    """Give the batch a page table in which its packed keys are pages of one token."""
    keys = torch.arange(max(batch.kv_lens), dtype=torch.int32, device=batch.cu_seqlens_k.device)
    return replace(batch, page_size=1, page_table=batch.cu_seqlens_k[:-1, None] + keys)


@implements(Ops.attend_expanded)
def attend_expanded(
    launch: Launcher,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    scale: float,
    q_latent: Tensor | None,
    window: int | None,
    softcap: float | None,
    sink_logits: Tensor | None,
    lse: Tensor | None,
    probe: TileProbe | None,
    clamp: bool,
    out: Tensor,
) -> None:
    queries, keys, values = (operand.flatten(0, -3) for operand in (queries, keys, values))
    if q_latent is not None:
        # The paged kernel shares each key tile among the heads, which a latent's width calls for.
        cache = torch.cat([values, keys], dim=2).to(launch.dtype).flatten(1)[:, None]
        operands = q_latent.flatten(0, -3), queries, cache, _with_a_page_for_each_key(batch), scale, keys.shape[1]
        paged.attend_grouped(launch, *operands, window, None, None, sink_logits, lse, probe, clamp, out)
        return
    _, heads, key_width = queries.shape
    value_width = values.shape[2]
    config = policy.expanded_attention_config(
        launch.card, launch.dtype.itemsize, key_width, value_width, biased=batch.bias is not None
    )
    q_tile, kv_tile = (probe.q_tile, probe.kv_tile) if probe else (config.block_m, config.block_n)
    tiling = policy.Tiling(q_tile, kv_tile, config.block_n)
    lead, tail = policy.split_width(key_width)
    listed = splits.list_splits(launch, batch, window, None, tiling, clamp)
    launch(
        attend_expanded_kernel,
        (len(listed.query_tiles), heads, cdiv(tiling.q_tile, config.block_m)),
        config,
        # Every query tile reads the keys and values again. Rounded once, they can go straight to the tensor cores.
        queries_ptr=queries.to(launch.dtype).contiguous(),
        keys_ptr=keys.to(launch.dtype).contiguous(),
        values_ptr=values.to(launch.dtype).contiguous(),
        **softmax.result_arguments(out, lse),
        **masks.bias_arguments(batch),
        **tiles.probe_arguments(probe),
        sink_logits=sink_logits,
        scale=scale * softmax.LOG2_E.value,
        **listed.arguments,
        split_counts=listed.counts,
        H=heads,
        G=keys.shape[1],
        KEY_WIDTH=key_width,
        V=value_width,
        LEAD=lead,
        TAIL=tail,
        PADDED_V=policy.padded(value_width),
        SOFTCAP=softcap and softcap * softmax.LOG2_E.value,  # in base 2, as the scores are
        KV_TILE=tiling.kv_tile,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
    )
