"""Products of int8 inputs with int8 or 4-bit weights.

Each row of inputs is turned and rounded by itself, a group at a time. A group's sum is a whole number, and the groups
are scaled and added in order. So an output has the same bits whatever rows and instructions it was computed with.
"""

from typing import NamedTuple

import numpy as np

from latentserve.kernels.cpu.products.groups import load_group, peak_of, store_group, times, turn
from latentserve.kernels.cpu.products.packing import SLAB
from latentserve.kernels.cpu.products.slabs import (
    AHEAD,
    LINE,
    SLAB_REGISTERS,
    Block,
    clear,
    deliver,
    find_block,
    input_row,
    inputs_at,
    slab_at,
    slab_count,
)
from latentserve.kernels.cpu.rows import norm_statistics
from latentserve.kernels.cpu.runtime.jit import Arguments, floats, inline
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES, REGISTERS
from latentserve.kernels.cpu.simd.byte_tile import REGISTER_BYTES, ZERO, add_dots, add_scaled, begin_dots, expand
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, copy, holds, prefetch_far, row
from latentserve.kernels.cpu.simd.tile import Tile, zeros
from latentserve.kernels.cpu.simd.vector import lane, load, maximum, total
from latentserve.kernels.rounding import GROUP

PANEL = 4  # groups that all of a block's rows pass over in turn
# A tile's rows and registers. With few registers it stays wide, as each row's broadcast and sign cost more than a load.
DOWN, ACROSS = 6 if REGISTERS == 32 else 2, 4
FEW = DOWN if ACROSS == SLAB_REGISTERS else 2  # rows that one pass over the weights can serve
SCALES, PITCH = 2 * SLAB, 4 * SLAB  # the bytes of a record's scales, and of four steps of its int8 weights
STEPS = GROUP // 8
LEAST_PEAK = 1e-30  # a smaller one's inverse might overflow


class Staged(NamedTuple):
    """A block's rows. Each part is indexed by [group, row]."""

    steps: Pointer  # GROUP of int8
    scales: Pointer
    starts: Pointer  # of the integer sums
    rows: int  # between two groups


class Panel(NamedTuple):
    """Some of a slab's records, from that of the group `first`."""

    x: Staged
    first: int
    groups: int
    sums: Pointer


