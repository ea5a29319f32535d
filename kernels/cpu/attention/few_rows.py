"""Attention's two products for the few rows of a decode step, straight from the cache.

They are the sums of `key_tile.py` in the same order. With so few rows a strip would cost more to write than to use, so
keys are turned in registers. Each pass fetches the next tile's share of the columns that it reads.
"""

from typing import Any

from latentserve.kernels.cpu.attention.key_tile import LINE, KeyTile
from latentserve.kernels.cpu.attention.tile_walk import Work
from latentserve.kernels.cpu.runtime.jit import Arguments, inline, routine
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES
from latentserve.kernels.cpu.simd.pointer import Pointer, holds, itemsize, prefetch_far, row
from latentserve.kernels.cpu.simd.small_product import Operand
from latentserve.kernels.cpu.simd.tile import ACROSS, Tile, add_row, load_tile, scale_rows, store_tile, zeros
from latentserve.kernels.cpu.simd.transpose import add_scores
from latentserve.kernels.cpu.simd.vector import LANES, splat, store

FEW_ROWS = 8
COLUMNS = 64  # that the widest tile of values covers
ALONE = min(8, COLUMNS // REGISTER_LANES)  # registers, for one row


@inline
def are_few(a: Arguments, w: Work) -> bool:
    whole_pieces = a.runs == 1 and w.key_width % LANES == 0 and w.value_width % COLUMNS == 0
    return w.rows <= FEW_ROWS and whole_pieces and not holds(a.keys, "int8")


@inline
def score_rows(a: Arguments, w: Work, t: KeyTile, zero: Any, queries: Pointer, scores: Pointer, fetch: bool) -> None:
    keys, piece = row(a.keys, 0, w.source) + row(a.key_runs, w.group, 0)[0], 16 // itemsize(a.keys)
    for j in range(0, t.length, LANES):
        sums = zero
        for c in range(0, w.key_width, piece):
            for key in range(4 if fetch else 0):  # four pieces make a line
                prefetch_far(keys + c, t.keys[a.kv_tile + j + (c // piece & 3) * 4 + key])
            sums = add_scores(sums, queries + c, a.key_stride, keys + c, t.keys + j)
        for r in range(len(sums)):
            store(scores + (r * a.pitch + j), sums[r])


@routine
def score_few(a: Arguments, w: Work, t: KeyTile, queries: Pointer, scores: Pointer) -> None:
    r, zero = 0, splat(0)
    while r < w.rows:
        own, out = queries + r * a.key_stride, scores + r * a.pitch
        if w.rows - r >= 4:
            score_rows(a, w, t, (zero, zero, zero, zero), own, out, r == 0)
        elif w.rows - r >= 2:
            score_rows(a, w, t, (zero, zero), own, out, r == 0)
        else:
            score_rows(a, w, t, (zero,), own, out, r == 0)
        r += 4 if w.rows - r >= 4 else 2


@inline
def mix_rows(a: Arguments, w: Work, t: KeyTile, shape: Tile, r: int, mixed: Operand, scratch: Pointer) -> None:
    weights, width = scratch + (a.scores_at + r * a.pitch), len(shape[0]) * REGISTER_LANES
    for c in range(0, w.value_width, width):
        values, out = row(a.values, 0, w.source) + (w.first_value + c), mixed[0] + (r * mixed[1] + c)
        tile, fetch = scale_rows(load_tile(shape, out, mixed[1]), scratch + (a.fades_at + r)), r == 0
        for j in range(t.length):
            if fetch and c * itemsize(values) % LINE == 0:
                for line in range(0, width, LINE // itemsize(values)):
                    prefetch_far(values + line, t.values[a.kv_tile + j])
            tile = add_row(tile, weights + j, a.pitch, values + t.values[j])
        store_tile(tile, out, mixed[1])


@routine
def mix_few(a: Arguments, w: Work, t: KeyTile, mixed: Operand, scratch: Pointer) -> None:
    r = 0
    while r < w.rows:
        if w.rows - r >= 4:
            mix_rows(a, w, t, zeros(4, ACROSS), r, mixed, scratch)
        elif w.rows - r >= 2:
            mix_rows(a, w, t, zeros(2, 4), r, mixed, scratch)
        else:
            mix_rows(a, w, t, zeros(1, ALONE), r, mixed, scratch)
        r += 4 if w.rows - r >= 4 else 2
