"""The kernels as compiled for real cards. Each check runs in a new process, as this one may have interpreted."""

import functools
import json
import os
import subprocess
import sys

import pytest

from latentserve.kernels.backend import DTYPES
from latentserve.kernels.ops import KERNELS

SHAPES = {"v3": (128, 512, 128, 64, 128), "default": (9, 216, 8, 168, 64)}
GROUPED = {
    "smollm2-1.7b": (32, 32, 64),
    "qwen2.5-0.5b": (14, 2, 64),
    "qwen3-0.6b": (16, 8, 128),
    "qwen3-30b": (32, 4, 128),
    "phi-3": (32, 32, 96),
    "gpt-oss": (64, 8, 64),
    "gemma-3-4b": (8, 4, 256),
    "gemma-4-31b, full layers": (32, 4, 512),
}
MORE_SHAPES = {"v2-lite": (16, 512, 128, 64, 128), "minicpm3": (40, 256, 64, 32, 64), "odd": (3, 20, 0, 6, 9)}
EVERYTHING = os.environ.get("LATENTSERVE_COMPILE_ALL") == "1"
TARGETS = [
    (arch, shape, dtype)
    for dtype in (DTYPES if EVERYTHING else ["bfloat16"])
    for shape in (SHAPES | MORE_SHAPES if EVERYTHING else SHAPES)
    for arch in (80, 86, 90)
]
PRODUCTS = {
    *("linear", "linear, narrow", "linear, gated", "linear, output head", "project_k_thd", "project_v_htr"),
    *("attend", "attend, sparse", "attend, int8", "attend_grouped", "attend_expanded", "select_keys/grade_keys"),
    *("experts/expert_product", "experts/expert_product, second"),
    *(
        "linear, int4, split",
        "linear, int4",
        "linear, int8",
        "linear, Q4_K",
        "linear, Q6_K",
        "linear, FP8",
        "linear, NVFP4",
    ),
    "attend_expanded, cap",
    *("attend_grouped, sinks", "experts, biased/expert_product", "experts, biased/expert_product, second"),
}


def python(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)


@functools.cache
def compiled(arch, shape, dtype):
    sizes = (SHAPES | MORE_SHAPES)[shape]
    result = python("-m", "latentserve.kernels.triton.compile", "--arch", arch, "--shape", *sizes, "--dtype", dtype)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def builds(step, *target):
    return {entry["kernel"]: entry for entry in compiled(*target) if step in entry["steps"]}


@pytest.mark.parametrize("step", ["decode", "batch", "prompt"])
@pytest.mark.parametrize(("arch", "shape", "dtype"), TARGETS)
def test_every_kernel_fits_the_card_and_products_use_its_fast_paths(arch, shape, dtype, step):
    kernels = builds(step, arch, shape, dtype)
    assert {name.partition("/")[0] for name in kernels} >= set(KERNELS)
    assert {entry["shared_memory_limit"] for entry in kernels.values()} == {
        {80: 166_912, 86: 101_376, 90: 232_448}[arch]
    }
    assert [name for name, entry in kernels.items() if entry["shared_memory"] > entry["shared_memory_limit"]] == []
    allowed = 128 if dtype == "float32" else 0  # with no tensor cores, a product's operands pass through registers
    assert {name: entry["spills"] for name, entry in kernels.items() if entry["spills"] > allowed} == {}

    multiplied = PRODUCTS - {"project_k_thd"} if shape == "odd" else PRODUCTS  # D is 0
    on_tensor_cores = {name for name, entry in kernels.items() if entry["tensor_cores"]}
    assert on_tensor_cores == (set() if dtype == "float32" else multiplied)
    if dtype != "float32" and shape != "odd":
        # With D of 64 or less, the projection is one step, with nothing to load ahead.
        looping = PRODUCTS - {"project_k_thd"} if shape in ("default", "minicpm3") else PRODUCTS
        assert [name for name in looping if not kernels[name]["pipelined"]] == []


@functools.cache
def gemm_loops(model):
    """Return the inner loop of some GEMMs for sm_90, by their names and steps."""
    if model == "v3":
        entries = compiled(90, "v3", "bfloat16")
    else:
        cases = "linear", "linear, gated", "linear, output head", "linear, int4", "linear, int4, split"
        shape = "--shape", 32, 128, 0, 128, 128, "--groups", 8
        entries = json.loads(python("-m", "latentserve.kernels.triton.compile", *shape, "--only", *cases).stdout)
    assert [entry["kernel"] for entry in entries if entry["spills"]] == []
    return {(entry["kernel"], step): entry["loops"] for entry in entries for step in entry["steps"]}


@pytest.mark.parametrize("model", ["v3", "llama-3-8b"])
@pytest.mark.parametrize("kernel", ["linear", "linear, gated", "linear, output head"])
def test_a_prompts_gemm_does_80_flop_for_each_byte_that_it_loads(model, kernel):
    (loop,) = gemm_loops(model)[kernel, "prompt"]
    assert loop["flop"] >= 80 * loop["bytes_loaded"] > 0


@pytest.mark.parametrize("kernel", ["experts/expert_product", "experts/expert_product, second"])
def test_a_prompts_experts_do_64_flop_for_each_byte_that_they_load(kernel):
    (loop,) = gemm_loops("v3")[kernel, "prompt"]
    assert loop["flop"] >= 64 * loop["bytes_loaded"] > 0


