"""Attention's two GEMMs with a tile of keys: scores = Q @ K.T, and acc = alpha * acc + P @ V.

Each takes a strip of the tile's columns at a time from the cache, widens it to fp32 in scratch, where it stays in the
L1 cache, and passes all the task's rows over it. Between those passes the next tile is prefetched, a few keys at a
time, so that memory is read while the arithmetic runs.

A `TransposedKeyCache` has a second pair of GEMMs, which make the same sums in the same order.
"""

from dataclasses import dataclass
from typing import NamedTuple

from latentserve.kernels.cpu.attention.tiles import AttentionArgs, TileGemms, Work, key_at
from latentserve.kernels.cpu.batch import slot_of
from latentserve.kernels.cpu.runtime.jit import inline, routine
from latentserve.kernels.cpu.runtime.target import CACHE_LINE, REGISTER_LANES
from latentserve.kernels.cpu.simd.pointer import (
    Pointer,
    cast,
    has_format,
    itemsize,
    prefetch,
    prefetch_far,
    prefetch_stream,
    row,
)
from latentserve.kernels.cpu.simd.small_gemm import ACCUMULATE, OVERWRITE, RESCALE, Strided, small_gemm, submatrix
from latentserve.kernels.cpu.simd.tile import (
    TILE_REGISTERS,
    Tile,
    add_outer,
    add_pairs,
    evens_first,
    in_order,
    load_tile,
    scale_rows,
    store_tile,
    zeros,
)
from latentserve.kernels.cpu.simd.transpose import KEY_BLOCK, load_pairs, transpose_block
from latentserve.kernels.cpu.simd.vector import LANES, load, splat, store

KEY_STRIP = 64  # columns
VALUE_STRIP = KEY_BLOCK

