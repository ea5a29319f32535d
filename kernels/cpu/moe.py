"""Mixture of experts (MoE): the router, and the experts' GEMMs. Rows are sorted by expert to share its weights."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.cpu import elementwise
from latentserve.kernels.cpu.gemm.linear import block_rows_of, gemm
from latentserve.kernels.cpu.gemm.packing import Packed
from latentserve.kernels.cpu.lora import add_lora
from latentserve.kernels.cpu.runtime.jit import inline
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import IntPointer, Pointer, cast, floats_at, is_given, row
from latentserve.kernels.cpu.simd.vector import LANES, exp, fma, load, splat, store
from latentserve.kernels.dispatch import implements
from latentserve.kernels.low_rank import ExpertBanks
from latentserve.kernels.operands import Router, Routing
from latentserve.kernels.ops import Ops

TAKEN = -np.inf  # replaces the score of what is already chosen
EXCLUDED = -3e38  # replaces the score of an expert whose group was not chosen


class RouteArgs(NamedTuple):
    logits: Pointer
    bias: Pointer
    gains: Pointer
    num_experts: int
    sigmoid: bool
    groups: int
    top_groups: int
    top_k: int
    normalize: bool
    scale: float
    experts: Pointer  # this and the next are written
    weights: Pointer


@inline
def take_best(scores: Pointer, count: int) -> tuple[int, float]:
    """Mark the first largest score as TAKEN. Returns its index, and what it was."""
    best = 0
    for i in range(1, count):
        if scores[i] > scores[best]:
            best = i
    score = scores[best]
    scores[best] = TAKEN
    return best, score


@inline
def score_experts(a: RouteArgs, logits: Pointer, scores: Pointer) -> None:
    """Write the sigmoid or the softmax of a token's logits."""
    row_max = logits[0]
    for i in range(a.num_experts):
        row_max = max(row_max, logits[i])
    for c in range(0, a.num_experts, LANES):
        value = load(logits + c, a.num_experts - c)
        store(scores + c, 1 / (1 + exp(0 - value)) if a.sigmoid else exp(value - row_max), a.num_experts - c)
    if not a.sigmoid:
        row_sum = 0.0
        for i in range(a.num_experts):
            row_sum += scores[i]
        for i in range(a.num_experts):
            scores[i] = scores[i] / row_sum


