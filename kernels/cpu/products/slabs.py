"""What products with packed weights share: a task's rows and slabs, and what becomes of their sums.

A task multiplies a block of rows by a few slabs. Its thread first stages the rows in scratch, normed and rounded, and
keeps them there for its next task.
"""

from typing import NamedTuple

from latentserve.kernels.cpu.elementwise import gated
from latentserve.kernels.cpu.rows import normed
from latentserve.kernels.cpu.runtime.jit import Arguments, inline
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES, SLAB
from latentserve.kernels.cpu.simd.pointer import Pointer, given, itemsize, prefetch_far, row
from latentserve.kernels.cpu.simd.vector import LANES, Vector, lane, load, splat, store

SLAB_REGISTERS = SLAB // REGISTER_LANES
AHEAD = 8192  # bytes: how far many rows' passes over a slab fetch each stream
LINE = 64


class Block(NamedTuple):
    number: int
    matrix: int
    first: int  # row of the output
    rows: int
    head: int


@inline
def find_block(a: Arguments, task: int) -> Block:
    number = task // a.parts
    if given(a.blocks):
        entry = row(a.blocks, number)
        return Block(number, entry[0], entry[1], entry[2], 0)
    head, first = number // a.row_blocks, number % a.row_blocks * a.block_rows
    return Block(number, head, first, min(a.block_rows, a.rows - first), head)


@inline
def input_row(a: Arguments, b: Block, i: int) -> Pointer:
    return row(a.x, a.gather[b.first + i] if given(a.gather) else b.first + i, b.head)


@inline
def inputs_at(a: Arguments, x: Pointer, c: int, mean: float, factor: float) -> Vector:
    """Normed if need be, and zeros past the row's end."""
    return normed(a, x, c, a.inputs - c, mean, factor) if given(a.gain) else load(x + c, a.inputs - c)


@inline
def share(a: Arguments, task: int, slabs: int) -> tuple[int, int]:
    """The first of a task's share of so many slabs, and how many it has."""
    first = task % a.parts * slabs // a.parts
    return first, (task % a.parts + 1) * slabs // a.parts - first


@inline
def slab_count(a: Arguments, task: int) -> int:
    return share(a, task, a.stored)[1] + share(a, task, a.zero)[1]


@inline
def slab_at(a: Arguments, task: int, index: int) -> int:
    """A task has its share of the stored slabs, and then of those that are all zeros."""
    first, stored = share(a, task, a.stored)
    return first + index if index < stored else a.stored + share(a, task, a.zero)[0] + index - stored


@inline
def slab_of(a: Arguments, matrix: int, slab: int) -> Pointer:
    """Its rows are its strands."""
    return row(a.w, matrix * a.strands, slab)


@inline
def fetch_strands(w: Pointer, strands: int, first: int, end: int) -> None:
    for at in range(first, end, LINE // itemsize(w)):
        for strand in range(strands):
            prefetch_far(row(w, strand), at)


@inline
def clear(sums: Pointer, rows: int) -> None:
    """A tile may cover one row more."""
    for i in range(0, (rows + 1) * SLAB, LANES):
        store(sums + i, splat(0))


@inline
def deliver(a: Arguments, sums: Pointer, slab: int, b: Block) -> None:
    """Apply the bias, the gate and the residual to a slab's sums, and write them to their places."""
    for column in range(0, SLAB // 2 if a.gated else SLAB, LANES):
        at = slab * SLAB + column
        places, count = a.places + at, LANES  # of outputs, which padding may follow
        while count and places[count - 1] < 0:
            count -= 1
        adjacent = count > 0 and places[count - 1] - places[0] == count - 1
        for i in range(b.rows if count else 0):
            value = load(sums + (i * SLAB + column))
            if given(a.bias):
                value += load(row(a.bias, b.matrix) + at)
            if a.gated:
                up = load(sums + (i * SLAB + column + SLAB // 2))
                if given(a.bias):
                    up += load(row(a.bias, b.matrix) + (at + SLAB // 2))
                value = gated(a, value, up)
            out, residual = row(a.out, b.first + i, b.head), row(a.residual, b.first + i)
            if adjacent:
                store(out + places[0], value + load(residual + places[0], count) if given(a.residual) else value, count)
            else:
                for j in range(count):
                    out[places[j]] = lane(value, j) + residual[places[j]] if given(a.residual) else lane(value, j)
