"""Cases for the kernels around attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from latentserve.kernels.operands import SILU, Gate, Matrix, Router, Routing, Shape
from latentserve.service.diagnostics.case import Case, size
from latentserve.service.diagnostics.inputs import Inputs, as_int8
from latentserve.service.diagnostics.twin import Call

VOCABULARY = 4099
GROUPED = Shape(8, 64, 0, 64, 64, groups=2)  # stands in for a shape of one group
EXPERTS, EXPERT_WIDTH, EXPERTS_CHOSEN = 8, 96, 2
CLAMPED = Gate(slope=1.702, limit=1.0, shift=1.0)  # gpt-oss's, with a limit that normal values reach


def _weight_bytes(given: Inputs, *matrices: Tensor) -> float:
    each = given.backend.bytes_per_weight
    return sum(matrix.numel() * each if given.backend.quantization else size(matrix) for matrix in matrices)


def torch_dtype(given: Inputs) -> torch.dtype:
    """torch's 16-bit products are slower than fp32 on most processors, so there it gets fp32."""
    return given.backend.dtype if given.backend.device.type == "cuda" else torch.float32


def embed(given: Inputs) -> Case:
    table, ids = given.stored(300, given.hidden), given.integers(0, 300, given.tokens)
    call = Call.of(given.backend, "embed", ids, given.backend.pack(Matrix(table)))
    return Case(call, given.tokens * given.hidden * (4 + table.element_size()), precision="exact")


def linear(given: Inputs) -> Case:
    x, matrix = given.normal(given.tokens, given.hidden), given.matrix(2 * given.hidden, given.hidden)
    call = Call.of(given.backend, "linear", x, given.backend.pack(Matrix(matrix)))

    def product() -> Callable[[], Any]:
        return partial(torch.nn.functional.linear, x.to(torch_dtype(given)), matrix.to(torch_dtype(given)))

    moved = 3 * size(x) + _weight_bytes(given, matrix)
    return Case(call, moved, 2 * given.tokens * matrix.numel(), "weights", ("linear", product))


def fused_linear(given: Inputs, gate: Gate = SILU) -> Case:
    x, matrix = given.normal(given.tokens, given.hidden), given.matrix(2 * given.hidden, given.hidden)
    weight = given.backend.pack(Matrix(matrix, given.normal(len(matrix)), gate))
    call = Call.of(given.backend, "linear", x, weight, norm=given.norm(given.hidden), residual=x)
    return Case(call, 2 * size(x) + _weight_bytes(given, matrix), 2 * given.tokens * matrix.numel(), "weights")


def norm(given: Inputs, *, centred: bool) -> Case:
    x = given.normal(given.tokens, given.hidden)
    call = Call.of(given.backend, "norm", x, given.norm(given.hidden, bias=centred))
    return Case(call, 2 * size(x), precision="float32")


def log_softmax(given: Inputs) -> Case:
    logits = given.normal(given.tokens, VOCABULARY)
    return Case(Call.of(given.backend, "log_softmax", logits), 2 * size(logits), precision="float32")


def rotate(given: Inputs, *, axes: int) -> Case:
    x = given.normal(given.tokens, given.shape.heads, given.shape.rope_width)
    return Case(Call.of(given.backend, "rotate", x, *given.rope(axes)), 2 * size(x), precision="float32")


def write(given: Inputs, method: str, *, axes: int = 1) -> Case:
    rank, width, batch = given.shape.rank, given.shape.rank + given.shape.rope_width, given.batch()
    rows, cache = given.normal(given.tokens, width), given.cache(batch, given.stored(given.keys, width))
    transforms = () if method == "scatter" else (given.norm(rank), *given.rope(axes))
    call = Call.of(given.backend, method, rows, *transforms, batch.slots, cache)
    return Case(call, rows.numel() * (4 + cache.element_size()), precision="dtype" if transforms else "exact")


