"""The quantised GEMM: activations are quantised to int8 by row and group, and multiplied by integer `Blocks`.

A group's sum is an integer, and the groups are scaled and added in order. So an output has the same bits whatever rows
and instructions it was computed with.

For the CPU's caches, a task takes a block of input rows (`RowBlock`), and a block of K at a time (`KBlock`). Neither is
`layout.block`, which is the quantisation block.
"""

from typing import NamedTuple

import numpy as np

from latentserve.kernels.blocks import HADAMARD_SIZE
from latentserve.kernels.cpu.elementwise import norm_statistics
from latentserve.kernels.cpu.gemm.records import IntegerLayout, TileShape, add_group, unpack_group
from latentserve.kernels.cpu.gemm.tasks import (
    PREFETCH_AHEAD,
    Gemm,
    RowBlock,
    clear,
    count_panels,
    epilogue,
    find_rows,
    input_row,
    load_inputs,
    needs_staging,
    nth_panel,
    panel_weights,
    prefetch_input,
    prefetch_streams,
)
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.target import PANEL, REGISTER_LANES, STREAMS
from latentserve.kernels.cpu.simd.hadamard import hadamard, load_group, store_group, times
from latentserve.kernels.cpu.simd.pointer import IntPointer, Pointer, cast, floats_at, in_rows, is_given, row
from latentserve.kernels.cpu.simd.vector import (
    LANES,
    abs_max,
    lane,
    load,
    maximum,
    reduce_abs_max,
    reduce_add,
    splat,
    store,
    swap_neighbours,
)

BLOCK_K = 256  # the inputs in a `KBlock`, which all of a task's rows multiply before the next
FEW_ROWS = 8 if REGISTER_LANES == 16 else 2  # the most rows that one pass over the weights can serve
MIN_ABSMAX = 1e-30  # a smaller one's inverse might overflow


class IntegerScratch(NamedTuple):
    staged_block: int  # see `needs_staging`
    acc: int  # [block rows + 1, PANEL]
    unpacked: int  # one block of K of a panel, in `IntegerLayout.unpacked`
    codes: int  # this and the next three are the `QuantizedRows`
    scales: int
    corrections: int
    sums: int
    row: int  # [2, k_size]: one row in fp32, and then the same in the weights' order


class IntegerGemmArgs(NamedTuple):
    gemm: Gemm
    layout: IntegerLayout
    balance: Pointer  # `Blocks.balance`
    order: IntPointer  # `Blocks.order`
    regions: IntegerScratch


class QuantizedRows(NamedTuple):
    """A block's input rows in int8. Each part is indexed by [group, row]."""

    codes: Pointer
    scales: Pointer
    corrections: Pointer  # what an integer sum starts from, to cancel the weights' zero point
    sums: Pointer  # of the dequantised inputs, which the weights' offsets multiply


class KBlock(NamedTuple):
    """Some of a panel's groups, and the inputs for the first of them."""

    layout: IntegerLayout
    w: Pointer
    groups: int
    x: QuantizedRows
    rows: int
    acc: Pointer


@inline
def advanced(a: IntegerGemmArgs, x: QuantizedRows, count: int) -> QuantizedRows:
    """Return the pointers of `x`, moved on by `count` (group, row) entries."""
    return QuantizedRows(x.codes + count * a.layout.group, x.scales + count, x.corrections + count, x.sums + count)


@inline
def prepare_row(a: IntegerGemmArgs, b: RowBlock, i: int, values: Pointer) -> Pointer:
    """Write a row as the weights expect it: normed, and then Hadamard-transformed or put in their order."""
    g = a.gemm
    x = input_row(g, b, i)
    mean, rstd = norm_statistics(g.norm, x, g.inputs)
    for c in range(0, g.k_size, LANES):
        store(values + c, load_inputs(g, x, c, mean, rstd))
    if a.layout.uses_hadamard:
        for c in range(0, g.k_size, HADAMARD_SIZE):
            balance = load_group(row(a.balance, b.matrix) + c, g.inputs - c)
            store_group(values + c, hadamard(times(load_group(values + c, HADAMARD_SIZE), balance)))
        return values
    if not is_given(a.order):
        return values
    for c in range(g.k_size):
        values[g.k_size + c] = values[row(a.order, b.matrix)[c]] if c < g.inputs else 0
    return values + g.k_size


