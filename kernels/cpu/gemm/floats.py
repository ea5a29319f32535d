"""The GEMM for bf16, fp16 and fp32 weights. Each output is one sum over K, in order."""

from typing import NamedTuple

from latentserve.kernels.cpu.elementwise import norm_statistics
from latentserve.kernels.cpu.gemm.tasks import (
    PANEL_REGISTERS,
    PREFETCH_AHEAD,
    Gemm,
    clear,
    count_panels,
    epilogue,
    find_rows,
    input_row,
    load_inputs,
    needs_staging,
    nth_panel,
    panel_weights,
    prefetch_streams,
)
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.target import CACHE_LINE, FETCH_DISTANCE, PANEL
from latentserve.kernels.cpu.simd.pointer import (
    Pointer,
    cast,
    floats_at,
    has_format,
    itemsize,
    prefetch_far,
    prefetch_stream,
    row,
)
from latentserve.kernels.cpu.simd.small_gemm import ACCUMULATE, OVERWRITE, Strided, add_four, small_gemm, submatrix
from latentserve.kernels.cpu.simd.tile import (
    TILE_REGISTERS,
    TWO_REGISTERS,
    Tile,
    add_outer,
    load_right,
    load_tile,
    store_tile,
    zeros,
)
from latentserve.kernels.cpu.simd.vector import LANES, rounded, store, swap_neighbours

STREAM_WIDTH = TWO_REGISTERS  # the columns of a panel that each stream has
NUM_STREAMS = PANEL // STREAM_WIDTH

BLOCK_K = 1024  # the steps of K in a `KBlock`, which all of a task's rows multiply before the next
MANY_ROWS = 72  # with this many rows or more, it pays to widen a panel to fp32 first, if its K is within BLOCK_K
SHORT_K = 32  # for a K this short widening always pays, as a widened panel writes its sums straight to the output
STRIP_K = 128  # steps of K that are widened at a time
ROWS_PER_PASS = 12  # the rows that multiply a widened strip between two rounds of prefetching


class Staging(NamedTuple):
    """How a float GEMM holds its input rows in scratch. The first two are null pointers, which only carry a format."""

    rounded_to: Pointer
    stored_as: Pointer  # bf16 for the bf16 dot, and else fp32
    stride: int


class FloatScratch(NamedTuple):
    staged_block: int  # see `needs_staging`
    acc: int  # [block rows + 1, PANEL]
    staged: int  # [block rows + 1, stride]
    strip: int  # [STRIP_K, PANEL]


class FloatGemmArgs(NamedTuple):
    gemm: Gemm
    staging: Staging
    stream_stride: int
    has_no_epilogue: bool  # if so, sums may be built in the output itself
    out_stride: int
    regions: FloatScratch


class KBlock(NamedTuple):
    """One range of K of a panel's weights, and the staged input rows that multiply it."""

    x: Pointer
    x_stride: int
    w: Pointer  # in the first stream
    stream_stride: int
    k_size: int
    acc: Pointer


