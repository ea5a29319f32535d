"""The paths that only the Triton backend has. The ops' own tests cover the rest."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch
from latentserve.kernels.operands import Matrix, Norm, Router, Routing, TileProbe
from latentserve.kernels.triton.runtime import policy
from tests.conftest import shared_backend
from tests.kernels.helpers import PAGE, assert_near, paged_case, randn


@pytest.fixture
def triton():
    return shared_backend("triton")


@pytest.fixture
def reference():
    return shared_backend("reference")


def on_host(case, reference):
    tensors = {name: getattr(case, name).cpu() for name in ("q_latent", "q_rope", "cache")}
    return replace(case, backend=reference, **tensors)


@pytest.mark.parametrize(("q_tile", "kv_tile"), [(1, 1), (3, 5), (128, 128)])
def test_any_probe_tiles_count_as_the_reference_does(triton, reference, q_tile, kv_tile):
    lengths = [(2, 19), (1, 3)] if kv_tile == 1 else [(12, 150), (0, 4), (4, 4)]
    case = paged_case(triton, lengths).under([masks.window(9, sinks=2), *[masks.causal()] * (len(lengths) - 1)])
    host_case = on_host(case, reference)
    probe, expanded_probe, expected = (c.probe(q_tile, kv_tile) for c in (case, case, host_case))
    assert_near(case.attend(probe=probe), host_case.attend(probe=expected))
    assert probe.visits.tolist() == expected.visits.tolist()

    keys = torch.cat(case.keys).to(triton.device)[:, None]
    queries = torch.cat([case.q_latent, case.q_rope], -1)[:, :1]
    actual = triton.attend_expanded(queries, keys, keys[..., :20], case.batch(), case.scale, probe=expanded_probe)
    assert_near(actual, case.expected()[0][:, :1])
    assert expanded_probe.visits.tolist() == expected.visits.tolist()


def test_expanded_attention_walks_several_spans(triton):
    case = paged_case(triton, [(3, 600)], (1, 34, 6)).under([masks.window(100, sinks=2)])
    keys, lse = case.keys[0].to(triton.device)[:, None], triton.empty(3, 1)
    queries = torch.cat([case.q_latent, case.q_rope], -1)
    actual = triton.attend_expanded(queries, keys, keys[..., :34], case.batch(), case.scale, lse=lse)
    assert_near(actual, case.expected()[0])
    assert_near(lse, case.expected()[1])


def test_rows_taken_in_groups_have_the_same_bits(triton, monkeypatch):
    case = paged_case(triton, [(7, 30), (1, 20)])
    queries, weights = torch.cat([case.q_latent, case.q_rope], -1), randn(triton, 8, 3)
    together = case.attend(), triton.select_keys(queries, weights, case.cache, case.batch(), 4)
    monkeypatch.setattr(policy, "SCRATCH_BYTES", 500)
    assert torch.equal(case.attend(), together[0])
    assert torch.equal(triton.select_keys(queries, weights, case.cache, case.batch(), 4), together[1])


def test_sparse_attention_with_more_keys_than_a_split_and_a_bias(triton, reference):
    holes = masks.dense(np.random.default_rng(0).random((700, 700)) < 0.8)
    case = paged_case(triton, [(1, 700), (1, 40)]).under([holes, masks.causal()])
    host_case = on_host(case, reference)
    queries, weights = torch.cat([case.q_latent, case.q_rope], -1), randn(triton, 2, 3)
    indices = triton.select_keys(queries, weights, case.cache, case.batch(), 530)
    assert (
        indices.tolist()
        == reference.select_keys(queries.cpu(), weights.cpu(), host_case.cache, host_case.batch(), 530).tolist()
    )
    assert_near(case.attend(indices=indices), host_case.attend(indices=indices.cpu()))


def test_a_step_with_no_tokens_launches_nothing(triton):
    case = paged_case(triton, [(0, 5)])
    probe = TileProbe.covering((0,), (5,), 1, 16, triton.device)
    assert case.attend(probe=probe).shape == (0, 3, 20)
    assert triton.linear(triton.empty(0, 8), triton.pack(Matrix(torch.ones(4, 8)))).shape == (0, 4)


@pytest.mark.parametrize("width", [50, 1030], ids=["fused", "a launch of its own"])
def test_a_layer_norm_before_a_product(triton, reference, width):
    x, gain, bias = randn(triton, 2, width) + 1, randn(triton, width, seed=1), randn(triton, width, seed=2)
    matrix = Matrix(randn(reference, 5, width, seed=3) / 32)
    expected = reference.linear(x.cpu(), matrix, norm=Norm(gain.cpu(), 1e-6, bias.cpu()))
    assert_near(triton.linear(x, triton.pack(matrix), norm=Norm(gain, 1e-6, bias)), expected)


@pytest.mark.parametrize(
    ("scoring", "groups", "top_groups"), [("sigmoid", 8, 4), ("sigmoid", 24, 5), ("softmax", 1, 1)]
)
def test_routing_with_padded_groups(triton, reference, scoring, groups, top_groups):
    logits, bias = randn(triton, 3, 24), randn(triton, 24, seed=1) / 9
    router = Router(scoring, 5, groups, top_groups, True, 2.5, bias)
    actual, expected = triton.route(logits, router), reference.route(logits.cpu(), replace(router, bias=bias.cpu()))
    assert actual.experts.tolist() == expected.experts.tolist()
    assert_near(actual.weights, expected.weights)


def test_an_expert_with_several_tiles_in_bfloat16(reference):
    triton = shared_backend("triton", "bfloat16")
    x, gate_up, down = randn(reference, 70, 24), randn(reference, 3, 20, 24) / 5, randn(reference, 3, 24, 10) / 5
    routing = Routing(torch.tensor([[2, 0]] * 70, dtype=torch.int32), torch.full((70, 2), 0.5))

    def run(backend):
        stacks = backend.pack_stack(gate_up, 3, gated=True), backend.pack_stack(down, 3)
        rows = x.to(backend.device)
        return backend.experts(rows, Routing(*(part.to(backend.device) for part in routing)), *stacks, rows)

    assert_near(run(triton), run(reference), torch.bfloat16)


def test_a_cache_with_gaps_is_refused(triton):
    case = paged_case(triton, [(1, 5)])
    batch = Batch.build(triton, case.chunks, PAGE)
    with pytest.raises(ValueError, match="must be contiguous"):
        triton.scatter(triton.empty(1, 20), batch.slots, case.cache[..., :20])


IMPORTED_FIRST = """
import os
os.environ.pop("TRITON_INTERPRET", None)
import torch, triton.language
from latentserve.kernels.backend import get_backend
backend = get_backend("triton")
print(backend.log_softmax(torch.tensor([[1.0, 3.0, 2.0]], device=backend.device)).best.item())
"""


def test_triton_may_be_imported_before_the_backend():
    assert subprocess.check_output([sys.executable, "-c", IMPORTED_FIRST], text=True) == "1\n"


def test_a_narrow_product_is_split_along_its_depth_with_the_same_bits(ordered_triton, reference, monkeypatch):
    triton, grids, start = ordered_triton, [], ordered_triton.launch.start
    monkeypatch.setattr(triton.launch, "start", lambda *launch: grids.append(launch[1]) or start(*launch))
    x, matrix = randn(triton, 129, 200), Matrix(randn(reference, 20, 200, seed=1) / 14, randn(reference, 20))
    many, one = (triton.linear(rows, triton.pack(matrix), residual=rows[:, :20]) for rows in (x, x[128:]))
    assert grids == [(5, 1, 1), (1, 1, 4), (1, 1, 1)]
    assert torch.equal(many[128:], one)
    assert_near(many, reference.linear(x.cpu().double(), matrix, residual=x[:, :20].cpu()))
