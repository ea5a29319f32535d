"""The list of a batch's query tiles. It is made on the device, so that a graph serves any batch of its shape."""

from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.triton.runtime.launch import Launcher, kernel
from latentserve.kernels.triton.runtime.policy import FLAT_TILES


@kernel
def list_tiles_kernel(
    cu_seqlens_q: tl.tensor, sequences: tl.int32, q_tile: tl.int32, tiles_ptr: tl.tensor, STEP: tl.constexpr
) -> None:
    number = tl.program_id(0)
    sequence, earlier, seen = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for first in range(0, sequences - 1, STEP):
        some = first + tl.arange(0, STEP)
        before_last = some < sequences - 1  # the last takes the tiles that are left over, past its end
        starts = tl.load(cu_seqlens_q + some, mask=before_last, other=0)
        tiles = (tl.load(cu_seqlens_q + some + 1, mask=before_last, other=0) - starts + q_tile - 1) // q_tile
        passed = before_last & (seen + tl.cumsum(tiles, 0) <= number)
        sequence += tl.sum(passed.to(tl.int32), 0)
        earlier, seen = earlier + tl.sum(tl.where(passed, tiles, 0), 0), seen + tl.sum(tiles, 0)
    tl.store(tiles_ptr + 2 * number, sequence)
    tl.store(tiles_ptr + 2 * number + 1, (number - earlier) * q_tile)


@triton.jit
def locate(query_tiles: tl.tensor, number: tl.tensor, cu_seqlens_q: tl.tensor, Q_TILE: tl.constexpr) -> tl.tuple:
    """A query tile's sequence, that one's first row, and the tile's rows r0 <= i < r1 of the batch."""
    sequence = tl.load(query_tiles + 2 * number)
    first_row = tl.load(cu_seqlens_q + sequence)
    r0 = first_row + tl.load(query_tiles + 2 * number + 1)
    return sequence, first_row, r0, tl.minimum(r0 + Q_TILE, tl.load(cu_seqlens_q + sequence + 1))


def count_query_tiles(q_lens: Iterable[int], q_tile: int) -> int:
    return sum(-(-length // q_tile) for length in q_lens)


def list_query_tiles(launch: Launcher, batch: Batch, q_tile: int) -> Tensor:
    """[query tiles, 2] int32: each one's sequence and its first token there. A bucketed batch has spare, empty ones."""
    count = batch.query_tile_capacity(q_tile) if batch.bucketed else count_query_tiles(batch.q_lens, q_tile)
    tiles = batch.cu_seqlens_q.new_empty((count, 2), dtype=torch.int32)
    operands = batch.cu_seqlens_q, len(batch.q_lens), q_tile, tiles
    launch(list_tiles_kernel, (count,), FLAT_TILES, *operands, FLAT_TILES.columns)
    return tiles
