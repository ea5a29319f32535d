"""Multi-LoRA, in two launches as in Punica: shrink to the ranks (x @ A.T), then expand to the outputs (@ B.T).

A task takes a few rows and a part of the factors, which stays in the L1 cache for the rows that share an adapter.
"""

from typing import NamedTuple

from torch import Tensor

from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import IntPointer, Pointer, cast, floats_at, is_given, prefetch_far, row
from latentserve.kernels.cpu.simd.vector import LANES, fma, load, reduce_add, splat, store
from latentserve.kernels.dispatch import implements
from latentserve.kernels.low_rank import COLUMNS, DOWN, DOWN_STRIDE, RANK, RANKS, SPANS, UP, UP_STRIDE, Bank
from latentserve.kernels.ops import Ops

MAX_BLOCK_ROWS = 8  # the most rows in a task
STRIPS = 8  # the strips of LoRA's B (`Factors.up`) in one task of the expand kernel
PREFETCH_AHEAD = 2048  # values


class LoRARows(NamedTuple):
    """What both launches take. A row is a token and a head, or in a MoE layer a token and one of its experts."""

    table: Pointer  # `Bank.table`
    adapters: Pointer
    experts: IntPointer  # [T, top_k], in a MoE layer
    shrunk: Pointer  # [rows, R], between the two launches
    rows: int
    heads: int
    block_rows: int


class ShrinkArgs(NamedTuple):
    lora: LoRARows
    x: Pointer
    token_ids: IntPointer  # in the place of `x`, for an embedding
    x_rows: IntPointer  # [T, top_k]: where each row is in `x`, if they are sorted by expert
    width: int
    tasks_per_block: int


class ExpandArgs(NamedTuple):
    lora: LoRARows
    out: Pointer
    out_rows: IntPointer  # [T, top_k]: where each row is in `out`, if they are sorted by expert
    width: int
    tasks_per_block: int


@inline
def row_of(tensor: Pointer, sorted_rows: Pointer, token: int, head: int) -> Pointer:
    return row(tensor, row(sorted_rows, token)[head]) if is_given(sorted_rows) else row(tensor, token, head)


@inline
def matrix_of(lora: LoRARows, token: int, head: int) -> int:
    """Return the index of a row's matrix in the stack: its expert in a MoE layer, and else its head."""
    return row(lora.experts, token)[head] if is_given(lora.experts) else head


@inline
def four_dots(x: Pointer, down: Pointer, width: int, out: Pointer) -> None:
    """Multiply `x` by four consecutive rows of `down`."""
    acc0 = acc1 = acc2 = acc3 = splat(0)
    for c in range(0, width, LANES):
        remaining = width - c
        for line in range(RANKS):  # one cache line of the next four rows for each that is loaded
            prefetch_far(down, RANKS * (width + c) + line * LANES)
        values = load(x + c, remaining)
        acc0 = fma(values, load(down + c, remaining), acc0)
        acc1 = fma(values, load(down + (width + c), remaining), acc1)
        acc2 = fma(values, load(down + (2 * width + c), remaining), acc2)
        acc3 = fma(values, load(down + (3 * width + c), remaining), acc3)
    out[0] = reduce_add(acc0)
    out[1] = reduce_add(acc1)
    out[2] = reduce_add(acc2)
    out[3] = reduce_add(acc3)


def lora_shrink_kernel(a: ShrinkArgs, task: int, scratch: int) -> None:
    lora = a.lora
    first_row = task // a.tasks_per_block * lora.block_rows
    first_rank = task % a.tasks_per_block * RANKS
    for i in range(first_row, min(first_row + lora.block_rows, lora.rows)):
        token, head = divmod(i, lora.heads)
        entry = row(lora.table, lora.adapters[token])
        if first_rank < entry[RANK]:
            down = floats_at(entry[DOWN]) + (matrix_of(lora, token, head) * entry[DOWN_STRIDE] + first_rank * a.width)
            shrunk = row(lora.shrunk, i) + first_rank
            if is_given(a.token_ids):
                for j in range(RANKS):
                    shrunk[j] = down[j * a.width + a.token_ids[token]]
            else:
                four_dots(row_of(a.x, a.x_rows, token, head), down, a.width, shrunk)


