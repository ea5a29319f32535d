"""Our own int8 and int4 weights on the CPU, and the int8 KV cache."""

import math

import pytest
import torch

from latentserve.kernels.batch import Batch, Chunk
from latentserve.kernels.caches import Int8Cache, read_rows
from latentserve.kernels.operands import Matrix
from tests.conftest import shared_backend
from tests.kernels.helpers import PAGE, assert_near, check, paged_case, randn, within_pairs

# Sylvester's matrix, by its closed form.
HADAMARD = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(64)] for i in range(64)]).double() / 8

with_int8_cache = pytest.mark.parametrize("name", ["reference", "triton"])  # the CPU has an `IntegerCache`


@pytest.fixture(params=["int8", "int4"])
def quantized(request):
    return shared_backend("cpu", quantization=request.param)


def on_the_grid(backend, rows, groups, extreme=False):
    """Inputs whose Hadamard transform is exact in int8, so that quantising them loses nothing."""
    codes = torch.randint(-127, 128, (rows, groups, 64), generator=torch.Generator().manual_seed(1)).double()
    codes[..., 0] = 127
    codes = torch.where(codes < 0, -127.0, 127.0).double() if extreme else codes
    codes = within_pairs(codes) if backend.quantization == "int8" else codes
    return (codes @ HADAMARD * 2.0 ** -(7 + torch.arange(groups)[:, None] % 3)).flatten(1).float()


def relative_error(actual, expected):
    return float(((actual - expected).square().mean() / expected.square().mean()).sqrt())


@pytest.mark.parametrize(("quantization", "most"), [("int8", 0.007), ("int4", 0.1)])
def test_each_group_keeps_its_own_precision(quantization, most):
    backend = shared_backend("cpu", quantization=quantization)
    weight = randn(backend, 70, 650)
    weight[:, 64:128] /= 1000
    kept = backend.unpack(backend.pack(Matrix(weight))).values
    assert max(map(relative_error, kept.split(64, dim=1), weight.split(64, dim=1))) < most


def test_products_are_exact_and_the_same_for_any_number_of_rows(quantized):
    weight = randn(quantized, 150, 640) / 16
    x = on_the_grid(quantized, 103, 10)
    weight[40:120] = 0
    weight[:, :64] = 0
    packed = quantized.pack(Matrix(weight))
    kept = quantized.unpack(packed).values
    together = quantized.linear(x, packed)
    assert_near(together, x.double() @ kept.double().T)
    assert not kept[40:120].any()
    for rows in range(1, 14):
        assert torch.equal(quantized.linear(x[-rows:], packed), together[-rows:])
    assert torch.equal(quantized.embed(torch.tensor([149, 50, 3], dtype=torch.int32), packed), kept[[149, 50, 3]])


def test_the_largest_sums_do_not_saturate(quantized):
    x = on_the_grid(quantized, 9, 2, extreme=True)
    packed = quantized.pack(Matrix(x))
    assert_near(quantized.linear(x, packed), x.double() @ quantized.unpack(packed).values.double().T)


def test_an_outlier_does_not_drown_its_neighbours():
    backend = shared_backend("cpu", quantization="int8")
    weight = randn(backend, 64, 64)
    x = randn(backend, 8, 64, seed=1)
    weight[:, 5] = 0
    x[:, 5] = 300  # with no Hadamard, a step would be 2.4, and most inputs would round to 0
    kept = backend.unpack(packed := backend.pack(Matrix(weight))).values
    assert relative_error(backend.linear(x, packed), x @ kept.T) < 0.15


def test_a_nan_input_spoils_its_own_row_alone(quantized):
    x = randn(quantized, 4, 100)
    x[1, 70] = math.nan
    x[2, 3] = math.inf
    x[3] = 0
    result = quantized.linear(x, quantized.pack(Matrix(randn(quantized, 20, 100))))
    assert result.isfinite().sum(dim=1).tolist() == [20, 0, 0, 20]


def test_calibration_lowers_the_error_on_inputs_that_it_did_not_see():
    backend = shared_backend("cpu", quantization="int4")
    weight = randn(backend, 70, 600)
    mixing = randn(backend, 600, 600, seed=1) * torch.logspace(0, -2, 600)[:, None]
    seen, unseen = (randn(backend, 1500, 600, seed=2) @ mixing * randn(backend, 600, seed=3).exp()).split(1200)

    def error(samples):
        return relative_error(unseen @ backend.calibrator.round(weight, samples).values().T, unseen @ weight.T)

    assert error(seen) < 0.04
    assert 0.08 < error(seen[:0]) < 0.11
    assert error(seen[:3]) < 0.11


@with_int8_cache
def test_an_int8_row_has_a_scale_for_each_latent_and_rope_key(name):
    backend = shared_backend(name)
    cache = Int8Cache.empty(1, PAGE, 2, 3, 2, backend.device)
    cache.codes.fill_(9)
    rows = torch.tensor([[126.5, -3.4, 0.6, 0.25, -1.976, 0, 0, 0, math.nan, 1], [1.0] * 10], device=backend.device)
    backend.scatter(rows, torch.tensor([5, -1], device=backend.device), cache)
    assert cache.codes[0, 5, :8].tolist() == [126, -3, 1, 16, -126, 0, 0, 0]
    assert cache.scales[0, 5].flatten().nan_to_num(-1).tolist() == [1, 1 / 64, 0, -1]
    assert (cache.codes[0, [4, 6, 15]] == 9).all()


@pytest.mark.parametrize(("shape", "groups"), [((3, 20, 6), None), ((2, 130, 40), None), ((4, 24, 24), 2)])
@with_int8_cache
def test_attention_over_an_int8_cache(name, shape, groups):
    backend = shared_backend(name)
    case = paged_case(backend, [(1, 70), (9, 17)], shape, groups=groups, latent_is_key=not groups)
    rows = torch.cat(case.keys).to(backend.device)
    slots = case.batch().key_slots()
    case.cache = Int8Cache.empty(len(case.cache), PAGE, groups or 1, *shape[1:], backend.device)
    case.cache.scales.fill_(math.nan)
    backend.scatter(rows, slots, case.cache)
    case.keys = read_rows(case.cache, slots).cpu().split([70, 17])
    assert relative_error(torch.cat(case.keys), rows.cpu()) < 0.007
    check(case)


def test_an_int8_cache_of_another_shape_is_refused(backend):
    batch = Batch.build(backend, [Chunk(1, 1, [0])], PAGE)
    queries = randn(backend, 1, 2, 12)
    cache = backend.new_grouped_cache(1, PAGE, 1, 6, 6, int8=True)
    with pytest.raises(ValueError, match="groups and rank"):
        backend.attend(queries[..., :8], queries[..., 8:], cache, batch, 1)
