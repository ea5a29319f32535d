"""Reference kernels that read weights: the embedding, GEMMs, LoRA, and the mixture of experts with its router."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from latentserve.kernels.blocks import Blocks
from latentserve.kernels.dispatch import implements
from latentserve.kernels.low_rank import Bank, ExpertBanks
from latentserve.kernels.operands import Matrix, Norm, Router, Routing
from latentserve.kernels.ops import Ops
from latentserve.kernels.reference.elementwise import at_least_fp32, gated, normed


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix(Matrix):
    """A matrix or a stack that is dequantised each time that it is used. Its `values` have a shape and no memory."""

    matrices: tuple[Blocks, ...]


def dequantized(weight: Matrix) -> Matrix:
    if not isinstance(weight, QuantizedMatrix):
        return weight
    values = torch.stack([matrix.values() for matrix in weight.matrices]).view(weight.shape)
    return Matrix(values, weight.bias, weight.gated, weight.opened)


def _expert_matrix(stack: Matrix, expert: int) -> Matrix:
    values = stack.matrices[expert].values() if isinstance(stack, QuantizedMatrix) else stack.values[expert]
    return Matrix(values, None if stack.bias is None else stack.bias[expert], stack.gated)


def _gemm(x: Tensor, matrix: Matrix, lora_delta: Tensor | float = 0.0) -> Tensor:
    y = x @ dequantized(matrix).values.to(x.dtype).T + lora_delta
    if matrix.bias is not None:
        y = y + matrix.bias
    if matrix.gate:
        gates, up = y.chunk(2, dim=-1)
        y = gated(gates, up, matrix.gate)
    return y


def _lora_delta(x: Tensor, bank: Bank | None, adapters: Tensor, matrix: int = 0) -> Tensor | float:
    """Return what the tokens' adapters add to one matrix of a stack. x [T, C], or token ids [T] -> [T, N]."""
    if not bank:
        return 0.0
    delta = x.new_zeros(len(x), bank.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    for index, factors in enumerate(bank.factors):
        tokens = adapters == index
        if factors and tokens.any():
            down = factors.down[matrix % len(factors.down)].to(delta)
            up = factors.plain_up[matrix % len(factors.up)].to(delta)
            shrunk = x[tokens] @ down.T if x.is_floating_point() else down.T[x[tokens]]
            delta[tokens] = shrunk @ up.T
    return delta


@implements(Ops.embed)
def embed(token_ids: Tensor, weight: Matrix, out: Tensor) -> None:
    if isinstance(weight, QuantizedMatrix):
        out.copy_(weight.matrices[0].rows(token_ids).values())
    else:
        out.copy_(weight.values[token_ids])


@implements(Ops.linear)
def linear(x: Tensor, weight: Matrix, norm: Norm | None, residual: Tensor | None, out: Tensor) -> None:
    y = _gemm(normed(at_least_fp32(x), norm) if norm else at_least_fp32(x), weight)
    out.copy_(y if residual is None else residual + y)


@implements(Ops.low_rank)
def low_rank(x: Tensor, bank: Bank, adapters: Tensor, total: Tensor) -> None:
    if total.ndim == 2:
        total.add_(_lora_delta(x, bank, adapters))
        return
    for head in range(total.shape[1]):
        total[:, head] += _lora_delta(x[:, head], bank, adapters, head)


@implements(Ops.project_k_thd)
def project_k_thd(q_nope: Tensor, w_k: Matrix, out: Tensor) -> None:
    q_nope = at_least_fp32(q_nope)
    out.copy_(torch.einsum("thd,hrd->thr", q_nope, w_k.values.to(q_nope)))


@implements(Ops.project_v_htr)
def project_v_htr(mixed: Tensor, w_v: Matrix, out: Tensor) -> None:
    mixed = at_least_fp32(mixed)
    out.copy_(torch.einsum("thr,hvr->thv", mixed, w_v.values.to(mixed)))


def _top(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` best scores, with ties to the lower index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


@implements(Ops.route)
def route(logits: Tensor, router: Router, out: Routing) -> None:
    is_sigmoid = router.scoring == "sigmoid"
    scores = logits.sigmoid() if is_sigmoid else logits.softmax(dim=-1)
    grouped = (scores + router.bias).unflatten(-1, (router.groups, -1))
    group_scores = grouped.gather(-1, _top(grouped, 2 if is_sigmoid else 1)).sum(dim=-1)
    best_groups = _top(group_scores, router.top_groups)
    excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter(-1, best_groups, False)
    chosen = _top(grouped.masked_fill(excluded[..., None], -math.inf).flatten(1), router.top_k)
    weights = scores.gather(-1, chosen)
    if router.normalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    out.experts.copy_(chosen)
    out.weights.copy_(weights * router.scale * (1 if router.gains is None else router.gains[chosen]))


@implements(Ops.experts)
def experts(
    x: Tensor,
    routing: Routing,
    gate_up: Matrix,
    down: Matrix,
    residual: Tensor | None,
    banks: ExpertBanks | None,
    rows_run: Tensor | None,
    out: Tensor,
) -> None:
    def run(stack: Matrix, bank: Bank | None, expert: int, rows: Tensor, tokens: Tensor) -> Tensor:
        lora_delta = _lora_delta(rows, bank, banks.adapters[tokens], expert) if banks else 0.0
        return _gemm(rows, _expert_matrix(stack, expert), lora_delta)

    total = torch.zeros_like(at_least_fp32(x)) if residual is None else at_least_fp32(residual).clone()
    for expert in range(len(down.values)):
        tokens, choices = torch.where(routing.experts == expert)
        if len(tokens):
            activations = run(gate_up, banks.gate_up if banks else None, expert, at_least_fp32(x[tokens]), tokens)
            results = run(down, banks.down if banks else None, expert, activations, tokens)
            total[tokens] += results * routing.weights[tokens, choices, None]
        if rows_run is not None:
            rows_run[expert] = len(tokens)
    out.copy_(total)
