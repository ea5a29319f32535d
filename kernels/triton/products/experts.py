"""A layer of experts in four launches, with no count ever read by the host.

A choice is one of a token's `top_k` places, numbered `token * top_k + place`. The choices are grouped by expert, run
through the two products in tiles that each belong to one expert, and summed for each token in the routing's order.
"""

from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from latentserve.kernels.low_rank import ExpertBanks
from latentserve.kernels.operands import Matrix, Routing
from latentserve.kernels.triton import elementwise
from latentserve.kernels.triton.products.linear import multiply, plan_product
from latentserve.kernels.triton.products.low_rank import low_rank
from latentserve.kernels.triton.runtime.launch import Launcher, blocks, kernel
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows, widen
from latentserve.kernels.triton.runtime.policy import FLAT_TILES, padded, row_tiles


@kernel
def group_choices_kernel(
    chosen: tl.tensor, order_ptr: tl.tensor, counts: tl.tensor, num_choices: tl.int32, STEP: tl.constexpr
) -> None:
    """Each program lists one expert's choices in `order`, after those of all lower experts."""
    expert, lanes = tl.program_id(0), tl.arange(0, STEP)
    start = tl.full((), 0, tl.int32)
    for first in range(0, num_choices, STEP):
        experts = tl.load(chosen + first + lanes, mask=first + lanes < num_choices, other=expert)
        start += tl.sum((experts < expert).to(tl.int32), 0)
    stop = start
    for first in range(0, num_choices, STEP):
        own = (tl.load(chosen + first + lanes, mask=first + lanes < num_choices, other=-1) == expert).to(tl.int32)
        tl.store(order_ptr + stop + tl.cumsum(own, 0) - 1, first + lanes, mask=own == 1)
        stop += tl.sum(own, 0)
    tl.store(counts + expert, stop - start)


@kernel
def expert_product_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    weight_ptr: tl.tensor,
    WEIGHT_STRIDE: tl.constexpr,
    bias_ptr: tl.tensor,
    order_ptr: tl.tensor,
    counts: tl.tensor,
    out_ptr: tl.tensor,
    CHOICES_PER_ROW: tl.constexpr,
    GATE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    tile, experts = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    sizes = tl.load(counts + experts, mask=experts < EXPERTS, other=0)
    tiles = (sizes + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return

    within = (tile - tl.sum(tl.where(earlier, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
    live = within < tl.load(counts + expert)
    choices = tl.load(order_ptr + tl.sum(tl.where(earlier, sizes, 0), 0) + within, mask=live, other=0).to(tl.int64)
    outputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first = expert.to(tl.int64) * (N if GATE is None else 2 * N)
    rows, biases = x_ptr + choices // CHOICES_PER_ROW * X_STRIDE, None if bias_ptr is None else bias_ptr + first
    y = multiply(
        rows, live, weight_ptr + expert.to(tl.int64) * WEIGHT_STRIDE, outputs, N, C, DEPTH, LAYOUT, GATE, biases
    )
    store_rows(out_ptr + choices * N, live, outputs, N, y)


@kernel
def combine_experts_kernel(
    results_ptr: tl.tensor,
    weights: tl.tensor,
    residual_ptr: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    num_tokens: tl.int32,
    TOP_K: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns, live = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tokens < num_tokens
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    if residual_ptr is not None:
        total = widen(load_rows(residual_ptr + tokens * RESIDUAL_STRIDE, live, columns, C))
    for place in range(TOP_K):
        choices = tokens * TOP_K + place
        weight = tl.load(weights + choices, mask=live, other=0.0)
        total += load_rows(results_ptr + choices * C, live, columns, C) * weight[:, None]
    store_rows(out_ptr + tokens * OUT_STRIDE, live, columns, C, total)


def _expert_product(
    launch: Launcher, x: Tensor, per_row: int, weight: Matrix, order: Tensor, counts: Tensor, dtype: torch.dtype
) -> Tensor:
    """x [choices / per_row, C] -> [choices, N]."""
    choices, count, outputs = len(order), len(counts), weight.outputs
    tiles, sizes = plan_product(launch, weight)
    out = x.new_empty((choices, outputs), dtype=dtype)
    # The grid has room for the worst case, in which every expert's last tile is nearly empty.
    grid = min(choices, choices // tiles.rows + count), blocks(outputs, tiles.columns)
    operands = x, x.stride(0), weight.values, weight.values.stride(0), weight.bias, order, counts, out
    launch(expert_product_kernel, grid, tiles, *operands, per_row, weight.gate, count, padded(count), **sizes)
    return out


def run_experts(
    launch: Launcher,
    x: Tensor,
    routing: Routing,
    gate_up: Matrix,
    down: Matrix,
    residual: Tensor | None,
    banks: ExpertBanks | None,
    counts: Tensor,
    out: Tensor,
) -> Tensor:
    """`counts` [experts] receives the number of choices that each expert runs."""
    (tokens, width), top_k = out.shape, routing.experts.shape[1]
    chosen, order = routing.experts.contiguous(), counts.new_empty(tokens * top_k)
    launch(group_choices_kernel, (len(counts),), FLAT_TILES, chosen, order, counts, len(order), FLAT_TILES.columns)
    first = replace(gate_up, opened=bool(banks and banks.gate_up))
    inner = _expert_product(launch, x, top_k, first, order, counts, torch.float32 if banks else launch.dtype)
    if banks and banks.gate_up:
        each = x[:, None].expand(-1, top_k, -1)
        low_rank(launch, each, banks.gate_up, banks.adapters, inner.unflatten(0, chosen.shape), chosen)
        inner, up = inner.chunk(2, dim=1)
        elementwise.apply(launch, inner, inner, gate=gate_up.gate, up=up)
    results = _expert_product(launch, inner, 1, down, order, counts, torch.float32)
    if banks and banks.down:
        each, total = (one.unflatten(0, chosen.shape) for one in (inner, results))
        low_rank(launch, each, banks.down, banks.adapters, total, chosen)

    tiles = row_tiles(width)
    grid = blocks(tokens, tiles.rows), blocks(width, tiles.columns)
    ends = residual, 0 if residual is None else residual.stride(0), out, out.stride(0)
    operands = results, routing.weights.contiguous(), *ends
    launch(combine_experts_kernel, grid, tiles, *operands, tokens, top_k, width, tiles.rows, tiles.columns)
    return out
