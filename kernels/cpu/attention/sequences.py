"""Finding things in a packed batch, from inside a kernel: query tiles, cache rows and biases."""

from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.cpu.runtime.jit import Absent, Arguments, inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, given, row


def batch_arguments(batch: Batch, window: int | None, paged: bool = True) -> dict[str, Any]:
    if paged and batch.page_size & (batch.page_size - 1):
        raise ValueError(f"The cpu backend needs a page size that is a power of two, not {batch.page_size}.")
    return {
        "cu_seqlens_q": batch.cu_seqlens_q,
        "cu_seqlens_k": batch.cu_seqlens_k,
        "page_table": batch.page_table if paged else Absent(torch.int32),
        "page_bits": batch.page_size.bit_length() - 1 if paged else 0,
        "visible_rows": batch.visible_rows[window],
        "bias": batch.bias.values if batch.bias else Absent(),
        "bias_layout": batch.bias.layout if batch.bias else Absent(torch.int64),
    }


def query_tiles_kernel(a: Arguments, task: int, scratch: int) -> None:
    tile = 0
    for sequence in range(a.sequences):
        end = a.cu_seqlens_q[sequence + 1]
        for first in range(a.cu_seqlens_q[sequence], end, a.q_tile):
            entry = row(a.tiles, tile)
            entry[0], entry[1], entry[2] = sequence, first, min(first + a.q_tile, end)
            tile += 1
    for unused in range(tile, a.max_tiles):
        entry = row(a.tiles, unused)
        entry[0] = entry[1] = entry[2] = 0


def query_tiles(launch: Launcher, batch: Batch, q_tile: int) -> Tensor:
    """[tiles, 3] int32: the sequence, first row and end row of each. Empty ones fill the list to a fixed length."""
    count, sequences = batch.query_tile_capacity(q_tile), len(batch.q_lens)
    tiles = launch.empty(count, 3, dtype=torch.int32)
    arguments = {"cu_seqlens_q": batch.cu_seqlens_q, "sequences": sequences, "q_tile": q_tile, "max_tiles": count}
    launch(query_tiles_kernel, 1, tiles=tiles, **arguments)
    return tiles


@inline
def slot(a: Arguments, sequence: int, key: int) -> int:
    if not given(a.page_table):
        return a.cu_seqlens_k[sequence] + key
    page = row(a.page_table, sequence)[key >> a.page_bits]
    return (page << a.page_bits) + (key & ((1 << a.page_bits) - 1))


@inline
def has_bias(a: Arguments, sequence: int) -> bool:
    return given(a.bias) and row(a.bias_layout, sequence)[0] >= 0


@inline
def bias_row(a: Arguments, sequence: int, token: int, head: int) -> Pointer:
    layout, keys = row(a.bias_layout, sequence), a.cu_seqlens_k[sequence + 1] - a.cu_seqlens_k[sequence]
    return a.bias + (layout[0] + head * layout[1] + (token - a.cu_seqlens_q[sequence]) * keys)
