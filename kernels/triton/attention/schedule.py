"""The work list of paged attention, which is built on the device once a step. All layers with one mask share it.

An item is a query tile and a run of its splits. A tile with little of the step's work is one item, and its program
writes the output. A tile that would hold the others up, such as a long sequence's in decode, has an item for each
split, as in FlashDecoding. Those write partial results to scratch, for `merge.py`. The bits are the same either way.

The list has no empty item, so a step costs what its keys cost, whatever bucket it is padded to.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.triton.attention import tiles
from latentserve.kernels.triton.attention.splits import Splits
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, kernel, once_a_step


class Schedule(NamedTuple):
    """A step's work. A slot is the scratch for one token's partial result in one split."""

    items: Tensor  # [1 + the most items, 4] int32: their number, and then each as `load_item` reads it
    merges: Tensor  # [1 + query tiles, 4] int32: the same for the tiles that have partial results


@triton.jit
def load_item(items: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Return a query tile, the first and the end of its splits to take, and the first slot for them, or else -1."""
    entry = items + 4 * (1 + index)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def store_items(
    items: tl.tensor,
    indices: tl.tensor,
    mask: tl.tensor,
    tile: tl.tensor,
    first_split: tl.tensor,
    end_split: tl.tensor,
    slot: tl.tensor,
) -> None:
    entries = items + 4 * (1 + indices)
    tl.store(entries, tile, mask=mask)
    tl.store(entries + 1, first_split, mask=mask)
    tl.store(entries + 2, end_split, mask=mask)
    tl.store(entries + 3, slot, mask=mask)


@triton.jit
def allot(used: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """Lay runs of these lengths end to end, after `used` places. Returns where each starts, and where all end."""
    return used + tl.cumsum(counts, 0) - counts, used + tl.sum(counts, 0)


@kernel
def schedule_kernel(
    query_tiles: tl.tensor,
    split_counts: tl.tensor,
    num_tiles: tl.int32,
    num_shares: tl.int32,
    max_slots: tl.int32,
    items: tl.tensor,
    merges: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program lists the work.

    A tile gets an item for each split if it has over 1 / `num_shares` of the step's splits, and the scratch has room.
    """
    total_splits = tl.full((), 0, tl.int32)
    for first in range(0, num_tiles, BLOCK):
        tile = first + tl.arange(0, BLOCK)
        total_splits += tl.sum(tl.load(split_counts + tile, mask=tile < num_tiles, other=0), 0)
    fair_share = tl.maximum(total_splits // num_shares, 1)

    num_items = tl.full((), 0, tl.int32)
    num_merges = tl.full((), 0, tl.int32)
    num_slots = tl.full((), 0, tl.int32)
    for first in range(0, num_tiles, BLOCK):
        # A prompt's later tiles see more keys. Starting them first leaves the short ones to fill the card at the end.
        tile = num_tiles - 1 - (first + tl.arange(0, BLOCK))
        num_splits = tl.load(split_counts + tile, mask=tile >= 0, other=0)
        _, q_start, q_end = tiles.load_query_tile(query_tiles, tl.maximum(tile, 0))
        num_tokens = q_end - q_start

        slots_wanted = tl.where(num_splits > fair_share, num_splits * num_tokens, 0)
        slot, num_slots = allot(num_slots, slots_wanted)
        is_divided = (slots_wanted > 0) & (slot + slots_wanted <= max_slots)
        is_whole = (num_splits > 0) & ~is_divided
        num_parts = tl.where(is_divided, num_splits, 0)
        item, num_items = allot(num_items, num_parts + is_whole.to(tl.int32))
        merge, num_merges = allot(num_merges, is_divided.to(tl.int32))

        store_items(items, item, is_whole, tile, 0, num_splits, -1)
        for split in range(tl.max(num_parts, 0)):
            store_items(items, item + split, split < num_parts, tile, split, split + 1, slot + split * num_tokens)
        store_items(merges, merge, is_divided, tile, 0, num_splits, slot)
    tl.store(items, num_items)
    tl.store(merges, num_merges)


@once_a_step
def build_schedule(launch: Launcher, splits: Splits, programs_per_item: int, max_slots: int) -> Schedule:
    num_tiles, max_splits, _ = splits.entries.shape
    max_items = min(num_tiles * max_splits, num_tiles + max_slots)
    schedule = Schedule(splits.counts.new_empty((1 + max_items, 4)), splits.counts.new_empty((1 + num_tiles, 4)))
    launch(
        schedule_kernel,
        (min(num_tiles, 1),),
        policy.LIST_CONFIG,
        query_tiles=splits.query_tiles,
        split_counts=splits.counts,
        num_tiles=num_tiles,
        num_shares=max(1, policy.SHARES_OF_A_STEP // programs_per_item),
        max_slots=max_slots,
        **schedule._asdict(),
        BLOCK=policy.LIST_CONFIG.block_n,
    )
    return schedule
