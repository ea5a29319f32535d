"""Attention's two GEMMs with a tile of keys in floating point: scores = Q @ K.T, and acc = alpha * acc + P @ V.

Each takes a strip of the tile's columns at a time from the cache, widens it to fp32 in scratch, where it stays in the
L1 cache, and passes all the task's rows over it.
"""

from dataclasses import dataclass

from latentserve.kernels.cpu.attention.key_tile import VALUE_STRIP, KeyTile, prefetch_some, rows_between_prefetches
from latentserve.kernels.cpu.attention.tiles import AttentionArgs, TileGemms, Work, copy_query_run
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, itemsize, row
from latentserve.kernels.cpu.simd.small_gemm import ACCUMULATE, OVERWRITE, RESCALE, Strided, small_gemm, submatrix
from latentserve.kernels.cpu.simd.transpose import transpose_block, transpose_line
from latentserve.kernels.cpu.simd.vector import LANES, load, splat, store

KEY_STRIP = 64  # columns


@inline
def stage_queries(a: AttentionArgs, w: Work, queries: Pointer, scratch: Pointer) -> None:
    """Scale the query columns that the group needs, and set them side by side."""
    for r in range(w.rows):
        staged = queries + r * a.query_stride
        for index in range(a.num_runs):
            staged = staged + copy_query_run(a, w, r, index, staged)


@inline
def multiply_strip(
    a: AttentionArgs,
    w: Work,
    t: KeyTile,
    left: Strided,
    strip: Strided,
    out: Strided,
    k_size: int,
    columns: int,
    alphas: Pointer,
    mode: int,
) -> None:
    """Run `small_gemm` over all the rows, and prefetch between blocks of them."""
    step = rows_between_prefetches(w)
    for r in range(0, w.rows, step):
        rows = min(step, w.rows - r)
        small_gemm(submatrix(left, r, 0), strip, submatrix(out, r, 0), rows, k_size, columns, alphas + r, mode)
        prefetch_some(a, t)


@inline
def score_strip(
    a: AttentionArgs, w: Work, t: KeyTile, queries: Pointer, done: int, width: int, scratch: Pointer
) -> None:
    """Add to the scores the strip's `width` key columns, which follow `done` others."""
    strip = scratch + a.regions.strip
    left = submatrix((queries, a.query_stride), w.first_row, done)
    scores = scratch + a.regions.scores, a.pitch
    multiply_strip(a, w, t, left, (strip, a.pitch), scores, width, t.length, strip, ACCUMULATE if done else OVERWRITE)


@inline
def stage_keys(a: AttentionArgs, w: Work, t: KeyTile, first: int, width: int, strip: Pointer) -> None:
    """Transpose the key columns from `first` into strip [width, pitch]. Up to 15 more rows are overwritten."""
    keys = row(a.keys, 0, w.kv_head)
    offsets = t.key_offsets
    num_columns = a.key_columns
    if a.values_apart and first < a.rank:  # a key's first columns are then its value
        keys = cast(row(a.values, 0, w.kv_head), a.keys)
        offsets = t.value_offsets
        num_columns = a.rank
    elif a.values_apart:
        first -= a.rank
    piece = 16 // itemsize(a.keys)  # the columns that one `transpose_block` takes
    lines_end = first + width - width % (4 * piece)
    for j in range(0, t.length, LANES):
        for c in range(first, lines_end, 4 * piece):
            transpose_line(keys + c, offsets + j, strip + ((c - first) * a.pitch + j), a.pitch)
        for c in range(lines_end, first + width, piece):
            start = min(c, num_columns - piece)  # a piece may overlap the one before, but not pass the row's end
            if start >= first:
                transpose_block(keys + start, offsets + j, strip + ((start - first) * a.pitch + j), a.pitch)
            else:
                for column in range(c, first + width):
                    for key in range(j, j + LANES):
                        strip[(column - first) * a.pitch + key] = keys[offsets[key] + column]
        prefetch_some(a, t)
    # Zero the padding, because stale values in scratch might be slow to multiply.
    for j in range(t.length + -t.length % LANES, a.pitch, LANES):
        for c in range(width):
            store(strip + (c * a.pitch + j), splat(0))


@inline
def qk(a: AttentionArgs, w: Work, t: KeyTile, queries: Pointer, scratch: Pointer) -> None:
    """Score the tile. A strip may join several runs of columns, and each score is still one sum over all, in order."""
    strip = scratch + a.regions.strip
    done = 0  # columns that have been multiplied
    filled = 0  # columns that wait in the strip
    for index in range(a.num_runs):
        first = row(a.key_runs, w.group, index)[0]
        remaining = row(a.key_runs, w.group, index)[1]
        while remaining or not w.key_width + index:  # a group with no key columns takes one empty pass, for scores of 0
            width = min(remaining, KEY_STRIP - filled)
            stage_keys(a, w, t, first, width, strip + filled * a.pitch)
            first += width
            remaining -= width
            filled += width
            if filled == KEY_STRIP or done + filled == w.key_width:
                score_strip(a, w, t, queries, done, filled, scratch)
                done += filled
                filled = 0
            if done == w.key_width:
                return


@inline
def pv(a: AttentionArgs, w: Work, t: KeyTile, acc: Strided, scratch: Pointer) -> None:
    """Rescale the rows' `acc`, and add this tile's values, weighted by their probabilities."""
    strip = scratch + a.regions.strip
    probs = scratch + a.regions.scores, a.pitch
    alphas = scratch + a.regions.alphas
    for c in range(0, w.value_width, VALUE_STRIP):
        values = row(a.values, 0, w.kv_head) + (w.first_value + c)
        remaining = w.value_width - c
        for j in range(t.length):
            source = values + t.value_offsets[j]
            staged = strip + j * VALUE_STRIP
            if remaining >= VALUE_STRIP:  # the usual case, with no masked loads
                for i in range(0, VALUE_STRIP, LANES):
                    store(staged + i, load(source + i))
            else:
                for i in range(0, VALUE_STRIP, LANES):
                    store(staged + i, load(source + i, remaining - i))
            if j % LANES == 0:
                prefetch_some(a, t)
        columns = min(remaining, VALUE_STRIP)
        multiply_strip(a, w, t, probs, (strip, VALUE_STRIP), submatrix(acc, 0, c), t.length, columns, alphas, RESCALE)


@dataclass(frozen=True)
class FloatGemms(TileGemms):
    key_strip = KEY_STRIP
    stage_queries = staticmethod(stage_queries)
    qk = staticmethod(qk)
    pv = staticmethod(pv)
