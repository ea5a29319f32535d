"""Products with 16-bit and 32-bit weights. Each output is one sum over the depth, in order."""

from typing import NamedTuple

from latentserve.kernels.cpu.products.slabs import (
    AHEAD,
    LINE,
    SLAB_REGISTERS,
    clear,
    deliver,
    fetch_strands,
    find_block,
    input_row,
    inputs_at,
    slab_at,
    slab_count,
    slab_of,
)
from latentserve.kernels.cpu.rows import norm_statistics
from latentserve.kernels.cpu.runtime.jit import Arguments, floats, inline
from latentserve.kernels.cpu.runtime.target import FETCH_DISTANCE, SLAB
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, holds, itemsize, prefetch_far, prefetch_stream, row
from latentserve.kernels.cpu.simd.small_product import FRESH, KEPT, Operand, add_four, multiply
from latentserve.kernels.cpu.simd.tile import ACROSS, TWO, Tile, add_outer, load_right, load_tile, store_tile, zeros
from latentserve.kernels.cpu.simd.vector import LANES, rounded, store, swap_neighbours

PANEL = 1024  # steps of the depth that all of a block's rows pass over in turn
MANY_ROWS = 72  # from here, a slab of one panel repays widening
SHALLOW = 32  # with so few steps, what counts is that widened slabs write their sums where they belong
STRIP, ROWS_A_PASS = 128, 12


class Panel(NamedTuple):
    """Part of a slab's depth, and the staged rows that meet it."""

    x: Pointer
    stride: int
    w: Pointer  # in the first strand
    apart: int  # the strands
    depth: int
    sums: Pointer


