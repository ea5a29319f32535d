"""The `sample` op: temperature, top-k, top-p, min-p, penalties, grammar bitmasks and top logprobs."""

import math
from collections import Counter

import numpy as np
import pytest
import torch

from latentserve.kernels.operands import POINT_UNIT, Places, Samplers
from tests.conftest import shared_backend

LOGITS = np.log([0.1, 0.4, 0.2, 0.3])
REALS = {
    "temperature": 1,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


def sample(backend, logits, points=(0,), *, history=(), bias=None, allowed=None, logprobs=0, rows=None, **settings):
    """The ids and logprobs for one row of logits at each of some points. All rows are of one sequence."""

    def tensor(values, dtype=torch.int32):
        return torch.tensor(np.array(values), dtype=dtype, device=backend.device)

    count = len(points)
    words = -(-len(logits) // 32)
    integers = {"top_k": 0, "prompt_length": 0, "penalised": bool(history), "biased": bias is not None}
    samplers = Samplers(
        **{name: tensor([settings.get(name, default)], torch.float32) for name, default in REALS.items()},
        **{name: tensor([settings.get(name, default)]) for name, default in integers.items()},
        history=tensor([history or [0]]),
        bias=tensor([bias or [0] * len(logits)], torch.float32),
    )
    usual = {"seat": 0, "length": len(history), "given": -1, "alternatives": logprobs, "grammar": -1}
    places = Places(
        **{name: tensor((rows or {}).get(name, [value] * count)) for name, value in usual.items()},
        point=tensor([int(point * POINT_UNIT) for point in points], torch.int64),
        allowed=tensor(allowed or [[0] * words]),
    )
    logits = tensor([logits] * count, torch.float32)
    ids, bits = backend.sample(logits, backend.log_softmax(logits), samplers, places, logprobs).cpu().unbind(2)
    return ids.tolist(), bits.contiguous().view(torch.float32).tolist()


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({}, {0: 21, 1: 84, 2: 42, 3: 63}),
        ({"temperature": 0.5}, {0: 7, 1: 112, 2: 28, 3: 63}),
        ({"temperature": 0}, {1: 210}),
        ({"top_k": 2}, {1: 120, 3: 90}),
        ({"top_p": 0.65}, {1: 120, 3: 90}),
        ({"min_p": 0.6}, {1: 120, 3: 90}),
        ({"top_k": 2, "top_p": 0.5}, {1: 210}),
        ({"top_p": 1e-8}, {1: 210}),
    ],
)
def test_evenly_spread_draws_follow_the_filtered_distribution(backend, settings, counts):
    expected = list(Counter(counts).elements())
    some = range(0, 210, 52 if backend.interpreted else 1)
    ids, logprobs = sample(backend, LOGITS, [(i + 0.5) / 210 for i in some], **settings)
    assert ids == [[expected[i]] for i in some]
    assert logprobs == [[pytest.approx(LOGITS[token], abs=1e-6)] for (token,) in ids]


@pytest.mark.parametrize(("settings", "last"), [({"top_p": 0}, 1), ({"top_k": 2}, 2), ({"top_p": 0.6}, 2), ({}, 3)])
def test_ties_go_to_the_lower_id(backend, settings, last):
    assert sample(backend, [-math.inf, 3, 3, 3], [0, 1 - 2**-53], **settings)[0] == [[1], [last]]


@pytest.mark.parametrize("count", [1, 20, 5000])
def test_alternatives_are_the_likeliest_with_ties_to_the_lower_id(backend, count):
    row = np.random.default_rng(0).integers(0, 900, 3000) / 64
    best = sorted(sorted(range(3000), key=lambda i: -row[i])[:count])
    [ids], [logprobs] = sample(backend, row, logprobs=count, rows={"given": [7]})
    assert ids == [7, *best, *[-1] * (count - len(best))]
    expected = row - np.log(np.exp(row).sum())
    assert logprobs[: 1 + len(best)] == pytest.approx(expected[[7, *best]], abs=1e-5)