# For a transposed cache
FEW_ROWS = 8  # up to this many rows read the cache directly, as a strip would cost more to write than to use
LOG2_PAGES = 2  # a tile has four pages
LINE_VALUES = CACHE_LINE // 2  # the bf16 values in a cache line
ONE_ROW_REGISTERS = min(8, KEY_BLOCK // REGISTER_LANES)


class KeyTile(NamedTuple):
    """One head group's view of a key tile. Its pointers are regions of `AttentionScratch`."""

    length: int
    key_offsets: Pointer  # the offset in `a.keys` of each key of this tile, and then of the next tile
    value_offsets: Pointer
    scales: Pointer
    prefetched: Pointer
    prefetch_end: int  # the index in the lists of offsets at which prefetching stops
    prefetch_step: int  # the keys that one call of `prefetch_some` takes


@inline
def list_keys(a: AttentionArgs, w: Work, first: int, limit: int, scratch: Pointer) -> None:
    """List the cache slots and offsets of this key tile and the next. Past `limit`, this tile's first key stands in."""
    slots = cast(scratch + a.regions.slots, "int64")
    key_offsets = cast(scratch + a.regions.key_offsets, "int64")
    value_offsets = cast(scratch + a.regions.value_offsets, "int64")
    for j in range(2 * a.pitch):
        slot = slot_of(a.batch, w.sequence, key_at(a, w, first + j if first + j < limit else first))
        page = slot >> a.batch.page_bits
        within = slot & ((1 << a.batch.page_bits) - 1)
        slots[j] = slot
        key_offsets[j] = page * a.key_page_stride + within * a.key_row_stride
        value_offsets[j] = page * a.value_page_stride + within * a.value_row_stride


@inline
def open_tile(a: AttentionArgs, w: Work, count: int, keys_left: int, scratch: Pointer) -> KeyTile:
    """Make a group's view of the listed keys. `keys_left` is how many there are from the tile's first on."""
    scales = scratch + a.regions.scales
    if has_format(a.keys, "int8"):
        slots = cast(scratch + a.regions.slots, "int64")
        for j in range(a.pitch):
            pair = row(a.scales, slots[j], w.kv_head)
            scales[j] = pair[0]
            scales[a.pitch + j] = pair[1]
    prefetched = cast(scratch + a.regions.prefetched, "int64")
    prefetched[0] = count
    # The next tile's keys are spread over the calls of `prefetch_some` that this tile will make, roughly counted.
    prefetch_calls = (w.key_width // KEY_STRIP + w.value_width // VALUE_STRIP + 1) * (a.pitch // LANES + 1)
    return KeyTile(
        count,
        cast(scratch + a.regions.key_offsets, "int64"),
        cast(scratch + a.regions.value_offsets, "int64"),
        scales,
        prefetched,
        min(2 * a.pitch, keys_left),
        (a.pitch + prefetch_calls - 1) // prefetch_calls,
    )


@inline
def prefetch_run(p: Pointer, count: int) -> None:
    for c in range(0, count, CACHE_LINE // itemsize(p)):
        prefetch_far(p, c)
    prefetch_far(p, count - 1)


@routine
def prefetch_some(a: AttentionArgs, w: Work, t: KeyTile) -> None:
    """Prefetch the group's columns of a few more of the next tile's keys."""
    first = t.prefetched[0]
    t.prefetched[0] = min(first + t.prefetch_step, t.prefetch_end)
    for j in range(first, t.prefetched[0]):
        for index in range(a.num_runs):
            run = row(a.key_runs, w.group, index)
            prefetch_run(row(a.keys, 0, w.kv_head) + (t.key_offsets[j] + run[0]), run[1])
        if w.key_width < a.key_columns or a.values_apart:
            prefetch_run(row(a.values, 0, w.kv_head) + (t.value_offsets[j] + w.first_value), w.value_width)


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
    step = 6 if w.rows <= 24 else 48
    for r in range(0, w.rows, step):
        rows = min(step, w.rows - r)
        small_gemm(submatrix(left, r, 0), strip, submatrix(out, r, 0), rows, k_size, columns, alphas + r, mode)
        prefetch_some(a, w, t)


@inline
def score_strip(
    a: AttentionArgs, w: Work, t: KeyTile, queries: Pointer, done: int, width: int, scratch: Pointer
) -> None:
    """Add to the scores the strip's `width` key columns, which follow `done` others."""
    strip = scratch + a.regions.strip
    left = queries + done, a.query_stride
    scores = scratch + a.regions.scores, a.pitch
    multiply_strip(a, w, t, left, (strip, a.pitch), scores, width, t.length, strip, ACCUMULATE if done else OVERWRITE)


# A cache that stores each token as a row


@inline
def stage_keys(a: AttentionArgs, w: Work, t: KeyTile, first: int, width: int, strip: Pointer) -> None:
    """Transpose the key columns from `first` into strip [width, pitch]. Up to 15 more rows are overwritten."""
    keys = row(a.keys, 0, w.kv_head)
    piece = 16 // itemsize(a.keys)  # the columns that one `transpose_block` takes
    for j in range(0, t.length, LANES):
        for key in range(j + LANES, min(j + 2 * LANES, t.length)):
            prefetch(keys + first, t.key_offsets[key])
            prefetch(keys + (first + width - 1), t.key_offsets[key])
        for c in range(first, first + width, piece):
            start = min(c, a.key_columns - piece)  # a piece may overlap the one before, but not pass the row's end
            if start >= first:
                transpose_block(keys + start, t.key_offsets + j, strip + ((start - first) * a.pitch + j), a.pitch)
            else:
                for column in range(c, first + width):
                    for key in range(j, j + LANES):
                        strip[(column - first) * a.pitch + key] = keys[t.key_offsets[key] + column]
        if has_format(keys, "int8"):
            for c in range(width):
                codes = strip + (c * a.pitch + j)
                store(codes, load(codes) * load(t.scales + (j if first + c < a.rank else a.pitch + j)))
        prefetch_some(a, w, t)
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
                    value = load(source + i)
                    store(staged + i, value * t.scales[j] if has_format(source, "int8") else value)
            else:
                for i in range(0, VALUE_STRIP, LANES):
                    value = load(source + i, remaining - i)
                    store(staged + i, value * t.scales[j] if has_format(source, "int8") else value)
            if j % LANES == 0:
                prefetch_some(a, w, t)
        columns = min(remaining, VALUE_STRIP)
        multiply_strip(a, w, t, probs, (strip, VALUE_STRIP), submatrix(acc, 0, c), t.length, columns, alphas, RESCALE)


@dataclass(frozen=True)
class RowMajorGemms(TileGemms):
    qk = staticmethod(qk)
    pv = staticmethod(pv)


# A `TransposedKeyCache`. While a decode step's few rows score keys they prefetch the values, and while they read those
# they prefetch the keys that the task reads next.


@inline
def prefetch_line(start: Pointer, offsets: Pointer, number: int) -> None:
    """Prefetch one of a tile's cache lines. The tile's pages take turns, so that memory is read as four streams."""
    page = number & ((1 << LOG2_PAGES) - 1)
    prefetch_stream(start + (number >> LOG2_PAGES) * LINE_VALUES, offsets[page * LANES])


@inline
def qk_direct(a: AttentionArgs, w: Work, t: KeyTile, shape: Tile, r: int, queries: Pointer, scratch: Pointer) -> None:
    """Score the tile for as many rows from `r` as `shape` has, straight from the cache."""
    keys = row(a.keys, 0, w.kv_head)
    query = queries + r * a.query_stride
    tile_width = len(shape[0]) * REGISTER_LANES
    for j in range(0, t.length, tile_width):
        tile = shape
        for c in range(0, w.key_width, 2):
            lines_read = (j * w.key_width + c * tile_width) >> 5
            for line in range(tile_width // LANES):
                prefetch_line(row(a.values, 0, w.kv_head), t.value_offsets, lines_read + line)
            tile = add_pairs(tile, query + c, a.query_stride, keys + c * LANES, t.key_offsets + j)
        store_tile(tile, scratch + (a.regions.scores + r * a.pitch + j), a.pitch)


@inline
def qk_by_strips(a: AttentionArgs, w: Work, t: KeyTile, queries: Pointer, scratch: Pointer) -> None:
    strip = scratch + a.regions.strip
    for first in range(0, w.key_width, KEY_STRIP):
        width = min(KEY_STRIP, w.key_width - first)
        for j in range(0, a.pitch, LANES):
            keys = row(a.keys, 0, w.kv_head) + (t.key_offsets[j] + first * LANES)
            for c in range(0, width, 2):
                even, odd = load_pairs(keys + c * LANES)
                store(strip + (c * a.pitch + j), even)
                store(strip + ((c + 1) * a.pitch + j), odd)
            prefetch_some(a, w, t)
        score_strip(a, w, t, queries, first, width, scratch)


@inline
def transposed_qk(a: AttentionArgs, w: Work, t: KeyTile, queries: Pointer, scratch: Pointer) -> None:
    if w.rows > FEW_ROWS:
        qk_by_strips(a, w, t, queries, scratch)
        return
    for r in range(0, w.rows - 3, 4):
        qk_direct(a, w, t, zeros(4, TILE_REGISTERS), r, queries, scratch)
    if w.rows & 2:
        qk_direct(a, w, t, zeros(2, 4), w.rows & ~3, queries, scratch)
    if w.rows & 1:
        qk_direct(a, w, t, zeros(1, ONE_ROW_REGISTERS), w.rows - 1, queries, scratch)


@inline
def pv_direct(a: AttentionArgs, w: Work, t: KeyTile, shape: Tile, r: int, acc: Strided, scratch: Pointer) -> None:
    """Add the tile's values for as many rows from `r` as `shape` has, straight from the cache.

    Past a value's end it reads on into the block, for columns of `acc` that nothing uses.
    """
    probs = scratch + (a.regions.scores + r * a.pitch)
    tile_width = len(shape[0]) * REGISTER_LANES
    # After the last group of its band, the task goes on to the first group's next tile.
    is_last = (w.group + 1) % a.band == 0 or w.group + 1 == a.plan.num_groups
    next_kv_head = row(a.plan.groups, w.group - w.group % a.band if is_last else w.group + 1)[2]
    next_keys = row(a.keys, 0, next_kv_head)
    next_offsets = t.key_offsets + (a.kv_tile if is_last else 0)
    for c in range(0, w.value_width, tile_width):
        out, out_stride = submatrix(acc, r, c)
        tile = evens_first(scale_rows(load_tile(shape, out, out_stride), scratch + (a.regions.alphas + r)))
        for first in range(0, t.length, LANES):  # a page at a time
            values = row(a.values, 0, w.kv_head) + c + t.value_offsets[first]
            if first + LANES <= t.length:
                for j in range(LANES):
                    for line in range(0, tile_width, LINE_VALUES):
                        prefetch_line(next_keys, next_offsets, (c * KEY_BLOCK + (first + j) * tile_width + line) >> 5)
                    tile = add_outer(tile, probs + (first + j), a.pitch, values + j * a.value_row_stride)
            else:
                for j in range(t.length - first):
                    tile = add_outer(tile, probs + (first + j), a.pitch, values + j * a.value_row_stride)
        store_tile(in_order(tile), out, out_stride)


@inline
def transposed_pv(a: AttentionArgs, w: Work, t: KeyTile, acc: Strided, scratch: Pointer) -> None:
    if w.rows > FEW_ROWS:
        pv(a, w, t, acc, scratch)
        return
    for r in range(0, w.rows - 3, 4):
        pv_direct(a, w, t, zeros(4, TILE_REGISTERS), r, acc, scratch)
    if w.rows & 2:
        pv_direct(a, w, t, zeros(2, 4), w.rows & ~3, acc, scratch)
    if w.rows & 1:
        pv_direct(a, w, t, zeros(1, ONE_ROW_REGISTERS), w.rows - 1, acc, scratch)


@dataclass(frozen=True)
class TransposedGemms(TileGemms):
    qk = staticmethod(transposed_qk)
    pv = staticmethod(transposed_pv)