def scatter_grouped(given: Inputs) -> Case:
    shape, batch = given.shape if given.shape.groups > 1 else GROUPED, given.batch()
    cache = given.grouped_cache(
        batch, given.stored(given.keys, shape.groups, shape.rank + shape.rope_width), shape.rank
    )
    rows = given.normal(given.tokens, shape.row_width)
    return Case(Call.of(given.backend, "scatter", rows, batch.slots, cache), 6 * rows.numel(), precision="exact")


def scatter_int8(given: Inputs) -> Case:
    batch, rows = given.batch(), given.normal(given.tokens, given.shape.row_width)
    blank = given.cache(batch, given.stored(given.keys, rows.shape[1]))
    call = Call.of(given.backend, "scatter", rows, batch.slots, as_int8(blank, given.shape.groups, given.shape.rank))
    return Case(call, 5 * rows.numel(), precision="exact")


def project(given: Inputs, method: str) -> Case:
    """The input is a slice of the query, as in the model, or a view of an [H, T, R] buffer."""
    heads, rank, nope_width, rope_width, value_width, _ = given.shape
    if method == "project_k_thd":
        x = given.normal(given.tokens, heads, nope_width + rope_width)[..., :nope_width]
        weight = given.matrix(heads, rank, nope_width).mT
    else:
        x, weight = given.normal(heads, given.tokens, rank).transpose(0, 1), given.matrix(heads, value_width, rank).mT

    def transposing() -> Callable[[], Any]:
        left, right = x.to(torch_dtype(given)).contiguous(), weight.to(torch_dtype(given)).contiguous()
        return lambda: torch.bmm(left.transpose(0, 1), right).transpose(0, 1).contiguous()

    call = Call.of(given.backend, method, x, given.backend.pack_heads(weight))
    moved = size(x, weight) + 4 * given.tokens * heads * weight.shape[2]
    return Case(call, moved, 2 * given.tokens * weight.numel(), torch_form=("transpose, bmm, transpose", transposing))


def route(given: Inputs) -> Case:
    """Scores are spaced out, so that no rounding can change the choice."""
    ranks = given.normal(given.tokens, 64).argsort(dim=1, stable=True)
    router = Router("sigmoid", 4, 1, 1, normalize=True, scale=2.5, bias=torch.zeros(64, device=ranks.device))
    return Case(Call.of(given.backend, "route", ranks / 16 - 2, router), 4 * ranks.numel(), precision="float32")


def route_with_gains(given: Inputs) -> Case:
    case = route(given)
    logits, router = case.call.arguments.values()
    router = replace(router, scoring="softmax", gains=given.normal(64))
    return replace(case, call=Call.of(given.backend, "route", logits, router))


def experts(given: Inputs, *, biased: bool = False) -> Case:
    backend, x = given.backend, given.normal(given.tokens, given.hidden)
    gate_up = given.matrix(EXPERTS, 2 * EXPERT_WIDTH, given.hidden)
    down = given.matrix(EXPERTS, given.hidden, EXPERT_WIDTH)
    weights, chosen = given.normal(given.tokens, EXPERTS).softmax(dim=1).topk(EXPERTS_CHOSEN)
    first, second = (given.normal(*stack.shape[:2]) if biased else None for stack in (gate_up, down))
    stacks = (
        backend.pack_stack(gate_up, EXPERTS, gated=CLAMPED if biased else SILU, bias=first),
        backend.pack_stack(down, EXPERTS, bias=second),
    )
    rows_run = given.integers(0, 1, EXPERTS)
    call = Call.of(
        backend, "experts", x, Routing(chosen.int(), weights), *stacks, None if biased else x, rows_run=rows_run
    )
    moved = 2 * size(x) + len(chosen.unique()) * _weight_bytes(given, gate_up[0], down[0])
    return Case(call, moved, 2 * chosen.numel() * (gate_up[0].numel() + down[0].numel()), "weights")