def test_each_place_of_a_sequence_has_its_own_penalties_and_grammar(backend):
    penalties = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25, "prompt_length": 2}
    # With the prompt alone the logits become 2, -8, 6 and 2.2. After one 2 the third is 2.25, and after two it is 2.
    rows = {"length": [2, 3, 4, 4, 4, 4], "grammar": [-1, -1, -1, 0, 1, 2]}
    options = {"history": [0, 1, 2, 2], "bias": [0, 0, 0, 1.2], "allowed": [[0b0111], [0b0010], [0]], "rows": rows}
    ids, _ = sample(backend, [4, -4, 6, 1], [0] * 6, temperature=0, **penalties, **options)
    assert ids == [[2], [2], [3], [0], [1], [-1]]


def test_a_row_of_nan_is_not_sampled(backend):
    [[token, alternative]], [[logprob, _]] = sample(backend, [1, math.nan, 2], logprobs=1, top_p=0.5)
    assert 0 <= token < 3 and alternative == -1 and math.isnan(logprob)


def test_a_large_vocabulary_draws_as_sorting_in_float64_does():
    random = np.random.default_rng(0)
    row = (3 * random.standard_normal(152_000)).astype(np.float32)
    points = random.random(20)
    weights = np.exp((row - row.max()).astype(np.float64) / 0.75)
    order = np.argsort(-row, kind="stable")
    kept = np.sort(order[: np.searchsorted(weights[order].cumsum(), 0.9375 * weights.sum()) + 1])
    expected = kept[np.searchsorted(weights[kept].cumsum(), points * weights[kept].sum(), "right")]
    assert sample(shared_backend("cpu"), row, points, temperature=0.75, top_p=0.9375)[0] == expected[:, None].tolist()


ROWS = {
    "peaked": lambda random: 3 * random.standard_normal(9000),
    "flat": lambda random: random.standard_normal(9000) / 100,
    "ties": lambda random: random.integers(-2, 3, 9000) / 4,
    "one far ahead": lambda random: np.append(random.standard_normal(8999), 18.0),
    "half forbidden": lambda random: np.where(random.random(9000) < 0.5, -math.inf, random.standard_normal(9000)),
}


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9375), (5000, 0.5), (7, 1)])
def test_cutoffs_are_those_of_sorting_in_float64(tuned, kind, top_k, top_p):
    row = ROWS[kind](np.random.default_rng(0)).astype(np.float32)
    points = np.array([0.37, 1 - 1e-9])
    weights = np.exp((row - row.max()).astype(np.float64) / 2)
    order = np.argsort(-row, kind="stable")[: top_k or None]
    kept = np.sort(order[: np.searchsorted(weights[order].cumsum(), top_p * weights[order].sum()) + 1])
    expected = kept[np.searchsorted(weights[kept].cumsum(), points * weights[kept].sum(), "right")]
    assert sample(tuned, row, points, temperature=2, top_k=top_k, top_p=top_p)[0] == expected[:, None].tolist()


@pytest.mark.parametrize(("spread", "passes"), [(3, 5), (0.01, 12)])
def test_top_p_reads_a_row_a_few_times_on_triton(spread, passes, monkeypatch):
    backend = shared_backend("triton")
    if not backend.interpreted:
        pytest.skip("loads are counted in the interpreter")
    from triton.runtime.interpreter import InterpreterBuilder

    counts = []
    load = InterpreterBuilder.create_masked_load

    def counted(builder, pointers, mask, *options):
        values = load(builder, pointers, mask, *options)
        counts.append(int(mask.data.sum()) if values.data.dtype == np.float32 else 0)
        return values

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    row = spread * np.random.default_rng(0).standard_normal(32_000)
    sample(backend, row, [0.999], top_p=0.9)
    log_softmax_passes = 3
    assert 3 < sum(counts) / len(row) - log_softmax_passes < passes
