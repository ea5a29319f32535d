"""The builds of Triton's GEMMs in 16 bits: each is near float64, and all give a token the same bits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from latentserve.kernels.blocks import OWN_FORMS, Blocks
from latentserve.kernels.operands import Matrix, Norm, Routing
from latentserve.kernels.triton.runtime import policy
from tests.conftest import shared_backend
from tests.kernels.helpers import randn
from tests.kernels.test_blocks import random_blocks

HOST = shared_backend("reference")
TOKENS = 130  # a second tile for a prompt, whose programs add the splits themselves


@pytest.fixture(autouse=True)
def sums_as_tensor_cores_do(ordered_triton, monkeypatch):
    """Make the interpreter add 16 inputs at a time to the accumulator, where it would add a whole tile's sum."""
    if not ordered_triton.interpreted:
        return
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(builder, a, b, acc, *options):
        sums = acc.data
        for k in range(0, len(b.data), 16):
            sums = sums + np.matmul(a.data[:, k : k + 16], b.data[k : k + 16])
        return TensorHandle(sums, acc.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


def random_weight(kind, outputs, inputs, seed=0):
    """Returns a matrix or `Blocks` of this kind, and its values in float64."""
    if kind == "plain":
        matrix = randn(HOST, outputs, inputs, dtype=torch.bfloat16, seed=seed) / 32
        return matrix, matrix.double()
    if kind not in OWN_FORMS:
        return random_blocks(kind, outputs, inputs, seed)
    form = OWN_FORMS[kind]
    groups = -(-inputs // 64)
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(len(form.levels), (outputs, 64 * groups), generator=generator, dtype=torch.uint8)
    scales = randn(HOST, outputs, groups, dtype=torch.bfloat16, seed=seed) / (16 * max(form.levels))
    balance = (randn(HOST, inputs, seed=seed) / 4).exp()
    blocks = replace(Blocks.of(form, codes, scales=scales), inputs=inputs, balance=balance)
    return blocks, blocks.values().double()


def assert_close_in_norm(actual, expected, roundings):
    """Each rounding to bf16 has a relative error of at most 2 ** -8, and of about 0.4 times that on average."""
    assert (actual.cpu() - expected).norm() < roundings**0.5 * 2**-9 * expected.norm()


@pytest.mark.parametrize(
    ("kind", "gated", "dtype"),
    [
        ("plain", False, "bfloat16"),
        ("plain", True, "bfloat16"),
        ("int4", False, "bfloat16"),
        ("int4", True, "bfloat16"),
        ("int4", False, "float16"),
        ("int8", False, "bfloat16"),
        ("6 bits, with factors", False, "bfloat16"),
        ("in another order", False, "bfloat16"),
    ],
)
def test_every_build_of_a_linear_layer_has_the_same_bits(monkeypatch, kind, gated, dtype):
    triton = shared_backend("triton", dtype)
    weight, values = random_weight(kind, 300 if gated else 150, 560)
    bias = randn(HOST, len(values), seed=1) / 8
    if kind == "plain":
        packed = triton.pack(Matrix(weight, bias, gated))
    else:
        packed = triton.pack_blocks([weight], None, gated=gated, bias=bias)
    x = randn(triton, TOKENS, 560, seed=2)
    gain = randn(triton, 560, seed=3)

    def run(phase, rows):
        monkeypatch.setattr(policy, "linear_phase", lambda *_: phase)
        return triton.linear(x[rows], packed, norm=Norm(gain, 1e-6))

    together = run("prompt", slice(None))
    expected = functional.rms_norm(x.cpu().double(), [560], gain.cpu().double(), 1e-6) @ values.T + bias
    if gated:
        expected = functional.silu(expected[:, :150]) * expected[:, 150:]
    assert_close_in_norm(together, expected, roundings=5 if gated else 2)
    assert torch.equal(run("batch", slice(90, None)), together[90:])
    assert torch.equal(run("decode", slice(127, None)), together[127:])


def test_a_prompts_largest_tile_adds_its_residual_in_parts(monkeypatch):
    triton = shared_backend("triton", "bfloat16")
    weight, values = random_weight("plain", 300, 256)
    x = randn(triton, TOKENS, 256, dtype=torch.bfloat16, seed=1).float()
    residual = randn(triton, TOKENS, 300, seed=2)
    monkeypatch.setattr(policy, "linear_phase", lambda *_: "prompt")
    actual = triton.linear(x, triton.pack(Matrix(weight)), residual=residual)
    expected = residual.cpu() + x.cpu().double() @ values.T
    torch.testing.assert_close(actual.cpu().double(), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", ["plain", "int4"])
def test_every_build_of_the_experts_has_the_same_bits(kind):
    """Each quantised expert has its own balance, so each assignment needs its own rotated inputs."""
    triton = shared_backend("triton", "bfloat16")
    gate_up, gate_up_values = zip(*(random_weight(kind, 512, 260, seed) for seed in range(2)), strict=True)
    down, down_values = zip(*(random_weight(kind, 260, 256, seed) for seed in range(2, 4)), strict=True)
    pack = triton.pack_stack if kind == "plain" else triton.pack_blocks
    stacks = pack(gate_up, 2, gated=True), pack(down, 2)
    x = randn(triton, 66, 260)
    chosen = torch.tensor([[0, 1], [1, 0]] * 33, dtype=torch.int32)
    shares = randn(HOST, 66, 2, seed=1)

    def run(tokens):
        routing = Routing(chosen[:tokens].to(triton.device), shares[:tokens].to(triton.device))
        return triton.experts(x[:tokens], routing, *stacks, None)

    shape = policy.GemmShape(2, 256, 260)
    assert [policy.experts_phase(shape, 2 * tokens, 2) for tokens in (66, 20, 1)] == ["prompt", "batch", "decode"]
    together = run(66)
    gate, up = torch.einsum("tc,enc->ten", x.cpu().double(), torch.stack(gate_up_values)).chunk(2, dim=-1)
    results = torch.einsum("ten,ecn->tec", functional.silu(gate) * up, torch.stack(down_values))
    expected = (results[torch.arange(66)[:, None], chosen] * shares[..., None]).sum(dim=1)
    assert_close_in_norm(together, expected, roundings=7)
    assert torch.equal(run(20), together[:20])
    assert torch.equal(run(1), together[:1])
