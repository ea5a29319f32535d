import os
import platform
import subprocess
import sys

import pytest
import torch

from latentserve.kernels.backend import get_backend
from latentserve.kernels.operands import Matrix, Norm
from tests.conftest import shared_backend
from tests.kernels.cases import assert_near, randn

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="it names x86 processors")


def test_int8_weights_are_within_half_a_step_and_multiply_exactly():
    backend = shared_backend("cpu", quantization="int8")
    weight, x = randn(backend, 70, 100), randn(backend, 9, 100, seed=1)
    weight[:, 32:64] /= 1000  # a group's own scale keeps its precision
    packed = backend.pack(Matrix(weight))
    kept = backend.unpack(packed).values
    assert packed.values.dtype == torch.int8
    for group, rounded in zip(weight.split(32, dim=1), kept.split(32, dim=1), strict=True):
        assert ((group - rounded).abs() <= group.abs().amax(dim=1, keepdim=True) / 250).all()
    together = backend.linear(x, packed)
    assert_near(together, x.double() @ kept.double().T)
    assert torch.equal(backend.linear(x[8:], packed), together[8:])
    assert torch.equal(backend.embed(torch.tensor([69, 3], dtype=torch.int32), packed), kept[[69, 3]])


def test_weights_in_pairs_for_the_bf16_dot_product():
    backend = get_backend("cpu", "bfloat16", threads=1)
    backend.pairs = True
    weight, x = randn(backend, 70, 101, dtype=torch.bfloat16), randn(backend, 17, 101, seed=1)
    weight[:, :7] = 0
    packed = backend.pack(Matrix(weight))
    together = backend.linear(x, packed)
    assert_near(together, x.bfloat16().double() @ weight.double().T)
    assert torch.equal(backend.linear(x[16:], packed), together[16:])
    assert torch.equal(backend.unpack(packed).values, weight)
    assert torch.equal(backend.embed(torch.tensor([69, 3], dtype=torch.int32), packed), weight[[69, 3]].float())


def test_a_wrong_shape_is_an_error_and_not_a_stray_read():
    backend = shared_backend("cpu")
    packed = backend.pack(Matrix(randn(backend, 4, 6)))
    with pytest.raises(ValueError, match=r"\[4, 6\] does not take \[2, 5\]"):
        backend.linear(randn(backend, 2, 5), packed)
    with pytest.raises(ValueError, match="contiguous last axis"):
        backend.norm(randn(backend, 6, 2).T, Norm(torch.ones(6), 1e-6))


def run_for(processor, features, *arguments):
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run([sys.executable, *arguments], env=os.environ | target, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@x86_only
@pytest.mark.parametrize(("processor", "features"), [("haswell", "+avx,+avx2,+fma,+f16c"), ("nehalem", "+sse4.2")])
def test_the_portable_path_passes_on_narrower_vectors(processor, features):
    chosen = "cpu and (bias_gate or three_key_splits or same_bits_alone or first_best)"
    files = [f"tests/kernels/test_{name}.py" for name in ("dense", "attention")]
    assert "5 passed" in run_for(processor, features, "-m", "pytest", "-p", "no:cacheprovider", "-k", chosen, *files)


COMPILE_A_PRODUCT = """
import tempfile, os, torch
os.environ["LATENTSERVE_CACHE_DIR"] = (folder := tempfile.TemporaryDirectory()).name
from latentserve.kernels.cpu import jit, matmul, packing, target
build, built = jit.build, []
jit.build = lambda *key: built.append(build(*key)) or built[-1]
format = packing.Format(torch.bfloat16, torch.bfloat16, pairs=target.BF16_DOT)
weight = packing.pack([torch.ones(8, 8)], None, format, packing.Arena(), gated=False)
def compile_only(kernel, tasks, scratch, **arguments):
    jit.Launch.of(kernel, tasks, scratch, arguments)
matmul.matmul(compile_only, torch.ones(1, 8), weight, torch.ones(1, 8))
print(built[0]._library.get_asm_str())
"""


@x86_only
@pytest.mark.parametrize(
    ("processor", "features", "instruction", "register"),
    [
        ("haswell", "+avx,+avx2,+fma,+f16c", "vfmadd231ps", "ymm"),
        ("znver4", "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512bf16", "vdpbf16ps", "zmm"),
    ],
)
def test_products_compile_to_whole_vectors(processor, features, instruction, register):
    lines = run_for(processor, features, "-c", COMPILE_A_PRODUCT).splitlines()
    assert sum(instruction in line and register in line for line in lines) >= 24
