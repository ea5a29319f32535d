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


COMPILE_GROUPED = """
import json, sys
from latentserve.kernels.triton.runtime.offline import OfflineBackend, resources
from latentserve.kernels.triton.runtime.policy import CARDS
from latentserve.kernels.cases.catalogue import compile_call

backend, found = OfflineBackend(CARDS[int(sys.argv[1])], "bfloat16"), []
for heads, groups, width in json.loads(sys.argv[2]):
    call = compile_call(backend, "attend_grouped", (heads, width, 0, width, width, groups))
    found.append([resources(compiled, backend.card) for compiled in backend.compile(call)[:4]])
print(json.dumps(found))
"""


@pytest.mark.parametrize("arch", [80, 86, 90])
def test_grouped_attention_fits_the_card_at_published_shapes(arch):
    result = python("-c", COMPILE_GROUPED, arch, json.dumps(list(GROUPED.values())))
    assert result.returncode == 0, result.stderr
    for name, (*setting_up, attending, merging) in zip(GROUPED, json.loads(result.stdout), strict=True):
        assert [entry["spills"] for entry in (*setting_up, attending, merging)] == [0] * 4, name
        assert attending["shared_memory"] <= attending["shared_memory_limit"], name
        room_for_two_tiles = (arch, GROUPED[name][2]) != (86, 512)
        assert attending["tensor_cores"] and attending["pipelined"] == room_for_two_tiles, name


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
    first, *later = result.stdout.split()
    assert later == [first] * 5


def test_an_impossible_shape_is_refused():
    result = python("-m", "latentserve.kernels.triton.compile", "--shape", 9, 216, 8, 7, 64)
    assert result.returncode == 2
    assert "E even" in result.stderr