@pytest.mark.parametrize("model", ["v3", "llama-3-8b"])
@pytest.mark.parametrize("kernel", ["linear, int4", "linear, int4, split"])
def test_int4_decode_takes_under_three_instructions_of_a_thread_for_a_weight(model, kernel):
    (loop,) = gemm_loops(model)[kernel, "decode"]
    assert loop["flop"] == 2 * 16 * 128 * 256  # for 16 tokens and 128 by 256 weights
    assert 32 * loop["instructions"] < 3 * 128 * 256


COMPILE_ATTENTION = """
import json, re, sys
from latentserve.kernels.cases.case import FULL_SIZES, Inputs
from latentserve.kernels.cases.catalogue import CASES
from latentserve.kernels.operands import Shape
from latentserve.kernels.triton.runtime.offline import OfflineBackend, dump, resources
from latentserve.kernels.triton.runtime.policy import CARDS

backend, found = OfflineBackend(CARDS[int(sys.argv[1])], "bfloat16"), []
for op, case, shape, tokens in json.loads(sys.argv[2]):
    call = CASES[op, case](Inputs(backend, Shape(*shape), [(tokens, 700)], sizes=FULL_SIZES)).call.replacing(lse=None)
    (attending,) = (compiled for compiled in backend.compile(call) if compiled.name.startswith("attend"))
    sass = dump(attending, "--dump-sass") if backend.card.has_wgmma else ""
    wgmma = {"widths": re.findall(r"HGMMA.64x(\\d+)x16\\S* R\\d", sass), "waits": sass.count("WARPGROUP.DEPBAR")}
    found.append(resources(attending, backend.card) | wgmma)
print(json.dumps(found))
"""
V3 = (*SHAPES["v3"], 1)
LLAMA = (32, 128, 0, 128, 128, 8)


def attention_builds(arch, *calls):
    """Compile calls of (op, case, shape, tokens), and check that each fits the card and loads ahead."""
    result = python("-c", COMPILE_ATTENTION, arch, json.dumps(calls))
    assert result.returncode == 0, result.stderr
    entries = json.loads(result.stdout)
    for call, entry in zip(calls, entries, strict=True):
        assert (entry["spills"], entry["tensor_cores"], entry["pipelined"]) == (0, True, True), call
        assert entry["shared_memory"] <= entry["shared_memory_limit"], call
    return entries


@pytest.mark.parametrize("arch", [80, 86, 90])
def test_grouped_attention_fits_the_card_at_published_shapes(arch):
    shapes = [(heads, width, 0, width, width, groups) for heads, groups, width in GROUPED.values()]
    attention_builds(arch, *(("attend_grouped", "causal", shape, tokens) for shape in shapes for tokens in (1, 40)))


@pytest.mark.parametrize("arch", [80, 86, 90])
def test_attention_with_a_bias_fits_the_card(arch):
    attention_builds(
        arch, ("attend", "bias", V3, 40), ("attend_expanded", "bias", V3, 40), ("attend_grouped", "bias", LLAMA, 40)
    )


def test_prefill_attention_keeps_hoppers_tensor_cores_busy():
    calls = [
        ("attend", "causal", V3, 40),
        ("attend_expanded", "causal", V3, 40),
        ("attend_grouped", "causal", LLAMA, 40),
    ]
    for call, entry in zip(calls, attention_builds(90, *calls), strict=True):
        (loop,) = entry["loops"]
        assert loop["flop"] >= 1024 * loop["instructions"], call
        assert min(map(int, entry["widths"])) >= 32, call
        assert entry["waits"] <= 4, call  # if ptxas cannot prove that it is safe to overlap them, it waits after each


COMPILE_ONE = """
from latentserve.kernels.triton.runtime.offline import OfflineBackend
from latentserve.kernels.triton.runtime.policy import CARDS

backend = OfflineBackend(CARDS[90], "bfloat16")
print(len(backend.compile(lambda: backend.log_softmax(backend.empty(2, 50)))))
"""


def test_a_damaged_cache_is_rebuilt_and_a_sound_one_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert python("-c", COMPILE_ONE).stdout == "1\n"
    (path,) = tmp_path.glob("*/log_softmax_kernel.cubin")
    sound = path.read_bytes()
    path.write_bytes(bytes(len(sound)))
    assert python("-c", COMPILE_ONE).stdout == "1\n"
    assert path.read_bytes() == sound
    written = path.stat().st_mtime_ns
    assert python("-c", COMPILE_ONE).stdout == "1\n"
    assert path.stat().st_mtime_ns == written


COUNT_VARIANTS = """
from latentserve.kernels.triton.runtime.offline import OfflineBackend
from latentserve.kernels.triton.runtime.policy import CARDS
from latentserve.kernels.cases.catalogue import COMPILED, compile_call

backend = OfflineBackend(CARDS[90], "bfloat16")
for lengths in [(1, 700), (40, 40)], [(1, 1)], [(16, 16)], [(3, 17), (0, 5)], [(1, 4096)] * 32, [(2048, 100_000)]:
    for label in COMPILED:
        call = compile_call(backend, label, (9, 216, 8, 168, 64, 1), lengths)
        backend.compile(call)
    print(len(backend.launch.kernels))
"""


def test_no_length_causes_a_compilation():
    result = python("-c", COUNT_VARIANTS)
    assert result.returncode == 0, result.stderr
    _, after_a_prompt_and_a_token, *later = result.stdout.split()
    assert later == [after_a_prompt_and_a_token] * 4


def test_an_impossible_shape_is_refused():
    result = python("-m", "latentserve.kernels.triton.compile", "--shape", 9, 216, 8, 7, 64)
    assert result.returncode == 2
    assert "E even" in result.stderr
