"""The router, and expert layers: tokens are sorted by expert, so that each expert's weights are read once."""

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.cpu.elementwise import gate
from latentserve.kernels.cpu.products.low_rank import low_rank
from latentserve.kernels.cpu.products.matmul import block_rows, matmul
from latentserve.kernels.cpu.products.packing import Packed
from latentserve.kernels.cpu.runtime.jit import Arguments, floats, inline, optional
from latentserve.kernels.cpu.runtime.launcher import Launcher
from latentserve.kernels.cpu.simd.pointer import Pointer, cast, given, row
from latentserve.kernels.cpu.simd.vector import LANES, exp, fma, load, splat, store
from latentserve.kernels.low_rank import ExpertBanks
from latentserve.kernels.operands import Router, Routing

TAKEN, CLOSED = -np.inf, -3e38  # the ranks of an expert that is already chosen, and of one in a closed group


@inline
def take_best(ranks: Pointer, count: int) -> tuple[int, float]:
    best = 0
    for i in range(1, count):
        if ranks[i] > ranks[best]:
            best = i
    rank = ranks[best]
    ranks[best] = TAKEN
    return best, rank


@inline
def score(a: Arguments, logits: Pointer, scores: Pointer) -> None:
    peak, mass = logits[0], 0.0
    for i in range(a.count):
        peak = max(peak, logits[i])
    for c in range(0, a.count, LANES):
        value = load(logits + c, a.count - c)
        store(scores + c, 1 / (1 + exp(0 - value)) if a.sigmoid else exp(value - peak), a.count - c)
    if not a.sigmoid:
        for i in range(a.count):
            mass += scores[i]
        for i in range(a.count):
            scores[i] = scores[i] / mass


def route_kernel(a: Arguments, token: int, scratch: int) -> None:
    scores, size = floats(scratch), a.count // a.groups
    ranks, leaders = scores + a.count, scores + 2 * a.count
    score(a, row(a.logits, token), scores)
    for i in range(a.count):
        ranks[i] = 0 if np.isnan(scores[i]) else scores[i] + a.bias[i]
    for group in range(a.groups):
        members = ranks + group * size
        best, rank = take_best(members, size)
        leaders[group] = rank
        if a.sigmoid and size > 1:
            second, second_rank = take_best(members, size)
            leaders[group], members[second] = rank + second_rank, second_rank
        members[best] = rank
    for _ in range(a.top_groups):
        take_best(leaders, a.groups)
    for i in range(a.count):
        if leaders[i // size] != TAKEN:
            ranks[i] = CLOSED
    chosen, weights, mass = row(a.experts, token), row(a.weights, token), 1e-20
    for place in range(a.top_k):
        chosen[place] = take_best(ranks, a.count)[0]
        mass += scores[chosen[place]]
    for place in range(a.top_k):
        weights[place] = scores[chosen[place]] / (mass if a.normalize else 1.0) * a.scale
        if given(a.gains):
            weights[place] *= a.gains[chosen[place]]


def route(launch: Launcher, logits: Tensor, router: Router, routing: Routing) -> Routing:
    tokens, count = logits.shape
    launch(
        route_kernel,
        tokens,
        3 * count,
        logits=logits,
        experts=routing.experts,
        weights=routing.weights,
        bias=router.bias,
        gains=optional(router.gains),
        count=count,
        sigmoid=router.scoring == "sigmoid",
        groups=router.groups,
        top_groups=router.top_groups,
        top_k=router.top_k,
        normalize=router.normalize,
        scale=float(router.scale),
    )
    return routing


def sort_kernel(a: Arguments, task: int, scratch: int) -> None:
    """Give each (token, choice) a row, in order of expert, and cut each expert's rows into blocks."""
    cursors = cast(floats(scratch), "int32")
    for expert in range(a.count):
        cursors[expert] = 0
    for token in range(a.tokens):
        for place in range(a.top_k):
            cursors[row(a.experts, token)[place]] += 1
    first = block = 0
    for expert in range(a.count):
        rows, cursors[expert] = cursors[expert], first
        if given(a.rows_run):
            a.rows_run[expert] = rows
        for begin in range(0, rows, a.block_rows):
            entry = row(a.blocks, block)
            entry[0], entry[1], entry[2] = expert, first + begin, min(a.block_rows, rows - begin)
            block += 1
        first += rows
    for unused in range(block, a.max_blocks):
        row(a.blocks, unused)[2] = 0
    for token in range(a.tokens):
        for place in range(a.top_k):
            expert = row(a.experts, token)[place]
            a.gather[cursors[expert]], row(a.rows, token)[place] = token, cursors[expert]
            cursors[expert] += 1


def combine_kernel(a: Arguments, token: int, scratch: int) -> None:
    for c in range(0, a.width, LANES):
        value = load(row(a.residual, token) + c, a.width - c) if given(a.residual) else splat(0)
        for place in range(a.top_k):
            result = load(row(a.results, row(a.rows, token)[place]) + c, a.width - c)
            value = fma(result, row(a.weights, token)[place], value)
        store(row(a.out, token) + c, value, a.width - c)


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
) -> Tensor:
    (tokens, top_k), count, width = routing.experts.shape, gate_up.shape[0], x.shape[1]
    pairs, most = tokens * top_k, min(block_rows(gate_up), block_rows(down))
    blocks = launch.empty(min(pairs, count + pairs // most), 3, dtype=torch.int32)
    gather, rows = launch.empty(pairs, dtype=torch.int32), launch.empty(tokens, top_k, dtype=torch.int32)
    launch(
        sort_kernel,
        1,
        count,
        experts=routing.experts,
        blocks=blocks,
        gather=gather,
        rows=rows,
        rows_run=optional(rows_run, torch.int32),
        block_rows=most,
        max_blocks=len(blocks),
        tokens=tokens,
        top_k=top_k,
        count=count,
    )
    first = gate_up.opened if banks and banks.gate_up else gate_up
    inner = matmul(launch, x, first, launch.empty(pairs, first.outputs), blocks=blocks, gather=gather)
    if banks and banks.gate_up:
        each = x[:, None].expand(-1, top_k, -1)
        low_rank(launch, each, banks.gate_up, banks.adapters, inner, matrices=routing.experts, out_rows=rows)
        inner, up = inner.chunk(2, dim=1)
        gate(launch, inner, up, gate_up.gate, inner)
    results = matmul(launch, inner, down, launch.empty(pairs, width), blocks=blocks)
    if banks and banks.down:
        places = {"matrices": routing.experts, "x_rows": rows, "out_rows": rows}
        low_rank(launch, inner, banks.down, banks.adapters, results, **places)
    operands = {"results": results, "rows": rows, "weights": routing.weights, "out": out}
    launch(combine_kernel, tokens, residual=optional(residual), top_k=top_k, width=width, **operands)
    return out
