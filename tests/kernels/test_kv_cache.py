"""RoPE, and the fused and spliced writes to the KV cache."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from latentserve.kernels.operands import Norm
from tests.conftest import shared_backend
from tests.kernels.helpers import assert_near, make_rope, paged_case, randn


def ints(backend, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=backend.device)


@pytest.mark.parametrize("interleaved", [False, True])
def test_each_frequency_rotates_by_its_own_axis(backend, interleaved):
    # The frequencies are 1 and 0.1, and read h = 2 and w = 5. Both pairs start at (1, 0).
    x = torch.tensor([[[1.0, 0, 1, 0] if interleaved else [1.0, 1, 0, 0]]], device=backend.device)
    backend.rotate(x, make_rope(backend, 4, interleaved, [1, 2]), ints(backend, [[9, 2, 5]]), out=x)
    first = (math.cos(2), math.sin(2))
    second = (math.cos(0.5), math.sin(0.5))
    expected = [*first, *second] if interleaved else [first[0], second[0], first[1], second[1]]
    assert_near(x[0, 0], torch.tensor(expected))


def test_a_position_repeated_on_three_axes_gives_the_same_bits(backend):
    x = randn(backend, 3, 2, 20)[..., 8:]
    rope = make_rope(backend, 12, False, [0, 1, 2, 0, 1, 2])
    flat = ints(backend, [0, 7, 63])
    assert torch.equal(backend.rotate(x, rope, flat), backend.rotate(x, rope, flat[:, None].repeat(1, 3)))


def test_the_write_norms_rotates_and_touches_only_its_slots(backend):
    kv = randn(backend, 3, 27)
    gain = randn(backend, 21, seed=1)
    rope = make_rope(backend, 6, True)
    cache = backend.new_cache(3, 16, 27).fill_(math.nan)
    slots = ints(backend, [47, -1, 16], torch.int64)
    backend.write_cache(kv, Norm(gain, 1e-6), rope, ints(backend, [5, 6, 7]), slots, cache)
    pairs = torch.view_as_complex(kv[:, 21:].double().reshape(3, 3, 2).cpu())
    rotated = torch.view_as_real(pairs * torch.complex(*rope.table[5:8].double().cpu().unbind(1))).flatten(1)
    expected = torch.cat([functional.rms_norm(kv[:, :21].double(), [21], gain.double(), 1e-6).cpu(), rotated], -1)
    assert_near(cache.flatten(0, 1)[[47, 16]], expected[[0, 2]])
    assert int(cache.isfinite().sum()) == 2 * 27


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@settings(max_examples=4)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 20)), max_size=3), st.booleans(), st.booleans())
def test_fused_and_spliced_writes_agree(backend, dtype, sizes, interleaved, three_axes):
    backend = shared_backend(backend.name, dtype)
    case = paged_case(backend, [(q_len, q_len + cached) for q_len, cached in [*sizes, (2, 15)]])
    slots = case.batch().slots
    positions = torch.randint(64, (len(slots), 3) if three_axes else (len(slots),), generator=torch.manual_seed(0))
    operands = (randn(backend, len(slots), 26), Norm(randn(backend, 20, seed=1), 1e-6))
    operands += (make_rope(backend, 6, interleaved, [0, 1, 2]), positions.int().to(backend.device), slots)
    fused, spliced = (backend.new_cache(*case.cache.shape).zero_() for _ in range(2))
    backend.write_cache(*operands, fused)
    backend.write_cache_spliced(*operands, spliced)
    assert torch.equal(fused, spliced)
    assert fused.flatten(0, 1).any(-1).nonzero()[:, 0].tolist() == sorted(slots.tolist())


def test_the_cache_rounds_to_nearest_even(backend):
    backend = shared_backend(backend.name, "bfloat16")
    rows = torch.tensor([[1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -math.inf, math.nan]], device=backend.device)
    cache = backend.new_cache(1, 1, 5)
    backend.scatter(rows, ints(backend, [0], torch.int64), cache)
    assert cache[0, 0, :4].tolist() == [1, 1 + 2**-6, 1 + 2**-7, -math.inf]
    assert cache[0, 0, 4].isnan()


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_grouped_write_rotates_half_of_each_query_and_key_and_no_value(backend, interleaved):
    queries = randn(backend, 3, 4, 16)[..., :8]  # as with an output gate, whose logits follow each query
    rows = randn(backend, 3, 2 * 16, seed=1)
    rope = make_rope(backend, 4, interleaved)
    positions = ints(backend, [5, 6, 7])
    expected_queries = queries.clone()
    expected_queries[..., :4] = backend.rotate(queries[..., :4], rope, positions)
    expected_rows = rows.clone()
    keys = expected_rows.view(3, 2, 16)[..., 8:12]
    keys[:] = backend.rotate(keys, rope, positions)

    cache = torch.zeros(2, 16, 32, device=backend.device)
    backend.rotate_and_scatter(queries, rows, rope, positions, torch.tensor([17, -1, 3], device=backend.device), cache)
    assert torch.equal(queries, expected_queries)
    assert torch.equal(cache.view(32, 32)[[17, 3]], expected_rows[[0, 2]])
    assert cache.any(dim=2).sum() == 2
