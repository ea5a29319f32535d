"""The query tiles of attention, and the probe that records which key tiles they visit.

Query tiles are listed on the device, so that one CUDA graph serves any batch of its shape. They never cross sequences.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels import operands
from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import TileProbe
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, kernel, once_a_step

PARTIAL = tl.constexpr(operands.PARTIAL)
FULL = tl.constexpr(operands.FULL)


# Query tiles


@kernel
def list_tiles_kernel(
    cu_seqlens_q: tl.tensor, num_seqs: tl.int32, q_tile: tl.int32, query_tiles: tl.tensor, BLOCK: tl.constexpr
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
    q_start = tl.load(cu_seqlens_q + sequence) + (tile - earlier_tiles) * q_tile
    q_end = tl.minimum(q_start + q_tile, tl.load(cu_seqlens_q + sequence + 1))
    tl.store(query_tiles + 3 * tile, sequence)
    tl.store(query_tiles + 3 * tile + 1, q_start)
    tl.store(query_tiles + 3 * tile + 2, q_end)


def list_query_tiles(launch: Launcher, batch: Batch, q_tile: int) -> Tensor:
    """Return [query tiles, 3], as `load_query_tile` reads it. A bucketed batch has empty tiles at the end."""
    count = batch.query_tile_capacity(q_tile) if batch.bucketed else sum(cdiv(q_len, q_tile) for q_len in batch.q_lens)
    return _list_query_tiles(launch, batch.cu_seqlens_q, q_tile, count)


@once_a_step
def _list_query_tiles(launch: Launcher, cu_seqlens_q: Tensor, q_tile: int, count: int) -> Tensor:
    query_tiles = cu_seqlens_q.new_empty((count, 3))
    launch(
        list_tiles_kernel,
        (count,),
        policy.LIST_CONFIG,
        cu_seqlens_q=cu_seqlens_q,
        num_seqs=len(cu_seqlens_q) - 1,
        q_tile=q_tile,
        query_tiles=query_tiles,
        BLOCK=policy.LIST_CONFIG.block_n,
    )
    return query_tiles


@triton.jit
def load_query_tile(query_tiles: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """Return a query tile's sequence, and its first and end rows in the batch."""
    entry = query_tiles + 3 * tile
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def tokens_and_heads(q_start: tl.tensor, group: tl.tensor, pairs: tl.tensor, HEADS_PER_GROUP: tl.constexpr) -> tl.tuple:
    """Return the tokens and the heads of some of a query tile's pairs in one group. A token's heads are neighbours."""
    token = (pairs.to(tl.uint32) // HEADS_PER_GROUP).to(tl.int32)  # an unsigned division needs no correction
    return q_start + token, (group - token) * HEADS_PER_GROUP + pairs


# Probes


def probe_arguments(probe: TileProbe | None) -> dict[str, Any]:
    return {"visits": probe.visits if probe else None, "visits_stride": probe.visits.stride(0) if probe else 0}


@triton.jit
def record_visit(entry: tl.tensor, is_full: tl.tensor, num_keys: tl.tensor, is_reporter: tl.tensor) -> None:
    """Fill in one entry of a `TileProbe`. Of the programs that share a query tile, one is the reporter."""
    tl.store(entry, tl.where(is_full, FULL, PARTIAL), mask=is_reporter)
    tl.store(entry + 1, num_keys, mask=is_reporter)
