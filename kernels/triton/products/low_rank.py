"""Adapters' products, in two launches: down to the ranks, and up to the outputs. A program takes one row.

Ranks are not constants, so a new adapter compiles nothing.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels import low_rank as layout
from latentserve.kernels.low_rank import Bank
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel
from latentserve.kernels.triton.runtime.policy import FLAT_TILES, WARP, Tiles

COLUMNS, RANKS, ENTRY = map(tl.constexpr, (layout.COLUMNS, layout.RANKS, layout.ENTRY))
RANK, DOWN, UP, SPANS = map(tl.constexpr, (layout.RANK, layout.DOWN, layout.UP, layout.SPANS))
DEPTH = tl.constexpr(256)


@triton.jit
def factor_at(words: tl.tensor, matrices: tl.tensor, row: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The row's own matrix of a factor, from its address and its stride."""
    matrix = row % heads if matrices is None else tl.load(matrices + row)
    return tl.load(words).to(tl.pointer_type(tl.float32)) + matrix * tl.load(words + 1)


@kernel
def low_rank_down_kernel(
    x: tl.tensor,
    token_stride: tl.int64,
    head_stride: tl.int64,
    table: tl.tensor,
    adapters: tl.tensor,
    matrices: tl.tensor,
    inner: tl.tensor,
    rank: tl.int32,
    heads: tl.int32,
    width: tl.int32,
    LOOKUP: tl.constexpr,
) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * RANKS
    entry, ranks = table + tl.load(adapters + row // heads) * ENTRY, first + tl.arange(0, RANKS)
    if first >= tl.load(entry + RANK):
        return
    down = factor_at(entry + DOWN, matrices, row, heads) + ranks.to(tl.int64) * width
    own = x + row // heads * token_stride + row % heads * head_stride
    if LOOKUP:
        sums = tl.load(down + tl.load(own))
    else:
        lanes = tl.full((RANKS, DEPTH), 0.0, tl.float32)
        for begin in range(0, width, DEPTH):
            inputs = begin + tl.arange(0, DEPTH)[None, :]
            values = tl.load(own + inputs, mask=inputs < width, other=0.0)
            lanes += values * tl.load(down[:, None] + inputs, mask=inputs < width, other=0.0)
        sums = tl.sum(lanes, 1)
    tl.store(inner + row * rank + ranks, sums)


@kernel
def low_rank_up_kernel(
    out: tl.tensor,
    token_stride: tl.int64,
    head_stride: tl.int64,
    table: tl.tensor,
    adapters: tl.tensor,
    matrices: tl.tensor,
    inner: tl.tensor,
    rank: tl.int32,
    heads: tl.int32,
    width: tl.int32,
) -> None:
    row, strip, columns = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    entry = table + tl.load(adapters + row // heads) * ENTRY
    if tl.load(entry + RANK) == 0:
        return
    span = tl.load(entry + SPANS).to(tl.pointer_type(tl.int32)) + 3 * strip
    up, ranks = factor_at(entry + UP, matrices, row, heads) + tl.load(span) * COLUMNS, row * rank + tl.load(span + 1)
    sums = tl.full((COLUMNS,), 0.0, tl.float32)
    for j in range(tl.load(span + 2)):
        sums += tl.load(inner + ranks + j) * tl.load(up + j * COLUMNS + columns)
    outputs = strip * COLUMNS + columns
    own = out + row // heads * token_stride + row % heads * head_stride + outputs
    tl.store(own, tl.load(own, mask=outputs < width) + sums, mask=outputs < width)


def low_rank(
    launch: Launcher, x: Tensor, bank: Bank, adapters: Tensor, out: Tensor, matrices: Tensor | None = None
) -> Tensor:
    """For experts, `matrices` [T, top_k] names each choice's."""
    (_, outputs, inputs, rank), heads = bank.shape, out.shape[1] if out.ndim == 3 else 1
    inner = out.new_empty(len(out) * heads, rank)
    shared = bank.table, adapters, matrices, inner, rank, heads
    grid, strides = (len(inner), rank // layout.RANKS), (*x.stride(), 0)[:2]
    launch(low_rank_down_kernel, grid, FLAT_TILES, x, *strides, *shared, inputs, not x.is_floating_point())
    grid = len(inner), blocks(outputs, layout.COLUMNS)
    # It adds to `out` in place, so it has no spare warp, whose reads would race with the others' writes.
    tiles = Tiles(rows=1, columns=layout.COLUMNS, warps=layout.COLUMNS // WARP)
    launch(low_rank_up_kernel, grid, tiles, out, *out.stride()[:2], *shared, outputs)
    return out
