"""A step's pages, slots and masks, worked out from its sequences' seats. A program takes some keys of one sequence."""

import triton.language as tl
from torch import Tensor

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Seats
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel
from latentserve.kernels.triton.runtime.policy import FLAT_TILES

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
    mask_stride: tl.int64,
    seated: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.int64,
    slots: tl.tensor,
    visible_rows: tl.tensor,
    layer_window: tl.int32,
    PAGE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    sequence, keys = tl.program_id(0), tl.program_id(1).to(tl.int64) * STEP + tl.arange(0, STEP)
    seat, first_key = tl.load(seated + sequence), tl.load(cu_seqlens_k + sequence)
    first_row, end_row = tl.load(cu_seqlens_q + sequence), tl.load(cu_seqlens_q + sequence + 1)
    kv_len = tl.load(cu_seqlens_k + sequence + 1) - first_key
    real, shift = keys < kv_len, end_row - kv_len  # from a token's place to its row

    page = tl.load(pages + seat * pages_stride + keys // PAGE, mask=real, other=0)
    tl.store(page_table + sequence * table_stride + keys // PAGE, page, mask=real & (keys % PAGE == 0))
    slot = tl.where(keys >= tl.load(read_only + seat), page.to(tl.int64) * PAGE + keys % PAGE, -1)
    tl.store(slots + keys + shift, slot, mask=real & (keys + shift >= first_row))
    tl.store(slots + first_row + keys, -1, mask=keys < tl.where(kv_len == 0, end_row - first_row, 0))

    is_given, own_rows = real & (keys < tl.load(mask_length + seat)), mask_rows + seat * mask_stride + 2 * keys
    end = tl.where(keys < tl.load(sinks + seat), FOREVER, keys + tl.load(window + seat))
    end = tl.minimum(tl.where(is_given, tl.load(own_rows, mask=is_given), end), keys + layer_window)
    start = tl.where(is_given, tl.load(own_rows + 1, mask=is_given), keys)
    bounds = visible_rows + 2 * (first_key + keys)
    tl.store(bounds, tl.maximum(first_row, tl.minimum(end + shift, end_row)).to(tl.int32), mask=real)
    tl.store(bounds + 1, tl.maximum(first_row, tl.minimum(start + shift, end_row)).to(tl.int32), mask=real)


def lay_out(launch: Launcher, seats: Seats, seated: Tensor, batch: Batch) -> None:
    for window, visible_rows in batch.visible_rows.items():
        launch(
            lay_out_kernel,
            (len(seated), blocks(max(*batch.kv_lens, *batch.q_lens), FLAT_TILES.columns)),
            FLAT_TILES,
            **vars(seats),
            pages_stride=seats.pages.stride(0),
            mask_stride=seats.mask_rows.stride(0),
            seated=seated,
            cu_seqlens_q=batch.cu_seqlens_q,
            cu_seqlens_k=batch.cu_seqlens_k,
            page_table=batch.page_table,
            table_stride=batch.page_table.stride(0),
            slots=batch.slots,
            visible_rows=visible_rows,
            layer_window=window or masks.FOREVER,
            PAGE=batch.page_size,
            STEP=FLAT_TILES.columns,
        )
