"""Which keys a task of attention visits, and which scores it hides.

Tiles cover places in a sequence's list of keys. A place is the key's own number, except under sparse attention.
"""

from typing import NamedTuple

import numpy as np

from latentserve.kernels.batch import HIDDEN
from latentserve.kernels.cpu.attention.sequences import bias_row
from latentserve.kernels.cpu.runtime.jit import Arguments, inline
from latentserve.kernels.cpu.simd.pointer import Pointer, given, row
from latentserve.kernels.cpu.simd.vector import LANES, if_less, load, store
from latentserve.kernels.operands import FULL, PARTIAL, SKIPPED


class Work(NamedTuple):
    """A query tile and a group of heads. After `group` come the entries of its row in `HeadGroups.table`."""

    sequence: int
    first: int  # rows of the batch
    end: int
    rows: int  # (token, head) pairs
    group: int
    first_head: int
    heads: int
    source: int
    key_width: int
    first_value: int
    value_width: int


@inline
def find_work(a: Arguments, tile: int, group: int) -> Work:
    t, g = row(a.tiles, tile), row(a.groups, group)
    return Work(t[0], t[1], t[2], (t[2] - t[1]) * g[1], group, g[0], g[1], g[2], g[3], g[4], g[5])


@inline
def key_at(a: Arguments, w: Work, place: int) -> int:
    return row(a.indices, w.first)[place] if given(a.indices) else place


@inline
def rows_seeing(a: Arguments, w: Work, place: int) -> tuple[int, int]:
    bounds = a.visible_rows + 2 * (a.cu_seqlens_k[w.sequence] + key_at(a, w, place))
    return bounds[1], bounds[0]


@inline
def key_limits(a: Arguments, w: Work) -> tuple[int, int]:
    """How many keys there are to walk, and the causal clamp: one past the last that any row of the tile sees."""
    count = a.top_k if given(a.indices) else a.cu_seqlens_k[w.sequence + 1] - a.cu_seqlens_k[w.sequence]
    while count and key_at(a, w, count - 1) < 0:
        count -= 1
    limit = count
    while a.clamp and limit:
        start, end = rows_seeing(a, w, limit - 1)
        if max(start, w.first) < min(end, w.end):
            break
        limit -= 1
    return count, limit


@inline
def classify(a: Arguments, w: Work, first: int, last: int) -> int:
    min_start, min_end = max_start, max_end = rows_seeing(a, w, first)
    for place in range(first, last):
        start, end = rows_seeing(a, w, place)
        min_start, max_start = min(min_start, start), max(max_start, start)
        min_end, max_end = min(min_end, end), max(max_end, end)
    if a.clamp and (w.first >= max_end or w.end <= min_start):
        return SKIPPED
    return FULL if w.first >= max_start and w.end <= min_end else PARTIAL


@inline
def add_bias(a: Arguments, w: Work, first: int, count: int, scores: Pointer) -> None:
    for r in range(w.rows):
        biases = bias_row(a, w.sequence, w.first + r // w.heads, w.first_head + r % w.heads)
        for j in range(count):
            bias = biases[key_at(a, w, first + j)]
            scores[r * a.pitch + j] = np.float32(-np.inf) if bias <= HIDDEN else scores[r * a.pitch + j] + bias


@inline
def hide(a: Arguments, w: Work, first: int, count: int, scratch: Pointer) -> None:
    """Set the scores of hidden keys, and of those that only fill the tile, to -inf."""
    starts, ends, scores = scratch + a.starts_at, scratch + a.ends_at, scratch + a.scores_at
    for j in range(a.pitch):
        starts[j], ends[j] = rows_seeing(a, w, first + j) if j < count else (0, 0)
    for token in range(w.first, w.end):
        for _ in range(w.heads):
            for j in range(0, a.pitch, LANES):
                before_end = if_less(token, load(ends + j), load(scores + j), -np.inf)
                store(scores + j, if_less(token, load(starts + j), -np.inf, before_end))
            scores = scores + a.pitch
