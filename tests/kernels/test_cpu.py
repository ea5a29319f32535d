"""What only the CPU backend has: the bf16 dot, its cache of compiled kernels, and builds for other processors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from latentserve.kernels.backend import get_backend
from latentserve.kernels.cpu.runtime.kernel_cache import hashed_sources
from latentserve.kernels.operands import Matrix
from tests.conftest import shared_backend
from tests.kernels.helpers import assert_near, randn
from tests.kernels.processors import NARROWER, run_for, x86_only


def test_weights_in_pairs_for_the_bf16_dot_product():
    backend = get_backend("cpu", "bfloat16", threads=1)
    backend.pairs = True
    weight = randn(backend, 70, 101, dtype=torch.bfloat16)
    x = randn(backend, 17, 101, seed=1)
    weight[:, :7] = 0
    packed = backend.pack(Matrix(weight))
    together = backend.linear(x, packed)
    assert_near(together, x.bfloat16().double() @ weight.double().T)
    assert torch.equal(backend.linear(x[16:], packed), together[16:])
    assert torch.equal(backend.unpack(packed).values, weight)
    assert torch.equal(backend.embed(torch.tensor([69, 3], dtype=torch.int32), packed), weight[[69, 3]].float())


def test_the_bf16_dot_and_plain_multiply_adds_give_the_same_bits():
    plain, paired = (get_backend("cpu", threads=1) for _ in range(2))
    plain.pairs = False
    paired.pairs = True
    weight = randn(plain, 70, 101)
    x = randn(plain, 17, 101, seed=1)
    weight[:9] *= 1e-20  # these products, and some of these inputs, would be subnormal
    x[:4] *= 1e-20
    x[4] *= 1e-39
    assert torch.equal(*(backend.linear(x, backend.pack(Matrix(weight))) for backend in (plain, paired)))


KERNEL = """
import torch
from latentserve.kernels.backend import get_backend
print(get_backend("cpu", threads=1).log_softmax(torch.tensor([[1.0, 3.0, 2.0]])).best.item())
"""


def test_a_damaged_kernel_cache_is_rebuilt_and_an_unwritable_one_is_named(tmp_path):
    def run(folder):
        environment = os.environ | {"LATENTSERVE_CACHE_DIR": str(folder)}
        done = subprocess.run([sys.executable, "-c", KERNEL], env=environment, capture_output=True, text=True)
        assert done.stdout == "1\n", done.stderr
        return done.stderr.splitlines()

    assert run(tmp_path) == []
    empty, cut = (path for path in tmp_path.glob("cpu/*/*") if path.suffix != ".lock")
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:1000])
    assert run(tmp_path) == []
    assert min(empty.stat().st_size, cut.stat().st_size) > 1000
    (warning,) = run(cut / "under a file")
    assert "Cannot keep the compiled kernels in" in warning


IMPORTED_SOURCES = """
import sys
import latentserve.kernels.cpu.ceilings
modules = [module for name, module in sys.modules.items() if name.startswith("latentserve.")]
print(*(module.__file__ for module in modules if getattr(module, "__file__", None)), sep="\\n")
"""


def test_the_kernel_cache_hashes_every_module_that_the_kernels_import():
    printed = subprocess.check_output([sys.executable, "-c", IMPORTED_SOURCES], text=True)
    imported = {Path(line).resolve() for line in printed.splitlines()}
    assert "masks.py" in {path.name for path in imported}
    assert imported <= {path.resolve() for path in hashed_sources()}


SCORE = """
import hashlib, pathlib, sys, tempfile
from latentserve.kernels.backend import get_backend
from latentserve.model.quantization import archive
from tests.model.steps import load_decoder
from tests.model.steps import random_tokens, run_steps
kept = tempfile.TemporaryDirectory()
archive.cache_folder = lambda: pathlib.Path(kept.name)
for folder in sys.argv[1:]:
    for quantization, cache in (None, "auto"), ("int8", "auto"), ("int4", "int8"):
        decoder = load_decoder(folder, get_backend("cpu", threads=1, quantization=quantization), kv_cache_dtype=cache)
        print(run_steps(decoder, [random_tokens(70)], [(69,), (1,)])[0].numpy().tobytes().hex())
