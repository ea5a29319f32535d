"""A packed batch on the CPU: the kernels that fill in its metadata, and the helpers with which others read it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.batch import Batch, broadcast_mask, filter_value
from latentserve.kernels.cpu.runtime.arguments import Null
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import IntPointer, Pointer, is_given, row
from latentserve.kernels.cpu.simd.vector import LANES, if_less, load, store
from latentserve.kernels.dispatch import implements
from latentserve.kernels.masks import FOREVER
from latentserve.kernels.operands import Seats
from latentserve.kernels.ops import Ops


class BatchView(NamedTuple):
    """A `Batch` with one window's mask, as attention and the indexer take it."""

    cu_seqlens_q: Pointer
    cu_seqlens_k: Pointer
    page_table: IntPointer  # without one, the keys are packed one after another
    page_bits: int  # the log2 of the page size
    visible_rows: Pointer
    bias: Pointer
    bias_layout: Pointer

    @classmethod
    def of(cls, batch: Batch, window: int | None, paged: bool = True) -> "BatchView":
        if paged and batch.page_size & (batch.page_size - 1):
            raise ValueError(f"The cpu backend needs a page size that is a power of two, not {batch.page_size}.")
        return cls(
            cu_seqlens_q=batch.cu_seqlens_q,
            cu_seqlens_k=batch.cu_seqlens_k,
            page_table=batch.page_table if paged else None,
            page_bits=batch.page_size.bit_length() - 1 if paged else 0,
            visible_rows=batch.visible_rows[window],
            bias=batch.bias.values if batch.bias else None,
            bias_layout=batch.bias.layout if batch.bias else Null(torch.int64),
        )


@inline
def kv_len_of(batch: BatchView, sequence: int) -> int:
    return batch.cu_seqlens_k[sequence + 1] - batch.cu_seqlens_k[sequence]


@inline
def slot_of(batch: BatchView, sequence: int, key: int) -> int:
    """Return the cache row of a sequence's key."""
    page = row(batch.page_table, sequence)[key >> batch.page_bits]
    return (page << batch.page_bits) + (key & ((1 << batch.page_bits) - 1))


@inline
def has_bias(batch: BatchView, sequence: int) -> bool:
    return is_given(batch.bias) and row(batch.bias_layout, sequence)[0] >= 0


@inline
def bias_row(batch: BatchView, sequence: int, token: int, head: int) -> Pointer:
    """Return the biases of one query and head, for each of the sequence's keys."""
    layout = row(batch.bias_layout, sequence)
    query = token - batch.cu_seqlens_q[sequence]
    return batch.bias + (layout[0] + head * layout[1] + query * kv_len_of(batch, sequence))


class QueryTilesArgs(NamedTuple):
    cu_seqlens_q: Pointer
    sequences: int
    q_tile: int
    tiles: Pointer
    max_tiles: int


def query_tiles_kernel(a: QueryTilesArgs, task: int, scratch: int) -> None:
    tile = 0
    for sequence in range(a.sequences):
        end = a.cu_seqlens_q[sequence + 1]
        for first in range(a.cu_seqlens_q[sequence], end, a.q_tile):
            entry = row(a.tiles, tile)
            entry[0] = sequence
            entry[1] = first
            entry[2] = min(first + a.q_tile, end)
            tile += 1
    for unused in range(tile, a.max_tiles):
        entry = row(a.tiles, unused)
        entry[0] = entry[1] = entry[2] = 0


def list_query_tiles(launch: Launcher, batch: Batch, q_tile: int) -> Tensor:
    """Return [tiles, 3] int32: each tile's sequence, first row and end row. Empty tiles pad it to a fixed length."""
    max_tiles = batch.query_tile_capacity(q_tile)
    tiles = launch.empty(max_tiles, 3, dtype=torch.int32)
    launch(query_tiles_kernel, 1, QueryTilesArgs(batch.cu_seqlens_q, len(batch.q_lens), q_tile, tiles, max_tiles))
    return tiles


