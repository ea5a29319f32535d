"""Adapters' products, in two launches: down to the ranks, and up to the outputs.

A task takes a few rows and a part of the factors, which stays in the L1 cache for the rows that share an adapter.
"""

from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.cpu.runtime.jit import Absent, Arguments, floats, inline, optional
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, given, prefetch_far, row
from latentserve.kernels.cpu.simd.vector import LANES, fma, load, splat, store, total
from latentserve.kernels.low_rank import COLUMNS, DOWN, DOWN_STRIDE, RANK, RANKS, SPANS, UP, UP_STRIDE, Bank

ROWS, STRIPS = 8, 8  # in a task, at most
AHEAD = 2048  # values


@inline
def placed(p: Pointer, places: Pointer, token: int, head: int) -> Pointer:
    return row(p, row(places, token)[head]) if given(places) else row(p, token, head)


@inline
def matrix_of(a: Arguments, token: int, head: int) -> int:
    return row(a.matrices, token)[head] if given(a.matrices) else head


@inline
def four_sums(x: Pointer, down: Pointer, width: int, inner: Pointer) -> None:
    first = second = third = fourth = splat(0)
    for c in range(0, width, LANES):
        left = width - c
        for line in range(RANKS):
            prefetch_far(down, RANKS * (width + c) + line * LANES)
        values = load(x + c, left)
        first, second = fma(values, load(down + c, left), first), fma(values, load(down + (width + c), left), second)
        third = fma(values, load(down + (2 * width + c), left), third)
        fourth = fma(values, load(down + (3 * width + c), left), fourth)
    inner[0], inner[1], inner[2], inner[3] = total(first), total(second), total(third), total(fourth)


def down_kernel(a: Arguments, task: int, scratch: int) -> None:
    begin, rank = task // a.parts * a.block_rows, task % a.parts * RANKS
    for i in range(begin, min(begin + a.block_rows, a.rows)):
        token, head = divmod(i, a.heads)
        entry, inner = row(a.table, a.adapters[token]), row(a.inner, i) + rank
        if rank < entry[RANK]:
            down = floats(entry[DOWN]) + (matrix_of(a, token, head) * entry[DOWN_STRIDE] + rank * a.width)
            if given(a.token_ids):
                for j in range(RANKS):
                    inner[j] = down[j * a.width + a.token_ids[token]]
            else:
                four_sums(placed(a.x, a.places, token, head), down, a.width, inner)


@inline
def add_strip(inner: Pointer, up: Pointer, ranks: int, out: Pointer, left: int) -> None:
    first = second = third = fourth = splat(0)
    for j in range(ranks):
        own = up + j * COLUMNS
        for line in range(0, COLUMNS, LANES):
            prefetch_far(own, AHEAD + line)
        first, second = fma(load(own), inner[j], first), fma(load(own + LANES), inner[j], second)
        third, fourth = fma(load(own + 2 * LANES), inner[j], third), fma(load(own + 3 * LANES), inner[j], fourth)
    for sums in (first, second, third, fourth):
        store(out, load(out, left) + sums, left)
        out, left = out + LANES, left - LANES


def up_kernel(a: Arguments, task: int, scratch: int) -> None:
    begin, first = task // a.parts * a.block_rows, task % a.parts * STRIPS * COLUMNS
    for column in range(first, min(first + STRIPS * COLUMNS, a.width), COLUMNS):
        for i in range(begin, min(begin + a.block_rows, a.rows)):
            token, head = (i, 0) if a.heads == 1 else divmod(i, a.heads)
            entry = row(a.table, a.adapters[token])
            span = cast(floats(entry[SPANS]), "int32") + 3 * (column // COLUMNS)
            if entry[RANK] and span[2]:
                up = floats(entry[UP]) + (matrix_of(a, token, head) * entry[UP_STRIDE] + span[0] * COLUMNS)
                out = placed(a.out, a.places, token, head) + column
                add_strip(row(a.inner, i) + span[1], up, span[2], out, a.width - column)


def low_rank(
    launch: Launcher,
    x: Tensor,
    bank: Bank,
    adapters: Tensor,
    out: Tensor,
    *,
    matrices: Tensor | None = None,
    x_rows: Tensor | None = None,
    out_rows: Tensor | None = None,
) -> Tensor:
    """For experts, `matrices` [T, top_k] names each choice's, and the last two say where its rows are."""
    _, outputs, inputs, rank = bank.shape
    heads = matrices.shape[1] if matrices is not None else out.shape[1] if out.ndim == 3 else 1
    rows = len(adapters) * heads
    block_rows = max(1, min(ROWS, rows // ROWS))
    blocks, inner = -(-rows // block_rows), launch.empty(rows, rank)
    shared: dict[str, Any] = {"table": bank.table, "adapters": adapters, "matrices": optional(matrices, torch.int32)}
    shared |= {"inner": inner, "rows": rows, "heads": heads, "block_rows": block_rows}
    sources = {"x": x, "token_ids": Absent(torch.int32)} if x.is_floating_point() else {"x": Absent(), "token_ids": x}
    parts, places = rank // RANKS, optional(x_rows, torch.int32)
    launch(down_kernel, blocks * parts, **shared, **sources, places=places, width=inputs, parts=parts)
    parts, places = -(-outputs // (STRIPS * COLUMNS)), optional(out_rows, torch.int32)
    launch(up_kernel, blocks * parts, **shared, out=out, places=places, width=outputs, parts=parts)
    return out
