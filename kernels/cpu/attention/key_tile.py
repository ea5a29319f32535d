"""Attention's two products with a tile of keys.

Each takes a strip of the tile's columns at a time from the cache, widens it to fp32 so that it stays in the L1 cache,
and passes all the task's rows over it. Between those passes the next tile is fetched, a few keys at a time, so that
memory is read while the arithmetic runs.
"""

from dataclasses import dataclass
from typing import NamedTuple

from latentserve.kernels.cpu.attention.sequences import slot
from latentserve.kernels.cpu.attention.tile_walk import Work, key_at
from latentserve.kernels.cpu.runtime.constant import Constant
from latentserve.kernels.cpu.runtime.jit import Arguments, inline, routine
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, holds, itemsize, prefetch, prefetch_far, row
from latentserve.kernels.cpu.simd.small_product import FADED, FRESH, KEPT, Operand, multiply
from latentserve.kernels.cpu.simd.transpose import KEY_BLOCK, transpose_block
from latentserve.kernels.cpu.simd.vector import LANES, load, splat, store

KEY_STRIP, VALUE_STRIP = 64, KEY_BLOCK  # columns
LINE = 64


class KeyTile(NamedTuple):
    length: int
    keys: Pointer  # the offset of each one's row in `a.keys`, and then of the next tile's
    values: Pointer  # the same in `a.values`
    scales: Pointer  # [2, pitch] of an int8 cache: the latents', and then the rope keys'
    fetched: Pointer  # one number: how far into those lists the prefetches are
    fetch_end: int
    fetch_each: int


@inline
def list_keys(a: Arguments, w: Work, first: int, limit: int, scratch: Pointer) -> None:
    """Where the rows of this tile and the next are. Past the limit, this tile's first key stands in."""
    slots, values = cast(scratch + a.slots_at, "int64"), cast(scratch + a.value_rows_at, "int64")
    keys = cast(scratch + a.key_rows_at, "int64")
    for j in range(2 * a.pitch):
        slots[j] = own = slot(a, w.sequence, key_at(a, w, first + j if first + j < limit else first))
        page, within = own >> a.page_bits, own & ((1 << a.page_bits) - 1)
        keys[j], values[j] = page * a.key_page + within * a.key_row, page * a.value_page + within * a.value_row


