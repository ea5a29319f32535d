"""Hybrid models in the engine: a recurrent state for each sequence, and snapshots of it."""

import math
from dataclasses import replace

import pytest

from latentserve.kernels import masks
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Request, RequestError, Sampling
from tests.service.engine.speculation import always_speculating, propose_from, without_pacing
from tests.service.requests import (
    MASKS,
    RECURRENT_MASKS,
    alone,
    bits,
    mixed_requests,
    output_ids,
    request,
    run,
    together,
    tokens,
    whole_texts,
)

KIND = "qwen3_5_text"
STATE_BYTES = 4 * (3 * (2 * 2 * 10 + 4 * 18) + 4 * 2 * 10 * 16)


def request_for(prompt, max_tokens=2):
    return Request(prompt, max_tokens, ignore_eos=True)


@pytest.mark.parametrize("kind", ["lfm2", "kimi_linear"])
def test_alone_together_cached_preempted_and_a_token_at_a_time(new_engine, kind):
    requests = [*(request(20, seed, max_tokens=60) for seed in (5, 6, 7)), *mixed_requests(16, RECURRENT_MASKS)]
    expected = alone(new_engine(kind, enable_prefix_caching=False), requests)
    roomy = new_engine(kind, threads=2)
    cramped = without_pacing(new_engine(kind, kv_cache_tokens=192))
    for engine in (roomy, new_engine(kind, max_num_batched_tokens=1), cramped):
        assert together(engine, requests) == expected
    assert cramped.scheduler.stats.preemptions
    again = run(roomy, requests)
    assert list(map(bits, again)) == expected
    assert any(completion.cached_tokens for completion in again)


@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_each_of_ten_turns_recomputes_at_most_64_tokens_of_an_earlier_prompt(new_engine, drops_reasoning):
    engine = new_engine(KIND, snapshot_gb=4.5 * STATE_BYTES / 1e9)
    history = tokens(50, 99)
    generation_prompt = tokens(4, 98)
    for turn in range(10):
        prompt = [*history, *tokens(3 + 3 * turn, turn)]
        asked = request_for(prompt + generation_prompt, 70)
        (answer,) = run(engine, [asked])
        if turn:
            assert answer.cached_tokens >= len(history) - (10 + 64 if drops_reasoning else 16)
        history = prompt + (output_ids(answer)[60:] if drops_reasoning else generation_prompt + output_ids(answer))
    assert [bits(answer)] == alone(new_engine(KIND, enable_prefix_caching=False), [asked])


def test_the_third_chat_with_a_system_prompt_starts_where_the_second_diverged_from_the_first(new_engine):
    engine = new_engine(KIND)
    chats = [request_for([*tokens(403), *tokens(200, seed)]) for seed in range(1, 6)]
    completions = run(engine, chats[:1]) + run(engine, chats[1:])
    assert [completion.cached_tokens for completion in completions] == [0, 0, 400, 400, 400]
    assert list(map(bits, completions)) == alone(new_engine(KIND, enable_prefix_caching=False), chats)


def test_the_choices_of_one_prompt_compute_it_once(new_engine):
    choices = [replace(request(300), sampling=Sampling(1.0, seed=1, choice=choice)) for choice in range(3)]
    assert [completion.cached_tokens for completion in run(new_engine(KIND), choices)] == [0, 256, 256]


def test_snapshots_keep_to_their_budget_among_ten_times_as_many_chats(new_engine):
    engine = new_engine(KIND, snapshot_gb=6.5 * STATE_BYTES / 1e9, max_num_seqs=4)
    run(engine, [request(70, seed, max_tokens=20) for seed in range(60)])
    assert sum(tensor.nbytes for tensor in engine.executor.runner.cache[0].tensors) == (4 + 6) * STATE_BYTES
    assert run(engine, [request(70, 59)])[0].cached_tokens == 32


def test_only_as_many_sequences_run_as_have_room_for_their_states(new_engine, monkeypatch):
    monkeypatch.setattr("latentserve.service.engine.machine.free_memory", lambda device: 24 * STATE_BYTES)
    engine = new_engine(KIND)
    assert engine.scheduler.max_num_seqs == 6
    assert engine.executor.runner.pages.states == 6 + 3


def test_an_answer_of_draft_tokens_leaves_a_right_snapshot(new_engine, monkeypatch):
    plain = new_engine(KIND, speculative_tokens=0, enable_prefix_caching=False)
    first = request(20, max_tokens=90)
    (text,) = whole_texts([first], run(plain, [first]))
    propose_from(monkeypatch, [text], error_rate=0.1)
    engine = always_speculating(new_engine(KIND))
    run(engine, [first])
    second = request_for([*text, 5, 6])
    (answer,) = run(engine, [second])
    assert answer.cached_tokens == 96
    assert [bits(answer)] == alone(plain, [second])
    assert engine.speculator.num_accepted_tokens > 40


def test_a_draft_token_with_nan_logits_costs_the_state_and_not_the_answer(new_engine, monkeypatch):
    requests = [request(40, max_tokens=30)]
    expected = alone(new_engine(KIND, speculative_tokens=0), requests)
    propose_from(monkeypatch, whole_texts(requests, expected))
    engine = always_speculating(new_engine(KIND))
    execute = engine.executor.runner.execute
    spoiled = []

    def spoil_steps_with_drafts(plan):
        output = execute(plan)
        (sampled,) = output.sampled
        if len(sampled) > 1:
            spoiled.append(sampled)
            sampled = [token._replace(logprob=math.nan) for token in sampled]
        return output._replace(sampled=[sampled])

    engine.executor.runner.execute = spoil_steps_with_drafts
    assert alone(engine, requests) == expected
    assert len(spoiled) == 1


def test_a_hybrid_draft_model_rolls_back_its_rejected_tokens(checkpoint):
    """It is the served model itself, so its draft tokens are right but for those that the request bars."""
    folder = str(checkpoint(KIND))
    plain = Engine.load(folder, kv_cache_tokens=512, threads=1)
    engine = always_speculating(Engine.load(folder, draft_model=folder, kv_cache_tokens=512, threads=1))
    (unbiased,) = run(plain, [request(20, max_tokens=200)])
    barred = dict.fromkeys(output_ids(unbiased)[::3], -math.inf)
    requests = [request(20, max_tokens=120, sampling=Sampling(logit_bias=barred))]
    propose = engine.draft_model.propose
    drafted_after = {}

    def note_drafts(targets):
        drafts = propose(targets)
        for target, draft in drafts.items():
            drafted_after[tuple(engine.draft_model.states[target].sequence.token_ids[:-1])] = draft.id
        return drafts

    engine.draft_model.propose = note_drafts
    assert alone(engine, requests) == alone(plain, requests)
    assert 0 < engine.speculator.num_accepted_tokens < engine.speculator.num_draft_tokens
    greedy = run(plain, [request_for(text, 1) for text in drafted_after])
    assert [completion.tokens[0].id for completion in greedy] == list(drafted_after.values())


@pytest.mark.parametrize("mask", sorted(MASKS.keys() - RECURRENT_MASKS))
def test_a_mask_that_a_recurrence_cannot_honour_is_refused(new_engine, mask):
    with pytest.raises(RequestError, match=r"recurrent layers.*only the causal and documents masks"):
        new_engine(KIND).check(request(40, mask=mask))


def test_documents_are_known_however_they_are_written():
    assert masks.dense(masks.documents(6, [2, 5]).visible(0, 6)).document_starts >= {0, 2, 5}
