"""GEMMs with weights in each quantisation format, against float64."""

import hashlib
import math

import numpy as np
import pytest
import torch

from latentserve.kernels.backend import get_backend
from latentserve.kernels.blocks import NVFP4, Blocks, Form, fp8_form
from latentserve.kernels.operands import Matrix, Norm, Routing
from tests.conftest import shared_backend
from tests.kernels.helpers import assert_near, randn, within_pairs
from tests.kernels.processors import NARROWER, run_for, x86_only

HALF = torch.float16
FP8 = torch.float8_e4m3fn
FORMS = {
    "8 bits": Form(range(-128, 128)),
    "4 bits, with offsets and factors": Form(range(16), 256, offsets=HALF, factors=True),
    "5 bits": Form(range(-16, 16)),
    "6 bits, with factors": Form(range(-32, 32), 256, 16, factors=True),
    "a table": Form((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
    "in another order": Form(range(16), 128, offsets=torch.float32),
    "NVFP4": NVFP4,
    "FP8": fp8_form(128),
}
each_form = pytest.mark.parametrize("name", FORMS)


def without_nan(codes):
    """Bytes as E4M3 floats, with the largest in the place of NaN."""
    return (codes - (codes % 128 == 127).to(codes.dtype)).byte()


def random_blocks(name, outputs, inputs, seed=0):
    """Returns random `Blocks` of the named form, and their values, worked out without `Blocks.values`."""
    form = FORMS[name]
    generator = torch.Generator().manual_seed(seed)
    blocks = -(-inputs // form.block)
    groups = -(-inputs // form.block) * form.block // form.group
    codes = torch.randint(len(form.levels), (outputs, inputs), generator=generator, dtype=torch.uint8)
    codes[0] = 0
    codes[1] = len(form.levels) - 1
    codes = without_nan(codes) if form.fp8 else codes
    unit = 1 / (max(map(abs, form.levels)) * math.sqrt(inputs) * (32 if form.factors else 1))
    parts = {"scales": (torch.randn(outputs, blocks, generator=generator) * unit).to(form.scales)}
    if form.offsets:
        parts["offsets"] = (torch.randn(outputs, blocks, generator=generator) * unit * 4).to(form.offsets)
    for factors in ("factors", "offset_factors")[: form.factors * len(parts)]:
        parts[factors] = torch.randint(-64, 64, (outputs, groups), generator=generator, dtype=torch.int8)
    numbers = dict(parts)
    if form.fp8_factors:
        parts["factors"] = without_nan(torch.randint(256, (outputs, groups), generator=generator)).view(torch.int8)
        numbers["factors"] = parts["factors"].view(FP8)

    def spread(part, width):
        return numbers[part].double().repeat_interleave(width, 1)[:, :inputs] if part in parts else 1

    levels = codes.view(FP8).double() if form.fp8 else torch.tensor(form.levels)[codes.long()]
    values = levels * spread("scales", form.block) * spread("factors", form.group)
    values += spread("offsets", form.block) * spread("offset_factors", form.group) if form.offsets else 0
    order = torch.randperm(inputs, generator=generator).int() if "order" in name else None
    values = values if order is None else torch.empty_like(values).index_copy_(1, order.long(), values)
    return Blocks.of(form, codes, order, **parts), values


def exact_in_int8(rows, inputs, blocks):
    """Inputs that int8 holds as they are. The first rows give the largest sums."""
    codes = torch.randint(-127, 128, (rows, inputs), generator=torch.Generator().manual_seed(1))
    codes[:, ::16] = 127
    codes[0] = 127
    codes[1] = -127
    codes = within_pairs(codes) if min(blocks.form.levels) < -64 and not blocks.form.fp8 else codes
    x = codes * 2.0 ** -(7 + torch.arange(inputs) // 32 % 3)
    return x if blocks.order is None else x[:, blocks.order.argsort()]


@each_form
def test_products_are_exact_and_the_same_for_any_number_of_rows(tuned, name):
    blocks, values = random_blocks(name, 70, 352)
    x = exact_in_int8(17, 352, blocks).to(tuned.device)
    packed = tuned.pack_blocks([blocks], None)
    together = tuned.linear(x, packed)
    kept = tuned.unpack(packed).values
    assert_near(kept.cpu(), values)
    assert_near(together.cpu(), x.cpu().double() @ values.T)
    for rows in (1, 2, 3, 5, 7, 9) if tuned.name == "cpu" else (1,):
        assert torch.equal(tuned.linear(x[-rows:], packed), together[-rows:])
    ids = torch.tensor([69, 0, 33], dtype=torch.int32, device=tuned.device)
    assert torch.equal(tuned.embed(ids, packed), kept[ids])


@pytest.mark.parametrize("block", [16, 256])
def test_every_fp8_code_has_torchs_value(backend, block):
    codes = without_nan(torch.arange(256)).view(8, 32)
    packed = backend.pack_blocks([Blocks.of(fp8_form(block), codes, scales=torch.ones(8, -(-32 // block)))], None)
    expected = codes.view(FP8).float()
    ids = torch.arange(8, dtype=torch.int32, device=backend.device)
    assert torch.equal(backend.linear(torch.eye(32, device=backend.device), packed).cpu().T, expected)
    assert torch.equal(backend.embed(ids, packed).cpu(), expected)


def test_fp8_rounds_its_inputs_to_bf16_alike_for_few_rows_and_for_many_in_pairs():
    backend = get_backend("cpu", "bfloat16", threads=1)
    blocks, values = random_blocks("FP8", 70, 352)
    backend.pairs = True
    x = randn(backend, 17, 352)
    packed = backend.pack_blocks([blocks], None)
    together = backend.linear(x, packed)
    assert_near(together, x.bfloat16().double() @ values.T)
    assert torch.equal(torch.cat([backend.linear(rows, packed) for rows in x.split([1, 2, 5, 9])]), together)


@pytest.mark.parametrize(("name", "bits"), [("NVFP4", 4.625), ("FP8", 8.25)])
def test_fp8_and_nvfp4_keep_their_size(backend, name, bits):
    packed = backend.pack_blocks([random_blocks(name, 64, 512)[0]], None)
    tensors = packed.matrices[0].parts.values() if backend.name == "reference" else [packed.values]
    assert sum(tensor.nbytes for tensor in tensors) == 64 * 512 * bits / 8


def test_two_neighbours_that_both_round_up_do_not_saturate():
    backend = shared_backend("cpu")
    codes = torch.tensor([[255] * 32, [0] * 32], dtype=torch.uint8)
    packed = backend.pack_blocks([Blocks.of(FORMS["8 bits"], codes, None, scales=torch.ones(2, 1, dtype=HALF))], None)
    x = torch.tensor([[63.5] * 32, [-63.5] * 32])  # a step is 1, and each becomes 64
    assert backend.linear(x, packed).tolist() == [[sign * 32 * 64 * w for w in (127, -128)] for sign in (1, -1)]


@pytest.mark.parametrize("name", ["4 bits, with offsets and factors", "in another order", "NVFP4", "FP8"])
def test_experts_with_a_norm_a_gate_and_biases(backend, name):
    reference = shared_backend("reference")
    x = randn(reference, 9, 96)
    gain = randn(reference, 96, seed=1)
    gate_up_bias = randn(reference, 3, 128)
    down_bias = randn(reference, 3, 96)
    square = random_blocks(name, 96, 96)
    gate_up = [random_blocks(name, 128, 96, seed) for seed in range(3)]
    down = [random_blocks(name, 96, 64, seed) for seed in range(3)]
    routing = Routing(torch.tensor([[i % 3, (i + 1) % 3] for i in range(9)]).int(), torch.full((9, 2), 0.5))

    def pack_quantized(ops, matrices, count, **options):
        return ops.pack_blocks([blocks for blocks, _ in matrices], count, **options)

    def pack_dequantized(ops, matrices, count, **options):
        plain = [values for _, values in matrices]
        return ops.pack_stack(plain, count, **options) if count else ops.pack(Matrix(plain[0]))

    def run(ops, pack):
        device = ops.device
        y = ops.linear(x.to(device), pack(ops, [square], None), norm=Norm(gain.to(device), 1e-6))
        packed_gate_up = pack(ops, gate_up, 3, gated=True, bias=gate_up_bias.to(device))
        packed_down = pack(ops, down, 3, bias=down_bias.to(device))
        return ops.experts(y, Routing(*(part.to(device) for part in routing)), packed_gate_up, packed_down, y)

    actual = run(backend, pack_quantized)
    expected = run(reference, pack_dequantized)
    assert (actual.cpu() - expected).norm() < (0.02 if backend.name == "cpu" else 1e-5) * expected.norm()


def test_a_nan_input_spoils_its_own_row_alone(tuned):
    x = randn(tuned, 4, 96)
    x[1, 70] = math.nan
    x[2, 3] = math.inf
    x[3] = 0
    result = tuned.linear(x, tuned.pack_blocks([random_blocks("8 bits", 20, 96)[0]], None))
    assert result.isfinite().sum(dim=1).tolist() == [20, 0, 0, 20]


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_triton_holds_the_cpus_own_rounding(quantization):
    host, card = (shared_backend(name, quantization=quantization) for name in ("cpu", "triton"))
    weight = randn(host, 70, 150) / 12
    x = randn(card, 5, 150, seed=1)
    kept = host.unpack(host.pack(Matrix(weight))).values
    packed = card.pack(Matrix(weight))
    assert_near(card.linear(x, packed).cpu(), x.cpu().double() @ kept.double().T)
    assert torch.equal(card.embed(torch.arange(70, dtype=torch.int32, device=card.device), packed).cpu(), kept)


def test_a_stack_of_two_forms_is_refused(tuned):
    with pytest.raises(ValueError, match="of one form"):
        tuned.pack_blocks([random_blocks(name, 4, 32)[0] for name in ("8 bits", "5 bits")], 2)


DIGESTS = ["c2c6edaf", "8ad7bcfc", "3a4eadec", "e8a5fe40", "8ca887a6", "fe7e7741", "9b6f776a", "c8130ac0"]


@each_form
def test_a_form_has_the_same_bits_on_every_processor(name):
    backend = shared_backend("cpu")
    form = FORMS[name]
    generator = np.random.default_rng(0)

    def drawn(low, high, *shape):  # torch's draws differ between processors
        return torch.from_numpy(generator.integers(low, high, shape))

    parts = {"scales": (drawn(-999, 999, 40, 512 // form.block) / 4096).to(form.scales)}
    parts |= {"offsets": parts["scales"].flip(0).to(form.offsets)} if form.offsets else {}
    factors = ("factors", "offset_factors")[: form.factors * len(parts)]
    parts |= {part: drawn(-64, 64, 40, 512 // form.group).to(torch.int8) for part in factors}
    parts |= {"factors": parts["factors"].abs()} if form.fp8_factors else {}
    codes = drawn(0, len(form.levels), 40, 512).byte()
    packed = backend.pack_blocks([Blocks.of(form, without_nan(codes) if form.fp8 else codes, None, **parts)], None)
    result = backend.linear(drawn(-9999, 9999, 9, 512) / 4096, packed)
    assert hashlib.sha256(result.numpy().tobytes()).hexdigest()[:8] == dict(zip(FORMS, DIGESTS, strict=True))[name]


@x86_only
def test_float16_and_fp8_are_widened_alike_without_f16c():
    chosen = "every_processor and (FP8 or table)"
    assert "2 passed" in run_for(*NARROWER[-1], "-m", "pytest", "-p", "no:cacheprovider", "-k", chosen, __file__)
