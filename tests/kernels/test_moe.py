"""The router and the experts of a MoE layer."""

import math

import torch
from torch.nn import functional

from latentserve.kernels.operands import Router, Routing
from tests.kernels.helpers import assert_near, randn


def route(backend, logits, scoring, bias, **options):
    options = {"top_k": 2, "groups": 3, "top_groups": 1, "normalize": False, "scale": 1.0} | options
    router = Router(scoring, bias=torch.tensor(bias, device=backend.device), **options)
    return backend.route(logits.to(backend.device), router)


def test_a_sigmoid_group_ranks_by_two_experts_and_the_bias_only_steers(backend):
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.3, 0.2, 0.2]])
    routing = route(backend, scores.logit(), "sigmoid", [0, 0, 0, 0.4, 0, 0], normalize=True, scale=3.0)
    assert routing.experts.tolist() == [[3, 2]]
    assert_near(routing.weights, torch.tensor([[1.0, 2.0]]))


def test_a_softmax_group_ranks_by_its_best_expert(backend):
    routing = route(backend, torch.tensor([[0.2, 0.25, 0.05, 0.3, 0.1, 0.1]]).log(), "softmax", [0.0] * 6)
    assert routing.experts.tolist() == [[3, 2]]
    assert_near(routing.weights, torch.tensor([[0.3, 0.05]]))


def test_ties_go_to_the_lower_expert_and_nan_stays_in_range(backend):
    routing = route(backend, torch.tensor([[0.0] * 6, [math.nan] * 6]), "sigmoid", [0.0] * 6, top_groups=2, top_k=3)
    assert routing.experts[0].tolist() == [0, 1, 2]
    assert len(set(routing.experts[1].tolist()) & set(range(6))) == 3


def expert_layer(backend):
    gate_up = randn(backend, 6, 2 * 19, 40, seed=1) / 6
    down = randn(backend, 6, 40, 19, seed=2) / 4
    chosen = randn(backend, 41, 5, seed=3).argsort(-1)[:, :3].int().contiguous()  # expert 5 gets no token
    packed = backend.pack_stack(iter(gate_up), 6, gated=True), backend.pack_stack(iter(down), 6)
    return randn(backend, 41, 40), Routing(chosen, randn(backend, 41, 3, seed=4)), (gate_up, down), packed


def test_experts_run_only_their_own_tokens(backend):
    x, routing, (gate_up, down), packed = expert_layer(backend)
    rows_run = torch.zeros(6, dtype=torch.int32, device=backend.device)
    actual = backend.experts(x, routing, *packed, x, rows_run=rows_run)
    gate, up = torch.einsum("tc,tknc->tkn", x.double(), gate_up[routing.experts].double()).chunk(2, -1)
    outputs = torch.einsum("tkn,tkcn->tkc", functional.silu(gate) * up, down[routing.experts].double())
    assert_near(actual, x + (outputs * routing.weights[..., None]).sum(1))
    assert rows_run.tolist() == routing.experts.flatten().bincount(minlength=6).tolist()
    assert int(rows_run.sum()) == 41 * 3


def test_a_token_has_the_same_bits_alone_and_in_a_batch(tuned):
    x, routing, _, packed = expert_layer(tuned)
    alone = tuned.experts(x[40:], Routing(routing.experts[40:], routing.weights[40:]), *packed, x[40:])
    assert torch.equal(alone, tuned.experts(x, routing, *packed, x)[40:])
