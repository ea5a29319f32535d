"""The tiles of attention: which queries a program takes, which key tiles it visits, and which scores it hides.

Query tiles are listed on the device, so that one CUDA graph serves any batch of its shape.

A branch around a load would stop the compiler from fetching the next key tile during this one's dots. So a program
first classifies a split's key tiles from the 2-vec mask alone, as skipped, partial or full. It then loops, with no such
branch, over those that remain.

Key tiles cover positions in a sequence's list of keys. A position is the key's own index, except under sparse
attention, where `selected` points to the list of keys that the indexer chose for the token.
"""

from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels import batch as batch_module
from latentserve.kernels import operands
from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import TileProbe
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, kernel

TILES_PER_SPLIT = tl.constexpr(policy.TILES_PER_SPLIT)
PARTIAL = tl.constexpr(operands.PARTIAL)
FULL = tl.constexpr(operands.FULL)
HIDDEN = tl.constexpr(batch_module.HIDDEN)
CLAMP_BLOCK = tl.constexpr(512)  # the keys that the causal clamp looks at in each iteration
NO_ROW = tl.constexpr(2**31 - 1)  # a start past every row, for a key that no row sees


# Query tiles


@kernel
def list_tiles_kernel(
    cu_seqlens_q: tl.tensor, num_seqs: tl.int32, q_tile: tl.int32, query_tiles_ptr: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Each program finds one query tile's sequence, by counting the sequences whose tiles all come before it."""
    tile = tl.program_id(0)
    sequence = tl.full((), 0, tl.int32)
    earlier_tiles = tl.full((), 0, tl.int32)  # of the sequences before that one
    scanned_tiles = tl.full((), 0, tl.int32)
    for first in range(0, num_seqs - 1, BLOCK):
        sequences = first + tl.arange(0, BLOCK)
        before_last = sequences < num_seqs - 1  # the last sequence takes any spare tiles, which are empty
        starts = tl.load(cu_seqlens_q + sequences, mask=before_last, other=0)
        ends = tl.load(cu_seqlens_q + sequences + 1, mask=before_last, other=0)
        counts = (ends - starts + q_tile - 1) // q_tile
        is_earlier = before_last & (scanned_tiles + tl.cumsum(counts, 0) <= tile)
        sequence += tl.sum(is_earlier.to(tl.int32), 0)
        earlier_tiles += tl.sum(tl.where(is_earlier, counts, 0), 0)
        scanned_tiles += tl.sum(counts, 0)
    tl.store(query_tiles_ptr + 2 * tile, sequence)
    tl.store(query_tiles_ptr + 2 * tile + 1, (tile - earlier_tiles) * q_tile)


def count_query_tiles(q_lens: Iterable[int], q_tile: int) -> int:
    return sum(cdiv(q_len, q_tile) for q_len in q_lens)


def list_query_tiles(launch: Launcher, batch: Batch, q_tile: int) -> Tensor:
    """Return [query tiles, 2]: each one's sequence and its first token there. A bucketed batch has empty ones too."""
    count = batch.query_tile_capacity(q_tile) if batch.bucketed else count_query_tiles(batch.q_lens, q_tile)
    query_tiles = batch.cu_seqlens_q.new_empty((count, 2), dtype=torch.int32)
    launch(
        list_tiles_kernel,
        (count,),
        policy.LIST_CONFIG,
        cu_seqlens_q=batch.cu_seqlens_q,
        num_seqs=len(batch.q_lens),
        q_tile=q_tile,
        query_tiles_ptr=query_tiles,
        BLOCK=policy.LIST_CONFIG.block_n,
    )
    return query_tiles


@triton.jit
def locate_query_tile(
    query_tiles: tl.tensor, tile: tl.tensor, cu_seqlens_q: tl.tensor, Q_TILE: tl.constexpr
) -> tl.tuple:
    """Return a query tile's sequence, that sequence's first row, and the tile's first and end rows, in the batch."""
    sequence = tl.load(query_tiles + 2 * tile)
    first_row = tl.load(cu_seqlens_q + sequence)
    q_start = first_row + tl.load(query_tiles + 2 * tile + 1)
    q_end = tl.minimum(q_start + Q_TILE, tl.load(cu_seqlens_q + sequence + 1))
    return sequence, first_row, q_start, q_end


# Key tiles. `mask` points to the sequence's part of the batch's `visible_rows`.


def mask_arguments(launch: Launcher, batch: Batch, window: int | None) -> dict[str, Any]:
    """Pass a batch's masks. With no bias the same compiled code runs, so a neighbour's dense mask changes no bits."""
    batch_bias = batch.bias or launch.no_bias
    return {
        "cu_seqlens_q": batch.cu_seqlens_q,
        "cu_seqlens_k": batch.cu_seqlens_k,
        "visible_rows": batch.visible_rows[window],
        "bias_values": batch_bias.values,
        "bias_layout": batch_bias.layout,
        "bias_layout_stride": 2 if batch.bias else 0,
    }


def probe_arguments(probe: TileProbe | None) -> dict[str, Any]:
    return {"visits": probe.visits if probe else None, "visits_stride": probe.visits.stride(0) if probe else 0}


@triton.jit
def keys_at(positions: tl.tensor, key_mask: tl.tensor, selected: tl.tensor) -> tl.tuple:
    """Return the keys at some positions, and a mask of the positions that have one."""
    if selected is not None:
        positions = tl.load(selected + positions, mask=key_mask, other=-1)
        key_mask = positions >= 0
    return positions, key_mask


@triton.jit
def load_visible_rows(mask: tl.tensor, keys: tl.tensor, key_mask: tl.tensor) -> tl.tuple:
    """Return the first and the end query row that see each key. No row sees a masked key."""
    start = tl.load(mask + 2 * keys + 1, mask=key_mask, other=NO_ROW)
    end = tl.load(mask + 2 * keys, mask=key_mask, other=0)
    return start, end


@triton.jit
def causal_clamp(
    mask: tl.tensor,
    selected: tl.tensor,
    first: tl.tensor,
    num_keys: tl.tensor,
    q_start: tl.tensor,
    q_end: tl.tensor,
    CLAMP: tl.constexpr,
) -> tl.tensor:
    """Return one past the last position that the query tile sees, or `first` if it sees none from there on."""
    limit = first
    scanned_from = num_keys
    while scanned_from > limit:
        scanned_from -= CLAMP_BLOCK
        positions = scanned_from + tl.arange(0, CLAMP_BLOCK)
        keys, is_needed = keys_at(positions, positions >= first, selected)
        if CLAMP:
            start, end = load_visible_rows(mask, keys, is_needed)
            is_needed = tl.maximum(start, q_start) < tl.minimum(end, q_end)
        limit = tl.max(tl.where(is_needed, positions + 1, first), 0)
    return limit


@triton.jit
def classify_key_tiles(
    mask: tl.tensor,
    selected: tl.tensor,
    split_start: tl.tensor,
    limit: tl.tensor,
    num_keys: tl.tensor,
    q_start: tl.tensor,
    q_end: tl.tensor,
    CLAMP: tl.constexpr,
    KV_TILE: tl.constexpr,
) -> tl.tuple:
    """Classify the key tiles of one split.

    Returns how many to visit, a queue of their numbers in 4 bits each, and a bit for each tile that is full.
    """
    tiles = tl.arange(0, TILES_PER_SPLIT)
    within = tl.arange(0, triton.next_power_of_2(KV_TILE))[None, :]
    positions = split_start + tiles[:, None] * KV_TILE + within
    keys, key_mask = keys_at(positions, (within < KV_TILE) & (positions < num_keys), selected)
    start, end = load_visible_rows(mask, keys, key_mask)

    is_full = tl.min((((start <= q_start) & (q_end <= end)) | ~key_mask).to(tl.int32), 1)
    is_visited = split_start + tiles * KV_TILE < limit
    if CLAMP:
        is_visited &= (q_start < tl.max(end, 1)) & (q_end > tl.min(start, 1))
    visits_so_far = tl.cumsum(is_visited.to(tl.int32), 0)
    queue = tl.sum(tl.where(is_visited, tiles.to(tl.int64) << (4 * tl.maximum(visits_so_far - 1, 0)), 0), 0)
    return tl.max(visits_so_far, 0), queue, tl.sum(is_full << tiles, 0)


@triton.jit
def queued_key_tile(
    queue: tl.tensor,
    full_tiles: tl.tensor,
    visit: tl.tensor,
    split_start: tl.tensor,
    limit: tl.tensor,
    KV_TILE: tl.constexpr,
) -> tl.tuple:
    """Return the first and the end position of the queue's tile number `visit`, and whether that tile is full."""
    tile = ((queue >> (4 * visit)) & 15).to(tl.int32)
    start = split_start + tile * KV_TILE
    return start, tl.minimum(start + KV_TILE, limit), ((full_tiles >> tile) & 1) == 1


@triton.jit
def record_visit(entry: tl.tensor, is_full: tl.tensor, num_keys: tl.tensor, is_reporter: tl.tensor) -> None:
    """Fill in one entry of a `TileProbe`. Of the programs that share a query tile, one is the reporter."""
    tl.store(entry, tl.where(is_full, FULL, PARTIAL), mask=is_reporter)
    tl.store(entry + 1, num_keys, mask=is_reporter)


# Scores. `tokens` are rows of the batch.


@triton.jit
def apply_mask(
    scores: tl.tensor, mask: tl.tensor, tokens: tl.tensor, keys: tl.tensor, key_mask: tl.tensor
) -> tl.tensor:
    """Apply the 2-vec mask to scores [rows, keys]."""
    start, end = load_visible_rows(mask, keys, key_mask)
    return tl.where((start[None, :] <= tokens[:, None]) & (tokens[:, None] < end[None, :]), scores, -float("inf"))


@triton.jit
def find_bias(values: tl.tensor, layout: tl.tensor, first_row: tl.tensor, kv_len: tl.tensor) -> tl.tuple:
    """Read a sequence's entry in the bias's layout.

    Returns whether it has a bias, where the batch's row 0 would be in that bias, and its head and row strides.
    """
    offset = tl.load(layout)
    row_stride = kv_len.to(tl.int64)
    return offset >= 0, values + (offset - first_row * row_stride), tl.load(layout + 1), row_stride


@triton.jit
def load_bias(
    bias: tl.tuple, tokens: tl.tensor, heads: tl.tensor, row_mask: tl.tensor, keys: tl.tensor, key_mask: tl.tensor
) -> tl.tensor:
    """Return what to add to scores [rows, keys]: zeros if `find_bias` found none, and -inf for a key that it hides.

    Call it before the dots. The compiler gives the softmax the register layout of whichever comes last, and this load's
    would send every tile of scores through shared memory.
    """
    has_bias, start, head_stride, row_stride = bias
    values = tl.full((tokens.shape[0], keys.shape[0]), 0.0, tl.float32)
    if has_bias:
        row_ptrs = start + heads * head_stride + tokens * row_stride
        values = tl.load(row_ptrs[:, None] + keys[None, :], mask=row_mask[:, None] & key_mask[None, :], other=0.0)
        values = tl.where(values > HIDDEN, values, -float("inf"))
    return values
