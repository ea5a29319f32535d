"""A product's inputs as int8. Each row is rounded by itself, a group at a time."""

from typing import NamedTuple

import numpy as np

from latentserve.kernels.blocks import HADAMARD_SIZE
from latentserve.kernels.cpu.products.groups import load_group, store_group, times, turn
from latentserve.kernels.cpu.products.slabs import Block, input_row, inputs_at
from latentserve.kernels.cpu.rows import norm_statistics
from latentserve.kernels.cpu.runtime.jit import Arguments, inline
from latentserve.kernels.cpu.simd.pointer import Pointer, given, row
from latentserve.kernels.cpu.simd.vector import (
    LANES,
    lane,
    load,
    louder,
    loudest,
    maximum,
    splat,
    store,
    swap_neighbours,
    total,
)

LEAST_PEAK = 1e-30  # a smaller one's inverse might overflow


class Staged(NamedTuple):
    """A block's rows. Each part is indexed by [group, row]."""

    steps: Pointer  # a group of int8
    scales: Pointer
    starts: Pointer  # of the integer sums
    totals: Pointer  # of the rounded inputs, which an offset multiplies


@inline
def staged_at(a: Arguments, x: Staged, at: int) -> Staged:
    return Staged(x.steps + at * a.records.group, x.scales + at, x.starts + at, x.totals + at)


@inline
def arrange(a: Arguments, b: Block, i: int, line: Pointer) -> Pointer:
    """A row as the weights expect it: normed, and then turned or put in their order."""
    x = input_row(a, b, i)
    mean, factor = norm_statistics(a, x, a.inputs)
    for c in range(0, a.depth, LANES):
        store(line + c, inputs_at(a, x, c, mean, factor))
    for c in range(0, a.depth if a.records.turned else 0, HADAMARD_SIZE):
        balance = load_group(row(a.balance, b.matrix) + c, a.inputs - c)
        store_group(line + c, turn(times(load_group(line + c, HADAMARD_SIZE), balance)))
    if a.records.turned or not given(a.order):
        return line
    for c in range(a.depth):
        line[a.depth + c] = line[row(a.order, b.matrix)[c]] if c < a.inputs else 0
    return line + a.depth


@inline
def stage(a: Arguments, b: Block, i: int, staged: Staged, scratch: Pointer) -> None:
    line, width = arrange(a, b, i, scratch), a.records.group
    for group in range(a.depth // width):
        values, own, peak, steps = line + group * width, staged_at(a, staged, group * b.rows + i), splat(0), splat(0)
        for c in range(0, width, LANES):
            peak = louder(peak, load(values + c))
            if a.records.wide:  # two neighbours then come to 128 at most, and their products fit 16 bits
                peak = louder(peak, load(values + c) + swap_neighbours(load(values + c)))
        peak = maximum(loudest(peak), LEAST_PEAK)
        inverse = 127 / peak
        for c in range(0, width, LANES):
            store(own.steps + c, load(values + c) * inverse)
            steps += load(own.steps + c)
        own.scales[0] = lane(peak, 0) / np.float32(127)
        if a.records.raised:
            own.starts[0] = -a.records.raised * int(total(steps))
        if a.records.has_offsets:
            own.totals[0] = own.scales[0] * total(steps)
