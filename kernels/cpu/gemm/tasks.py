"""What all the GEMM kernels share: their arguments, a task's rows and panels, and the epilogue.

A task multiplies a block of rows by a few panels of the weight (`packing.py`). Its thread first stages the rows in
scratch, normed and rounded, and keeps them there for its next task. Every output is summed over K in an order that
only the weight's shape decides, so a GEMM is batch-invariant.
"""

from typing import NamedTuple

from latentserve.kernels.cpu.elementwise import OptionalNorm, gated, load_normed
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.target import CACHE_LINE, PANEL, REGISTER_LANES
from latentserve.kernels.cpu.simd.pointer import IntPointer, Pointer, cast, is_given, itemsize, prefetch_far, row
from latentserve.kernels.cpu.simd.vector import LANES, Vector, lane, load, splat, store
from latentserve.kernels.operands import Gate

PANEL_REGISTERS = PANEL // REGISTER_LANES
PREFETCH_AHEAD = 8192  # how many bytes ahead each stream is prefetched, when a panel is multiplied in several passes


class Panels(NamedTuple):
    """A `Packed` weight's memory, as kernels take it."""

    streams: Pointer  # [matrices * num_streams, stored panels, elements]
    num_streams: int
    num_stored: int  # the panels that follow these are all zeros, and have no memory


class Gemm(NamedTuple):
    """The arguments that do not depend on the weight's format. Those of the weight are as in `Packed`."""

    x: Pointer
    out: Pointer
    residual: Pointer
    norm: OptionalNorm
    panels: Panels
    num_zero_panels: int
    k_ranges: Pointer
    column_outputs: Pointer
    bias: Pointer
    is_gated: bool
    gate: Gate
    inputs: int  # C
    k_size: int  # C, padded to the format's blocks
    rows: int
    num_row_blocks: int
    block_rows: int
    tasks_per_block: int
    blocks: IntPointer  # [n, 3], given in a MoE layer: each row block's expert, first row and number of rows
    gather: IntPointer  # if given, the row of `x` for each row of `out`


class RowBlock(NamedTuple):
    """The rows that a task multiplies."""

    number: int
    matrix: int  # of a stack: the head or the expert
    first: int  # row of the output
    rows: int
    head: int


@inline
def find_rows(g: Gemm, task: int) -> RowBlock:
    number = task // g.tasks_per_block
    if is_given(g.blocks):
        entry = row(g.blocks, number)
        return RowBlock(number, entry[0], entry[1], entry[2], 0)
    head = number // g.num_row_blocks
    first = number % g.num_row_blocks * g.block_rows
    return RowBlock(number, head, first, min(g.block_rows, g.rows - first), head)


@inline
def needs_staging(b: RowBlock, scratch: Pointer) -> bool:
    """Return whether scratch lacks this block's rows, and note in its first word that it now has them."""
    staged_block = cast(scratch, "int32")
    if staged_block[0] == b.number:
        return False
    staged_block[0] = b.number
    return True


@inline
def input_row(g: Gemm, b: RowBlock, i: int) -> Pointer:
    return row(g.x, g.gather[b.first + i] if is_given(g.gather) else b.first + i, b.head)


@inline
def load_inputs(g: Gemm, x: Pointer, c: int, mean: float, rstd: float) -> Vector:
    """Load a vector of a row, normed if the GEMM has a norm, with zeros past the row's end."""
    return load_normed(g.norm, x, c, g.inputs - c, mean, rstd) if is_given(g.norm.weight) else load(x + c, g.inputs - c)


@inline
def _share(g: Gemm, task: int, panels: int) -> tuple[int, int]:
    """Divide `panels` evenly among a row block's tasks. Returns this task's first panel, and how many it has."""
    part = task % g.tasks_per_block
    first = part * panels // g.tasks_per_block
    return first, (part + 1) * panels // g.tasks_per_block - first


@inline
def count_panels(g: Gemm, task: int) -> int:
    return _share(g, task, g.panels.num_stored)[1] + _share(g, task, g.num_zero_panels)[1]


@inline
def nth_panel(g: Gemm, task: int, n: int) -> int:
    """Return one of a task's panels. It has its share of the stored ones, and then of those that are all zeros."""
    first, stored = _share(g, task, g.panels.num_stored)
    return first + n if n < stored else g.panels.num_stored + _share(g, task, g.num_zero_panels)[0] + n - stored


@inline
def panel_weights(panels: Panels, matrix: int, panel: int) -> Pointer:
    """Point at a panel's first stream. `row` of the result gives its others."""
    return row(panels.streams, matrix * panels.num_streams, panel)


@inline
def prefetch_streams(w: Pointer, streams: int, first: int, end: int) -> None:
    for offset in range(first, end, CACHE_LINE // itemsize(w)):
        for stream in range(streams):
            prefetch_far(row(w, stream), offset)


@inline
def prefetch_input(g: Gemm, b: RowBlock, i: int) -> None:
    """Prefetch the block's row `i`, if it has that many."""
    if i < b.rows:
        for c in range(0, g.inputs, CACHE_LINE // itemsize(g.x)):
            prefetch_far(input_row(g, b, i), c)


@inline
def clear(acc: Pointer, rows: int) -> None:
    """Zero acc [rows + 1, PANEL]. A register tile may cover one row more than there are."""
    for i in range(0, (rows + 1) * PANEL, LANES):
        store(acc + i, splat(0))


@inline
def epilogue(g: Gemm, acc: Pointer, panel: int, b: RowBlock) -> None:
    """Apply the bias, the gate and the residual to a panel's sums, and write them to their outputs."""
    for column in range(0, PANEL // 2 if g.is_gated else PANEL, LANES):
        offset = panel * PANEL + column
        outputs = g.column_outputs + offset
        count = LANES  # of real outputs, which padding may follow
        while count and outputs[count - 1] < 0:
            count -= 1
        if not count:
            continue
        are_adjacent = outputs[count - 1] - outputs[0] == count - 1
        for i in range(b.rows):
            value = load(acc + (i * PANEL + column))
            if is_given(g.bias):
                value += load(row(g.bias, b.matrix) + offset)
            if g.is_gated:
                up = load(acc + (i * PANEL + column + PANEL // 2))
                if is_given(g.bias):
                    up += load(row(g.bias, b.matrix) + (offset + PANEL // 2))
                value = gated(g.gate, value, up)
            out = row(g.out, b.first + i, b.head)
            residual = row(g.residual, b.first + i)
            if are_adjacent:
                if is_given(g.residual):
                    value += load(residual + outputs[0], count)
                store(out + outputs[0], value, count)
            else:
                for j in range(count):
                    out[outputs[j]] = lane(value, j) + residual[outputs[j]] if is_given(g.residual) else lane(value, j)
