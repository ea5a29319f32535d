"""Mixture of experts: top-k routing, and a layer of experts in four launches, with no count ever read by the host.

An assignment is one of a token's `top_k` experts, and is numbered `token * top_k + k`. Assignments are sorted by
expert, run through two grouped GEMMs in tiles that each belong to one expert, and summed for each token in the
routing's order. Prompts and quantised weights take `prepare_inputs` before a GEMM as well.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.dispatch import implements
from latentserve.kernels.low_rank import ExpertBanks
from latentserve.kernels.operands import Matrix, Router, Routing
from latentserve.kernels.ops import Ops
from latentserve.kernels.triton import elementwise
from latentserve.kernels.triton.gemm import gemm_constants, gemm_tile, needs_prepared_inputs, shape_of
from latentserve.kernels.triton.gemm_inputs import prepare_inputs
from latentserve.kernels.triton.lora import add_lora
from latentserve.kernels.triton.quantization import layout_of
from latentserve.kernels.triton.runtime import policy
from latentserve.kernels.triton.runtime.launch import Launcher, cdiv, kernel, row_arguments
from latentserve.kernels.triton.runtime.numerics import load_rows, store_rows, to_float32
from latentserve.kernels.triton.runtime.policy import LIST_CONFIG, padded, router_config, row_config

NO_INDEX = tl.constexpr(2**30)


# Routing


@triton.jit
def masked_argmax(values: tl.tensor, indices: tl.tensor, mask: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Return the highest value under the mask, and the lowest index that has it."""
    best = tl.max(tl.where(mask, values, -float("inf")), AXIS, keep_dims=True)
    return best, tl.min(tl.where(mask & (values == best), indices, NO_INDEX), AXIS, keep_dims=True)


