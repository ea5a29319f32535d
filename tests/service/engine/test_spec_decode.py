"""Speculative decoding gives the plain answer to the bit, whatever is proposed, and stops when it does not pay."""

import math
import shutil
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from latentserve.model.errors import ModelError
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Request, Sampling
from latentserve.service.engine.spec_decode.ngram import NgramProposer
from latentserve.service.engine.spec_decode.speculator import StepCostModel
from tests.model.checkpoints import write_sentencepiece
from tests.service.engine.speculation import always_speculating, grammar_for, propose_from
from tests.service.requests import MASKS, alone, bits, output_ids, request, run, together, tokens, whole_texts

SAMPLINGS = [
    Sampling(),
    Sampling(1.0, seed=1),
    Sampling(0.7, top_p=0.9, seed=2, repetition_penalty=1.3, frequency_penalty=0.5, logit_bias={7: 3.0}),
]


@st.composite
def any_request(draw, grammar):
    length = draw(st.sampled_from([1, 15, 16, 33, 48]))
    return request(
        length,
        seed=draw(st.integers(0, 1)),
        mask=draw(st.sampled_from(list(MASKS))),
        max_tokens=draw(st.sampled_from([1, 2, 19, 45])),
        sampling=draw(st.sampled_from(SAMPLINGS)),
        top_logprobs=draw(st.integers(0, 2)),
        prompt_logprobs=draw(st.sampled_from([None, 1])),
        positions=draw(st.sampled_from([None, np.arange(length) * 2])),
        stop=draw(st.sampled_from([(), ("e", "th")])),
        stop_token_ids=draw(st.sampled_from([(), range(40, 60)])),
        grammar=draw(st.sampled_from([None, None, grammar])),
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [("mrope", {}), ("window", {}), ("v32", {}), ("qwen3_moe", {"quantization": "int4", "kv_cache_dtype": "int8"})],
)
def test_any_proposer_gives_the_plain_answer(new_engine, kind, options):
    plain = new_engine(kind, speculative_tokens=0, enable_prefix_caching=False, **options)
    seen = Counter()

    @settings(max_examples=25)
    @example([request(15, seed, max_tokens=45) for seed in range(3)], 0.2, 7)  # too few pages, so one is preempted
    @given(
        st.lists(any_request(grammar_for(plain)), min_size=1, max_size=4),
        st.sampled_from([0, 0.2, 1]),
        st.sampled_from([7, 9, 64]),
    )
    def check(requests, error_rate, pages):
        expected = alone(plain, requests)
        texts = whole_texts(requests, expected)
        engine = always_speculating(new_engine(kind, kv_cache_tokens=16 * pages, **options))
        # A longer prompt would read any rejected token's keys, had they entered the prefix cache.
        sequels = [Request(text, 2) for text in texts]
        with pytest.MonkeyPatch.context() as monkeypatch:
            propose_from(monkeypatch, texts, error_rate)
            assert together(engine, requests) == expected
            later = run(engine, sequels)
            assert list(map(bits, later)) == alone(plain, sequels)
        seen["accepted"] += engine.speculator.num_accepted_tokens
        seen["rejected"] += engine.speculator.num_draft_tokens - engine.speculator.num_accepted_tokens
        seen["preempted"] += engine.scheduler.stats.preemptions
        seen["cached"] += sum(completion.cached_tokens for completion in later)

    check()
    assert set(+seen) == {"accepted", "rejected", "preempted", "cached"}


@pytest.mark.parametrize("name", ["reference", "triton"])
def test_the_other_backends_speculate(checkpoint, monkeypatch, ordered_triton, name):
    requests = [request(5, max_tokens=6)]
    plain = Engine.load(checkpoint("dense"), attention_backend=name, kv_cache_tokens=64, speculative_tokens=0)
    engine = always_speculating(Engine.load(checkpoint("dense"), attention_backend=name, kv_cache_tokens=64))
    (expected,) = run(plain, requests)
    propose_from(monkeypatch, whole_texts(requests, [expected]))
    events = list(engine.stream(requests))
    assert [event.guessed for event in events] == [False, True, True, True, False, False]
    assert [event.token.id for event in events] == output_ids(expected)
    if name != "reference":  # which is not batch-invariant
        assert [event.token for event in events] == expected.tokens


def test_the_flag_bounds_each_sequences_draft_tokens(new_engine, monkeypatch):
    requests = [request(5, max_tokens=10)]
    propose_from(monkeypatch, whole_texts(requests, alone(new_engine(), requests)))
    events = always_speculating(new_engine(speculative_tokens=2)).stream(requests)
    assert "".join("d" if event.guessed else "-" for event in events) == "-dd-dd-dd-"