print(sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in pathlib.Path(kept.name).rglob("*.zip")))
"""


@x86_only
def test_logprobs_and_int4_weights_are_the_same_bits_on_narrower_vectors(checkpoint):
    arguments = "-c", SCORE, checkpoint("v32"), checkpoint("qwen3")
    native = subprocess.check_output([sys.executable, *arguments], text=True)
    assert native.count("\n") == 7
    assert (run_for(*NARROWER[0], *arguments) == native) is True  # pytest would take minutes to show a difference


@x86_only
@pytest.mark.parametrize(("processor", "features"), NARROWER)
def test_the_portable_path_passes_on_narrower_vectors(processor, features):
    chosen = "cpu and (bias_gate or three_key_splits or same_bits_alone or first_best) or exact_and or saturate"
    files = [f"tests/kernels/test_{name}.py" for name in ("gemm", "attention", "integer_attention", "quantized")]
    assert "15 passed" in run_for(processor, features, "-m", "pytest", "-p", "no:cacheprovider", "-k", chosen, *files)


COMPILE_A_PRODUCT = """
import tempfile, os, torch
os.environ["LATENTSERVE_CACHE_DIR"] = (folder := tempfile.TemporaryDirectory()).name
from latentserve.kernels.cpu.gemm import linear, packing
from latentserve.kernels.cpu.runtime import jit, target
build, built = jit.build, []
jit.build = lambda *key: built.append(build(*key)) or built[-1]
layout = packing.FloatLayout(torch.bfloat16, torch.bfloat16, pairs=target.BF16_DOT)
weight = packing.pack(jit.Launch.of, [torch.ones(8, 8)], None, layout, packing.Arena(), gated=False)
linear.gemm(jit.Launch.of, torch.ones(1, 8), weight, torch.ones(1, 8))
print(built[0]._library.get_asm_str())
"""


@x86_only
@pytest.mark.parametrize(
    ("processor", "features", "instruction", "register"),
    [
        ("haswell", "+avx,+avx2,+fma,+f16c", "vfmadd231ps", "ymm"),
        ("znver4", "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512bf16,+sse4a", "vdpbf16ps", "zmm"),
    ],
)
def test_products_compile_to_whole_vectors(processor, features, instruction, register):
    lines = run_for(processor, features, "-c", COMPILE_A_PRODUCT).splitlines()
    assert sum(instruction in line and register in line for line in lines) >= 24


@pytest.mark.parametrize("inputs", [100, 300])
def test_many_rows_take_widened_weights_and_keep_their_bits(inputs):
    backend = shared_backend("cpu", "auto")
    x = randn(backend, 151, inputs)
    weight = backend.pack(Matrix(randn(backend, 150, inputs, seed=1)))
    assert torch.equal(backend.linear(x, weight), torch.cat([backend.linear(some, weight) for some in x.split(5)]))


def test_a_repeated_direct_call_reads_its_own_input_and_leaves_earlier_results_alone():
    backend = shared_backend("cpu")
    values = torch.arange(24.0).view(2, 3, 4)
    weight = backend.pack_heads(values)
    ones = torch.ones(5, 2, 6)
    inputs = [ones[..., :3], 2 * ones[..., :3], (3 * ones)[..., 3:], (4 * ones)[:1, :, :3], (5 * ones)[..., :3]]
    results = [backend.project_k_thd(x, weight) for x in inputs]
    assert [result[0, 1, 0].item() for result in results] == [48, 96, 144, 192, 240]
    with pytest.raises(ValueError, match="requires a gradient"):
        backend.project_k_thd(ones.clone().requires_grad_()[..., :3], weight)
