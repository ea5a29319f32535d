"""Which key tiles a query tile visits, and which scores it hides: what both attention kernels share.

A branch around a load would stop the compiler from fetching the next tile during this one's products. So a program
first classifies a span of tiles from the mask alone, and then loops, with no such branch, over those that remain.

Tiles cover places in a sequence's list of keys. A place is the key's own number, except under sparse attention, where
`chosen` points to the token's list.
"""

from typing import Any

import triton
import triton.language as tl

from latentserve.kernels import batch as batch_layout
from latentserve.kernels import operands
from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import TileProbe
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher

SPAN = tl.constexpr(policy.TILES_PER_SPAN)
PARTIAL, FULL = tl.constexpr(operands.PARTIAL), tl.constexpr(operands.FULL)
HIDDEN = tl.constexpr(batch_layout.HIDDEN)
SCAN = tl.constexpr(512)  # the keys that the clamp looks at in each step
FAR = tl.constexpr(2**31 - 1)


def mask_arguments(launch: Launcher, batch: Batch, window: int | None) -> dict[str, Any]:
    """A batch with no bias runs the same compiled code as one with, so a neighbour's dense mask changes no bits."""
    given = batch.bias or launch.no_bias
    return {
        "cu_seqlens_q": batch.cu_seqlens_q,
        "cu_seqlens_k": batch.cu_seqlens_k,
        "visible_rows": batch.visible_rows[window],
        "bias_values": given.values,
        "bias_layout": given.layout,
        "layout_stride": 2 if batch.bias else 0,
    }


def probe_arguments(probe: TileProbe | None) -> dict[str, Any]:
    return {"visits": probe.visits if probe else None, "visits_stride": probe.visits.stride(0) if probe else 0}


@triton.jit
def keys_at(places: tl.tensor, wanted: tl.tensor, chosen: tl.tensor) -> tl.tuple:
    """The keys at the wanted places, and where there is one."""
    if chosen is not None:
        places = tl.load(chosen + places, mask=wanted, other=-1)
        wanted = places >= 0
    return places, wanted


@triton.jit
def rows_that_see(mask: tl.tensor, keys: tl.tensor, real: tl.tensor) -> tl.tuple:
    """Each key's `start` and `end`. No row sees a key that is not real."""
    return tl.load(mask + 2 * keys + 1, mask=real, other=FAR), tl.load(mask + 2 * keys, mask=real, other=0)


@triton.jit
def find_limit(
    mask: tl.tensor, chosen: tl.tensor, first: tl.tensor, count: tl.tensor, rows: tl.tuple, CLAMP: tl.constexpr
) -> tl.tensor:
    """The causal clamp: one past the last of `count` places that the rows see, or `first` if they see none after it."""
    r0, r1 = rows
    limit, stop = first, count
    while stop > limit:
        stop -= SCAN
        places = stop + tl.arange(0, SCAN)
        keys, needed = keys_at(places, places >= first, chosen)
        if CLAMP:
            start, end = rows_that_see(mask, keys, needed)
            needed = tl.maximum(start, r0) < tl.minimum(end, r1)
        limit = tl.max(tl.where(needed, places + 1, first), 0)
    return limit


@triton.jit
def classify(
    mask: tl.tensor,
    chosen: tl.tensor,
    first: tl.tensor,
    limit: tl.tensor,
    count: tl.tensor,
    rows: tl.tuple,
    CLAMP: tl.constexpr,
    KV_TILE: tl.constexpr,
) -> tl.tuple:
    """Sort the span of key tiles that starts at place `first`.

    Returns how many to visit, and a plan: their numbers in order, 4 bits each, and a bit for each one that is full.
    """
    r0, r1 = rows
    tiles, within = tl.arange(0, SPAN), tl.arange(0, triton.next_power_of_2(KV_TILE))[None, :]
    places = first + tiles[:, None] * KV_TILE + within
    keys, real = keys_at(places, (within < KV_TILE) & (places < count), chosen)
    start, end = rows_that_see(mask, keys, real)

    full = tl.min((((start <= r0) & (r1 <= end)) | ~real).to(tl.int32), 1)
    visit = first + tiles * KV_TILE < limit
    if CLAMP:
        visit &= (r0 < tl.max(end, 1)) & (r1 > tl.min(start, 1))
    turns = tl.cumsum(visit.to(tl.int32), 0)
    queue = tl.sum(tl.where(visit, tiles.to(tl.int64) << (4 * tl.maximum(turns - 1, 0)), 0), 0)
    return tl.max(turns, 0), (queue, tl.sum(full << tiles, 0))


@triton.jit
def take_turn(plan: tl.tuple, turn: tl.tensor, first: tl.tensor, limit: tl.tensor, KV_TILE: tl.constexpr) -> tl.tuple:
    """The places at which a visited tile starts and stops, and whether it is full."""
    queue, full_tiles = plan
    tile = ((queue >> (4 * turn)) & 15).to(tl.int32)
    start = first + tile * KV_TILE
    return start, tl.minimum(start + KV_TILE, limit), ((full_tiles >> tile) & 1) == 1


@triton.jit
def note_visit(visit: tl.tensor, full: tl.tensor, columns: tl.tensor, reporter: tl.tensor) -> None:
    """Fill in one entry of a `TileProbe`. Of the programs that share a query tile, one is the reporter."""
    tl.store(visit, tl.where(full, FULL, PARTIAL), mask=reporter)
    tl.store(visit + 1, columns, mask=reporter)


@triton.jit
def find_bias(values: tl.tensor, layout: tl.tensor, first_row: tl.tensor, kv_len: tl.tensor) -> tl.tuple:
    """Whether the sequence with this `layout` entry has a bias, where the batch's row 0 would be in it, and its head
    and row strides."""
    offset, row_stride = tl.load(layout), kv_len.to(tl.int64)
    return offset >= 0, values + (offset - first_row * row_stride), tl.load(layout + 1), row_stride


@triton.jit
def hide(scores: tl.tensor, mask: tl.tensor, tokens: tl.tensor, keys: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Apply the 2-vec mask to scores [rows, keys]. `tokens` are rows of the batch."""
    start, end = rows_that_see(mask, keys, real)
    return tl.where((start[None, :] <= tokens[:, None]) & (tokens[:, None] < end[None, :]), scores, -float("inf"))


@triton.jit
def load_bias(
    bias: tl.tuple, tokens: tl.tensor, heads: tl.tensor, live: tl.tensor, keys: tl.tensor, real: tl.tensor
) -> tl.tensor:
    """[rows, keys] what to add to the scores: zeros if `find_bias` found none, and -inf for a key that it hides.

    `tokens` are rows of the batch.

    Call it before the products. The compiler gives the softmax the register layout of whichever comes last, and this
    load's would send every tile of scores through shared memory.
    """
    biased, start, head_stride, row_stride = bias
    values = tl.full((tokens.shape[0], keys.shape[0]), 0.0, tl.float32)
    if biased:
        rows = start + heads * head_stride + tokens * row_stride
        values = tl.load(rows[:, None] + keys[None, :], mask=live[:, None] & real[None, :], other=0.0)
        values = tl.where(values > HIDDEN, values, -float("inf"))
    return values