@inline
def add_strip(shrunk: Pointer, up: Pointer, ranks: int, out: Pointer, remaining: int) -> None:
    """Add shrunk [ranks] @ up [ranks, COLUMNS] to `out`, which has `remaining` values."""
    acc0 = acc1 = acc2 = acc3 = splat(0)
    for j in range(ranks):
        weights = up + j * COLUMNS
        for line in range(0, COLUMNS, LANES):
            prefetch_far(weights, PREFETCH_AHEAD + line)
        acc0 = fma(load(weights), shrunk[j], acc0)
        acc1 = fma(load(weights + LANES), shrunk[j], acc1)
        acc2 = fma(load(weights + 2 * LANES), shrunk[j], acc2)
        acc3 = fma(load(weights + 3 * LANES), shrunk[j], acc3)
    for acc in (acc0, acc1, acc2, acc3):
        store(out, load(out, remaining) + acc, remaining)
        out = out + LANES
        remaining -= LANES


def lora_expand_kernel(a: ExpandArgs, task: int, scratch: int) -> None:
    lora = a.lora
    first_row = task // a.tasks_per_block * lora.block_rows
    first_column = task % a.tasks_per_block * STRIPS * COLUMNS
    for column in range(first_column, min(first_column + STRIPS * COLUMNS, a.width), COLUMNS):
        for i in range(first_row, min(first_row + lora.block_rows, lora.rows)):
            token, head = (i, 0) if lora.heads == 1 else divmod(i, lora.heads)
            entry = row(lora.table, lora.adapters[token])
            # A row of `Factors.spans`: where the strip starts in `up`, its first rank, and how many ranks it has.
            span = cast(floats_at(entry[SPANS]), "int32") + 3 * (column // COLUMNS)
            if entry[RANK] and span[2]:
                up = floats_at(entry[UP]) + (matrix_of(lora, token, head) * entry[UP_STRIDE] + span[0] * COLUMNS)
                out = row_of(a.out, a.out_rows, token, head) + column
                add_strip(row(lora.shrunk, i) + span[1], up, span[2], out, a.width - column)


def add_lora(
    launch: Launcher,
    x: Tensor,
    bank: Bank,
    adapters: Tensor,
    out: Tensor,
    *,
    experts: Tensor | None = None,
    x_rows: Tensor | None = None,
    out_rows: Tensor | None = None,
) -> None:
    """Add each row's LoRA delta to `out`.

    In a MoE layer, `experts` [T, top_k] names each row's expert, and `x_rows` and `out_rows` say where its rows are.
    """
    _, outputs, inputs, rank = bank.shape
    heads = out.shape[1] if out.ndim == 3 else 1
    if experts is not None:
        heads = experts.shape[1]
    rows = len(adapters) * heads
    block_rows = max(1, min(MAX_BLOCK_ROWS, rows // MAX_BLOCK_ROWS))
    num_blocks = -(-rows // block_rows)
    lora = LoRARows(bank.table, adapters, experts, launch.empty(rows, rank), rows, heads, block_rows)

    is_embedding = not x.is_floating_point()
    shrink = ShrinkArgs(lora, None if is_embedding else x, x if is_embedding else None, x_rows, inputs, rank // RANKS)
    launch(lora_shrink_kernel, num_blocks * shrink.tasks_per_block, shrink)
    expand = ExpandArgs(lora, out, out_rows, outputs, -(-outputs // (STRIPS * COLUMNS)))
    launch(lora_expand_kernel, num_blocks * expand.tasks_per_block, expand)


@implements(Ops.low_rank)
def low_rank(launch: Launcher, x: Tensor, bank: Bank, adapters: Tensor, total: Tensor) -> None:
    add_lora(launch, x, bank, adapters, total)
