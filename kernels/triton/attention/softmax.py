"""FlashAttention's online softmax, over keys and then over splits of the keys.

A row's state is `row_max`, its highest score so far; `row_sum`, the sum of its probabilities relative to that; and
`acc`, its values weighted by them. Scores are in base 2, as the card's exponential is.

A finished split stands for all its keys as one key would: its score is their log-sum-exp, and its value their output.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.triton.runtime.launch import head_arguments
from latentserve.kernels.triton.runtime.numerics import store_rows, to_float32

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
BITS_OF_ONE = tl.constexpr(0x3F800000)  # in fp32
ULP_OF_ONE = tl.constexpr(2.0**-23)


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Return `row_max`, `row_sum` and `acc` for rows that have seen no key."""
    row_max = tl.full((ROWS,), -float("inf"), tl.float32)
    row_sum = tl.full((ROWS,), 0.0, tl.float32)
    return row_max, row_sum, tl.full((ROWS, WIDTH), 0.0, tl.float32)


@triton.jit
def initial_state(sink_logits: tl.tensor, heads: tl.tensor, row_mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Return the state before the first split. An attention sink is a key that comes first, with zeros as its value."""
    row_max, row_sum, acc = empty_state(heads.shape[0], WIDTH)
    if sink_logits is not None:
        row_max = tl.load(sink_logits + heads, mask=row_mask, other=0.0) * LOG2_E
        row_sum += 1.0
    return row_max, row_sum, acc


@triton.jit
def raise_max(row_max: tl.tensor, score: tl.tensor) -> tl.tuple:
    """Take in each row's best new score. Returns `row_max`, what to subtract from scores, and `alpha` to rescale by.

    A score of -inf gives an `alpha` of exactly 1, or 0 while the row is empty. So hidden keys change no bits, and it
    makes no difference whether they are skipped or visited.
    """
    new_max = tl.maximum(row_max, score)
    finite_max = tl.where(new_max == -float("inf"), 0.0, new_max)
    return new_max, finite_max, tl.exp2(row_max - finite_max)


@triton.jit
def sum_in_any_order(probabilities: tl.tensor) -> tl.tensor:
    """Sum up to 128 probabilities in each row, in fixed point.

    The order of a sum follows from how the compiler spreads a tile over threads, which differs between a prompt's tile
    and decode's. Integers add up to the same bits in any order, and the mantissa of 1 + p is p as an integer.
    """
    fixed_point = (probabilities + 1.0).to(tl.int32, bitcast=True) - BITS_OF_ONE
    return tl.sum(fixed_point, 1).to(tl.float32) * ULP_OF_ONE


@triton.jit
def add_keys(scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """Take in scores [rows, keys]. Returns their probabilities, `alpha` for `acc`, `row_max` and `row_sum`."""
    row_max, finite_max, alpha = raise_max(row_max, tl.max(scores, 1))
    probabilities = tl.exp2(scores - finite_max[:, None])
    return probabilities, alpha, row_max, row_sum * alpha + sum_in_any_order(probabilities)


@triton.jit
def add_split(row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, output: tl.tensor, lse: tl.tensor) -> tl.tuple:
    """Take in a finished split. Returns `row_max`, `row_sum` and `acc`."""
    row_max, finite_max, alpha = raise_max(row_max, lse)
    probability = tl.exp2(lse - finite_max)
    acc = tl.fma(to_float32(output), probability[:, None], acc * alpha[:, None])
    return row_max, row_sum * alpha + probability, acc


@triton.jit
def finish(row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor) -> tl.tuple:
    """Return the attention output and the log-sum-exp: zeros and -inf for a row that saw no key."""
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return acc * (1 / row_sum)[:, None], row_max + tl.log2(row_sum)


@triton.jit
def store_result(
    out_rows: tl.tensor,
    lse_ptrs: tl.tensor,
    row_mask: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Store the attention output and, if it is wanted, the natural log-sum-exp."""
    output, lse = finish(row_max, row_sum, acc)
    store_rows(out_rows, row_mask, tl.arange(0, acc.shape[1]), WIDTH, output)
    if lse_ptrs is not None:
        tl.store(lse_ptrs, lse * LN_2, mask=row_mask)


def result_arguments(out: Tensor, lse: Tensor | None) -> dict[str, Any]:
    return {**head_arguments("out", out), "lse_out": lse, "lse_stride": 0 if lse is None else lse.stride(0)}
