"""Choosing each token's experts. A program holds one token's scores as [groups, experts in a group]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentserve.kernels.operands import Router, Routing
from latentserve.kernels.triton.runtime.launch import Launcher, kernel
from latentserve.kernels.triton.runtime.policy import padded, router_tiles

NONE = tl.constexpr(2**30)


@triton.jit
def first_best(merits: tl.tensor, numbers: tl.tensor, free: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The highest merit among the free entries, and the lowest number that has it."""
    best = tl.max(tl.where(free, merits, -float("inf")), AXIS, keep_dims=True)
    return best, tl.min(tl.where(free & (merits == best), numbers, NONE), AXIS, keep_dims=True)


@kernel
def route_kernel(
    logits_ptr: tl.tensor,
    STRIDE: tl.constexpr,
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    experts, real = groups * GROUP_SIZE + members, (groups < GROUPS) & (members < GROUP_SIZE)
    logits = tl.load(logits_ptr + token * STRIDE + experts, mask=real, other=-float("inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-logits))
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merits = scores + tl.load(bias_ptr + experts, mask=real, other=0.0)
    merits = tl.where(merits == merits, merits, -float("inf"))  # NaN equals nothing, and would choose no expert

    group_merits, leaders = first_best(merits, experts, real, 1)
    if SIGMOID and GROUP_SIZE > 1:
        group_merits += first_best(merits, experts, real & (experts != leaders), 1)[0]
    closed = groups < GROUPS
    for _ in range(TOP_GROUPS):
        closed &= groups != first_best(group_merits, groups, closed, 0)[1]
    merits = tl.where(closed, -float("inf"), merits)

    places, free = tl.arange(0, PLACES), real
    weights, gains = tl.full((PLACES,), 0.0, tl.float32), tl.full((PLACES,), 1.0, tl.float32)
    for place in range(TOP_K):
        expert = tl.min(first_best(merits, experts, free, None)[1])
        tl.store(experts_ptr + token * TOP_K + place, expert)
        weights = tl.where(places == place, tl.sum(tl.where(real & (experts == expert), scores, 0.0)), weights)
        if gains_ptr is not None:
            gains = tl.where(places == place, tl.load(gains_ptr + expert), gains)
        free &= experts != expert
    if NORMALIZE:
        weights /= tl.sum(weights, 0) + 1e-20
    tl.store(weights_ptr + token * TOP_K + places, weights * scale * gains, mask=places < TOP_K)


def route(launch: Launcher, logits: Tensor, router: Router) -> Routing:
    tokens, group_size = len(logits), logits.shape[1] // router.groups
    routing = Routing(
        logits.new_empty((tokens, router.top_k), dtype=torch.int32), logits.new_empty(tokens, router.top_k)
    )
    tiles = router_tiles(router.groups, group_size)
    operands = logits, logits.stride(0), router.bias, router.gains, *routing, float(router.scale)
    rules = router.scoring == "sigmoid", router.normalize, router.groups, group_size, router.top_groups, router.top_k
    launch(route_kernel, (tokens,), tiles, *operands, *rules, tiles.rows, tiles.columns, padded(router.top_k))
    return routing
