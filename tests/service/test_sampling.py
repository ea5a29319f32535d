from collections import Counter

import numpy as np
import pytest

from latentserve.service.engine.request import Request, Sampling
from latentserve.service.engine.sampling import Sampler, draw, top_tokens, uniform

LOGITS = np.log(np.array([0.1, 0.4, 0.2, 0.3], np.float32))


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({}, {0: 21, 1: 84, 2: 42, 3: 63}),
        ({"temperature": 0.5}, {0: 7, 1: 112, 2: 28, 3: 63}),
        ({"top_k": 2}, {1: 120, 3: 90}),
        ({"top_p": 0.65}, {1: 120, 3: 90}),
        ({"min_p": 0.6}, {1: 120, 3: 90}),
        ({"top_k": 2, "top_p": 0.5}, {1: 210}),
        ({"top_p": 1e-8}, {1: 210}),
    ],
)
def test_evenly_spread_draws_follow_the_filtered_distribution(settings, counts):
    sampling = Sampling(**{"temperature": 1.0} | settings)
    assert Counter(draw(LOGITS, sampling, (i + 0.5) / 210) for i in range(210)) == counts


def test_top_p_breaks_a_tie_as_greedy_does():
    assert draw(np.array([0, 3, 3], np.float32), Sampling(1.0, top_p=1e-8), 0.99) == 1


@pytest.mark.parametrize("count", [1, 5, 20, 5000])
def test_top_tokens_are_sorted_with_ties_to_the_lower_id(count):
    row = np.random.default_rng(0).integers(0, 900, 3000).astype(np.float32)
    assert top_tokens(row, count).tolist() == sorted(range(3000), key=lambda i: -row[i])[:count]


def test_draws_are_uniform_and_differ_by_seed_choice_and_position():
    draws = [uniform(seed, choice, position) for seed in range(20) for choice in range(10) for position in range(20)]
    assert len(set(draws)) == 4000
    assert all(350 < count < 450 for count in np.histogram(draws, 10, (0, 1))[0])


def test_penalties_and_bias():
    sampling = Sampling(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 1.5})
    sampler = Sampler(Request([0, 1], sampling=sampling))
    assert [sampler.choose(np.array([0, 0, 90, 0], np.float32)) for _ in range(2)] == [2, 2]
    logits = np.array([4, -4, 6, 1], np.float32)
    assert sampler.choose(logits) == 3
    assert logits.tolist() == [2, -8, 2, 2.5]
