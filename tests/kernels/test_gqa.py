"""Grouped-query attention (GQA)."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from latentserve.kernels import masks
from latentserve.kernels.backend import BACKENDS
from latentserve.kernels.reference.backend import ReferenceBackend
from tests.conftest import shared_backend
from tests.kernels.helpers import assert_near, check, paged_case, randn

grouped_case = functools.partial(paged_case, shape=(4, 10, 6), groups=2, latent_is_key=False)


@pytest.mark.parametrize(("heads", "groups"), [(3, 3), (4, 2), (6, 2), (10, 2), (7, 1), (16, 2)])
def test_groups_of_one_to_eight_heads_in_a_mixed_batch(backend, heads, groups):
    check(grouped_case(backend, [(1, 70), (0, 9), (9, 17)], shape=(heads, 10, 6), groups=groups))


def test_a_groups_latent_may_be_part_of_its_key(backend):
    check(grouped_case(backend, [(1, 70), (9, 17)], latent_is_key=True))


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 64), ("bfloat16", 128), ("float16", 80)])
def test_published_widths(backend, dtype, width):
    backend = shared_backend(backend.name, dtype)
    check(grouped_case(backend, [(1, 67), (3, 18)], shape=(4, width, width), dtype=getattr(torch, dtype)))


def test_every_kind_of_mask(backend):
    by_head = masks.dense(np.random.default_rng(0).random((4, 12, 12)) < 0.5)
    kinds = [masks.documents(12, [5]), masks.bidirectional(12, [[2, 9]]), masks.window(3, 1), by_head]
    check(grouped_case(backend, [(12, 12)] * 4).under(kinds))


def test_tiles_are_skipped_and_clamped(backend):
    case = grouped_case(backend, [(48, 48)]).under([masks.documents(48, [32])])
    probe = case.probe(8, 16)
    check(case, probe=probe)
    assert probe.columns.tolist() == [8, 16, 24, 32, 8, 16]


def test_bits_do_not_depend_on_the_batch_the_chunk_or_the_clamp(tuned):
    length = 2 * tuned.launch_settings("attend_grouped", 2, 10, 6)["split"] + 37
    whole = grouped_case(tuned, [(2, 30), (11, length)])
    check(whole)
    expected = whole.attend()
    assert torch.equal(replace(whole, backend=shared_backend(tuned.name, clamp=False)).attend(), expected)
    alone = whole.only(slice(7, 8), replace(whole.chunks[1], q_len=1, kv_len=length - 5))
    assert torch.equal(alone.attend()[0], expected[7])


@pytest.mark.parametrize("name", BACKENDS)
def test_expanded_attention_takes_fewer_key_heads_than_query_heads(name):
    case = grouped_case(shared_backend(name), [(5, 20)])
    rows = case.keys[0].to(case.backend.device).unflatten(1, (2, -1))
    actual = case.backend.attend_expanded(case.q_rope, rows[..., 10:], rows[..., :10], case.batch(), case.scale)
    assert_near(actual, case.expected()[0])
    with pytest.raises(ValueError, match="3 heads cannot be shared evenly among 2 groups"):
        case.backend.attend_expanded(randn(case.backend, 5, 3, 6), rows[..., 10:], rows[..., :10], case.batch(), 1.0)


def test_one_override_serves_both_kinds_of_attention():
    class Doubling(ReferenceBackend):
        def attend_grouped(self, *operands, **options):
            return 2 * super().attend_grouped(*operands, **options)

    for case in (make(Doubling("float32"), [(3, 9)]) for make in (grouped_case, paged_case)):
        assert_near(case.attend(), 2 * case.expected()[0])
