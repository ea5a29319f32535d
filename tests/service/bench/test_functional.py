"""`latentserve bench attention`."""

import json

import pytest
import torch

from latentserve.service.bench.functional import OURS, Problem, Timing, time_problem
from tests.conftest import shared_backend
from tests.service.command_line import run


def test_every_problem_is_timed_beside_its_peers(monkeypatch):
    # FlexAttention runs uncompiled, as compiling takes C++ and half a minute.
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    with pytest.warns(UserWarning, match="flex_attention called without torch.compile"):
        status, output = run("bench", "attention", "--tokens", 40, "--heads", "4,2,16", "--threads", 1, "--json")
    timings = {timing["case"]: timing for timing in json.loads(output[output.index("[") :])}
    assert status == 0
    assert {case: list(timing["seconds"])[1:] for case, timing in timings.items()} == {
        "causal": ["SDPA"],
        "decode": ["SDPA"],
        "documents": ["SDPA", "FlexAttention"],
        "window": ["SDPA", "FlexAttention"],
        "MLA decode": ["transformers", "torch, absorbed"],
    }
    assert timings["causal"]["allocated_bytes"] >= 4 * 40 * 16 * 4  # the result


def test_the_speedup_is_over_the_fastest_peer():
    assert Timing("causal", 8, {OURS: 2.0, "slow": 9.0, "fast": 3.0}, 0).speedup == 1.5


def test_a_peer_that_computes_something_else_is_not_timed():
    problem = Problem("causal", 1, {OURS: lambda: torch.zeros(1), "SDPA": lambda: torch.ones(1)})
    with pytest.raises(AssertionError, match="not close"):
        time_problem(shared_backend("cpu"), problem)


def test_wrong_heads_are_refused():
    status, output = run("bench", "attention", "--heads", "8,128")
    assert status != 0 and "--heads takes three numbers" in output
