"""The kernel check, the benchmark, the trace and the attention map, on right kernels and on planted faults."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from latentserve.kernels import masks
from latentserve.kernels.cases.case import Inputs
from latentserve.kernels.cases.catalogue import CASES, cases_of
from latentserve.kernels.ops import KERNELS
from latentserve.service.diagnostics.attention_map import attention_weights
from latentserve.service.diagnostics.check import check
from latentserve.service.diagnostics.settings import SHAPES, read_shape
from latentserve.service.diagnostics.trace import trace
from latentserve.service.engine.request import Request
from tests.conftest import shared_backend
from tests.model.steps import load_decoder
from tests.service.command_line import run
from tests.service.requests import tokens


def last(pieces):
    return next(piece for piece in pieces if piece is not None)


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "options"),
    [
        ("cpu", "auto", "deepseek-v2-lite", {}),
        ("cpu", "float32", [2, 7, 0, 2, 1], {}),
        ("cpu", "float32", "odd", {"quantization": "int8"}),
        ("cpu", "auto", "smollm2-1.7b", {"quantization": "int4"}),
        ("reference", "float16", "odd", {}),
    ],
)
def test_every_kernel_has_cases_and_passes_them(name, dtype, shape, options):
    results = list(check(shared_backend(name, dtype, **options), read_shape(shape), KERNELS))
    assert [result for result in results if not result.passed] == []
    assert {result.kernel for result in results} == set(KERNELS)


@pytest.mark.parametrize(
    ("fault", "kernel", "cases"),
    [
        ("ClampOffByOne", "attend", None),
        ("ClampNeverStops", "attend", ["causal, clamp counted"]),
        ("WrongScale", "attend_expanded", None),
        ("IgnoresAxes", "write_cache", ["fused, 3-D positions"]),
        ("ReadsUnusedSlots", "attend", None),
        ("Raises", "route", None),
    ],
)
def test_check_fails_on_the_kernel_with_the_planted_fault(fault, kernel, cases):
    status, output = run("check", "--backend", f"tests.service.faults:{fault}", "--shape", "odd", "--json")
    wrong = [(result["kernel"], result["case"]) for result in json.loads(output)["results"] if not result["passed"]]
    assert status == 1
    offered = cases_of([kernel, "attend_grouped"] if kernel == "attend" else [kernel])
    assert wrong == [(own, case) for own, case in offered if cases is None or case in cases]


def test_the_table_names_what_is_wrong_and_why():
    status, output = run("check", "--backend", "tests.service.faults:Raises", "--kernels", "norm, route")
    assert (status, output.count(" ok"), output.count("WRONG")) == (1, 2, 2)
    assert "route (sigmoid): NotImplementedError: no router yet\n" in output and output.endswith("Wrong: route\n")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--kernels", "attnd"], "no kernel 'attnd'"),
        (["--shape", "9,216,8,7,64"], "E must be even"),
        (["--shape", "huge"], "deepseek-v3"),
        (["--backend", "nowhere:Mine"], "No module named 'nowhere'"),
        (["--backend", "math:pi"], "not a subclass"),
        (["--q-lens", "5", "--kv-lens", "4"], "q_lens[0] is 5"),
        (["--q-lens", "many"], "whole numbers"),
        (["--plot", "nowhere/plot.png"], "folder that exists"),
    ],
)
def test_bad_flags_are_named(flags, words):
    status, output = run("bench", "kernels", *flags)
    assert status == 1 and words in output


WITHOUT_THE_WEB = """
import sys
sys.modules |= dict.fromkeys(["fastapi", "starlette", "uvicorn", "uvloop", "prometheus_client", "psutil"])
from latentserve.service.cli.main import app
app()
"""


@pytest.mark.parametrize("command", [["check"], ["bench", "kernels"]])
def test_the_commands_need_no_web_packages(command):
    flags = ["--kernels", "norm", "--shape", "[3, 20, 5, 6, 9]"]
    assert "RMS" in subprocess.check_output([sys.executable, "-c", WITHOUT_THE_WEB, *command, *flags], text=True)


def test_a_benchmarks_rates_come_from_its_own_time(tmp_path):
    flags = "--shape", "odd", "--kernels", "project_v_htr", "--q-lens", "10", "--plot", tmp_path / "plot.png"
    status, output = run("bench", "kernels", *flags, "--json")
    (result,) = json.loads(output)["results"]
    assert result["gflop_per_s"] * result["seconds"] * 1e9 == pytest.approx(2 * 10 * 3 * 20 * 9)
    assert result["gb_per_s"] * result["seconds"] * 1e9 == pytest.approx(10 * 3 * (20 + 9) * 4 + 3 * 20 * 9 * 2)
    assert (status, (tmp_path / "plot.png").read_bytes()[1:4]) == (0, b"PNG")


@pytest.mark.parametrize(
    ("case", "pairs"), [("causal", 136), ("2-vec documents", 24), ("sliding window", 58), ("sparse", 58)]
)
def test_only_visible_pairs_count_as_work(case, pairs):
    made = CASES["attend", case](Inputs(shared_backend("cpu"), SHAPES["odd"], [(16, 16)]))
    assert made.flops == pairs * 3 * 2 * (26 + 20)


@pytest.mark.parametrize("kernel", ["attend", "attend_expanded"])
def test_the_torch_baseline_does_the_same_work(kernel):
    case = CASES[kernel, "2-vec documents"](Inputs(shared_backend("cpu"), SHAPES["odd"], [(20, 30)]))
    (theirs,) = case.torch_form[1]()()
    torch.testing.assert_close(theirs.reshape(3, 20, -1).transpose(0, 1), case.call())


@pytest.mark.parametrize(
    ("weight", "call"), [("self_attn.o_proj", 6), ("mlp.down_proj", 8), ("self_attn.kv_b_proj", 3)]
)
def test_trace_names_the_layer_and_the_call_with_a_nan_weight(checkpoint, tmp_path, weight, call):
    folder = shutil.copytree(checkpoint("dense"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors[f"model.layers.1.{weight}.weight"][5, 2] = math.nan
    save_file(tensors, folder / "model.safetensors")
    report = last(trace(load_decoder(folder, shared_backend("cpu")), Request(tokens(9))))
    assert report.first_non_finite is [entry for entry in report.results if entry.layer == 1][call]
    assert report.first_non_finite.non_finite.value == "nan"


@pytest.mark.parametrize(
    ("kind", "forms", "kernels"),
    [
        ("v32", {}, {"select_keys", "scatter"}),
        ("experts", {"cache_write": "spliced"}, {"route", "experts", "scatter"}),
        ("window", {"prefill_form": "expanded"}, {"attend", "attend_expanded"}),
    ],
)
def test_a_sound_model_traces_with_small_errors_and_weights_that_sum_to_one(checkpoint, kind, forms, kernels):
    decoder = load_decoder(checkpoint(kind), shared_backend("cpu"), **forms)
    request = Request(tokens(40), mask=masks.dense((torch.arange(40)[:, None] + torch.arange(40)) % 2 == 0))
    report = last(trace(decoder, request))
    assert report.seconds_by_kernel.keys() >= {*kernels, "mask_to_bias", "log_softmax"}
    assert max(entry.max_abs_error for entry in report.results) < 1e-4
    assert report.first_non_finite is None
    for layer in range(2):
        weights = last(attention_weights(decoder, request, layer, [2, 0]))
        torch.testing.assert_close(weights.sum(dim=2), torch.ones(2, 40).double(), atol=1e-5, rtol=0)
