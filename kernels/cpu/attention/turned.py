"""Attention's two products over a `TransposedKeyCache`. They are the sums of `key_tile.py`, in the same order.

For the few rows of a decode step a strip would cost more to write than to use, so they read the cache directly. While
they score keys they fetch the values, and while they mix those they fetch the keys that the task reads next.
"""

from dataclasses import dataclass

from latentserve.kernels.cpu.attention import key_tile
from latentserve.kernels.cpu.attention.key_tile import KEY_STRIP, LINE, KeyTile, fetch_some, pass_rows
from latentserve.kernels.cpu.attention.tile_walk import Work
from latentserve.kernels.cpu.runtime.constant import Constant
from latentserve.kernels.cpu.runtime.jit import Arguments, inline
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES
from latentserve.kernels.cpu.simd.pointer import Pointer, prefetch_stream, row
from latentserve.kernels.cpu.simd.small_product import FRESH, KEPT, Operand
from latentserve.kernels.cpu.simd.tile import (
    ACROSS,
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
from latentserve.kernels.cpu.simd.transpose import KEY_BLOCK, load_pairs
from latentserve.kernels.cpu.simd.vector import LANES, store

FEW_ROWS = 8
PAGE_BITS = 2  # a tile has four pages
ALONE = min(8, KEY_BLOCK // REGISTER_LANES)  # registers, for one row


@inline
def fetch_line(start: Pointer, places: Pointer, number: int) -> None:
    """A tile's pages take turns, so that memory is read as so many streams."""
    prefetch_stream(start + (number >> PAGE_BITS) * (LINE // 2), places[(number & (1 << PAGE_BITS) - 1) * LANES])


@inline
def score_rows(a: Arguments, w: Work, t: KeyTile, shape: Tile, r: int, queries: Pointer, scratch: Pointer) -> None:
    keys, own, across = row(a.keys, 0, w.source), queries + r * a.key_stride, len(shape[0]) * REGISTER_LANES
    for j in range(0, t.length, across):
        tile = shape
        for c in range(0, w.key_width, 2):
            for line in range(across // LANES):
                fetch_line(row(a.values, 0, w.source), t.values, (j * w.key_width + c * across >> 5) + line)
            tile = add_pairs(tile, own + c, a.key_stride, keys + c * LANES, t.keys + j)
        store_tile(tile, scratch + (a.scores_at + r * a.pitch + j), a.pitch)


@inline
def score_many(a: Arguments, w: Work, t: KeyTile, queries: Pointer, scratch: Pointer) -> None:
    strip, scores = scratch + a.strip_at, (scratch + a.scores_at, a.pitch)
    for first in range(0, w.key_width, KEY_STRIP):
        width = min(KEY_STRIP, w.key_width - first)
        for j in range(0, a.pitch, LANES):
            keys = row(a.keys, 0, w.source) + (t.keys[j] + first * LANES)
            for c in range(0, width, 2):
                even, odd = load_pairs(keys + c * LANES)
                store(strip + (c * a.pitch + j), even)
                store(strip + ((c + 1) * a.pitch + j), odd)
            fetch_some(a, w, t)
        left, start = (queries + first, a.key_stride), KEPT if first else FRESH
        pass_rows(a, w, t, left, (strip, a.pitch), scores, (width, t.length), strip, start)


@inline
def score(a: Arguments, w: Work, t: KeyTile, queries: Pointer, scratch: Pointer) -> None:
    if w.rows > FEW_ROWS:
        score_many(a, w, t, queries, scratch)
        return
    for r in range(0, w.rows - 3, 4):
        score_rows(a, w, t, zeros(4, ACROSS), r, queries, scratch)
    if w.rows & 2:
        score_rows(a, w, t, zeros(2, 4), w.rows & ~3, queries, scratch)
    if w.rows & 1:
        score_rows(a, w, t, zeros(1, ALONE), w.rows - 1, queries, scratch)


@inline
def mix_rows(a: Arguments, w: Work, t: KeyTile, shape: Tile, r: int, mixed: Operand, scratch: Pointer) -> None:
    """Past a value's end it reads on into the block, for columns of the state that nothing uses."""
    weights, across = scratch + (a.scores_at + r * a.pitch), len(shape[0]) * REGISTER_LANES
    last = (w.group + 1) % a.band == 0 or w.group + 1 == a.group_count  # of its band
    following = row(a.groups, w.group - w.group % a.band if last else w.group + 1)[2]
    next_keys, next_places = row(a.keys, 0, following), t.keys + (a.kv_tile if last else 0)
    for c in range(0, w.value_width, across):
        values, out = row(a.values, 0, w.source) + c, mixed[0] + (r * mixed[1] + c)
        tile = evens_first(scale_rows(load_tile(shape, out, mixed[1]), scratch + (a.fades_at + r)))
        for page in range(0, t.length, LANES):
            own = values + t.values[page]
            if page + LANES <= t.length:
                for j in range(LANES):
                    for line in range(0, across, LINE // 2):
                        fetch_line(next_keys, next_places, c * KEY_BLOCK + (page + j) * across + line >> 5)
                    tile = add_outer(tile, weights + (page + j), a.pitch, own + j * a.value_row)
            else:
                for j in range(t.length - page):
                    tile = add_outer(tile, weights + (page + j), a.pitch, own + j * a.value_row)
        store_tile(in_order(tile), out, mixed[1])


@inline
def mix(a: Arguments, w: Work, t: KeyTile, mixed: Operand, scratch: Pointer) -> None:
    if w.rows > FEW_ROWS:
        key_tile.mix(a, w, t, mixed, scratch)
        return
    for r in range(0, w.rows - 3, 4):
        mix_rows(a, w, t, zeros(4, ACROSS), r, mixed, scratch)
    if w.rows & 2:
        mix_rows(a, w, t, zeros(2, 4), w.rows & ~3, mixed, scratch)
    if w.rows & 1:
        mix_rows(a, w, t, zeros(1, ALONE), w.rows - 1, mixed, scratch)


@dataclass(frozen=True)
class Turned(Constant):
    score, mix = staticmethod(score), staticmethod(mix)
