"""Building masks, converting them to the 2-vec form, and `mask_to_bias`."""

import numpy as np
import pytest
import torch

from latentserve.kernels import masks
from latentserve.kernels.batch import Batch, Chunk, filter_value
from tests.conftest import shared_backend


def two_vectors(first, second, window=None):
    batch = Batch.build(shared_backend("reference"), [Chunk(4, 4, [0], first), Chunk(2, 4, [1], second)], 16, [window])
    assert batch.cu_seqlens_q.tolist() == [0, 4, 6]
    assert batch.cu_seqlens_k.tolist() == [0, 4, 8]
    return batch.visible_rows[window].T.tolist()


def picture(mask, tokens):
    return " ".join("".join(".x"[int(seen)] for seen in row) for row in mask.visible(0, tokens)[0])


def test_causal_vectors():
    assert two_vectors(masks.causal(), masks.causal()) == [[4, 4, 4, 4, 6, 6, 6, 6], [0, 1, 2, 3, 4, 4, 4, 5]]


def test_key_limit_vectors():
    vectors = two_vectors(masks.key_limits(4, [1, 3, 3, 4]), masks.key_limits(4, [3, 4]))
    assert vectors == [[4, 4, 4, 4, 6, 6, 6, 6], [0, 1, 1, 3, 4, 4, 4, 5]]


def test_a_request_window_and_a_layer_window_give_the_same_vectors():
    expected = [[2, 3, 4, 4, 4, 5, 6, 6], [0, 1, 2, 3, 4, 4, 4, 5]]
    assert two_vectors(masks.window(2), masks.window(2)) == expected
    assert two_vectors(masks.causal(), masks.causal(), window=2) == expected


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (masks.bidirectional(4, [[1, 3]]), "x.... xxx.. xxx.. xxxx. xxxxx"),
        (masks.bidirectional(4, [[0, 2], [1, 4]]), "xx... xxxx. xxxx. xxxx. xxxxx"),
        (masks.documents(4, [0, 2]), "x.... xx... ..x.. ..xx. ..xxx"),
        (masks.documents(4, [2]), "x.... xx... ..x.. ..xx. ..xxx"),
        (masks.window(2, sinks=1), "x.... xx... xxx.. x.xx. x..xx"),
        (masks.rows([0, 1, 2, 3], [4, 2, 2, 4]), "x.... xx... x.... x..x. x..xx"),
        (masks.key_limits(4, [0, 0, 2, 4]), "..... ..... xx... xxxx. xxxxx"),
        (masks.key_limits(4, [3, 1, 4, 2]), "xxx.. x.... xxxx. xx... xx..x"),
    ],
)
def test_a_mask_over_four_tokens_and_one_generated(mask, expected):
    assert picture(mask, 5) == expected


def test_a_dense_mask_becomes_two_vectors_only_if_they_can_say_it():
    assert masks.dense(np.tril(np.ones((3, 4, 4)))).dense is None
    assert masks.dense([[1, 0, 0], [0, 1, 0], [1, 0, 1]]).dense.shape == (1, 3, 3)
    assert masks.dense([np.eye(2), np.ones((2, 2))]).dense.shape == (2, 2, 2)


def test_cuts_avoid_bidirectional_spans():
    mask = masks.bidirectional(8, [[2, 5]])
    assert mask.cuts.tolist() == [0, 1, 2, 5, 6, 7, 8]
    assert [mask.cut_before(4), mask.cut_after(3), mask.cut_after(11)] == [2, 5, 11]


@pytest.mark.parametrize(
    ("build", "entry"),
    [
        (lambda: masks.bidirectional(4, [[0, 2], [3, 5]]), "spans[1]"),
        (lambda: masks.documents(4, [0, 2, 2]), "starts[2]"),
        (lambda: masks.documents(4, [4]), "starts[0]"),
        (lambda: masks.window(0), "size"),
        (lambda: masks.rows([0, -1], [2, 2]), "start[1]"),
        (lambda: masks.rows([0, 2], [2, 1]), "end[1]"),
        (lambda: masks.rows([0, 1], [2]), "end"),
        (lambda: masks.dense([[1, 0]]), "visible"),
        (lambda: masks.key_limits(2, [1, 3]), "limits[1]"),
    ],
)
def test_a_wrong_mask_names_its_entry(build, entry):
    with pytest.raises(masks.MaskError) as raised:
        build()
    assert raised.value.entry == entry


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("given", [(5, 7), (2, 5, 7), (2, 2, 5, 7), (2, 1, 1, 7), (1, 2, 5, 1)])
def test_bias_broadcasts_from_the_right(backend, dtype, given):
    visible = torch.rand(given, generator=torch.Generator().manual_seed(0)) < 0.5
    bias = backend.mask_to_bias(visible.to(backend.device), (2, 2, 5, 7), dtype).cpu()
    assert bias.dtype == dtype
    assert torch.equal(bias, torch.where(visible, 0, filter_value(dtype)).to(dtype).expand(2, 2, 5, 7))
    assert (bias * 1.4427).isfinite().all()


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_bias_crosses_the_grid_cap(backend, share):
    visible = torch.rand(90, 101, generator=torch.Generator().manual_seed(0)) < share
    bias = backend.mask_to_bias(visible.to(backend.device), (1, 2, 90, 101), max_programs=2).cpu()
    assert torch.equal(bias == 0, visible.expand(1, 2, 90, 101))


def test_a_rank_three_mask_is_by_head_not_by_batch(backend):
    with pytest.raises(ValueError, match=r"\[2, 5, 7\].*\[2, 3, 5, 7\]"):
        backend.mask_to_bias(torch.ones(2, 5, 7, dtype=torch.bool, device=backend.device), (2, 3, 5, 7))


@pytest.mark.parametrize("hidden", [-np.inf, torch.finfo(torch.float32).min, -10_000])
def test_an_additive_mask_is_read_as_meant(hidden):
    assert picture(masks.dense(torch.full((3, 3), float(hidden)).triu(1)), 3) == "x.. xx. xxx"


@pytest.mark.parametrize("values", [[[0.0, 0.0]] * 2, [[0, -0.5]] * 2, [[1, -np.inf]] * 2, [[1, np.nan]] * 2])
def test_a_mask_that_could_mean_two_things_is_refused(values):
    with pytest.raises(masks.MaskError, match="true and false"):
        masks.dense(values)