@inline
def add_single_pass(tile: Tile, p: KBlock) -> Tile:
    """Add the block to a tile that has all the rows. Each step prefetches what it will soon come to."""
    for k in range(p.k_size):
        for stream in range(NUM_STREAMS):
            for line in range(0, STREAM_WIDTH, CACHE_LINE // itemsize(p.w)):
                prefetch_stream(row(p.w, stream), FETCH_DISTANCE // itemsize(p.w) + k * STREAM_WIDTH + line)
        tile = add_outer(tile, p.x + k, p.x_stride, p.w + k * STREAM_WIDTH, p.stream_stride)
    return tile


@inline
def single_pass(shape: Tile, p: KBlock) -> None:
    store_tile(add_single_pass(load_tile(shape, p.acc, PANEL), p), p.acc, PANEL)


@inline
def accumulate(shape: Tile, p: KBlock, first_row: int, first_stream: int, ahead: int, pace: int) -> None:
    """Add the block to one register tile of `acc`.

    Each step of K prefetches `pace` more elements of each stream, starting `ahead` elements past the block's start.
    """
    x = p.x + first_row * p.x_stride
    w = row(p.w, first_stream)
    acc = p.acc + (first_row * PANEL + first_stream * STREAM_WIDTH)
    tile = load_tile(shape, acc, PANEL)
    for k in range(0, p.k_size - 3, 4):
        for stream in range(TILE_REGISTERS // 2):
            prefetch_far(row(w, stream), ahead + k * pace)
            prefetch_far(row(w, stream), ahead + (k + 2) * pace)
        tile = add_four(tile, (x + k, p.x_stride), (w + k * STREAM_WIDTH, STREAM_WIDTH), p.stream_stride)
    for k in range(p.k_size - p.k_size % 4, p.k_size):
        tile = add_outer(tile, x + k, p.x_stride, w + k * STREAM_WIDTH, p.stream_stride)
    store_tile(tile, acc, PANEL)


@inline
def multiply_block(p: KBlock, rows: int) -> None:
    """Add the block to `acc`, reading the weights as they are stored."""
    if rows == 1:
        single_pass(zeros(1, PANEL_REGISTERS), p)
    elif rows == 2:
        single_pass(zeros(2, PANEL_REGISTERS), p)
    elif rows <= 4 and TILE_REGISTERS == PANEL_REGISTERS:
        single_pass(zeros(4, TILE_REGISTERS), p)
    elif rows <= 6 and TILE_REGISTERS == PANEL_REGISTERS:
        single_pass(zeros(6, TILE_REGISTERS), p)
    else:
        # The passes over this block share the work of prefetching the next, so that memory is read at an even pace.
        tiles = (rows + 5) // 6
        ahead = p.k_size * STREAM_WIDTH
        pace = (STREAM_WIDTH + tiles - 1) // tiles
        for tile in range(tiles):  # the tiles share the rows evenly, as a short one would leave the FMA units idle
            first = rows - rows * (tiles - tile) // tiles
            end = rows - rows * (tiles - tile - 1) // tiles
            for stream in range(0, NUM_STREAMS, TILE_REGISTERS // 2):
                if end - first == 6:
                    accumulate(zeros(6, TILE_REGISTERS), p, first, stream, ahead, pace)
                elif end - first == 5:
                    accumulate(zeros(5, TILE_REGISTERS), p, first, stream, ahead, pace)
                else:  # only the last tile can have three rows, and scratch has a spare row after it
                    accumulate(zeros(4, TILE_REGISTERS), p, first, stream, ahead, pace)
            ahead += p.k_size * pace


@inline
def multiply_widened(p: KBlock, rows: int, strip: Pointer, out: Strided) -> None:
    """Write the block's sums for many rows. Each strip of weights is widened once, and stays in the L1 cache."""
    passes = (rows + ROWS_PER_PASS - 1) // ROWS_PER_PASS
    for first in range(0, p.k_size, STRIP_K):
        w = p.w + first * STREAM_WIDTH
        k_size = min(STRIP_K, p.k_size - first)
        for k in range(k_size):
            weights = load_right(zeros(1, PANEL_REGISTERS), w + k * STREAM_WIDTH, p.stream_stride)
            store_tile(weights, strip + k * PANEL, PANEL)
        size = k_size * STREAM_WIDTH
        mode = ACCUMULATE if first else OVERWRITE
        for n in range(passes):
            prefetch_streams(
                w + PREFETCH_AHEAD // itemsize(w), NUM_STREAMS, size * n // passes, size * (n + 1) // passes
            )
            r = n * ROWS_PER_PASS
            x = submatrix((p.x, p.x_stride), r, first)
            small_gemm(
                x, (strip, PANEL), submatrix(out, r, 0), min(ROWS_PER_PASS, rows - r), k_size, PANEL, strip, mode
            )


@inline
def stage_row(g: Gemm, staging: Staging, x: Pointer, staged: Pointer) -> None:
    """Norm and round a row into scratch. In bf16 neighbours are swapped, as the bf16 dot takes the high half first."""
    mean, rstd = norm_statistics(g.norm, x, g.inputs)
    for c in range(0, g.k_size, LANES):
        value = rounded(load_inputs(g, x, c, mean, rstd), staging.rounded_to)
        store(staged + c, swap_neighbours(value) if has_format(staged, "bfloat16") else value)


def float_gemm_kernel(a: FloatGemmArgs, task: int, address: int) -> None:
    g = a.gemm
    b = find_rows(g, task)
    if b.rows <= 0:
        return
    scratch = floats_at(address)
    acc = scratch + a.regions.acc
    staged = scratch + a.regions.staged
    stride = a.staging.stride
    if needs_staging(b, scratch):
        for i in range(b.rows):
            stage_row(g, a.staging, input_row(g, b, i), cast(staged + i * stride, a.staging.stored_as))

    inputs_per_step = 2 if has_format(g.panels.streams, "int32") else 1  # the bf16 dot takes a pair
    for n in range(count_panels(g, task)):
        panel = nth_panel(g, task, n)
        w = panel_weights(g.panels, b.matrix, panel)
        k_range = row(g.k_ranges, b.matrix, panel)
        begin = k_range[0] // inputs_per_step
        end = k_range[1] // inputs_per_step
        k_size = end - begin

        outputs = g.column_outputs + panel * PANEL
        # With no epilogue, a short K and adjacent outputs, the sums go straight to the output and bypass `acc`.
        in_output = a.has_no_epilogue and 0 < k_size <= STRIP_K and outputs[PANEL - 1] - outputs[0] == PANEL - 1
        out = (cast(row(g.out, b.first, b.head) + outputs[0], acc), a.out_stride) if in_output else (acc, PANEL)
        whole = KBlock(staged + begin, stride, w + begin * STREAM_WIDTH, a.stream_stride, k_size, out[0])
        can_widen = inputs_per_step == 1 and 0 < k_size <= BLOCK_K
        if in_output and b.rows == 1:
            store_tile(add_single_pass(zeros(1, PANEL_REGISTERS), whole), whole.acc, PANEL)
        elif can_widen and (b.rows >= MANY_ROWS or k_size <= SHORT_K):
            multiply_widened(whole, b.rows, scratch + a.regions.strip, out)
        else:
            in_output = False
            clear(acc, b.rows)
            for k in range(begin, end, BLOCK_K):
                block = KBlock(staged + k, stride, w + k * STREAM_WIDTH, a.stream_stride, min(BLOCK_K, end - k), acc)
                multiply_block(block, b.rows)
        if not in_output:
            epilogue(g, acc, panel, b)
