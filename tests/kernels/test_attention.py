"""MLA's attention on every backend: masks, the causal clamp, batch invariance, and the expanded and sparse paths."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.kernels import masks
from latentserve.kernels.operands import FULL, PARTIAL, SKIPPED, Support
from tests.conftest import shared_backend
from tests.kernels.helpers import assert_near, check, paged_case, randn

MIXED = [(1, 1), (15, 15), (0, 9), (1, 16), (3, 17), (1, 70), (9, 40)]


def three_splits(backend):
    return 2 * backend.launch_settings("attend", 3, 20, 6).get("split", 256) + 37


@pytest.mark.parametrize("lengths", [[(33, 33), (16, 16)], [(1, 15), (1, 16), (1, 17)], MIXED], ids=str)
def test_prompt_decode_and_mixed_batches(backend, lengths):
    check(paged_case(backend, lengths))


def test_three_key_splits(backend):
    check(paged_case(backend, [(1, three_splits(backend)), (5, three_splits(backend) - 20), (1, 3)]))


@pytest.mark.parametrize("shape", [(128, 512, 64), (16, 512, 64), (40, 256, 32), (9, 216, 168), (1, 5, 2)], ids=str)
def test_model_shapes(backend, shape):
    check(paged_case(shared_backend(backend.name, "bfloat16"), [(1, 35), (2, 18)], shape, torch.bfloat16))


def test_half_precision(backend):
    check(paged_case(shared_backend(backend.name, "float16"), [(1, 35), (4, 18)], dtype=torch.float16))


def test_a_row_that_sees_nothing_gives_zeros(backend):
    by_vectors = masks.key_limits(3, [0, 2, 3])
    by_bias = masks.dense([[1, 0, 0], [0, 0, 0], [1, 0, 1]])
    case = paged_case(backend, [(3, 3), (3, 3)]).under([by_vectors, by_bias])
    check(case)
    assert not case.attend()[[0, 4]].any()


def test_a_layer_window_intersects_the_mask(backend):
    case = paged_case(backend, [(30, 90)]).under([masks.documents(90, [0, 70])])
    row = np.arange(60, 90)[:, None]
    key = np.arange(90)
    visible = (key <= row) & (row - key < 12) & ((row >= 70) == (key >= 70))
    assert_near(case.attend(window=12), case.expected([visible])[0])


def test_each_head_has_its_own_dense_mask(backend):
    visible = np.random.default_rng(0).random((3, 21, 21)) < 0.5
    check(paged_case(backend, [(2, 5), (21, 21), (1, 23)]).under([masks.causal(), *[masks.dense(visible)] * 2]))


@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 30)), min_size=1, max_size=3), st.integers(0, 99))
def test_two_vec_dense_and_bias_masks_agree(backend, sizes, seed):
    lengths = [(q_len, q_len + cached) for q_len, cached in [*sizes, (1, 0)]]
    case = paged_case(backend, lengths, seed=seed)
    random = np.random.default_rng(seed)
    vectors = [masks.rows(*np.sort(random.integers(0, n + 1, (2, n)), axis=0)) for _, n in lengths]
    written_out = [mask.visible(0, n) for mask, (_, n) in zip(vectors, lengths, strict=True)]
    as_bias = [masks.Mask(np.zeros(len(v[0]), int), np.full(len(v[0]), masks.FOREVER), dense=v) for v in written_out]
    expected, _ = case.under(vectors).expected()
    for form in (vectors, [masks.dense(visible) for visible in written_out], as_bias):
        assert_near(case.under(form).attend(), expected)


def test_causal_example_in_two_by_two_tiles(backend):
    case = paged_case(backend, [(4, 4), (2, 4)])
    probe = case.probe(2, 2)
    check(case, probe=probe)
    assert probe.kinds.tolist() == [[PARTIAL, SKIPPED], [FULL, PARTIAL], [FULL, PARTIAL]]


@pytest.mark.parametrize(
    ("queries", "cached", "q_tile", "columns", "before", "after"),
    [
        (128, 11, 32, [43, 75, 107, 139], 556, 364),
        (128, 0, 32, [32, 64, 96, 128], 512, 320),
        (512, 0, 64, [64, 128, 192, 256, 320, 384, 448, 512], 4096, 2304),
    ],
)
def test_the_clamp_counted_inside_the_kernel(backend, queries, cached, q_tile, columns, before, after):
    counts = {}
    for clamp in (True, False):
        case = paged_case(shared_backend(backend.name, clamp=clamp), [(queries, queries + cached)], (1, 8, 2))
        probe = case.probe(q_tile, 64)
        check(case, probe=probe)
        counts[clamp] = probe.columns.tolist()
    assert counts[True] == columns
    assert (sum(counts[False]), sum(counts[True])) == (before, after)


@pytest.mark.parametrize("context", [160, 640])
def test_a_window_with_sinks_loads_the_same_keys_at_any_depth(backend, context):
    case = paged_case(backend, [(1, context)]).under([masks.window(32, sinks=16)])
    probe = case.probe(1, 16)
    check(case, probe=probe)
    assert probe.columns.tolist() == [48]


def test_bits_do_not_depend_on_the_batch_the_chunk_or_the_clamp(tuned):
    length = three_splits(tuned)
    for mask in (masks.causal(), masks.window(70, sinks=2)):
        whole = paged_case(tuned, [(2, 30), (11, length)]).under([masks.causal(), mask])
        expected = whole.attend()
        assert torch.equal(replace(whole, backend=shared_backend(tuned.name, clamp=False)).attend(), expected)
        for row in (2, 12):
            chunk = replace(whole.chunks[1], q_len=1, kv_len=length - 12 + row)
            assert torch.equal(whole.only(slice(row, row + 1), chunk).attend()[0], expected[row])


def test_support_changes_no_result_that_matters(backend):
    case = paged_case(backend, [(7, 90), (1, 20)], (4, 20, 6))
    keys = torch.zeros(4, 26, dtype=torch.bool)
    keys[:2, 1:4] = keys[:2, 18:23] = keys[2:, 7:19] = True
    values = torch.zeros(4, 20, dtype=torch.bool)
    values[:2, 3:12] = values[2:, 11:] = True
    case.q_latent.mul_(keys[:, :20].to(backend.device))
    case.q_rope.mul_(keys[:, 20:].to(backend.device))

    supported = case.attend(support=Support(keys, values)).cpu()
    assert_near(supported * values, case.expected()[0] * values)
    if backend.name == "cpu":  # the only backend that skips columns
        assert not (supported * ~values).any()
        assert torch.equal(supported, case.attend() * values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_expanded_attention_with_unpadded_values(backend, dtype):
    backend = shared_backend(backend.name, str(dtype).removeprefix("torch."))
    holes = masks.dense(np.random.default_rng(0).random((3, 9, 9)) < 0.6)
    case = paged_case(backend, [(37, 37), (0, 4), (9, 9), (20, 90), (1, 5)])
    case = case.under([masks.documents(37, [0, 20]), masks.causal(), holes, masks.causal(), masks.causal()])
    batch = case.batch()
    sizes = [(67, 3, 22), (145, 3, 22), (145, 3, 9)]
    queries, keys, values = (randn(backend, *size, dtype=dtype, seed=seed) for seed, size in enumerate(sizes))
    actual = backend.attend_expanded(queries, keys, values, batch, 0.2)
    assert actual.shape == (67, 3, 9)
    for chunk, (rows, span) in zip(case.chunks, batch.spans(), strict=True):
        scores = torch.einsum("thw,khw->htk", queries[rows].double(), keys[span].double()).cpu() * 0.2
        scores[~torch.from_numpy(chunk.mask.visible(chunk.cached, chunk.kv_len)).expand_as(scores)] = -math.inf
        expected = torch.einsum("htk,khv->thv", scores.softmax(-1).nan_to_num(), values[span].double().cpu())
        assert_near(actual[rows], expected, dtype)


def test_sparse_attention_reads_only_the_chosen_keys(backend):
    case = paged_case(backend, [(2, 300), (1, 2)])
    chosen = [[3, 17, 140, 298], [0, 17, 200, 299], [0, 1, -1, -1]]
    visible = [np.array([np.isin(np.arange(300), keys) for keys in chosen[:2]]), np.ones((1, 2), bool)]
    expected, _ = case.expected(visible)
    for key in np.flatnonzero(~visible[0].any(axis=0)):
        case.cache[case.chunks[0].pages[key // 16], key % 16] = math.nan
    probe = case.probe(1, 16)
    indices = torch.tensor(chosen, dtype=torch.int32, device=backend.device)
    assert_near(case.attend(indices=indices), expected)
    assert_near(case.attend(indices=indices, probe=probe), expected)
    assert probe.columns.tolist() == [4, 4, 2]


def test_the_indexer_picks_the_best_visible_keys(backend):
    holes = masks.dense(np.random.default_rng(0).random((20, 20)) < 0.5)
    case = paged_case(backend, [(3, 300), (5, 5), (0, 3), (4, 20)], (17, 10, 2))
    case = case.under([masks.window(150, sinks=3), masks.causal(), masks.causal(), holes])
    queries = torch.cat([case.q_latent, case.q_rope], -1)
    weights = randn(backend, 12, 17, seed=5)
    actual = iter(backend.select_keys(queries, weights, case.cache, case.batch(), 6).tolist())
    for chunk, keys, (rows, _) in zip(case.chunks, case.keys, case.batch().spans(), strict=True):
        by_head = (queries[rows].cpu().double() @ keys.double().T).relu()
        scores = (weights[rows].cpu().double()[..., None] * by_head).sum(1)
        for row, seen in zip(scores.tolist(), chunk.mask.visible(chunk.cached, chunk.kv_len)[0], strict=True):
            best = sorted(sorted(np.flatnonzero(seen), key=row.__getitem__)[-6:])
            assert next(actual) == best + [-1] * (6 - len(best))


def test_indexer_ties_go_to_the_lower_index(backend):
    case = paged_case(backend, [(1, 40)], (2, 3, 2))
    case.cache[:] = -1.0
    case.cache[case.chunks[0].pages[2], 1] = 1.0
    ones = torch.ones(1, 2, 5, device=backend.device)
    assert backend.select_keys(ones, ones[..., 0].contiguous(), case.cache, case.batch(), 4).tolist() == [[0, 1, 2, 33]]
