"""GEMMs, the embedding, norms and the log-softmax, against float64."""

import math
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from latentserve.kernels.backend import DTYPES
from latentserve.kernels.operands import Matrix, Norm
from tests.conftest import shared_backend
from tests.kernels.helpers import assert_near, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 70, 33), (13, 64, 96), (101, 5, 7), (75, 130, 140)])
def test_linear(backend, dtype, rows, outputs, inputs):
    backend = shared_backend(backend.name, dtype)
    dtype = DTYPES[dtype]
    x = randn(backend, rows, inputs, dtype=dtype)
    weight = randn(backend, outputs, inputs, dtype=dtype, seed=1) / 8
    actual = backend.linear(x, backend.pack(Matrix(weight)))
    assert actual.dtype == dtype
    assert_near(actual, x.double() @ weight.double().T, dtype)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_linear_with_norm_bias_gate_and_residual(backend, stored):
    x, residual, gain, bias = (randn(backend, *s, seed=i) for i, s in enumerate([(9, 50), (9, 37), (50,), (74,)]))
    weight = randn(backend, 74, 50, dtype=stored, seed=9) / 8
    packed = backend.pack(Matrix(weight, bias, gated=True))
    normed = functional.rms_norm(x.double(), [50], gain.double(), 1e-5)
    gate, up = (normed @ weight.double().T + bias).chunk(2, -1)
    assert_near(
        backend.linear(x, packed, norm=Norm(gain, 1e-5), residual=residual), residual + gate * gate.sigmoid() * up
    )
    assert torch.equal(backend.unpack(packed).values.float(), weight.float())
    assert torch.equal(backend.unpack(packed).bias, bias)


def test_a_matrix_with_rows_and_columns_of_zeros(backend):
    weight = randn(backend, 150, 80)
    x = randn(backend, 7, 80, seed=1)
    residual = randn(backend, 7, 150, seed=2)
    weight[:9] = weight[50:101] = weight[140:] = weight[:, :35] = weight[:, 77:] = 0
    packed = backend.pack(Matrix(weight))
    assert_near(backend.linear(x, packed, residual=residual), residual + x.double() @ weight.double().T)
    assert torch.equal(backend.unpack(packed).values, weight)
    ids = torch.tensor([0, 9, 139, 60], dtype=torch.int32, device=backend.device)
    assert torch.equal(backend.embed(ids, packed), weight[ids])


def test_an_exact_matrix_is_not_rounded(backend):
    backend = shared_backend(backend.name, "bfloat16")
    x = randn(backend, 3, 40)
    weight = randn(backend, 8, 40, seed=1)
    assert_near(backend.linear(x, backend.pack(Matrix(weight), exact=True)), x.double() @ weight.double().T)


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float32"])
def test_embed_reads_the_packed_output_head(backend, dtype):
    backend = shared_backend(backend.name, dtype)
    weight = randn(backend, 100, 37, dtype=torch.bfloat16)
    ids = torch.tensor([99, 0, 41, 41, 12], dtype=torch.int32, device=backend.device)
    assert torch.equal(backend.embed(ids, backend.pack(Matrix(weight))), weight[ids].float())


def test_a_row_has_the_same_bits_alone_and_in_a_batch(tuned):
    x = randn(tuned, 23, 150)
    norm = Norm(randn(tuned, 150, seed=2), 1e-6)
    weight = tuned.pack(Matrix(randn(tuned, 90, 150, dtype=torch.bfloat16, seed=1), gated=True))
    together = tuned.log_softmax(tuned.linear(x, weight, norm=norm)).values
    for rows in (slice(22, 23), slice(3, 5), slice(7, 12)):
        assert torch.equal(tuned.log_softmax(tuned.linear(x[rows], weight, norm=norm)).values, together[rows])


def test_rms_and_layer_norm(backend):
    x = randn(backend, 4, 90)[:, 3:80] + 2
    gain = randn(backend, 77, seed=1)
    bias = randn(backend, 77, seed=2)
    assert_near(backend.norm(x, Norm(gain, 0.1)), functional.rms_norm(x.double(), [77], gain.double(), 0.1))
    expected = functional.layer_norm(x.double(), [77], gain.double(), bias.double(), 0.1)
    assert_near(backend.norm(x, Norm(gain, 0.1, bias)), expected)


def test_log_softmax_in_place_with_the_first_best(backend):
    logits = randn(backend, 3, 5003) * 10
    logits[1, [77, 4000]] = logits[2, 5002] = 90
    expected = logits.double().log_softmax(-1)
    values, best, best_values = backend.log_softmax(logits, out=logits)
    assert torch.equal(best_values, values.amax(dim=1))
    assert_near(values, expected)
    assert best.tolist() == [int(expected[0].argmax()), 77, 5002]


def test_a_nan_logit_spoils_its_own_row_alone(backend):
    logits = randn(backend, 3, 70)
    logits[0, 69] = math.nan
    logits[2] = math.nan
    values, best, best_values = backend.log_softmax(logits)
    assert torch.equal(best_values.isnan(), values.isnan().any(dim=1))
    assert values.isnan().sum(-1).tolist() == [70, 0, 70]
    assert all(0 <= token < 70 for token in best.tolist())


@settings(max_examples=8)
@given(st.integers(1, 20), st.integers(1, 5), st.sampled_from([0, 3, 8, 40]), st.sampled_from([5, 70]), st.booleans())
def test_projections_equal_the_transposing_form(backend, tokens, heads, width, rank, square):
    tokens = heads if square else tokens
    q_nope = randn(backend, tokens, heads, width + 6)[..., :width]
    w_k = randn(backend, heads, width, rank, seed=1)
    expected = torch.bmm(q_nope.double().transpose(0, 1), w_k.double()).transpose(0, 1)
    assert_near(backend.project_k_thd(q_nope, backend.pack_heads(w_k)), expected)
    htr = randn(backend, heads, tokens, rank, seed=2)
    w_v = randn(backend, heads, rank, 11, seed=3)
    expected = torch.bmm(htr.double(), w_v.double()).transpose(0, 1)
    assert_near(backend.project_v_htr(htr.transpose(0, 1), backend.pack_heads(w_v)), expected)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        fresh = not any(returned.alias_info for returned in function._schema.returns)
        if fresh and isinstance(result, torch.Tensor) and result.numel():
            self.shapes.append(tuple(result.shape))
        return result


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_projections_allocate_only_their_output(tuned, dtype, monkeypatch):
    monkeypatch.setattr(
        "latentserve.kernels.backend.allow_torch_ops", nullcontext
    )  # or a kernel hides from dispatch modes
    backend = shared_backend(tuned.name, dtype)
    q_nope = randn(backend, 5, 3, 14)[..., :8]
    mixed = randn(backend, 3, 5, 20).transpose(0, 1)
    w_k = backend.pack_heads(randn(backend, 3, 8, 20))
    w_v = backend.pack_heads(randn(backend, 3, 20, 6))
    with Allocations() as allocations:
        backend.project_k_thd(q_nope, w_k)
        backend.project_v_htr(mixed, w_v)
    assert allocations.shapes == [(5, 3, 20), (5, 3, 6)]
