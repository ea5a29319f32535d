"""Building a step's batch on the GPU: its page table, slots and 2-vec mask, and the bias for a dense mask."""

import torch
import triton.language as tl
from torch import Tensor

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch, broadcast_mask, filter_value
from latentserve.kernels.dispatch import implements
from latentserve.kernels.operands import Seats
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, kernel
from latentserve.kernels.triton.runtime.numerics import round_to
from latentserve.kernels.triton.runtime.policy import LIST_CONFIG

FOREVER = tl.constexpr(masks.FOREVER)


@kernel
def lay_out_kernel(
    pages: tl.tensor,
    read_only: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    mask_length: tl.tensor,
    mask_rows: tl.tensor,
    pages_stride: tl.int64,
    mask_rows_stride: tl.int64,
    req_indices: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    page_table: tl.tensor,
    page_table_stride: tl.int64,
    slots: tl.tensor,
    visible_rows: tl.tensor,
    layer_window: tl.int32,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program takes some keys of one sequence. The first six arguments have a row for each running request."""
    sequence = tl.program_id(0)
    keys = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    req_index = tl.load(req_indices + sequence)
    first_key = tl.load(cu_seqlens_k + sequence)
    first_row = tl.load(cu_seqlens_q + sequence)
    end_row = tl.load(cu_seqlens_q + sequence + 1)
    kv_len = tl.load(cu_seqlens_k + sequence + 1) - first_key
    key_mask = keys < kv_len
    to_row = end_row - kv_len  # from a token's index in its sequence to its row in the batch

    page = tl.load(pages + req_index * pages_stride + keys // PAGE_SIZE, mask=key_mask, other=0)
    starts_page = key_mask & (keys % PAGE_SIZE == 0)
    tl.store(page_table + sequence * page_table_stride + keys // PAGE_SIZE, page, mask=starts_page)
    slot = tl.where(keys >= tl.load(read_only + req_index), page.to(tl.int64) * PAGE_SIZE + keys % PAGE_SIZE, -1)
    tl.store(slots + keys + to_row, slot, mask=key_mask & (keys + to_row >= first_row))
    num_padding_tokens = tl.where(kv_len == 0, end_row - first_row, 0)
    tl.store(slots + first_row + keys, -1, mask=keys < num_padding_tokens)

    # For its first `mask_length` keys, the request's own mask gives the rows. The others follow its window and sinks.
    is_given = key_mask & (keys < tl.load(mask_length + req_index))
    given_rows = mask_rows + req_index * mask_rows_stride + 2 * keys
    end = tl.where(keys < tl.load(sinks + req_index), FOREVER, keys + tl.load(window + req_index))
    end = tl.minimum(tl.where(is_given, tl.load(given_rows, mask=is_given), end), keys + layer_window)
    start = tl.where(is_given, tl.load(given_rows + 1, mask=is_given), keys)
    bounds = visible_rows + 2 * (first_key + keys)
    tl.store(bounds, tl.maximum(first_row, tl.minimum(end + to_row, end_row)).to(tl.int32), mask=key_mask)
    tl.store(bounds + 1, tl.maximum(first_row, tl.minimum(start + to_row, end_row)).to(tl.int32), mask=key_mask)


@implements(Ops.lay_out)
def lay_out(launch: Launcher, seats: Seats, seated: Tensor, batch: Batch) -> None:
    for window, visible_rows in batch.visible_rows.items():
        launch(
            lay_out_kernel,
            (len(seated), cdiv(max(*batch.kv_lens, *batch.q_lens), LIST_CONFIG.block_n)),
            LIST_CONFIG,
            **vars(seats),
            pages_stride=seats.pages.stride(0),
            mask_rows_stride=seats.mask_rows.stride(0),
            req_indices=seated,
            cu_seqlens_q=batch.cu_seqlens_q,
            cu_seqlens_k=batch.cu_seqlens_k,
            page_table=batch.page_table,
            page_table_stride=batch.page_table.stride(0),
            slots=batch.slots,
            visible_rows=visible_rows,
            layer_window=window or masks.FOREVER,
            PAGE_SIZE=batch.page_size,
            BLOCK=LIST_CONFIG.block_n,
        )


@kernel
def mask_to_bias_kernel(
    visible: tl.tensor,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    query_stride: tl.int64,
    key_stride: tl.int64,
    out_ptr: tl.tensor,
    size: tl.int64,
    num_heads: tl.int64,
    num_queries: tl.int64,
    num_keys: tl.int64,
    FILTER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The programs take blocks of the flat output in turn, in a grid-stride loop."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    while first < size:
        offsets = first + tl.arange(0, BLOCK)
        rows = offsets // num_keys
        keys = offsets % num_keys
        planes = rows // num_queries
        queries = rows % num_queries
        plane_starts = visible + (planes // num_heads * batch_stride + planes % num_heads * head_stride)
        is_visible = tl.load(plane_starts + queries * query_stride + keys * key_stride, mask=offsets < size)
        bias = tl.where(is_visible != 0, 0.0, tl.full((BLOCK,), FILTER, tl.float32))
        tl.store(out_ptr + offsets, round_to(bias, out_ptr.dtype.element_ty), mask=offsets < size)
        first += tl.num_programs(0).to(tl.int64) * BLOCK


@implements(Ops.mask_to_bias)
def mask_to_bias(
    launch: Launcher,
    visible: Tensor,
    shape: tuple[int, int, int, int],
    dtype: torch.dtype,
    max_programs: int,
    out: Tensor,
) -> None:
    visible = broadcast_mask(visible, shape)  # with a stride of 0 on each axis that is broadcast
    batch_stride, head_stride, query_stride, key_stride = visible.stride()
    _, num_heads, num_queries, num_keys = out.shape
    launch(
        mask_to_bias_kernel,
        (min(cdiv(out.numel(), LIST_CONFIG.block_n), max_programs),),
        LIST_CONFIG,
        visible=visible.view(torch.uint8),
        batch_stride=batch_stride,
        head_stride=head_stride,
        query_stride=query_stride,
        key_stride=key_stride,
        out_ptr=out,
        size=out.numel(),
        num_heads=num_heads,
        num_queries=num_queries,
        num_keys=num_keys,
        FILTER=filter_value(out.dtype),
        BLOCK=LIST_CONFIG.block_n,
    )
