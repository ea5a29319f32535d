"""Products with packed weights: linear layers, the THD and HTR projections, and experts.

A task multiplies a block of rows by a few slabs. Its thread first stages the rows in scratch, normed and rounded, and
keeps them there for its next task. Each output is one sum over the depth, in order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from latentserve.kernels.cpu.jit import Absent, Arguments, floats, inline, optional
from latentserve.kernels.cpu.launcher import Launcher
from latentserve.kernels.cpu.packing import GROUP, SLAB, Packed
from latentserve.kernels.cpu.pointer import Pointer, cast, given, holds, itemsize, prefetch, prefetch_far, row
from latentserve.kernels.cpu.rows import norm_arguments, norm_statistics, normed
from latentserve.kernels.cpu.target import REGISTER_LANES
from latentserve.kernels.cpu.tile import ACROSS, Tile, add_outer, add_scaled, load_tile, store_tile, zeros
from latentserve.kernels.cpu.vector import LANES, exp, lane, load, rounded, splat, store, swap_neighbours
from latentserve.kernels.operands import Norm

BLOCK_ROWS = 48
STAGED_BYTES = 768 << 10  # a block has fewer rows if they would take more, so that they stay in the L2 cache
PANEL = 1024  # steps of the depth that all of a block's rows pass over in turn
SLAB_REGISTERS = SLAB // REGISTER_LANES
AHEAD = 16_384  # bytes: how far a single pass over a slab prefetches
LINE = 64


class Panel(NamedTuple):
    """Part of a slab's depth, and the staged rows that meet it."""

    x: Pointer
    stride: int
    w: Pointer
    scales: Pointer
    depth: int
    sums: Pointer


