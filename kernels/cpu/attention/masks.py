"""Which keys a query tile visits under the 2-vec mask, and what is done to their scores before the softmax."""

from typing import NamedTuple

import numpy as np

from latentserve.kernels.batch import HIDDEN
from latentserve.kernels.cpu.attention.tiles import AttentionArgs, Work, token_and_head
from latentserve.kernels.cpu.batch import bias_row, kv_len_of
from latentserve.kernels.cpu.elementwise import soft_cap
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.simd.pointer import Pointer, is_given, row
from latentserve.kernels.cpu.simd.vector import LANES, if_less, load, store
from latentserve.kernels.operands import FULL, PARTIAL, SKIPPED


class KeyRange(NamedTuple):
    """The part of a sequence's list of keys that a query tile walks."""

    begin: int  # no row sees a key before this
    limit: int  # the causal clamp: one past the last key that any row sees
    num_keys: int  # in the whole list


class Extremes(NamedTuple):
    """The least and the greatest start and end of the rows that see each key of a tile, as in FlashMask."""

    min_start: int
    max_start: int
    min_end: int
    max_end: int


@inline
def key_at(a: AttentionArgs, w: Work, index: int) -> int:
    return row(a.indices, w.first)[index] if is_given(a.indices) else index


@inline
def rows_seeing(a: AttentionArgs, w: Work, index: int) -> tuple[int, int]:
    """Return the start and the end of the batch's rows that see a key."""
    bounds = a.batch.visible_rows + 2 * (a.batch.cu_seqlens_k[w.sequence] + key_at(a, w, index))
    return bounds[1], bounds[0]


@inline
def is_seen(a: AttentionArgs, w: Work, index: int) -> bool:
    """Return whether any row of the query tile sees a key."""
    start, end = rows_seeing(a, w, index)
    return max(start, w.first) < min(end, w.end)


@inline
def find_key_range(a: AttentionArgs, w: Work) -> KeyRange:
    num_keys = a.top_k if is_given(a.indices) else kv_len_of(a.batch, w.sequence)
    while num_keys and key_at(a, w, num_keys - 1) < 0:
        num_keys -= 1
    limit = num_keys
    while a.clamp and limit and not is_seen(a, w, limit - 1):
        limit -= 1
    begin = 0
    while a.clamp and begin + a.kv_tile < limit:
        if classify(w, find_extremes(a, w, begin, begin + a.kv_tile), a.clamp) != SKIPPED:
            break
        begin += a.kv_tile
    return KeyRange(begin, limit, num_keys)


@inline
def find_extremes(a: AttentionArgs, w: Work, first: int, last: int) -> Extremes:
    """Read the mask of the keys from `first` up to `last`."""
    min_start, min_end = max_start, max_end = rows_seeing(a, w, first)
    for index in range(first, last):
        start, end = rows_seeing(a, w, index)
        min_start = min(min_start, start)
        max_start = max(max_start, start)
        min_end = min(min_end, end)
        max_end = max(max_end, end)
    return Extremes(min_start, max_start, min_end, max_end)


@inline
def classify(w: Work, e: Extremes, may_skip: bool) -> int:
    """Class a key tile as SKIPPED, PARTIAL or FULL."""
    if may_skip and (w.first >= e.max_end or w.end <= e.min_start):
        return SKIPPED
    return FULL if w.first >= e.max_start and w.end <= e.min_end else PARTIAL


@inline
def narrowed(w: Work, e: Extremes) -> Work:
    """Leave out the tokens at either end of the query tile that see none of a tile's keys."""
    first = max(w.first, e.min_start)
    end = max(first, min(w.end, e.max_end))
    rows = (end - first) * w.heads
    first_row = (first - w.first) * w.heads
    group = w.group, w.first_head, w.heads, w.kv_head, w.key_width, w.first_value, w.value_width
    return Work(w.sequence, first, end, rows, first_row, *group)


@inline
def cap_scores(a: AttentionArgs, w: Work, scores: Pointer) -> None:
    for i in range(0, w.rows * a.pitch, LANES):
        store(scores + i, soft_cap(load(scores + i), a.softcap))


@inline
def add_bias(a: AttentionArgs, w: Work, first: int, count: int, scratch: Pointer) -> None:
    for r in range(w.rows):
        token, head = token_and_head(w, r)
        scores = scratch + (a.regions.scores + r * a.pitch)
        all_biases = bias_row(a.batch, w.sequence, token, head)
        biases = all_biases + first
        if is_given(a.indices):
            biases = scratch + a.regions.strip
            for j in range(count):
                biases[j] = all_biases[key_at(a, w, first + j)]
        for j in range(0, count, LANES):
            bias = load(biases + j, count - j)
            store(scores + j, if_less(HIDDEN, bias, load(scores + j) + bias, -np.inf))


@inline
def apply_mask(a: AttentionArgs, w: Work, first: int, count: int, scratch: Pointer) -> None:
    """Set the scores of hidden keys, and of those that only pad the tile, to -inf.

    Rows are counted from the query tile's first token, so that those near it are exact as floats.
    """
    starts = scratch + a.regions.starts
    ends = scratch + a.regions.ends
    scores = scratch + a.regions.scores
    for j in range(count):
        start, end = rows_seeing(a, w, first + j)
        starts[j] = start - w.first
        ends[j] = end - w.first
    for j in range(count, a.pitch):
        starts[j] = ends[j] = 0
    for token in range(w.end - w.first):
        for _ in range(w.heads):
            for j in range(0, a.pitch, LANES):
                before_end = if_less(token, load(ends + j), load(scores + j), -np.inf)
                store(scores + j, if_less(token, load(starts + j), -np.inf, before_end))
            scores = scores + a.pitch
