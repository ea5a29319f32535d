"""Attention over the paged KV cache: absorbed MLA and GQA, for prefill, decode, sliding windows and sparse rows alike.

A program takes a block of (token, head) pairs of one group, the heads that share a KV head, through their sequence's
keys. So a key tile is loaded once, and feeds both dots for the whole block.

    tiles.py      cuts the step's tokens into query tiles               once a step
    splits.py     lists the key tiles that each of those visits         once a step
    schedule.py   shares that work among programs                       once a step
    paged.py      attends, with `softmax.py` and `masks.py`
    merge.py      merges the splits that went to different programs

A token has the same bits in any batch, in a prompt or in decode. Its key tiles and splits count from key 0, each
split's output is rounded to the dtype of `tl.dot`'s operands, and splits are merged in key order, whether here or in
`merge.py`. Only the height of a block follows the step, and no sum depends on it.

A group's columns are held as two blocks. The lead is R rounded up to a power of two, and the tail is whatever remains.
With R = 216 and E = 168 they are 256 and 128 wide, with no padding: the lead's last 40 columns are RoPE's. The QK dot
needs them, and their part of the PV dot is dropped. In GQA the lead is the value, and the tail is the key.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.caches import Int8Cache, PagedCache
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Support, TileProbe
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.attention import masks, merge, schedule, softmax, splits, tiles
from latentserve.kernels.triton.attention.queries import join_queries, round_queries
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import (
    Launcher,
    cdiv,
    contiguous_cache,
    head_arguments,
    head_row_ptrs,
    kernel,
)
from latentserve.kernels.triton.runtime.numerics import (
    dequantize_int8,
    dot,
    load_columns,
    load_rows,
    round_to,
    store_rows,
)


@triton.jit
def find_slots(pages: tl.tensor, keys: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Look up the cache rows of some keys in their sequence's page table."""
    keys = keys.to(tl.uint32)  # which divide by a shift
    page = tl.load(pages + keys // PAGE_SIZE).to(tl.uint32)
    return (page * PAGE_SIZE + keys % PAGE_SIZE).to(tl.int64)


@triton.jit
def load_keys(
    key_rows: tl.tensor,
    columns: tl.tensor,
    scale_ptrs: tl.tensor,
    R: tl.constexpr,
    E: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Load some columns of a key tile. For an int8 cache, `scale_ptrs` point to each key's two scales."""
    keys = load_columns(key_rows, columns, R + E)
    if scale_ptrs is not None:
        scales = tl.where(columns[None, :] < R, tl.load(scale_ptrs)[:, None], tl.load(scale_ptrs + 1)[:, None])
        keys = dequantize_int8(keys, scales, DTYPE)
    return round_to(keys, DTYPE)


@kernel
def attend_kernel(
    # Operands
    queries_ptr: tl.tensor,
    QUERIES_STRIDE: tl.constexpr,
    queries_head_units: tl.int32,
    QUERIES_UNIT: tl.constexpr,
    cache_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    page_table: tl.tensor,
    page_table_stride: tl.int32,
    indices: tl.tensor,
    indices_stride: tl.int64,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    bias_values: tl.tensor,
    bias_layout: tl.tensor,
    sink_logits: tl.tensor,
    scale: tl.float32,
    # The step's lists
    items: tl.tensor,
    query_tiles: tl.tensor,
    split_entries: tl.tensor,
    max_splits: tl.int32,
    mask_bits: tl.tensor,
    words_per_token: tl.int32,
    # Scratch
    rounded_queries_ptr: tl.tensor,
    partial_outputs_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    first_own_row: tl.int32,
    totals_ptr: tl.tensor,
    total_stats_ptr: tl.tensor,
    # Results
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    out_head_units: tl.int32,
    OUT_UNIT: tl.constexpr,
    lse_out: tl.tensor,
    lse_stride: tl.int64,
    visits: tl.tensor,
    visits_stride: tl.int64,
    # Shapes and tiles
    H: tl.constexpr,
    G: tl.constexpr,
    R: tl.constexpr,
    E: tl.constexpr,
    LEAD: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_START: tl.constexpr,
    LEAD_IS_KEY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    KV_TILE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
) -> None:
    """The programs take turns at the schedule's items, each of which has `BLOCKS` blocks of pairs for each group."""
    DTYPE: tl.constexpr = partial_outputs_ptr.dtype.element_ty
    KEY_START: tl.constexpr = 0 if LEAD_IS_KEY else R  # the first column of a cache row that a query has
    own_row = tl.program_id(0) * BLOCK_M  # this program's first in the scratch

    # Beside a large accumulator, addresses hoisted out of these loops would spill.
    for turn in tl.range(tl.program_id(0), tl.load(items) * (G * BLOCKS), tl.num_programs(0), disable_licm=True):
        # An item's blocks run side by side, so they find each other's keys in L2.
        tile, first_split, end_split, first_slot = schedule.load_item(items, turn // (G * BLOCKS))
        group = turn // BLOCKS % G
        first_pair = turn % BLOCKS * BLOCK_M

        sequence, q_start, q_end = tiles.load_query_tile(query_tiles, tile)
        pairs_in_group = (q_end - q_start) * (H // G)
        num_rows = tl.minimum(pairs_in_group - first_pair, BLOCK_M)
        rows = tl.arange(0, BLOCK_M)
        row_mask = rows < num_rows
        tokens, heads = tiles.tokens_and_heads(q_start, group, first_pair + rows, H // G)
        query_rows = head_row_ptrs(queries_ptr, QUERIES_STRIDE, queries_head_units, QUERIES_UNIT, tokens, heads)
        if rounded_queries_ptr is not None:
            query_rows = round_queries(query_rows, row_mask, rounded_queries_ptr + (own_row + rows) * E, E)
        lead = tl.arange(0, LEAD)
        if LEAD_IS_KEY:
            q_lead = load_rows(query_rows, row_mask, lead, R + E)
        if TAIL:
            tail = TAIL_START + tl.arange(0, TAIL)
            q_tail = load_rows(query_rows, row_mask, tail - KEY_START, R + E - KEY_START)
        selected = None if indices is None else indices + q_start * indices_stride
        if bias_values is not None:
            bias = masks.find_bias(bias_values, bias_layout, cu_seqlens_q, cu_seqlens_k, sequence)

        for index in tl.range(first_split, end_split, disable_licm=True):
            num_visits, split = splits.load_split(split_entries, tile * max_splits + index)
            row_max, row_sum, acc = softmax.empty_state(BLOCK_M, LEAD)
            for visit in tl.range(num_visits, disable_licm=True):
                start, stop, is_masked, is_full = splits.queued_key_tile(split, visit, KV_TILE)
                # This is one pass, unless a probe asks for a tile that is wider than the card can hold.
                for offset in range(0, KV_TILE, BLOCK_N):
                    # Columns past the end repeat the last key, as an unused slot may hold NaN, and 0 * NaN is NaN.
                    keys = tl.minimum(start + offset + tl.arange(0, BLOCK_N), stop - 1)
                    if indices is not None:
                        keys = tl.load(selected + keys)
                    slots = find_slots(page_table + sequence * page_table_stride, keys, PAGE_SIZE)
                    key_rows = cache_ptr + group * (R + E) + slots * (G * (R + E))
                    scale_ptrs = None if scales_ptr is None else scales_ptr + 2 * (slots * G + group)

                    if bias_values is not None:
                        biases = masks.load_bias(bias, tokens, heads, row_mask, start + offset, stop, selected, BLOCK_N)
                    latent = load_keys(key_rows, lead, scale_ptrs, R, E, DTYPE)
                    if TAIL:
                        k_tail = load_keys(key_rows, tail, scale_ptrs, R, E, DTYPE)
                        scores = dot(q_tail, tl.trans(k_tail), None) * scale
                    if LEAD_IS_KEY:
                        lead_scores = dot(q_lead, tl.trans(latent), None)
                        scores = tl.fma(lead_scores, scale, scores) if TAIL else lead_scores * scale
                    if bias_values is not None:
                        scores += biases
                    # This branch also keeps the compiler from chaining the PV dot to QK's, so all warps share each dot.
                    if is_masked:
                        words = masks.tile_words(mask_bits, words_per_token, tokens, start, KV_TILE)
                        scores = masks.apply_mask(scores, words, row_mask, offset, KV_TILE)

                    probabilities, alpha, row_max, row_sum = softmax.add_keys(scores, row_max, row_sum)
                    acc = dot(round_to(probabilities, DTYPE), latent, acc * alpha[:, None])
                if visits is not None:
                    entry = visits + tile * visits_stride + start // KV_TILE * 2
                    tiles.record_visit(entry, is_full, stop - start, group + first_pair == 0)

            # If programs share the tile's splits, this one goes to its slots in the scratch, for `merge_kernel`.
            # Otherwise it goes to this program's own rows there.
            output, lse = softmax.finish(row_max, row_sum, acc)
            slot_row = first_slot * H + group * pairs_in_group + first_pair
            partial_row = tl.where(first_slot >= 0, slot_row, first_own_row + own_row)
            store_rows(partial_outputs_ptr + partial_row * R + rows * R, row_mask, lead, R, output)
            tl.store(partial_lse_ptr + partial_row + rows, lse, mask=row_mask)
            if first_slot < 0:
                tl.debug_barrier()
                # The registers have no room for a second accumulator, so it is merged a few rows at a time.
                for first_row in tl.range(0, num_rows, MERGE_ROWS, disable_licm=True):
                    few = first_row + tl.arange(0, MERGE_ROWS)
                    few_tokens, few_heads = tiles.tokens_and_heads(q_start, group, first_pair + few, H // G)
                    merge.add_to_total(
                        merge.row_ptrs(partial_outputs_ptr, partial_lse_ptr, partial_row + few, R, 1),
                        merge.row_ptrs(totals_ptr, total_stats_ptr, own_row + few, R, 2),
                        head_row_ptrs(out_ptr, OUT_STRIDE, out_head_units, OUT_UNIT, few_tokens, few_heads),
                        None if lse_out is None else lse_out + few_tokens * lse_stride + few_heads,
                        softmax.initial_state(sink_logits, few_heads, few < num_rows, LEAD),
                        few < num_rows,
                        index > 0,
                        index == end_split - 1,
                        R,
                    )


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
    num_tokens, heads, rank = out.shape
    rope_width = q_rope.shape[2]
    heads_per_group = heads // groups
    cache_rows = contiguous_cache(cache.codes if isinstance(cache, Int8Cache) else cache)
    cache_scales = contiguous_cache(cache.scales) if isinstance(cache, Int8Cache) else None
    columns = policy.key_blocks(rank, rope_width, latent_is_key=q_latent is not None)
    config = policy.paged_attention_config(
        launch.card,
        launch.dtype.itemsize,
        heads_per_group,
        columns,
        prompt=max(batch.q_lens) > policy.MAX_SHORT_CHUNK,
        biased=batch.bias is not None,
        sparse=indices is not None,
        int8=cache_scales is not None,
    )
    tiling = policy.paged_tiling(config, heads_per_group, columns)
    if probe:
        tiling = tiling._replace(q_tile=probe.q_tile, kv_tile=probe.kv_tile)
    if indices is not None:
        tiling = tiling._replace(q_tile=1)  # each token has its own keys, so tokens cannot share a tile
    blocks = cdiv(tiling.q_tile * heads_per_group, config.block_m)

    listed = splits.list_splits(launch, batch, window, indices, tiling, clamp)
    max_splits = listed.entries.shape[1]
    num_slots = policy.rows_within_scratch(num_tokens * max_splits, heads * rank * launch.dtype.itemsize)
    work = schedule.build_schedule(launch, listed, groups * blocks, num_slots)
    num_programs = policy.persistent_programs(launch.card, (len(work.items) - 1) * groups * blocks)

    own_rows = num_programs * config.block_m
    scratch = merge.Scratch.allocate(launch, num_slots * heads, own_rows, rank)
    if q_latent is None:
        queries = q_rope
        rounded_queries = q_rope.new_empty((own_rows, rope_width), dtype=launch.dtype)
    else:
        queries = join_queries(launch, q_latent, q_rope)
        rounded_queries = None
    launch(
        attend_kernel,
        (num_programs,),
        config,
        **head_arguments("queries", queries),
        cache_ptr=cache_rows,
        scales_ptr=cache_scales,
        page_table=batch.page_table,
        page_table_stride=batch.page_table.stride(0),
        **splits.selection_arguments(indices),
        **masks.bias_arguments(batch),
        sink_logits=sink_logits,
        scale=scale * softmax.LOG2_E.value,
        items=work.items,
        **listed.arguments,
        rounded_queries_ptr=rounded_queries,
        **scratch._asdict(),
        **softmax.result_arguments(out, lse),
        **tiles.probe_arguments(probe),
        H=heads,
        G=groups,
        R=rank,
        E=rope_width,
        LEAD=columns.lead,
        TAIL=columns.tail,
        TAIL_START=columns.tail_start,
        LEAD_IS_KEY=columns.lead_is_key,
        PAGE_SIZE=batch.page_size,
        KV_TILE=tiling.kv_tile,
        BLOCKS=blocks,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        MERGE_ROWS=policy.rows_merged_at_once(config, columns.lead),
    )
    merge.merge_splits(launch, work.merges, listed.query_tiles, scratch, groups, sink_logits, lse, out)