@inline
def record_bytes(w: Pointer) -> int:
    return SCALES + SLAB * (GROUP if holds(w, "int8") else GROUP // 2)


@inline
def accumulate(shape: Tile, p: Panel, w: Pointer, first: int, column: int, ahead: Pointer, pace: int) -> None:
    """Add to a block of sums. Each group fetches `pace` more bytes of `ahead`. With no pace, it fetches `w` itself."""
    for group in range(p.groups):
        at, record = (p.first + group) * p.x.rows + first, w + group * record_bytes(w)
        for line in range(group * pace, (group + 1) * pace, LINE):
            prefetch_far(ahead, line)
        dots = begin_dots(shape, p.x.starts + at)
        for step in range(STEPS):
            if not pace:
                for line in range(0, record_bytes(w) // STEPS, LINE):
                    prefetch_far(record, AHEAD + step * record_bytes(w) // STEPS + line)
            weights = record + (SCALES + step * PITCH * (2 if holds(w, "int8") else 1) + 4 * column)
            dots = add_dots(dots, p.x.steps + (at * GROUP + 8 * step), weights, PITCH)
        add_scaled(dots, p.sums + (first * SLAB + column), SLAB, p.x.scales + at, cast(record, "bfloat16") + column)


@inline
def multiply_few(p: Panel, w: Pointer, rows: int) -> None:
    """One pass over the weights, as they are stored."""
    if rows == 1:
        accumulate(zeros(1, SLAB_REGISTERS), p, w, 0, 0, w, 0)
    elif rows == 2 or FEW == 2:
        accumulate(zeros(2, SLAB_REGISTERS), p, w, 0, 0, w, 0)
    elif rows <= 4:
        accumulate(zeros(4, ACROSS), p, w, 0, 0, w, 0)
    else:
        accumulate(zeros(DOWN, ACROSS), p, w, 0, 0, w, 0)


@inline
def as_int8(w: Pointer, groups: int, expanded: Pointer) -> Pointer:
    """4-bit records are looked up once for all the rows."""
    if holds(w, "int8"):
        return cast(w, expanded)
    for group in range(groups):
        record, out = w + group * record_bytes(w), expanded + group * record_bytes(expanded)
        copy(record, cast(out, w), SCALES)
        for step in range(STEPS):
            for at in range(0, PITCH, REGISTER_BYTES):
                expand(record + (SCALES + step * PITCH + at), out + (SCALES + 2 * step * PITCH + at), PITCH)
    return expanded


@inline
def multiply_many(p: Panel, stored: Pointer, rows: int, expanded: Pointer) -> None:
    """The passes over this panel share the work of fetching a later one, so that memory is read at an even pace."""
    w, passes = as_int8(stored, p.groups, expanded), (rows + DOWN - 1) // DOWN * (SLAB_REGISTERS // ACROSS)
    ahead, pace = stored + 2 * AHEAD, max(1, (record_bytes(stored) + passes - 1) // passes)
    for first in range(0, rows, DOWN):
        for column in range(0, SLAB, ACROSS * REGISTER_LANES):
            if DOWN > 4 and rows - first > 4:
                accumulate(zeros(DOWN, ACROSS), p, w, first, column, ahead, pace)
            elif DOWN > 2 and rows - first > 2:
                accumulate(zeros(4, ACROSS), p, w, first, column, ahead, pace)
            else:
                accumulate(zeros(2, ACROSS), p, w, first, column, ahead, pace)
            ahead = ahead + p.groups * pace


@inline
def stage(a: Arguments, b: Block, i: int, staged: Staged) -> None:
    x = input_row(a, b, i)
    mean, factor = norm_statistics(a, x, a.inputs)
    for c in range(0, a.depth, GROUP):
        at, balance = c // GROUP * staged.rows + i, load_group(row(a.balance, b.matrix) + c, a.inputs - c)
        low = inputs_at(a, x, c, mean, factor), inputs_at(a, x, c + 16, mean, factor)
        high = inputs_at(a, x, c + 32, mean, factor), inputs_at(a, x, c + 48, mean, factor)
        turned, steps = turn(times(low + high, balance)), staged.steps + at * GROUP
        peak = maximum(peak_of(turned), LEAST_PEAK)
        inverse = 127 / peak
        store_group(steps, times(turned, (inverse, inverse, inverse, inverse)))
        staged.scales[at] = lane(peak, 0) / np.float32(127)
        if ZERO:
            staged.starts[at] = -ZERO * int(total(load(steps) + load(steps + 16) + load(steps + 32) + load(steps + 48)))


def integer_product_kernel(a: Arguments, task: int, address: int) -> None:
    b, scratch = find_block(a, task), floats(address)
    if b.rows <= 0:
        return
    held, sums, steps = cast(scratch, "int32"), scratch + a.sums_at, cast(scratch + a.staged_at, "int8")
    staged = Staged(steps, scratch + a.scales_at, cast(scratch + a.starts_at, "int32"), b.rows)
    if held[0] != b.number:
        held[0] = b.number
        for i in range(b.rows):
            stage(a, b, i, staged)
    for index in range(slab_count(a, task)):
        slab = slab_at(a, task, index)
        span, w = row(a.spans, b.matrix, slab), row(a.w, b.matrix, slab)
        begin, end = span[0] // GROUP, span[1] // GROUP
        clear(sums, b.rows)
        if b.rows <= FEW:
            multiply_few(Panel(staged, begin, end - begin, sums), w + begin * record_bytes(w), b.rows)
        else:
            for first in range(begin, end, PANEL):
                panel, expanded = Panel(staged, first, min(PANEL, end - first), sums), scratch + a.expanded_at
                multiply_many(panel, w + first * record_bytes(w), b.rows, cast(expanded, "int8"))
        deliver(a, sums, slab, b)
