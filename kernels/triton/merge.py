"""Merging the splits of absorbed attention: a softmax over their log-sum-exps, taken in key order."""

import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.triton import softmax, tile_walk
from latentserve.kernels.triton.launch import Launcher, blocks, head_rows, kernel, strided
from latentserve.kernels.triton.numerics import load_rows, store_rows
from latentserve.kernels.triton.policy import latent_tiles


@kernel
def merge_kernel(
    partial_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    splits: tl.int32,
    query_tiles: tl.tensor,
    cu_seqlens_q: tl.tensor,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    out_step: tl.int32,
    OUT_UNIT: tl.constexpr,
    lse_out: tl.tensor,
    lse_stride: tl.int64,
    H: tl.constexpr,
    R: tl.constexpr,
    Q_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile, pairs, columns = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    _, _, r0, r1 = tile_walk.locate(query_tiles, tile, cu_seqlens_q, Q_TILE)
    tokens, heads = r0 + pairs // H, pairs % H
    live = tokens < r1

    peak, total, mixed = softmax.begin(ROWS, COLUMNS)
    for split in range(splits):
        places = (tile.to(tl.int64) * splits + split) * (Q_TILE * H) + pairs
        split_lse = tl.load(partial_lse_ptr + places, mask=live, other=-float("inf"))
        # An empty split leaves its result unwritten. It adds an exact zero, so a longer neighbour changes no bits.
        part = load_rows(partial_ptr + places * R, split_lse != -float("inf"), columns, R)
        weight, fade, peak, total = softmax.weigh(split_lse[:, None], peak, total)
        mixed = mixed * fade[:, None] + part * weight

    result, lse = softmax.finish(peak, total, mixed)
    store_rows(head_rows(out_ptr, OUT_STRIDE, out_step, OUT_UNIT, tokens, heads), live, columns, R, result)
    if lse_out is not None:
        tl.store(lse_out + tokens * lse_stride + heads, lse, mask=live)


def merge_splits(
    launch: Launcher,
    partial: Tensor,
    partial_lse: Tensor,
    query_tiles: Tensor,
    batch: Batch,
    lse: Tensor | None,
    out: Tensor,
) -> None:
    """partial [query tiles, splits, pairs, R], partial_lse [query tiles, splits, pairs] -> those rows of `out`."""
    (_, splits, pairs, rank), heads = partial.shape, out.shape[1]
    tiles = latent_tiles(rank)
    grid = len(query_tiles), blocks(pairs, tiles.rows)
    inputs = partial, partial_lse, splits, query_tiles, batch.cu_seqlens_q
    outputs = *strided(out), lse, 0 if lse is None else lse.stride(0)
    launch(merge_kernel, grid, tiles, *inputs, *outputs, heads, rank, pairs // heads, tiles.rows, tiles.columns)
