"""Merging a row's splits in key order: one by one as a program finishes them, or all at once in a later launch.

Both ways read the same rounded outputs and call `softmax.add_split`, so they give the same bits.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.triton.attention import schedule, softmax, tiles
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, head_row_ptrs, kernel
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows

SPLITS_IN_FLIGHT = tl.constexpr(8)  # the loop is unrolled this far, so that its loads overlap


class Scratch(NamedTuple):
    """Paged attention's scratch, by its kernel's names. A row is for one (token, head) pair.

    Partial results have rows for the schedule's slots, and then for each program. Their outputs are normalised, so they
    need no more bits than the values have.
    """

    partial_outputs_ptr: Tensor  # [rows, R], in the dots' type
    partial_lse_ptr: Tensor  # [rows] fp32
    first_own_row: int  # the first that belongs to a program
    totals_ptr: Tensor  # [programs' rows, R] fp32: `acc`, over the splits so far
    total_stats_ptr: Tensor  # [programs' rows, 2] fp32: `row_max` and `row_sum`

    @classmethod
    def allocate(cls, launch: Launcher, slot_rows: int, own_rows: int, rank: int) -> "Scratch":
        empty = functools.partial(torch.empty, dtype=torch.float32, device=launch.device)
        return cls(
            partial_outputs_ptr=empty(slot_rows + own_rows, rank, dtype=launch.dtype),
            partial_lse_ptr=empty(slot_rows + own_rows),
            first_own_row=slot_rows,
            totals_ptr=empty(own_rows, rank),
            total_stats_ptr=empty(own_rows, 2),
        )


@triton.jit
def row_ptrs(
    values_ptr: tl.tensor, stats_ptr: tl.tensor, rows: tl.tensor, R: tl.constexpr, STATS: tl.constexpr
) -> tl.tuple:
    return values_ptr + rows * R, stats_ptr + rows * STATS


@triton.jit
def add_partial(state: tl.tuple, partial: tl.tuple, row_mask: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """Load a split's partial result, and add it to a softmax state. A masked row stays exactly as it is."""
    row_max, row_sum, acc = state
    output_rows, lse_ptrs = partial
    output = load_rows(output_rows, row_mask, tl.arange(0, acc.shape[1]), R)
    lse = tl.load(lse_ptrs, mask=row_mask, other=-float("inf"))
    return softmax.add_split(row_max, row_sum, acc, output, lse)


@triton.jit
def add_to_total(
    partial: tl.tuple,
    total: tl.tuple,
    out_rows: tl.tensor,
    lse_ptrs: tl.tensor,
    initial_state: tl.tuple,
    row_mask: tl.tensor,
    has_earlier: tl.tensor,
    is_last: tl.tensor,
    R: tl.constexpr,
) -> None:
    """Add a split to its program's running total. The last one's sum goes to the output instead."""
    acc_rows, stats = total
    row_max, row_sum, acc = initial_state
    columns = tl.arange(0, acc.shape[1])
    if has_earlier:
        row_max = tl.load(stats, mask=row_mask, other=0.0)
        row_sum = tl.load(stats + 1, mask=row_mask, other=0.0)
        acc = load_rows(acc_rows, row_mask, columns, R)
    row_max, row_sum, acc = add_partial((row_max, row_sum, acc), partial, row_mask, R)
    tl.debug_barrier()
    if is_last:
        softmax.store_result(out_rows, lse_ptrs, row_mask, row_max, row_sum, acc, R)
    else:
        tl.store(stats, row_max, mask=row_mask)
        tl.store(stats + 1, row_sum, mask=row_mask)
        store_rows(acc_rows, row_mask, columns, R, acc)


@kernel
def merge_kernel(
    merges: tl.tensor,
    query_tiles: tl.tensor,
    partial_outputs_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    sink_logits: tl.tensor,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    out_head_units: tl.int32,
    OUT_UNIT: tl.constexpr,
    lse_out: tl.tensor,
    lse_stride: tl.int64,
    H: tl.constexpr,
    HEADS_PER_GROUP: tl.constexpr,
    R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The programs take turns at a block of one query tile's heads, and merge its splits in key order."""
    BLOCKS: tl.constexpr = (H + BLOCK_M - 1) // BLOCK_M
    for turn in range(tl.program_id(0), tl.load(merges) * BLOCKS, tl.num_programs(0)):
        tile, _, num_splits, first_slot = schedule.load_item(merges, turn // BLOCKS)
        _, q_start, q_end = tiles.load_query_tile(query_tiles, tile)
        heads = turn % BLOCKS * BLOCK_M + tl.arange(0, BLOCK_M)
        row_mask = heads < H
        num_tokens = q_end - q_start
        for token in range(q_start, q_end):
            # Within the slots of one split, rows go by group, then by token, and then by head.
            pairs = (
                heads // HEADS_PER_GROUP * num_tokens + token - q_start
            ) * HEADS_PER_GROUP + heads % HEADS_PER_GROUP
            row_max, row_sum, acc = softmax.initial_state(sink_logits, heads, row_mask, BLOCK_N)
            for first in range(0, num_splits, SPLITS_IN_FLIGHT):
                for ahead in tl.static_range(SPLITS_IN_FLIGHT):
                    split = first + ahead
                    rows = (first_slot + split * num_tokens) * H + pairs
                    partial = row_ptrs(partial_outputs_ptr, partial_lse_ptr, rows, R, 1)
                    exists = tl.where(split < num_splits, row_mask, False)
                    row_max, row_sum, acc = add_partial((row_max, row_sum, acc), partial, exists, R)
            tokens = tl.full((BLOCK_M,), 0, tl.int32) + token
            out_rows = head_row_ptrs(out_ptr, OUT_STRIDE, out_head_units, OUT_UNIT, tokens, heads)
            lse_ptrs = None if lse_out is None else lse_out + tokens * lse_stride + heads
            softmax.store_result(out_rows, lse_ptrs, row_mask, row_max, row_sum, acc, R)


def merge_splits(
    launch: Launcher,
    merges: Tensor,
    query_tiles: Tensor,
    scratch: Scratch,
    groups: int,
    sink_logits: Tensor | None,
    lse: Tensor | None,
    out: Tensor,
) -> None:
    _, heads, rank = out.shape
    config = policy.merge_config(rank)
    launch(
        merge_kernel,
        (policy.persistent_programs(launch.card, len(query_tiles) * cdiv(heads, config.block_m)),),
        config,
        merges=merges,
        query_tiles=query_tiles,
        partial_outputs_ptr=scratch.partial_outputs_ptr,
        partial_lse_ptr=scratch.partial_lse_ptr,
        sink_logits=sink_logits,
        **softmax.result_arguments(out, lse),
        H=heads,
        HEADS_PER_GROUP=heads // groups,
        R=rank,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
    )
