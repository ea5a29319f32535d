"""FlashAttention's online softmax, and the merging of its partial results across splits of the keys.

A row's state is `row_max`, its highest score so far; `row_sum`, the sum of its probabilities relative to that; and
`acc`, its values weighted by them. Each split of the keys stores such a state for each (token, head) pair, ordered by
KV head, with `row_max` and `row_sum` in `stats`. Splits are merged in key order, either by the program that walks them
or by `merge_kernel`.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.batch import Batch
from latentserve.kernels.triton.attention.tiles import locate_query_tile
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, head_arguments, head_row_ptrs, kernel
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows
from latentserve.kernels.triton.runtime.policy import head_rows_config

MERGE_ROWS = tl.constexpr(16)  # how many rows `merge_in_place` takes at a time, so that it needs few registers


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Return `row_max`, `row_sum` and `acc` for rows that have seen no key."""
    row_max = tl.full((ROWS,), -float("inf"), tl.float32)
    row_sum = tl.full((ROWS,), 0.0, tl.float32)
    return row_max, row_sum, tl.full((ROWS, WIDTH), 0.0, tl.float32)


@triton.jit
def update(scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """Take in scores [rows, keys]. Returns their probabilities, `alpha` to rescale `acc` by, `row_max` and `row_sum`.

    A row whose scores are all hidden gets probabilities of exactly 0 and an `alpha` of exactly 1, or 0 while it is
    empty. So skipping a tile and visiting it give the same bits.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    finite_max = tl.where(new_max == -float("inf"), 0.0, new_max)
    probabilities = tl.exp(scores - finite_max[:, None])
    alpha = tl.exp(row_max - finite_max)
    return probabilities, alpha, new_max, row_sum * alpha + tl.sum(probabilities, 1)


@triton.jit
def combine(row_max: tl.tensor, row_sum: tl.tensor, later_max: tl.tensor, later_sum: tl.tensor) -> tl.tuple:
    """Combine a state with a later split's. Returns the factors for their two `acc`s, `row_max` and `row_sum`.

    If either is empty, the result is exactly the other.
    """
    new_max = tl.maximum(row_max, later_max)
    finite_max = tl.where(new_max == -float("inf"), 0.0, new_max)
    alpha = tl.exp(row_max - finite_max)
    beta = tl.exp(later_max - finite_max)
    return alpha, beta, new_max, row_sum * alpha + later_sum * beta


@triton.jit
def finish(row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor) -> tl.tuple:
    """Return the attention output and the log-sum-exp: zeros and -inf for a row that saw no key."""
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return acc * (1 / row_sum)[:, None], row_max + tl.log(row_sum)


@triton.jit
def load_stats(stats_ptr: tl.tensor, rows: tl.tensor, row_mask: tl.tensor) -> tl.tuple:
    row_max = tl.load(stats_ptr + 2 * rows, mask=row_mask, other=-float("inf"))
    row_sum = tl.load(stats_ptr + 2 * rows + 1, mask=row_mask, other=0.0)
    return row_max, row_sum


@triton.jit
def store_stats(
    stats_ptr: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> None:
    tl.store(stats_ptr + 2 * rows, row_max, mask=row_mask)
    tl.store(stats_ptr + 2 * rows + 1, row_sum, mask=row_mask)


@triton.jit
def merge_in_place(
    acc_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    num_rows: tl.tensor,
    LATER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """Merge the state at row `i + LATER` into that at row `i`, with the same arithmetic as `merge_kernel`."""
    tl.debug_barrier()
    for first in tl.range(0, tl.minimum(num_rows, BLOCK_M), MERGE_ROWS, disable_licm=True):
        rows = first + tl.arange(0, MERGE_ROWS)
        columns = tl.arange(0, triton.next_power_of_2(R))
        row_mask = rows < num_rows
        row_max, row_sum = load_stats(stats_ptr, rows, row_mask)
        later_max, later_sum = load_stats(stats_ptr, rows + LATER, row_mask)
        alpha, beta, row_max, row_sum = combine(row_max, row_sum, later_max, later_sum)
        acc = load_rows(acc_ptr + rows * R, row_mask, columns, R) * alpha[:, None]
        acc += load_rows(acc_ptr + (rows + LATER) * R, row_mask, columns, R) * beta[:, None]
        tl.debug_barrier()
        store_rows(acc_ptr + rows * R, row_mask, columns, R, acc)
        store_stats(stats_ptr, rows, row_mask, row_max, row_sum)


@kernel
def merge_kernel(
    acc_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    states_per_tile: tl.int32,
    num_splits: tl.int32,
    query_tiles: tl.tensor,
    cu_seqlens_q: tl.tensor,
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
    Q_TILE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program merges the splits of some (token, head) pairs of one query tile, and adds any attention sink."""
    tile = tl.program_id(0)
    pairs = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.arange(0, BLOCK_N)
    _, _, q_start, q_end = locate_query_tile(query_tiles, tile, cu_seqlens_q, Q_TILE)
    tokens = q_start + pairs // HEADS_PER_GROUP % Q_TILE
    heads = pairs // (Q_TILE * HEADS_PER_GROUP) * HEADS_PER_GROUP + pairs % HEADS_PER_GROUP
    row_mask = (tokens < q_end) & (heads < H)

    row_max, row_sum, acc = empty_state(BLOCK_M, BLOCK_N)
    for split in range(num_splits):
        rows = (tile.to(tl.int64) * states_per_tile + split) * (Q_TILE * H) + pairs
        split_max, split_sum = load_stats(stats_ptr, rows, row_mask)
        # An empty split leaves its values unwritten. It adds an exact zero, so the extra splits of a longer
        # sequence in the same batch change no bits.
        split_acc = load_rows(acc_ptr + rows * R, split_sum != 0, columns, R)
        alpha, beta, row_max, row_sum = combine(row_max, row_sum, split_max, split_sum)
        acc = acc * alpha[:, None] + split_acc * beta[:, None]

    if sink_logits is not None:
        sinks = tl.load(sink_logits + heads, mask=row_mask, other=0.0)
        alpha, _beta, row_max, row_sum = combine(row_max, row_sum, sinks, 1.0)
        acc *= alpha[:, None]
    output, lse = finish(row_max, row_sum, acc)
    store_rows(
        head_row_ptrs(out_ptr, OUT_STRIDE, out_head_units, OUT_UNIT, tokens, heads), row_mask, columns, R, output
    )
    if lse_out is not None:
        tl.store(lse_out + tokens * lse_stride + heads, lse, mask=row_mask)


def merge_splits(
    launch: Launcher,
    acc: Tensor,
    stats: Tensor,
    num_splits: int,
    groups: int,
    query_tiles: Tensor,
    batch: Batch,
    sink_logits: Tensor | None,
    lse: Tensor | None,
    out: Tensor,
) -> None:
    """Merge the first `num_splits` states of acc [query tiles, states, pairs, R] into those tiles' rows of `out`."""
    _, states_per_tile, pairs, rank = acc.shape
    heads = out.shape[1]
    config = head_rows_config(rank)
    launch(
        merge_kernel,
        (len(query_tiles), cdiv(pairs, config.block_m)),
        config,
        acc_ptr=acc,
        stats_ptr=stats,
        states_per_tile=states_per_tile,
        num_splits=num_splits,
        query_tiles=query_tiles,
        cu_seqlens_q=batch.cu_seqlens_q,
        sink_logits=sink_logits,
        **head_arguments("out", out),
        lse_out=lse,
        lse_stride=0 if lse is None else lse.stride(0),
        H=heads,
        HEADS_PER_GROUP=heads // groups,
        R=rank,
        Q_TILE=pairs // heads,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
    )
