"""Products of int8 inputs with weights in blocks.

A group's sum is a whole number, and the groups are scaled and added in order. So an output has the same bits whatever
rows and instructions it was computed with.
"""

from typing import NamedTuple

from latentserve.kernels.cpu.products.record_tile import add_group, open_group
from latentserve.kernels.cpu.products.records import Records, Tile
from latentserve.kernels.cpu.products.slabs import (
    AHEAD,
    clear,
    deliver,
    fetch_strands,
    find_block,
    slab_at,
    slab_count,
    slab_of,
)
from latentserve.kernels.cpu.products.staging import Staged, stage, staged_at
from latentserve.kernels.cpu.runtime.jit import Arguments, floats, inline
from latentserve.kernels.cpu.runtime.target import REGISTER_LANES, SLAB, STREAMS
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, in_rows, row

PANEL = 256  # inputs that all of a block's rows pass over in turn
FEW = 6 if REGISTER_LANES == 16 else 2  # rows that one pass over the weights can serve


class Panel(NamedTuple):
    """Some of a slab's groups, and the inputs for the first of them."""

    records: Records
    w: Pointer
    groups: int
    x: Staged
    rows: int
    sums: Pointer


@inline
def accumulate(a: Arguments, tile: Tile, p: Panel, first: int, ahead: Pointer, pace: int) -> None:
    """Add to a tile's rows of sums. A group fetches `pace` more bytes of `ahead` or, with none, what follows it."""
    for column in range(0, SLAB, tile.columns):
        for group in range(p.groups):
            fetch_strands(ahead, STREAMS, group * pace, (group + 1) * pace if column == 0 else 0)
            x = staged_at(a, p.x, group * p.rows + first)
            add_group(tile, p.records, p.w, group, column, x, p.sums + (first * SLAB + column), not pace)


@inline
def multiply_few(a: Arguments, p: Panel) -> None:
    """One pass over the weights, as they are stored."""
    if p.rows == 1:
        accumulate(a, a.records.one_row, p, 0, p.w, 0)
    elif p.rows == 2 or FEW == 2:
        accumulate(a, a.records.two_rows, p, 0, p.w, 0)
    elif p.rows <= 4:
        accumulate(a, a.records.four_rows, p, 0, p.w, 0)
    else:
        accumulate(a, a.records.most_rows, p, 0, p.w, 0)


@inline
def in_bytes(a: Arguments, p: Panel, scratch: Pointer) -> Panel:
    """Narrower codes are opened once for all the rows."""
    records = a.records.for_many
    opened = in_rows(scratch, PANEL // records.group * records.size)
    for group in range(0 if a.records.in_bytes else p.groups):
        for column in range(0, SLAB, REGISTER_LANES):
            open_group(a.records, p.w, group, column, opened + group * records.size)
    return Panel(records, p.w if a.records.in_bytes else opened, p.groups, p.x, p.rows, p.sums)


@inline
def multiply_many(a: Arguments, stored: Panel, opened: Pointer) -> None:
    """The passes over this panel share the work of fetching a later one, so that memory is read at an even pace."""
    p, most = in_bytes(a, stored, opened), a.records.most_rows
    each = a.records.size * a.records.group // a.records.block
    ahead, pace = stored.w + AHEAD, max(1, each * most.rows // p.rows + 1)
    for first in range(0, p.rows, most.rows):
        if p.rows - first > most.rows - 2:
            accumulate(a, most, p, first, ahead, pace)
        elif most.rows > 4 and p.rows - first > 2:
            accumulate(a, a.records.four_rows, p, first, ahead, pace)
        else:
            accumulate(a, a.records.two_rows, p, first, ahead, pace)
        ahead = ahead + p.groups * pace


def integer_product_kernel(a: Arguments, task: int, address: int) -> None:
    b, scratch, records = find_block(a, task), floats(address), a.records
    if b.rows <= 0:
        return
    held, sums, steps = cast(scratch, "int32"), scratch + a.sums_at, cast(scratch + a.staged_at, "int8")
    staged = Staged(steps, scratch + a.scales_at, cast(scratch + a.starts_at, "int32"), scratch + a.totals_at)
    if held[0] != b.number:
        held[0] = b.number
        for i in range(b.rows):
            stage(a, b, i, staged, scratch + a.line_at)
    for index in range(slab_count(a, task)):
        slab = slab_at(a, task, index)
        span, at_once = row(a.spans, b.matrix, slab), max(1, a.depth) if b.rows <= FEW else PANEL
        clear(sums, b.rows)
        for begin in range(span[0], span[1], at_once):
            w = slab_of(a, b.matrix, slab) + begin // records.block * records.size
            x, groups = (
                staged_at(a, staged, begin // records.group * b.rows),
                min(at_once, span[1] - begin) // records.group,
            )
            if b.rows <= FEW:
                multiply_few(a, Panel(records, w, groups, x, b.rows, sums))
            else:
                multiply_many(a, Panel(records, w, groups, x, b.rows, sums), cast(scratch + a.opened_at, w))
        deliver(a, sums, slab, b)