@kernel
def route_kernel(
    logits_ptr: tl.tensor,
    LOGITS_STRIDE: tl.constexpr,
    bias_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    scale: tl.float32,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
) -> None:
    """Each program holds one token's scores as [groups, experts in a group], for DeepSeek's grouped top-k."""
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK_M)[:, None]
    members = tl.arange(0, BLOCK_N)[None, :]
    experts = groups * GROUP_SIZE + members
    expert_mask = (groups < GROUPS) & (members < GROUP_SIZE)
    logits = tl.load(logits_ptr + token * LOGITS_STRIDE + experts, mask=expert_mask, other=-float("inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-logits))
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    # The biased scores choose the experts, and the plain scores give their weights.
    biased = scores + tl.load(bias_ptr + experts, mask=expert_mask, other=0.0)
    biased = tl.where(biased == biased, biased, -float("inf"))  # NaN equals nothing, and would choose no expert

    group_scores, group_best = masked_argmax(biased, experts, expert_mask, 1)
    if SIGMOID and GROUP_SIZE > 1:  # a group's score is then that of its best two
        group_scores += masked_argmax(biased, experts, expert_mask & (experts != group_best), 1)[0]
    is_unchosen_group = groups < GROUPS
    for _ in range(TOP_GROUPS):
        is_unchosen_group &= groups != masked_argmax(group_scores, groups, is_unchosen_group, 0)[1]
    biased = tl.where(is_unchosen_group, -float("inf"), biased)

    ranks = tl.arange(0, PADDED_TOP_K)
    is_available = expert_mask
    weights = tl.full((PADDED_TOP_K,), 0.0, tl.float32)
    gains = tl.full((PADDED_TOP_K,), 1.0, tl.float32)
    for rank in range(TOP_K):
        expert = tl.min(masked_argmax(biased, experts, is_available, None)[1])
        tl.store(experts_ptr + token * TOP_K + rank, expert)
        score = tl.sum(tl.where(expert_mask & (experts == expert), scores, 0.0))
        weights = tl.where(ranks == rank, score, weights)
        if gains_ptr is not None:
            gains = tl.where(ranks == rank, tl.load(gains_ptr + expert), gains)
        is_available &= experts != expert
    if NORMALIZE:
        weights /= tl.sum(weights, 0) + 1e-20
    tl.store(weights_ptr + token * TOP_K + ranks, weights * scale * gains, mask=ranks < TOP_K)


@implements(Ops.route)
def route(launch: Launcher, logits: Tensor, router: Router, out: Routing) -> None:
    num_tokens, num_experts = logits.shape
    group_size = num_experts // router.groups
    experts, weights = out
    config = router_config(router.groups, group_size)
    launch(
        route_kernel,
        (num_tokens,),
        config,
        **row_arguments("logits", logits),
        bias_ptr=router.bias,
        gains_ptr=router.gains,
        experts_ptr=experts,
        weights_ptr=weights,
        scale=float(router.scale),
        SIGMOID=router.scoring == "sigmoid",
        NORMALIZE=router.normalize,
        GROUPS=router.groups,
        GROUP_SIZE=group_size,
        TOP_GROUPS=router.top_groups,
        TOP_K=router.top_k,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        PADDED_TOP_K=padded(router.top_k),
    )


# The experts


class Assignments(NamedTuple):
    topk_ids: Tensor  # [T, top_k] each assignment's expert
    by_expert: Tensor  # [T * top_k] the assignments' numbers, sorted by expert
    counts: Tensor  # [experts] how many each has


@kernel
def group_choices_kernel(
    topk_ids: tl.tensor, sorted_ptr: tl.tensor, counts: tl.tensor, num_assignments: tl.int32, BLOCK: tl.constexpr
) -> None:
    """Each program lists one expert's assignments in `sorted_ptr`, after those of all lower experts."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    start = tl.full((), 0, tl.int32)
    for first in range(0, num_assignments, BLOCK):
        experts = tl.load(topk_ids + first + lanes, mask=first + lanes < num_assignments, other=expert)
        start += tl.sum((experts < expert).to(tl.int32), 0)
    end = start
    for first in range(0, num_assignments, BLOCK):
        experts = tl.load(topk_ids + first + lanes, mask=first + lanes < num_assignments, other=-1)
        matches = (experts == expert).to(tl.int32)
        tl.store(sorted_ptr + end + tl.cumsum(matches, 0) - 1, first + lanes, mask=matches == 1)
        end += tl.sum(matches, 0)
    tl.store(counts + expert, end - start)


@kernel
def expert_product_kernel(
    x_ptr: tl.tensor,
    X_STRIDE: tl.constexpr,
    weight_ptr: tl.tensor,
    WEIGHT_STRIDE: tl.constexpr,
    bias_ptr: tl.tensor,
    sorted_ptr: tl.tensor,
    counts: tl.tensor,
    out_ptr: tl.tensor,
    ASSIGNMENTS_PER_ROW: tl.constexpr,
    GATE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """The grouped GEMM. Each program finds its tile's expert from the counts, and gathers its rows of x."""
    # Neighbouring programs take one tile's blocks of outputs, so that its rows of x are read from L2.
    OUTPUT_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // OUTPUT_BLOCKS
    experts = tl.arange(0, PADDED_EXPERTS)
    row_counts = tl.load(counts + experts, mask=experts < EXPERTS, other=0)
    tile_counts = (row_counts + BLOCK_M - 1) // BLOCK_M
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return

    rows = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = rows < tl.load(counts + expert)
    earlier_rows = tl.sum(tl.where(is_earlier, row_counts, 0), 0)
    assignments = tl.load(sorted_ptr + earlier_rows + rows, mask=row_mask, other=0).to(tl.int64)
    outputs = tl.program_id(0) % OUTPUT_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    x_rows = x_ptr + assignments // ASSIGNMENTS_PER_ROW * X_STRIDE
    bias = None if bias_ptr is None else bias_ptr + expert.to(tl.int64) * (N if GATE is None else 2 * N)
    weight = weight_ptr + expert.to(tl.int64) * WEIGHT_STRIDE
    y = gemm_tile(x_rows, row_mask, weight, outputs, N, C, BLOCK_K, LAYOUT, GATE, bias)
    store_rows(out_ptr + assignments * N, row_mask, outputs, N, y)


@kernel
def combine_experts_kernel(
    results_ptr: tl.tensor,
    topk_weights: tl.tensor,
    residual_ptr: tl.tensor,
    RESIDUAL_STRIDE: tl.constexpr,
    out_ptr: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    num_tokens: tl.int32,
    TOP_K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row_mask = tokens < num_tokens
    acc = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    if residual_ptr is not None:
        acc = to_float32(load_rows(residual_ptr + tokens * RESIDUAL_STRIDE, row_mask, columns, C))
    for rank in range(TOP_K):
        assignments = tokens * TOP_K + rank
        weights = tl.load(topk_weights + assignments, mask=row_mask, other=0.0)
        acc += load_rows(results_ptr + assignments * C, row_mask, columns, C) * weights[:, None]
    store_rows(out_ptr + tokens * OUT_STRIDE, row_mask, columns, C, acc)


def _grouped_gemm(launch: Launcher, x: Tensor, weight: Matrix, assignments: Assignments, dtype: torch.dtype) -> Tensor:
    """Multiply each assignment's row by its expert's matrix. x [tokens or assignments, C] -> [assignments, N]."""
    shape = shape_of(weight)
    out = x.new_empty((len(assignments.by_expert), weight.outputs), dtype=dtype)
    phase = policy.experts_phase(shape, len(out), len(assignments.counts))
    launch.run_build(partial(_launch_grouped_gemm, x, weight, assignments, out), phase, policy.phases(shape))
    return out


def _launch_grouped_gemm(
    x: Tensor, weight: Matrix, assignments: Assignments, out: Tensor, launch: Launcher, phase: policy.Phase
) -> None:
    if needs_prepared_inputs(x, weight, phase):
        x = prepare_inputs(launch, x, weight, topk_ids=assignments.topk_ids)
    num_assignments = len(out)
    num_experts = len(assignments.counts)
    config = policy.experts_config(launch.card, shape_of(weight), phase)
    # The grid has room for the worst case, in which every expert's last tile is nearly empty.
    max_tiles = min(num_assignments, num_assignments // config.block_m + num_experts)
    launch(
        expert_product_kernel,
        (max_tiles * cdiv(weight.outputs, config.block_n),),
        config,
        **row_arguments("x", x),
        **row_arguments("weight", weight.values),
        bias_ptr=weight.bias,
        sorted_ptr=assignments.by_expert,
        counts=assignments.counts,
        out_ptr=out,
        ASSIGNMENTS_PER_ROW=num_assignments // max(1, len(x)),
        GATE=weight.gate,
        EXPERTS=num_experts,
        PADDED_EXPERTS=padded(num_experts),
        **gemm_constants(weight, config),
    )


@implements(Ops.experts)
def experts(
    launch: Launcher,
    x: Tensor,
    routing: Routing,
    gate_up: Matrix,
    down: Matrix,
    residual: Tensor | None,
    banks: ExpertBanks | None,
    rows_run: Tensor | None,
    out: Tensor,
) -> None:
    counts = x.new_empty(len(down.values), dtype=torch.int32) if rows_run is None else rows_run
    num_tokens, width = out.shape
    topk_ids = routing.experts.contiguous()
    top_k = topk_ids.shape[1]
    sorted_assignments = counts.new_empty(num_tokens * top_k)
    launch(
        group_choices_kernel,
        (len(counts),),
        LIST_CONFIG,
        topk_ids=topk_ids,
        sorted_ptr=sorted_assignments,
        counts=counts,
        num_assignments=len(sorted_assignments),
        BLOCK=LIST_CONFIG.block_n,
    )
    assignments = Assignments(topk_ids, sorted_assignments, counts)

    # A LoRA term goes in before the activation, so the GEMM must then leave its gate unapplied.
    first_weight = replace(gate_up, opened=bool(banks and banks.gate_up))
    # A step with adapters keeps fp32 for them. If a rotation follows, every step does, so that all have the same bits.
    hidden_dtype = torch.float32 if banks or layout_of(down) else launch.dtype
    hidden = _grouped_gemm(launch, x, first_weight, assignments, hidden_dtype)
    if banks and banks.gate_up:
        repeated = x[:, None].expand(-1, top_k, -1)
        add_lora(launch, repeated, banks.gate_up, banks.adapters, hidden.unflatten(0, topk_ids.shape), topk_ids)
        hidden, up = hidden.chunk(2, dim=1)
        elementwise.apply(launch, hidden, hidden, gate=gate_up.gate, up=up)
    results = _grouped_gemm(launch, hidden, down, assignments, torch.float32)
    if banks and banks.down:
        by_token = hidden.unflatten(0, topk_ids.shape)
        add_lora(launch, by_token, banks.down, banks.adapters, results.unflatten(0, topk_ids.shape), topk_ids)

    config = row_config(width)
    launch(
        combine_experts_kernel,
        (cdiv(num_tokens, config.block_m), cdiv(width, config.block_n)),
        config,
        results_ptr=results,
        topk_weights=routing.weights.contiguous(),
        **row_arguments("residual", residual),
        **row_arguments("out", out),
        num_tokens=num_tokens,
        TOP_K=top_k,
        C=width,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
    )