@inline
def exclude_groups(a: RouteArgs, biased: Pointer, group_scores: Pointer) -> None:
    """Mark as EXCLUDED the experts outside the best `top_groups` groups."""
    group_size = a.num_experts // a.groups
    for group in range(a.groups):
        members = biased + group * group_size
        best, best_score = take_best(members, group_size)
        group_scores[group] = best_score
        if a.sigmoid and group_size > 1:
            second, second_score = take_best(members, group_size)
            group_scores[group] = best_score + second_score
            members[second] = second_score
        members[best] = best_score
    for _ in range(a.top_groups):
        take_best(group_scores, a.groups)
    for i in range(a.num_experts):
        if group_scores[i // group_size] != TAKEN:
            biased[i] = EXCLUDED


def route_kernel(a: RouteArgs, token: int, scratch: int) -> None:
    scores = floats_at(scratch)
    biased = scores + a.num_experts
    score_experts(a, row(a.logits, token), scores)
    for i in range(a.num_experts):
        biased[i] = 0 if np.isnan(scores[i]) else scores[i] + a.bias[i]
    exclude_groups(a, biased, scores + 2 * a.num_experts)

    chosen = row(a.experts, token)
    total = 1e-20
    for choice in range(a.top_k):
        chosen[choice] = take_best(biased, a.num_experts)[0]
        total += scores[chosen[choice]]
    weights = row(a.weights, token)
    for choice in range(a.top_k):
        weights[choice] = scores[chosen[choice]] / (total if a.normalize else 1.0) * a.scale
        if is_given(a.gains):
            weights[choice] *= a.gains[chosen[choice]]


@implements(Ops.route)
def route(launch: Launcher, logits: Tensor, router: Router, out: Routing) -> None:
    tokens, num_experts = logits.shape
    arguments = RouteArgs(
        logits=logits,
        bias=router.bias,
        gains=router.gains,
        num_experts=num_experts,
        sigmoid=router.scoring == "sigmoid",
        groups=router.groups,
        top_groups=router.top_groups,
        top_k=router.top_k,
        normalize=router.normalize,
        scale=router.scale,
        experts=out.experts,
        weights=out.weights,
    )
    launch(route_kernel, tokens, arguments, scratch=3 * num_experts)


class SortArgs(NamedTuple):
    experts: Pointer  # [T, top_k]
    tokens: int
    top_k: int
    num_experts: int
    block_rows: int
    max_blocks: int
    # These are written.
    blocks: Pointer  # [max_blocks, 3]: each block's expert, first row and number of rows
    sorted_tokens: Pointer  # [T * top_k]: each row's token
    sorted_rows: Pointer  # [T, top_k]: each choice's row
    rows_run: IntPointer  # [num_experts], optional: how many rows each expert has


def sort_kernel(a: SortArgs, task: int, scratch: int) -> None:
    """Give each (token, choice) a row by a counting sort on its expert, and cut each expert's rows into blocks."""
    cursors = cast(floats_at(scratch), "int32")
    for expert in range(a.num_experts):
        cursors[expert] = 0
    for token in range(a.tokens):
        for choice in range(a.top_k):
            cursors[row(a.experts, token)[choice]] += 1

    first_row = block = 0
    for expert in range(a.num_experts):
        rows = cursors[expert]
        cursors[expert] = first_row
        if is_given(a.rows_run):
            a.rows_run[expert] = rows
        for begin in range(0, rows, a.block_rows):
            entry = row(a.blocks, block)
            entry[0] = expert
            entry[1] = first_row + begin
            entry[2] = min(a.block_rows, rows - begin)
            block += 1
        first_row += rows
    for unused in range(block, a.max_blocks):
        row(a.blocks, unused)[2] = 0

    for token in range(a.tokens):
        for choice in range(a.top_k):
            expert = row(a.experts, token)[choice]
            a.sorted_tokens[cursors[expert]] = token
            row(a.sorted_rows, token)[choice] = cursors[expert]
            cursors[expert] += 1


class CombineArgs(NamedTuple):
    results: Pointer  # [T * top_k, C], sorted by expert
    sorted_rows: Pointer
    weights: Pointer
    residual: Pointer
    out: Pointer
    top_k: int
    width: int


def combine_kernel(a: CombineArgs, token: int, scratch: int) -> None:
    for c in range(0, a.width, LANES):
        value = load(row(a.residual, token) + c, a.width - c) if is_given(a.residual) else splat(0)
        for choice in range(a.top_k):
            result = load(row(a.results, row(a.sorted_rows, token)[choice]) + c, a.width - c)
            value = fma(result, row(a.weights, token)[choice], value)
        store(row(a.out, token) + c, value, a.width - c)


@implements(Ops.experts)
def experts(
    launch: Launcher,
    x: Tensor,
    routing: Routing,
    gate_up: Packed,
    down: Packed,
    residual: Tensor | None,
    banks: ExpertBanks | None,
    rows_run: Tensor | None,
    out: Tensor,
) -> None:
    tokens, top_k = routing.experts.shape
    num_experts, _, width = gate_up.shape
    num_rows = tokens * top_k
    block_rows = min(block_rows_of(gate_up), block_rows_of(down))
    blocks = launch.empty(min(num_rows, num_experts + num_rows // block_rows), 3, dtype=torch.int32)
    sorted_tokens = launch.empty(num_rows, dtype=torch.int32)
    rows = launch.empty(tokens, top_k, dtype=torch.int32)
    sort = SortArgs(
        experts=routing.experts,
        tokens=tokens,
        top_k=top_k,
        num_experts=num_experts,
        block_rows=block_rows,
        max_blocks=len(blocks),
        blocks=blocks,
        sorted_tokens=sorted_tokens,
        sorted_rows=rows,
        rows_run=rows_run,
    )
    launch(sort_kernel, 1, sort, scratch=num_experts)

    # A LoRA delta goes between the first GEMM and its activation, which is then a launch of its own.
    first_weight = gate_up.opened if banks and banks.gate_up else gate_up
    hidden = launch.empty(num_rows, first_weight.outputs)
    gemm(launch, x, first_weight, hidden, blocks=blocks, gather=sorted_tokens)
    if banks and banks.gate_up:
        by_choice = x[:, None].expand(-1, top_k, -1)
        add_lora(launch, by_choice, banks.gate_up, banks.adapters, hidden, experts=routing.experts, out_rows=rows)
        hidden, up = hidden.chunk(2, dim=1)
        elementwise.gate(launch, hidden, up, gate_up.gate, hidden)

    results = launch.empty(num_rows, width)
    gemm(launch, hidden, down, results, blocks=blocks)
    if banks and banks.down:
        add_lora(
            launch, hidden, banks.down, banks.adapters, results, experts=routing.experts, x_rows=rows, out_rows=rows
        )
    launch(combine_kernel, tokens, CombineArgs(results, rows, routing.weights, residual, out, top_k, width))