@inline
def accumulate(tile: Tile, p: Panel, first: int, column: int, ahead: Pointer, pace: int, lines: int) -> None:
    """Add to a block of sums, of the shape of `tile`. Each step fetches `lines`, `pace` bytes on from the last."""
    x, w, sums = p.x + first * p.stride, p.w + column, p.sums + (first * SLAB + column)
    if holds(w, "int8"):
        for group in range(p.depth // GROUP):
            prefetch(p.scales, (group + 4) * SLAB + column)
            part = tile
            for k in range(group * GROUP, (group + 1) * GROUP):
                prefetch_far(ahead, k * pace)
                part = add_outer(part, x + k, p.stride, w + k * SLAB)
            add_scaled(part, sums, SLAB, p.scales + (group * SLAB + column))
    else:
        tile = load_tile(tile, sums, SLAB)
        for k in range(p.depth):
            for line in range(lines):
                prefetch_far(ahead, k * pace + line * LINE)
            tile = add_outer(tile, x + k, p.stride, w + k * SLAB)
        store_tile(tile, sums, SLAB)


@inline
def multiply_panel(p: Panel, rows: int) -> None:
    step = SLAB * itemsize(p.w)
    soon, lines = cast(p.w, "int8") + AHEAD, (step + LINE - 1) // LINE
    if rows == 1:
        accumulate(zeros(1, SLAB_REGISTERS), p, 0, 0, soon, step, lines)
    elif rows == 2:
        accumulate(zeros(2, SLAB_REGISTERS), p, 0, 0, soon, step, lines)
    elif rows <= 4 and ACROSS == SLAB_REGISTERS:
        accumulate(zeros(4, ACROSS), p, 0, 0, soon, step, lines)
    elif rows <= 6 and ACROSS == SLAB_REGISTERS:
        accumulate(zeros(6, ACROSS), p, 0, 0, soon, step, lines)
    else:
        # The passes over this panel share the work of fetching the next, so that memory is read at an even pace.
        passes = (rows + 5) // 6 * (SLAB_REGISTERS // ACROSS)
        ahead, pace = cast(p.w, "int8") + p.depth * step, (step + passes - 1) // passes
        for first in range(0, rows, 6):
            for column in range(0, SLAB, ACROSS * REGISTER_LANES):
                if rows - first > 4:
                    accumulate(zeros(6, ACROSS), p, first, column, ahead, pace, 1)
                elif rows - first > 2:
                    accumulate(zeros(4, ACROSS), p, first, column, ahead, pace, 1)
                else:
                    accumulate(zeros(2, ACROSS), p, first, column, ahead, pace, 1)
                ahead = ahead + p.depth * pace


@inline
def multiply_slab(x: Pointer, stride: int, rows: int, w: Pointer, scales: Pointer, depth: int, sums: Pointer) -> None:
    for i in range(0, (rows + 1) * SLAB, LANES):
        store(sums + i, splat(0))
    for k in range(0, depth, PANEL):
        multiply_panel(
            Panel(x + k, stride, w + k * SLAB, scales + k // GROUP * SLAB, min(PANEL, depth - k), sums), rows
        )


@inline
def stage(a: Arguments, x: Pointer, staged: Pointer) -> None:
    mean, factor = norm_statistics(a, x, a.inputs)
    for c in range(0, a.padded_inputs, LANES):
        count = a.inputs - c
        value = normed(a, x, c, count, mean, factor) if given(a.gain) else load(x + c, count)
        value = rounded(value, a.rounding)
        store(staged + c, swap_neighbours(value) if holds(staged, "bfloat16") else value)


@inline
def deliver(a: Arguments, sums: Pointer, slab: int, first: int, rows: int, head: int) -> None:
    """Apply the bias, the gate and the residual to a slab's sums, and write them to their places."""
    for column in range(0, SLAB // 2 if a.gated else SLAB, LANES):
        at = slab * SLAB + column
        places = a.places + at
        adjacent = places[LANES - 1] - places[0] == LANES - 1
        for i in range(rows):
            value = load(sums + (i * SLAB + column))
            if given(a.bias):
                value += load(a.bias + at)
            if a.gated:
                up = load(sums + (i * SLAB + column + SLAB // 2))
                if given(a.bias):
                    up += load(a.bias + (at + SLAB // 2))
                value = value / (1 + exp(0 - value)) * up
            out, residual = row(a.out, first + i, head), row(a.residual, first + i)
            if adjacent:
                store(out + places[0], value + load(residual + places[0]) if given(a.residual) else value)
            else:
                for j in range(LANES):
                    if places[j] >= 0:
                        out[places[j]] = lane(value, j) + residual[places[j]] if given(a.residual) else lane(value, j)


def matmul_kernel(a: Arguments, task: int, scratch: int) -> None:
    block, part = divmod(task, a.parts)
    if given(a.blocks):
        matrix, first, rows, head = row(a.blocks, block)[0], row(a.blocks, block)[1], row(a.blocks, block)[2], 0
    else:
        head = matrix = block // a.row_blocks
        first = block % a.row_blocks * a.block_rows
        rows = min(a.block_rows, a.rows - first)
    if rows <= 0:
        return
    held, sums = cast(floats(scratch), "int32"), floats(scratch) + LANES
    staged = sums + (BLOCK_ROWS + 1) * SLAB
    if held[0] != block:
        held[0] = block
        for i in range(rows):
            source = a.gather[first + i] if given(a.gather) else first + i
            stage(a, row(a.x, source, head), cast(staged + i * a.stride, a.staging))
    per_word = 2 if holds(a.w, "int32") else 1
    # Each part has its share of the stored slabs, and then of those that are all zeros.
    first_stored, first_zero = part * a.stored // a.parts, a.stored + part * a.zero // a.parts
    stored, zero = (
        (part + 1) * a.stored // a.parts - first_stored,
        a.stored + (part + 1) * a.zero // a.parts - first_zero,
    )
    for turn in range(stored + zero):
        slab = first_stored + turn if turn < stored else first_zero + turn - stored
        begin, end = row(a.spans, matrix, slab)[0] // per_word, row(a.spans, matrix, slab)[1] // per_word
        w, scales = row(a.w, matrix, slab) + begin * SLAB, row(a.scales, matrix, slab) + begin // GROUP * SLAB
        multiply_slab(staged + begin, a.stride, rows, w, scales, end - begin, sums)
        deliver(a, sums, slab, first, rows, head)


def matmul(
    launch: Launcher,
    x: Tensor,
    weight: Packed,
    out: Tensor,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    blocks: Tensor | None = None,
    gather: Tensor | None = None,
) -> Tensor:
    """x [T, C] by one matrix, or x [T, H, C] by one for each head.

    For experts, `blocks` [n, 3] lists (matrix, first row, rows) of `out`, and `gather` names each one's row of `x`.
    """
    format, inputs, stored = weight.format, weight.shape[-1], weight.values.shape[1]
    padded_inputs = inputs + -inputs % format.step
    stride = padded_inputs + -padded_inputs % 32 + 16  # an odd number of cache lines, so that rows do not collide
    staged_row = stride * (2 if format.pairs else 4)
    rows = out.shape[0]
    row_blocks = -(-rows // min(BLOCK_ROWS, max(2, round(STAGED_BYTES / staged_row / 6)) * 6))
    parts = max(1, stored // max(1, 512 // max(1, inputs)))
    launch(
        matmul_kernel,
        parts * (row_blocks * weight.spans.shape[0] if blocks is None else len(blocks)),
        LANES + SLAB + BLOCK_ROWS * (SLAB + stride),
        x=x,
        out=out,
        residual=optional(residual),
        **norm_arguments(norm),
        w=weight.values.flatten(2).view(torch.int32) if format.pairs and inputs else weight.values,
        scales=optional(weight.scales, torch.bfloat16),
        spans=weight.spans,
        places=weight.places,
        bias=optional(weight.bias),
        gated=weight.gated,
        rounding=Absent(format.inputs),
        staging=Absent(torch.bfloat16 if format.pairs else torch.float32),
        blocks=optional(blocks, torch.int32),
        gather=optional(gather, torch.int32),
        rows=rows,
        row_blocks=row_blocks,
        block_rows=-(-rows // max(1, 6 * row_blocks)) * 6,
        inputs=inputs,
        padded_inputs=padded_inputs,
        stride=stride,
        stored=stored,
        zero=weight.spans.shape[1] - stored,
        parts=parts,
    )
    return out


def embed_kernel(a: Arguments, token: int, scratch: int) -> None:
    slab, column = divmod(a.homes[a.token_ids[token]], SLAB)
    w, scales, out = row(a.w, 0, slab), row(a.scales, 0, slab), row(a.out, token)
    for k in range(a.width):
        if slab >= a.stored_slabs:
            out[k] = 0
        elif holds(a.w, "int8"):
            out[k] = w[k * SLAB + column] * scales[k // GROUP * SLAB + column]
        else:
            out[k] = w[(k // 2 * SLAB + column) * 2 + 1 - k % 2 if a.pairs else k * SLAB + column]


def embed(launch: Launcher, token_ids: Tensor, weight: Packed, out: Tensor) -> Tensor:
    launch(
        embed_kernel,
        len(token_ids),
        token_ids=token_ids,
        out=out,
        w=weight.values,
        scales=optional(weight.scales, torch.bfloat16),
        homes=weight.homes,
        pairs=weight.format.pairs,
        stored_slabs=weight.values.shape[1],
        width=weight.shape[-1],
    )
    return out