class LayoutArgs(NamedTuple):
    requests: Seats
    req_indices: Pointer
    cu_seqlens_q: Pointer
    cu_seqlens_k: Pointer
    page_size: int
    layer_window: int
    page_table: Pointer  # the kernel's outputs are `page_table`, `slots` and `visible_rows`
    slots: Pointer
    visible_rows: Pointer


def layout_kernel(a: LayoutArgs, sequence: int, scratch: int) -> None:
    req_index = a.req_indices[sequence]
    first_row = a.cu_seqlens_q[sequence]
    end_row = a.cu_seqlens_q[sequence + 1]
    kv_len = a.cu_seqlens_k[sequence + 1] - a.cu_seqlens_k[sequence]
    shift = end_row - kv_len  # from a token's index in its sequence to its row in the batch

    pages = row(a.requests.pages, req_index)
    for page in range(-(-kv_len // a.page_size)):
        row(a.page_table, sequence)[page] = pages[page]
    for token in range(first_row - shift, kv_len):
        is_written = token >= a.requests.read_only[req_index]
        a.slots[token + shift] = pages[token // a.page_size] * a.page_size + token % a.page_size if is_written else -1

    visible_rows = row(a.visible_rows, a.cu_seqlens_k[sequence])
    mask_rows = row(a.requests.mask_rows, req_index)
    mask_length = a.requests.mask_length[req_index]
    window = int(a.requests.window[req_index])
    sinks = a.requests.sinks[req_index]
    for key in range(kv_len):
        end = FOREVER if key < sinks else key + window
        start = key
        if key < mask_length:
            end = mask_rows[2 * key]
            start = mask_rows[2 * key + 1]
        visible_rows[2 * key] = max(first_row, min(min(end, key + a.layer_window) + shift, end_row))
        visible_rows[2 * key + 1] = max(first_row, min(start + shift, end_row))


@implements(Ops.lay_out)
def lay_out(launch: Launcher, seats: Seats, seated: Tensor, batch: Batch) -> None:
    for window, visible_rows in batch.visible_rows.items():
        arguments = LayoutArgs(
            requests=seats,
            req_indices=seated,
            cu_seqlens_q=batch.cu_seqlens_q,
            cu_seqlens_k=batch.cu_seqlens_k,
            page_size=batch.page_size,
            layer_window=window or FOREVER,
            page_table=batch.page_table,
            slots=batch.slots,
            visible_rows=visible_rows,
        )
        launch(layout_kernel, len(seated), arguments)


class BiasArgs(NamedTuple):
    visible: Pointer  # [B, H, Tq, Tk]. Its last two strides are the next fields. A broadcast axis has a stride of 0.
    query_stride: int
    key_stride: int
    out: Pointer
    hidden: float
    programs: int  # the tasks that share the rows, named after the thread blocks of the Triton kernel
    rows: int  # B * H * Tq
    heads: int
    queries: int
    keys: int


def bias_kernel(a: BiasArgs, program: int, scratch: int) -> None:
    for r in range(program, a.rows, a.programs):
        batch_head, query = divmod(r, a.queries)
        batch, head = divmod(batch_head, a.heads)
        visible = row(a.visible, batch, head) + query * a.query_stride
        out = a.out + r * a.keys
        if a.key_stride == 1:
            for key in range(0, a.keys, LANES):
                store(out + key, if_less(0, load(visible + key, a.keys - key), 0, a.hidden), a.keys - key)
        else:
            for key in range(a.keys):
                out[key] = np.float32(0) if visible[key * a.key_stride] else a.hidden


@implements(Ops.mask_to_bias)
def mask_to_bias(
    launch: Launcher,
    visible: Tensor,
    shape: tuple[int, int, int, int],
    dtype: torch.dtype,
    max_programs: int,
    out: Tensor,
) -> None:
    visible = broadcast_mask(visible, shape)
    batch, heads, queries, keys = visible.shape
    rows = batch * heads * queries
    arguments = BiasArgs(
        visible=visible[..., :1],
        query_stride=visible.stride(2),
        key_stride=visible.stride(3),
        out=out,
        hidden=filter_value(dtype),
        programs=min(rows, max_programs),
        rows=rows,
        heads=heads,
        queries=queries,
        keys=keys,
    )
    launch(bias_kernel, arguments.programs, arguments)