def test_a_rejected_draft_token_of_nan_fails_nothing(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("low_rank"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][319] = math.nan
    save_file(tensors, folder / "model.safetensors")
    requests = [request(5, sampling=Sampling(logit_bias={319: -99}))]
    expected = alone(Engine.load(folder, kv_cache_tokens=64, speculative_tokens=0), requests)
    propose_from(monkeypatch, [], error_rate=1, wrong_token=319)
    assert alone(always_speculating(Engine.load(folder, kv_cache_tokens=64)), requests) == expected


def test_tokens_that_a_grammar_forces_are_proposed(new_engine):
    engine = always_speculating(new_engine())
    longest_first = {token: 9.0 * len(engine.tokenizer.token_bytes(token)) for token in range(300)}
    longest_first[engine.tokenizer.encode("\\")[0]] = -100  # which would open an escape
    events = list(engine.stream([Request([5], 40, Sampling(logit_bias=longest_first), grammar=grammar_for(engine))]))
    assert "r through the city" in "".join(event.text for event in events if event.guessed)


def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose", lambda *_: iter(()))
    plain = Engine.load(checkpoint("llama"), kv_cache_tokens=256, speculative_tokens=0)
    engine = always_speculating(Engine.load(checkpoint("llama"), kv_cache_tokens=256, draft_model=checkpoint("llama")))
    engine.warm_up()
    speculator = always_speculating(engine).speculator  # warm-up has made a new one
    engine.draft_model.runner.cache[0].rows.scales.fill_(math.nan)
    single = [request(40, max_tokens=30)]
    several = [request(50 + i, i % 2, max_tokens=40) for i in range(4)]
    for requests in (single, several, single, several):  # later ones start on cached pages, and on reused ones
        num_before = speculator.num_draft_tokens
        assert together(engine, requests) == alone(plain, requests)
        assert speculator.num_accepted_tokens == speculator.num_draft_tokens > num_before + 10


def test_a_draft_model_of_another_family_changes_no_bit(checkpoint):
    plain = Engine.load(checkpoint("experts"), kv_cache_tokens=160, speculative_tokens=0)
    engine = Engine.load(checkpoint("experts"), kv_cache_tokens=160, draft_model=checkpoint("qwen2"))
    requests = [request(20 + 9 * i, i % 2, mask, 30, sampling=SAMPLINGS[i % 3]) for i, mask in enumerate(MASKS)]
    assert together(always_speculating(engine), requests) == alone(plain, requests)
    assert engine.speculator.num_draft_tokens > engine.speculator.num_accepted_tokens


def test_a_draft_model_with_another_tokenizer_is_refused(checkpoint, tmp_path):
    other = write_sentencepiece(shutil.copytree(checkpoint("llama"), tmp_path / "other"))
    with pytest.raises(ModelError, match=r"draft model .*other has another tokenizer .* token 0 is '<unk>'"):
        Engine.load(checkpoint("dense"), draft_model=other)


def test_the_ngram_proposer_takes_the_longest_match_and_then_the_latest():
    def proposed(text):
        return list(islice(NgramProposer().propose(text), 4))

    assert proposed([1, 2, 3, 4, 9, 3, 5, 1, 2, 3]) == [(4, 3), (9, 4), (3, 5), (5, 6)]
    assert proposed([3, 4, 3, 5, 3]) == [(5, 1), (3, 2), (5, 3), (3, 4)]
    assert proposed([1, 2, 3]) == []


@pytest.mark.parametrize("tokens_per_step", [1, 7, 300])
def test_the_ngram_proposer_finds_a_far_match_however_the_tokens_came(tokens_per_step):
    text = [*tokens(1000), *tokens(1000, seed=1), *tokens(20)[10:]]
    proposer = NgramProposer()
    for end in range(5, len(text), tokens_per_step):
        next(proposer.propose(text[:end]), None)
    assert next(proposer.propose(text)) == (tokens(21)[20], 10)


def test_step_costs_are_learned_through_drift_and_a_stall():
    costs = StepCostModel(12)
    true_ratios = {1: 1, 2: 1.35, 4: 2.1}
    for step in range(120):
        num_rows = (1, 2, 1, 4)[step % 4]
        seconds = true_ratios[num_rows] * 1.005**step * (30 if step == 50 else 1)
        costs.observe(num_rows, 1, num_rows, seconds)
    assert {num_rows: costs.ratio(num_rows, 1) for num_rows in true_ratios} == pytest.approx(true_ratios, rel=0.04)


def test_a_new_shape_waits_until_it_would_have_paid():
    costs = StepCostModel(12)
    assert [costs.is_worth_recording("small", 0.6) for _ in range(3)] == [False, False, True]
    assert costs.is_worth_recording("large", 4)


def test_a_run_of_rejections_stops_speculation(new_engine, monkeypatch):
    propose_from(monkeypatch, [], error_rate=1)
    engine = new_engine()
    engine.speculator.costs.ratio = lambda num_rows, num_plain_rows: 1 + 0.2 * (num_rows - num_plain_rows)
    asked = request(5, max_tokens=100)
    run(engine, [asked])
    in_short_answer = engine.speculator.num_draft_tokens
    run(engine, [replace(asked, max_tokens=300)])
    in_long_answer = engine.speculator.num_draft_tokens - in_short_answer
    assert 0 < in_short_answer <= in_long_answer < 2 * in_short_answer


def test_rows_that_cost_as_much_as_steps_get_no_draft_tokens(new_engine, monkeypatch):
    propose_from(monkeypatch, [], error_rate=1)
    engine = new_engine()
    engine.speculator.costs.ratio = lambda num_rows, num_plain_rows: num_rows / num_plain_rows
    run(engine, [request(5, max_tokens=100)])
    assert engine.speculator.num_draft_tokens == 0