@inline
def find_keys(a: Arguments, w: Work, count: int, left: int, scratch: Pointer) -> KeyTile:
    """A group's view of those that were listed. `left` is how many keys there are from the tile's first on."""
    keys, values = cast(scratch + a.key_rows_at, "int64"), cast(scratch + a.value_rows_at, "int64")
    scales, fetched = scratch + a.scales_at, cast(scratch + a.fetched_at, "int64")
    for j in range(a.pitch if holds(a.keys, "int8") else 0):
        own = row(a.scales, cast(scratch + a.slots_at, "int64")[j], w.source)
        scales[j], scales[a.pitch + j] = own[0], own[1]
    pauses = (w.key_width // KEY_STRIP + w.value_width // VALUE_STRIP + 1) * (a.pitch // LANES + 1)
    fetched[0] = count
    return KeyTile(count, keys, values, scales, fetched, min(2 * a.pitch, left), (a.pitch + pauses - 1) // pauses)


@inline
def fetch_run(p: Pointer, count: int) -> None:
    for c in range(0, count, LINE // itemsize(p)):
        prefetch_far(p, c)
    prefetch_far(p, count - 1)


@routine
def fetch_some(a: Arguments, w: Work, t: KeyTile) -> None:
    first = t.fetched[0]
    t.fetched[0] = min(first + t.fetch_each, t.fetch_end)
    for j in range(first, t.fetched[0]):
        for index in range(a.runs):
            run = row(a.key_runs, w.group, index)
            fetch_run(row(a.keys, 0, w.source) + (t.keys[j] + run[0]), run[1])
        if w.key_width < a.key_columns or a.values_apart:
            fetch_run(row(a.values, 0, w.source) + (t.values[j] + w.first_value), w.value_width)


@inline
def pass_rows(
    a: Arguments,
    w: Work,
    t: KeyTile,
    left: Operand,
    strip: Operand,
    out: Operand,
    sizes: tuple[int, int],
    fades: Pointer,
    start: int,
) -> None:
    """`sizes` are the product's depth and columns."""
    step = 6 if w.rows <= 24 else 48
    for r in range(0, w.rows, step):
        some, target = (left[0] + r * left[1], left[1]), (out[0] + r * out[1], out[1])
        multiply(some, strip, target, min(step, w.rows - r), sizes[0], sizes[1], fades + r, start)
        fetch_some(a, w, t)


@inline
def stage_keys(a: Arguments, w: Work, t: KeyTile, first: int, width: int, strip: Pointer) -> None:
    """The columns from `first` become strip [width, pitch]. Up to 15 more rows are overwritten."""
    keys, piece = row(a.keys, 0, w.source), 16 // itemsize(a.keys)
    for j in range(0, t.length, LANES):
        for key in range(j + LANES, min(j + 2 * LANES, t.length)):
            prefetch(keys + first, t.keys[key])
            prefetch(keys + (first + width - 1), t.keys[key])
        for c in range(first, first + width, piece):
            at = min(c, a.key_columns - piece)  # a piece may overlap the last one, but not pass the row's end
            if at >= first:
                transpose_block(keys + at, t.keys + j, strip + ((at - first) * a.pitch + j), a.pitch)
            else:
                for column in range(c, first + width):
                    for key in range(j, j + LANES):
                        strip[(column - first) * a.pitch + key] = keys[t.keys[key] + column]
        for c in range(width if holds(keys, "int8") else 0):
            own = strip + (c * a.pitch + j)
            store(own, load(own) * load(t.scales + (j if first + c < a.rank else a.pitch + j)))
        fetch_some(a, w, t)
    for j in range(t.length + -t.length % LANES, a.pitch, LANES):  # what scratch held might be slow to multiply
        for c in range(width):
            store(strip + (c * a.pitch + j), splat(0))


@inline
def score(a: Arguments, w: Work, t: KeyTile, staged: Pointer, scratch: Pointer) -> None:
    """A strip may join several runs of columns. Each score is still one sum over all of them, in order."""
    strip, scores, done, filled = scratch + a.strip_at, (scratch + a.scores_at, a.pitch), 0, 0
    for index in range(a.runs):
        first, left = row(a.key_runs, w.group, index)[0], row(a.key_runs, w.group, index)[1]
        while left or not w.key_width + index:
            width = min(left, KEY_STRIP - filled)
            stage_keys(a, w, t, first, width, strip + filled * a.pitch)
            first, left, filled = first + width, left - width, filled + width
            if filled == KEY_STRIP or done + filled == w.key_width:
                queries = staged + done, a.key_stride
                pass_rows(
                    a, w, t, queries, (strip, a.pitch), scores, (filled, t.length), strip, KEPT if done else FRESH
                )
                done, filled = done + filled, 0
            if done == w.key_width:
                return


@inline
def mix(a: Arguments, w: Work, t: KeyTile, mixed: Operand, scratch: Pointer) -> None:
    """Fade the rows' mixed values, and add this tile's by their weights."""
    strip, weights = scratch + a.strip_at, (scratch + a.scores_at, a.pitch)
    for c in range(0, w.value_width, VALUE_STRIP):
        values, left = row(a.values, 0, w.source) + (w.first_value + c), w.value_width - c
        for j in range(t.length):
            own, staged = values + t.values[j], strip + j * VALUE_STRIP
            if left >= VALUE_STRIP:
                for i in range(0, VALUE_STRIP, LANES):
                    store(staged + i, load(own + i) * t.scales[j] if holds(own, "int8") else load(own + i))
            else:
                for i in range(0, VALUE_STRIP, LANES):
                    some = load(own + i, left - i)
                    store(staged + i, some * t.scales[j] if holds(own, "int8") else some)
            if j % LANES == 0:
                fetch_some(a, w, t)
        out, sizes = (mixed[0] + c, mixed[1]), (t.length, min(left, VALUE_STRIP))
        pass_rows(a, w, t, weights, (strip, VALUE_STRIP), out, sizes, scratch + a.fades_at, FADED)


@dataclass(frozen=True)
class InRows(Constant):
    score, mix = staticmethod(score), staticmethod(mix)