@inline
def quantize_row(a: IntegerGemmArgs, b: RowBlock, i: int, quantized: QuantizedRows, scratch: Pointer) -> None:
    prepared = prepare_row(a, b, i, scratch)
    width = a.layout.group
    for group in range(a.gemm.k_size // width):
        values = prepared + group * width
        out = advanced(a, quantized, group * b.rows + i)
        absmax = splat(0)
        for c in range(0, width, LANES):
            absmax = abs_max(absmax, load(values + c))
            if a.layout.may_saturate:  # two neighbours then come to 128 at most, and their products fit 16 bits
                absmax = abs_max(absmax, load(values + c) + swap_neighbours(load(values + c)))
        absmax = maximum(reduce_abs_max(absmax), MIN_ABSMAX)
        inverse_scale = 127 / absmax
        code_sums = splat(0)
        for c in range(0, width, LANES):
            store(out.codes + c, load(values + c) * inverse_scale)
            code_sums += load(out.codes + c)
        out.scales[0] = lane(absmax, 0) / np.float32(127)
        if a.layout.zero_point:
            out.corrections[0] = -a.layout.zero_point * int(reduce_add(code_sums))
        if a.layout.has_offsets:
            out.sums[0] = out.scales[0] * reduce_add(code_sums)


@inline
def accumulate(
    a: IntegerGemmArgs, tile: TileShape, p: KBlock, first_row: int, ahead: Pointer, prefetch_bytes: int
) -> None:
    """Add the block to a tile's rows of `acc`.

    Each group prefetches the next `prefetch_bytes` from `ahead`. If that is 0, it prefetches what follows itself.
    """
    for column in range(0, PANEL, tile.columns):
        for group in range(p.groups):
            prefetch_streams(ahead, STREAMS, group * prefetch_bytes, (group + 1) * prefetch_bytes if column == 0 else 0)
            x = advanced(a, p.x, group * p.rows + first_row)
            add_group(tile, p.layout, p.w, group, column, x, p.acc + (first_row * PANEL + column), not prefetch_bytes)


@inline
def multiply_few(a: IntegerGemmArgs, p: KBlock) -> None:
    """Multiply all the rows in one pass over the weights, which are read as they are stored."""
    if p.rows == 1:
        accumulate(a, a.layout.one_row, p, 0, p.w, 0)
    elif p.rows == 2 or FEW_ROWS == 2:
        accumulate(a, a.layout.two_rows, p, 0, p.w, 0)
    elif p.rows <= 4:
        accumulate(a, a.layout.four_rows, p, 0, p.w, 0)
    elif p.rows <= 6:
        accumulate(a, a.layout.most_rows, p, 0, p.w, 0)
    else:
        accumulate(a, a.layout.eight_rows, p, 0, p.w, 0)


@inline
def with_byte_codes(a: IntegerGemmArgs, p: KBlock, scratch: Pointer) -> KBlock:
    """Return the same block with a byte for each code. Narrower codes are unpacked into scratch."""
    layout = a.layout.for_many_rows
    if a.layout.has_byte_codes:
        return KBlock(layout, p.w, p.groups, p.x, p.rows, p.acc)
    unpacked = in_rows(scratch, BLOCK_K // layout.group * layout.record_bytes)
    for group in range(p.groups):
        for column in range(0, PANEL, REGISTER_LANES):
            unpack_group(a.layout, p.w, group, column, unpacked + group * layout.record_bytes)
    return KBlock(layout, unpacked, p.groups, p.x, p.rows, p.acc)


@inline
def multiply_many(a: IntegerGemmArgs, stored: KBlock, scratch: Pointer) -> None:
    """Multiply the rows in several passes, which share the prefetching so that memory is read at an even rate."""
    p = with_byte_codes(a, stored, scratch)
    largest = a.layout.most_rows
    bytes_per_group = a.layout.record_bytes * a.layout.group // a.layout.block
    prefetch_bytes = max(1, bytes_per_group * largest.rows // p.rows + 1)
    ahead = stored.w + PREFETCH_AHEAD
    for first in range(0, p.rows, largest.rows):
        if p.rows - first > largest.rows - 2:
            accumulate(a, largest, p, first, ahead, prefetch_bytes)
        elif largest.rows > 4 and p.rows - first > 2:
            accumulate(a, a.layout.four_rows, p, first, ahead, prefetch_bytes)
        else:
            accumulate(a, a.layout.two_rows, p, first, ahead, prefetch_bytes)
        ahead = ahead + p.groups * prefetch_bytes


def integer_gemm_kernel(a: IntegerGemmArgs, task: int, address: int) -> None:
    g = a.gemm
    b = find_rows(g, task)
    if b.rows <= 0:
        return
    layout = a.layout
    scratch = floats_at(address)
    acc = scratch + a.regions.acc
    quantized = QuantizedRows(
        cast(scratch + a.regions.codes, "int8"),
        scratch + a.regions.scales,
        cast(scratch + a.regions.corrections, "int32"),
        scratch + a.regions.sums,
    )
    if needs_staging(b, scratch):
        for i in range(b.rows):
            prefetch_input(g, b, i + 1)
            quantize_row(a, b, i, quantized, scratch + a.regions.row)

    block_k = max(1, g.k_size) if b.rows <= FEW_ROWS else BLOCK_K
    for n in range(count_panels(g, task)):
        panel = nth_panel(g, task, n)
        k_range = row(g.k_ranges, b.matrix, panel)
        clear(acc, b.rows)
        for k in range(k_range[0], k_range[1], block_k):
            w = panel_weights(g.panels, b.matrix, panel) + k // layout.block * layout.record_bytes
            x = advanced(a, quantized, k // layout.group * b.rows)
            block = KBlock(layout, w, min(block_k, k_range[1] - k) // layout.group, x, b.rows, acc)
            if b.rows <= FEW_ROWS:
                multiply_few(a, block)
            else:
                multiply_many(a, block, cast(scratch + a.regions.unpacked, w))
        epilogue(g, acc, panel, b)
