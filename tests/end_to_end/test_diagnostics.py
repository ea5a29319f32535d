"""The routes under /diagnostics."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
import transformers

from latentserve.kernels.ops import KERNELS
from tests.end_to_end.servers import refusal, serving, wait_until
from tests.service.requests import tokens


def calls(server):
    return {kernel["name"]: kernel["calls"] for kernel in server.get("/diagnostics/kernels").json()["kernels"]}


def test_calls_are_counted_even_when_a_step_is_replayed(server):
    before = calls(server)
    server.answer(prompt=[5], max_tokens=3, ignore_eos=True)
    assert list(before) == list(KERNELS)
    assert calls(server)["attend"] - before["attend"] == 6


def test_the_clamps_worked_values(server):
    report = server.answer("/diagnostics/mask", q_lens=[128], kv_lens=[139], q_tile=32)
    assert report["key_columns"] == {"per_query_tile": [43, 75, 107, 139], "unclamped": 556, "clamped": 364}
    assert report["bytes"] == {"two_vec": 1112, "four_vec": 2224, "dense": 17792}


def test_the_causal_example_in_two_by_two_tiles(server):
    report = server.answer("/diagnostics/mask", q_lens=[4, 2], kv_lens=[4, 4], q_tile=2, kv_tile=2)
    assert (report["start"], report["end"]) == ([0, 1, 2, 3, 4, 4, 4, 5], [4, 4, 4, 4, 6, 6, 6, 6])
    assert report["tiles"] == {
        "skipped": 1,
        "partial": 3,
        "full": 2,
        "map": [[1, 0], [2, 1], [2, 1]],
        "hidden": [],
        "partly_hidden": [],
    }


def test_attention_weights_match_transformers(server, checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("dense"), attn_implementation="eager")
    with torch.no_grad():
        expected = model(torch.tensor([tokens(60)]), output_attentions=True).attentions
    for layer, heads in ((0, None), (1, [2, 0])):
        report = server.answer("/diagnostics/attention", prompt=tokens(60), layer=layer, heads=heads)
        torch.testing.assert_close(torch.tensor(report["weights"]), expected[layer][0, heads or ...], atol=1e-4, rtol=0)
    assert "".join(server.answer("/diagnostics/attention", prompt="The river", layer=0)["tokens"]) == "The river"


def test_check_takes_the_served_shape_or_another(server):
    report = server.answer("/diagnostics/check")
    assert (report["passed"], report["shape"], report["interpreted"]) == (True, [3, 24, 10, 12, 14], False)
    other = server.answer("/diagnostics/check", shape="minicpm3", backend="reference", kernels=["norm"])
    assert (other["passed"], other["shape"][0], [result["backend"] for result in other["results"]]) == (
        True,
        40,
        ["reference"] * 2,
    )


def test_triton_is_checked_with_or_without_a_gpu_and_a_second_job_waits_its_turn(server):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.answer, "/diagnostics/check", backend="triton")
        wait_until(lambda: server.metric("diagnostics_running"))
        assert refusal(server.post("/diagnostics/trace", json={"prompt": "a"}), 429)["code"] == "diagnostic_busy"
        assert server.answer(prompt="a", max_tokens=1)["token_ids"]
        assert server.get("/health").status_code == 200
    report = first.result()
    assert (report["passed"], report["backend"], report["interpreted"]) == (
        True,
        "triton",
        not torch.cuda.is_available(),
    )


JOBS = {
    "check": {"kernels": ["attend", "linear"]},
    "benchmark": {"kernels": ["project_k_thd"], "kv_lens": [40, 7]},
    "mask": {"q_lens": [300], "mask": {"type": "window", "size": 9}},
    "attention": {"prompt": [9] * 50, "layer": 1},
    "trace": {"prompt": [9] * 50},
    "compile": {"arch": 86, "shape": "default"},
}


@pytest.mark.parametrize("route", JOBS)
def test_a_request_that_runs_during_a_diagnostic_has_the_same_bits(server, route):
    body = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True, "logprobs": True}
    with server.stream("POST", "/generate", json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        events = [next(lines)]
        report = server.answer(f"/diagnostics/{route}", **JOBS[route])
        events += [line for line in lines if line.startswith("data: {")]
    assert [json.loads(event[6:])["logprobs"][0] for event in events] == server.answer(**body)["logprobs"]
    assert report["device"]
    if route == "compile":
        attend = next(kernel for kernel in report["results"] if kernel["kernel"] == "attend")
        assert attend["shared_memory_limit"] == 101_376


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [
        ("check", {"backend": "os:system"}, "backend", "reference"),
        ("check", {"kernels": ["--help"]}, "kernels", "attend"),
        ("check", {"shape": [9999, 8, 8, 8, 8]}, "shape", "H = 9999"),
        ("check", {"shape": [128, 1024, 256, 1024, 256]}, "shape", "values"),
        ("benchmark", {"q_lens": [5000]}, "q_lens", "4,096"),
        ("benchmark", {"kv_lens": [2**30]}, "kv_lens", "65,536"),
        ("benchmark", {"q_lens": [1024], "shape": "deepseek-v3"}, "q_lens", "scores"),
        ("benchmark", {"q_lens": [1, 1], "kv_lens": [5]}, "kv_lens", "1 entries"),
        ("mask", {"q_lens": [4096], "kv_lens": [65536]}, "q_lens", "pairs"),
        ("mask", {"q_lens": [1000], "q_tile": 1, "kv_tile": 1}, "kv_tile", "tiles"),
        ("mask", {"q_lens": [8], "mask": {"type": "documents", "starts": [9]}}, "mask.starts[0]", "7"),
        ("attention", {"prompt": "a", "layer": 2}, "layer", "0 to 1"),
        ("attention", {"prompt": "a", "layer": 0, "heads": [-1]}, "heads", "0 to 2"),
        ("attention", {"prompt": [5] * 1000, "layer": 0}, "heads", "weights"),
        ("trace", {"prompt": [999]}, "prompt", "999"),
        ("compile", {"arch": 75}, "arch", "80"),
    ],
)
def test_input_past_a_limit_is_refused_by_name(server, route, body, param, words):
    error = refusal(server.post(f"/diagnostics/{route}", json=body))
    assert error["param"] == param
    assert words in error["message"]


def test_a_hang_up_stops_a_diagnostic(server):
    with pytest.raises(httpx.ReadTimeout):
        server.post("/diagnostics/check", json={"backend": "triton", "shape": "deepseek-v3"}, timeout=0.3)
    wait_until(lambda: "route=/diagnostics/check status=499" in server.log.read_text())
    assert server.answer("/diagnostics/trace", prompt="a")["results"]


@pytest.mark.parametrize(("flags", "variable"), [(["--no-diagnostics"], "0"), ([], "1")])
def test_no_diagnostics_removes_the_routes(checkpoint, tmp_path, monkeypatch, flags, variable):
    monkeypatch.setenv("LATENTSERVE_NO_DIAGNOSTICS", variable)
    with serving(checkpoint("dense"), tmp_path / "log", *flags, "--dtype", "float32") as server:
        for path in ("/diagnostics", "/diagnostics/kernels", "/diagnostics/static/page.js"):
            refusal(server.get(path), 404)
