"""Merging the splits of paged attention, in key order: within a program that walks several, and after all programs.

A split leaves a state for each (token, head) pair, group by group: its peak and total in `stats`, and its mixed values.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.triton.attention import softmax
from latentserve.kernels.triton.attention.query_tiles import locate
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, head_rows, kernel, strided
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows
from latentserve.kernels.triton.runtime.policy import latent_tiles

FOLDED_ROWS = tl.constexpr(16)  # at a time, so that a fold needs few registers


@triton.jit
def load_stats(stats_ptr: tl.tensor, places: tl.tensor, live: tl.tensor) -> tl.tuple:
    peak = tl.load(stats_ptr + 2 * places, mask=live, other=-float("inf"))
    return peak, tl.load(stats_ptr + 2 * places + 1, mask=live, other=0.0)


@triton.jit
def store_stats(stats_ptr: tl.tensor, places: tl.tensor, live: tl.tensor, peak: tl.tensor, total: tl.tensor) -> None:
    tl.store(stats_ptr + 2 * places, peak, mask=live)
    tl.store(stats_ptr + 2 * places + 1, total, mask=live)


@triton.jit
def fold(
    mixed_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    count: tl.tensor,
    LATER: tl.constexpr,
    ROWS: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """To the first `count` pairs' states add those that are LATER on, with the arithmetic of `merge_kernel`."""
    tl.debug_barrier()
    for first in tl.range(0, tl.minimum(count, ROWS), FOLDED_ROWS, disable_licm=True):
        places, columns = first + tl.arange(0, FOLDED_ROWS), tl.arange(0, triton.next_power_of_2(R))
        live = places < count
        peak, total = load_stats(stats_ptr, places, live)
        later_peak, later_total = load_stats(stats_ptr, places + LATER, live)
        fade, later_fade, peak, total = softmax.join(peak, total, later_peak, later_total)
        mixed = load_rows(mixed_ptr + places * R, live, columns, R) * fade[:, None]
        mixed += load_rows(mixed_ptr + (places + LATER) * R, live, columns, R) * later_fade[:, None]
        tl.debug_barrier()
        store_rows(mixed_ptr + places * R, live, columns, R, mixed)
        store_stats(stats_ptr, places, live, peak, total)


@kernel
def merge_kernel(
    mixed_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    states: tl.int32,
    splits: tl.int32,
    query_tiles: tl.tensor,
    cu_seqlens_q: tl.tensor,
    sink_logits: tl.tensor,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    out_step: tl.int32,
    OUT_UNIT: tl.constexpr,
    lse_out: tl.tensor,
    lse_stride: tl.int64,
    H: tl.constexpr,
    HEADS: tl.constexpr,
    R: tl.constexpr,
    Q_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, pairs, columns = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    _, _, r0, r1 = locate(query_tiles, tile, cu_seqlens_q, Q_TILE)
    tokens, heads = r0 + pairs // HEADS % Q_TILE, pairs // (Q_TILE * HEADS) * HEADS + pairs % HEADS
    live = (tokens < r1) & (heads < H)

    peak, total, mixed = softmax.begin(ROWS, COLUMNS)
    for split in range(splits):
        places = (tile.to(tl.int64) * states + split) * (Q_TILE * H) + pairs
        split_peak, split_total = load_stats(stats_ptr, places, live)
        # An empty split leaves its values unwritten. It adds an exact zero, so a longer neighbour changes no bits.
        part = load_rows(mixed_ptr + places * R, split_total != 0, columns, R)
        fade, split_fade, peak, total = softmax.join(peak, total, split_peak, split_total)
        mixed = mixed * fade[:, None] + part * split_fade[:, None]

    if sink_logits is not None:
        fade, _fade, peak, total = softmax.join(peak, total, tl.load(sink_logits + heads, mask=live, other=0.0), 1.0)
        mixed *= fade[:, None]
    result, lse = softmax.finish(peak, total, mixed)
    store_rows(head_rows(out_ptr, OUT_STRIDE, out_step, OUT_UNIT, tokens, heads), live, columns, R, result)
    if lse_out is not None:
        tl.store(lse_out + tokens * lse_stride + heads, lse, mask=live)


def merge_splits(
    launch: Launcher,
    mixed: Tensor,
    stats: Tensor,
    splits: int,
    groups: int,
    query_tiles: Tensor,
    batch: Batch,
    sink_logits: Tensor | None,
    lse: Tensor | None,
    out: Tensor,
) -> None:
    """The first `splits` states of mixed [query tiles, states, pairs, R] and its stats -> those rows of `out`."""
    (_, states, pairs, rank), heads = mixed.shape, out.shape[1]
    tiles = latent_tiles(rank)
    grid = len(query_tiles), blocks(pairs, tiles.rows)
    inputs = mixed, stats, states, splits, query_tiles, batch.cu_seqlens_q, sink_logits
    outputs = *strided(out), lse, 0 if lse is None else lse.stride(0)
    sizes = heads, heads // groups, rank, pairs // heads, tiles.rows, tiles.columns
    launch(merge_kernel, grid, tiles, *inputs, *outputs, *sizes)