@inline
def add_once(tile: Tile, p: Panel) -> Tile:
    """For a tile that has all the rows. Each step fetches what it will soon come to."""
    for k in range(p.depth):
        for strand in range(SLAB // TWO):
            for line in range(0, TWO, LINE // itemsize(p.w)):
                prefetch_stream(row(p.w, strand), FETCH_DISTANCE // itemsize(p.w) + k * TWO + line)
        tile = add_outer(tile, p.x + k, p.stride, p.w + k * TWO, p.apart)
    return tile


@inline
def pass_once(shape: Tile, p: Panel) -> None:
    store_tile(add_once(load_tile(shape, p.sums, SLAB), p), p.sums, SLAB)


@inline
def accumulate(tile: Tile, p: Panel, first: int, strand: int, ahead: int, pace: int) -> None:
    """Add to a block of sums, of the shape of `tile`. Each step fetches `pace` more of its strands, from `ahead`."""
    x, w, sums = p.x + first * p.stride, row(p.w, strand), p.sums + (first * SLAB + strand * TWO)
    tile = load_tile(tile, sums, SLAB)
    for k in range(0, p.depth - 3, 4):
        for own in range(ACROSS // 2):
            prefetch_far(row(w, own), ahead + k * pace)
            prefetch_far(row(w, own), ahead + (k + 2) * pace)
        tile = add_four(tile, (x + k, p.stride), (w + k * TWO, TWO), p.apart)
    for k in range(p.depth - p.depth % 4, p.depth):
        tile = add_outer(tile, x + k, p.stride, w + k * TWO, p.apart)
    store_tile(tile, sums, SLAB)


@inline
def multiply_panel(p: Panel, rows: int) -> None:
    if rows == 1:
        pass_once(zeros(1, SLAB_REGISTERS), p)
    elif rows == 2:
        pass_once(zeros(2, SLAB_REGISTERS), p)
    elif rows <= 4 and ACROSS == SLAB_REGISTERS:
        pass_once(zeros(4, ACROSS), p)
    elif rows <= 6 and ACROSS == SLAB_REGISTERS:
        pass_once(zeros(6, ACROSS), p)
    else:
        # The passes over this panel share the work of fetching the next, so that memory is read at an even pace.
        tiles = (rows + 5) // 6
        ahead, pace = p.depth * TWO, (TWO + tiles - 1) // tiles
        for tile in range(tiles):  # they share the rows evenly, as a low one would leave the pipes idle
            first, end = rows - rows * (tiles - tile) // tiles, rows - rows * (tiles - tile - 1) // tiles
            for strand in range(0, SLAB // TWO, ACROSS // 2):
                if end - first == 6:
                    accumulate(zeros(6, ACROSS), p, first, strand, ahead, pace)
                elif end - first == 5:
                    accumulate(zeros(5, ACROSS), p, first, strand, ahead, pace)
                else:  # only the last can have three rows
                    accumulate(zeros(4, ACROSS), p, first, strand, ahead, pace)
            ahead += p.depth * pace


@inline
def multiply_widened(p: Panel, rows: int, strip: Pointer, out: Operand) -> None:
    """For many rows, each strip of the weights is widened once, and stays in the L1 cache while they pass over it."""
    passes = (rows + ROWS_A_PASS - 1) // ROWS_A_PASS
    for first in range(0, p.depth, STRIP):
        w, depth = p.w + first * TWO, min(STRIP, p.depth - first)
        for k in range(depth):
            store_tile(load_right(zeros(1, SLAB_REGISTERS), w + k * TWO, p.apart), strip + k * SLAB, SLAB)
        for index in range(passes):
            share = depth * TWO * index // passes, depth * TWO * (index + 1) // passes
            fetch_strands(w + AHEAD // itemsize(w), SLAB // TWO, share[0], share[1])
            r = index * ROWS_A_PASS
            x, some = (p.x + (r * p.stride + first), p.stride), (out[0] + r * out[1], out[1])
            multiply(x, (strip, SLAB), some, min(ROWS_A_PASS, rows - r), depth, SLAB, strip, KEPT if first else FRESH)


@inline
def stage(a: Arguments, x: Pointer, staged: Pointer) -> None:
    mean, factor = norm_statistics(a, x, a.inputs)
    for c in range(0, a.depth, LANES):
        value = rounded(inputs_at(a, x, c, mean, factor), a.rounding)
        store(staged + c, swap_neighbours(value) if holds(staged, "bfloat16") else value)


def float_product_kernel(a: Arguments, task: int, address: int) -> None:
    b, scratch = find_block(a, task), floats(address)
    if b.rows <= 0:
        return
    held, sums, staged = cast(scratch, "int32"), scratch + a.sums_at, scratch + a.staged_at
    if held[0] != b.number:
        held[0] = b.number
        for i in range(b.rows):
            stage(a, input_row(a, b, i), cast(staged + i * a.stride, a.staging))
    per_word = 2 if holds(a.w, "int32") else 1
    for index in range(slab_count(a, task)):
        slab = slab_at(a, task, index)
        span, w = row(a.spans, b.matrix, slab), slab_of(a, b.matrix, slab)
        begin, end = span[0] // per_word, span[1] // per_word
        places = a.places + slab * SLAB
        direct = a.plain and 0 < end - begin <= STRIP and places[SLAB - 1] - places[0] == SLAB - 1
        out = (cast(row(a.out, b.first, b.head) + places[0], sums), a.out_stride) if direct else (sums, SLAB)
        whole = Panel(staged + begin, a.stride, w + begin * TWO, a.apart, end - begin, out[0])
        if direct and b.rows == 1:
            store_tile(add_once(zeros(1, SLAB_REGISTERS), whole), whole.sums, SLAB)
        elif b.rows < MANY_ROWS * (end - begin > SHALLOW) or per_word == 2 or not 0 < end - begin <= PANEL:
            direct = False
            clear(sums, b.rows)
            for k in range(begin, end, PANEL):
                multiply_panel(Panel(staged + k, a.stride, w + k * TWO, a.apart, min(PANEL, end - k), sums), b.rows)
        else:
            multiply_widened(whole, b.rows, scratch + a.strip_at, out)
        if not direct:
            deliver(a, sums, slab, b)
