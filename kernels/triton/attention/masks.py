"""Masks and biases on attention's scores.

The 2-vec mask gives each key the range of rows that see it. A thread holds many keys' scores for only two rows, so it
would load a range for each score. Instead, `splits.py` turns the mask into bits, once a step, for each key tile that
needs one. A thread then loads one word for 32 keys. `tokens` are rows of the batch.
"""

from typing import Any

import triton
import triton.language as tl

from latentserve.kernels import batch as batch_module
from latentserve.kernels.batch import Batch
from latentserve.kernels.triton.attention.softmax import LOG2_E

HIDDEN = tl.constexpr(batch_module.HIDDEN)
NO_ROW = tl.constexpr(2**31 - 1)  # a start past every row, for a key that no row sees
WORD = tl.constexpr(32)  # bits


@triton.jit
def load_visible_rows(mask: tl.tensor, keys: tl.tensor, key_mask: tl.tensor) -> tl.tuple:
    """Return the first and the end row that see each key. `mask` points to the sequence's part of `visible_rows`."""
    start = tl.load(mask + 2 * keys + 1, mask=key_mask, other=NO_ROW)
    end = tl.load(mask + 2 * keys, mask=key_mask, other=0)
    return start, end


@triton.jit
def pack_word(mask: tl.tensor, tokens: tl.tensor, keys: tl.tensor, key_mask: tl.tensor) -> tl.tensor:
    """Return a word for each token, with a bit for each of 32 keys that is set if the token sees it."""
    start, end = load_visible_rows(mask, keys, key_mask)
    is_visible = (start[None, :] <= tokens[:, None]) & (tokens[:, None] < end[None, :])
    return tl.sum(is_visible.to(tl.int32) << tl.arange(0, WORD)[None, :], 1)


@triton.jit
def tile_words(
    mask_bits: tl.tensor, words_per_token: tl.tensor, tokens: tl.tensor, start: tl.tensor, KV_TILE: tl.constexpr
) -> tl.tensor:
    """Point to each token's first word for the key tile at `start`."""
    return (
        mask_bits
        + tokens.to(tl.int64) * words_per_token
        + start.to(tl.uint32) // KV_TILE * ((KV_TILE + WORD - 1) // WORD)
    )


@triton.jit
def apply_mask(
    scores: tl.tensor, words: tl.tensor, row_mask: tl.tensor, offset: tl.tensor, KV_TILE: tl.constexpr
) -> tl.tensor:
    """Mask scores [rows, keys] that begin `offset` keys into their tile."""
    columns = tl.arange(0, scores.shape[1])[None, :]
    bits = tl.full(scores.shape, 0, tl.int32)
    for index in tl.static_range((scores.shape[1] + WORD - 1) // WORD):
        first = offset + index * WORD
        if first < KV_TILE:
            word = tl.load(words + first // WORD, mask=row_mask, other=0) >> first % WORD
            bits = tl.where(columns // WORD == index, word[:, None], bits)
    return tl.where(bits & (1 << columns % WORD) != 0, scores, -float("inf"))


def bias_arguments(batch: Batch) -> dict[str, Any]:
    return {
        "cu_seqlens_q": batch.cu_seqlens_q,
        "cu_seqlens_k": batch.cu_seqlens_k,
        "bias_values": batch.bias.values if batch.bias else None,
        "bias_layout": batch.bias.layout if batch.bias else None,
    }


@triton.jit
def find_bias(
    values: tl.tensor, layout: tl.tensor, cu_seqlens_q: tl.tensor, cu_seqlens_k: tl.tensor, sequence: tl.tensor
) -> tl.tuple:
    """Read a sequence's entry in the bias's layout.

    Returns whether it has a bias, where the batch's row 0 would be in that bias, and its head and row strides.
    """
    offset = tl.load(layout + 2 * sequence)
    head_stride = tl.load(layout + 2 * sequence + 1)
    row_stride = (tl.load(cu_seqlens_k + sequence + 1) - tl.load(cu_seqlens_k + sequence)).to(tl.int64)
    return offset >= 0, values + (offset - tl.load(cu_seqlens_q + sequence) * row_stride), head_stride, row_stride


@triton.jit
def load_bias(
    bias: tl.tuple,
    tokens: tl.tensor,
    heads: tl.tensor,
    row_mask: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    selected: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Return what to add to the scores of the positions from `start`: zeros with no bias, and -inf for a hidden key.

    Call it before the dots. The compiler gives the softmax the register layout of whichever comes last, and this load's
    would send every tile of scores through shared memory.
    """
    has_bias, first_row, head_stride, row_stride = bias
    values = tl.full((tokens.shape[0], BLOCK_N), 0.0, tl.float32)
    if has_bias:
        row_ptrs = first_row + heads * head_stride + tokens * row_stride
        columns = tl.arange(0, BLOCK_N)
        key_mask = tl.arange(1, BLOCK_N + 1) <= stop - start  # as `columns` it would be hoisted, and spill
        if selected is None:
            row_ptrs += start
        else:
            columns = tl.load(selected + start + columns, mask=key_mask, other=0)
        values = tl.load(row_ptrs[:, None] + columns[None, :], mask=row_mask[:, None] & key_mask[None, :], other=0.0)
        values = tl.where(values > HIDDEN, values * LOG2_E, -float("inf"))
    return values
