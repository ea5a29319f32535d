"""Hybrid models in the engine: a state for each sequence, and snapshots of it."""

import math
from dataclasses import replace

import pytest

from latentserve.kernels import masks
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Request, RequestError, Sampling
from tests.service.requests import MASKS, RECURRENT_MASKS, alone, bits, mixed_requests, request, run, tokens
from tests.service.test_speculation import eager, guess_from

KIND = "qwen3_5_text"
STATE_BYTES = 4 * (3 * (2 * 2 * 10 + 4 * 18) + 4 * 2 * 10 * 16)


def asking(prompt, max_tokens=2):
    return Request(prompt, max_tokens, ignore_eos=True)


def ids(completion):
    return [token.id for token in completion.tokens]


@pytest.mark.parametrize("kind", ["lfm2", "kimi_linear"])
def test_alone_together_warm_preempted_and_a_token_at_a_time(new_engine, kind):
    requests = [*(request(20, seed, max_tokens=60) for seed in (5, 6, 7)), *mixed_requests(16, RECURRENT_MASKS)]
    expected = alone(new_engine(kind, enable_prefix_caching=False), requests)
    engine, cramped = new_engine(kind, threads=2), new_engine(kind, kv_cache_tokens=192)
    cramped.pacer.prefill_limit = None
    for one in (engine, new_engine(kind, max_num_batched_tokens=1), cramped, engine):
        assert list(map(bits, completions := run(one, requests))) == expected
    assert cramped.scheduler.stats.preemptions and any(completion.cached_tokens for completion in completions)


@pytest.mark.parametrize("dropped", [0, 60], ids=["whole answers", "template drops reasoning"])
def test_each_of_ten_turns_runs_again_at_most_64_tokens_that_an_earlier_prompt_held(new_engine, dropped):
    engine, history, opening = new_engine(KIND, snapshot_gb=4.5 * STATE_BYTES / 1e9), tokens(50, 99), tokens(4, 98)
    for turn in range(10):
        held, prompt = len(history), [*history, *tokens(3 + 3 * turn, turn)]
        (answer,) = run(engine, [asked := asking(prompt + opening, 70)])
        assert turn == 0 or answer.cached_tokens >= held - (10 + 64 if dropped else 16)
        history = prompt + (opening + ids(answer))[dropped and dropped + 4 :]
    assert [bits(answer)] == alone(new_engine(KIND, enable_prefix_caching=False), [asked])


def test_the_third_chat_with_a_system_prompt_starts_where_the_second_parted_from_the_first(new_engine):
    engine, chats = new_engine(KIND), [asking([*tokens(403), *tokens(200, seed)]) for seed in range(1, 6)]
    completions = run(engine, chats[:1]) + run(engine, chats[1:])
    assert [one.cached_tokens for one in completions] == [0, 0, 400, 400, 400]
    assert list(map(bits, completions)) == alone(new_engine(KIND, enable_prefix_caching=False), chats)


def test_choices_of_one_prompt_read_it_once(new_engine):
    choices = [replace(request(300), sampling=Sampling(1.0, seed=1, choice=choice)) for choice in range(3)]
    assert [one.cached_tokens for one in run(new_engine(KIND), choices)] == [0, 256, 256]


def test_snapshots_keep_to_their_budget_among_ten_times_as_many_chats(new_engine):
    engine = new_engine(KIND, snapshot_gb=6.5 * STATE_BYTES / 1e9, max_num_seqs=4)
    run(engine, [request(70, seed, max_tokens=20) for seed in range(60)])
    assert sum(tensor.nbytes for tensor in engine.executor.runner.cache[0].tensors) == (4 + 6) * STATE_BYTES
    assert run(engine, [request(70, 59)])[0].cached_tokens == 32


def test_seats_are_as_many_as_have_room_for_their_states(new_engine, monkeypatch):
    monkeypatch.setattr("latentserve.service.engine.machine.free_memory", lambda device: 24 * STATE_BYTES)
    engine = new_engine(KIND)
    assert (engine.scheduler.max_num_seqs, engine.executor.runner.pages.states) == (6, 6 + 3)


def test_an_answer_of_guessed_tokens_leaves_a_right_snapshot(new_engine, monkeypatch):
    plain, first = new_engine(KIND, speculative_tokens=0, enable_prefix_caching=False), request(20, max_tokens=90)
    text = [*first.prompt, *ids(run(plain, [first])[0])]
    guess_from(monkeypatch, [text], wrong=0.1)
    run(engine := eager(new_engine(KIND)), [first])
    (again,) = run(engine, [second := asking([*text, 5, 6])])
    assert (again.cached_tokens, [bits(again)]) == (
        96,
        alone(plain, [second]),
    ) and engine.speculator.num_accepted_tokens > 40


def test_a_guess_whose_logits_are_nan_costs_the_state_and_not_the_answer(new_engine, monkeypatch):
    (expected,) = run(new_engine(KIND, speculative_tokens=0), [asked := request(40, max_tokens=30)])
    guess_from(monkeypatch, [[*asked.prompt, *ids(expected)]])
    engine = eager(new_engine(KIND))
    real, spoiled = engine.executor.runner.execute, []

    def spoiling(*arguments):
        predicted = real(*arguments)
        spoiled.extend(one for one in predicted if len(one) > 1)
        return [[token._replace(logprob=math.nan) for token in one] if len(one) > 1 else one for one in predicted]

    engine.executor.runner.execute = spoiling
    assert bits(run(engine, [asked])[0]) == bits(expected) and len(spoiled) == 1


def test_a_hybrid_draft_goes_back_over_its_wrong_guesses(checkpoint):
    """It is the served model itself, so its guesses are right but for the token that is barred."""
    folder, settings = str(checkpoint(KIND)), {"kv_cache_tokens": 512, "threads": 1}
    engine, plain = eager(Engine.load(folder, draft_model=folder, **settings)), Engine.load(folder, **settings)
    barred = dict.fromkeys(ids(run(plain, [request(20, max_tokens=200)])[0])[::3], -math.inf)
    asked = request(20, max_tokens=120, sampling=Sampling(logit_bias=barred))
    (answer,), guess, drafted = run(plain, [asked]), engine.draft_model.propose, {}

    def noting(sequences):
        for sequence, own in (guesses := guess(sequences)).items():
            drafted[tuple(engine.draft_model.states[sequence].sequence.token_ids[:-1])] = own.id
        return guesses

    engine.draft_model.propose = noting
    assert bits(run(engine, [asked])[0]) == bits(answer)
    assert 0 < engine.speculator.num_accepted_tokens < engine.speculator.num_draft_tokens
    assert [ids(one)[0] for one in run(plain, [asking(text, 1) for text in drafted])] == list(drafted.values())


@pytest.mark.parametrize("kind", sorted(MASKS.keys() - RECURRENT_MASKS))
def test_a_mask_that_a_recurrence_cannot_honour_is_refused(new_engine, kind):
    with pytest.raises(RequestError, match=r"recurrent layers.*only the causal and documents masks"):
        new_engine(KIND).check(request(40, mask=kind))


def test_documents_are_known_however_they_are_written():
    assert masks.dense(masks.documents(6, [2, 5]).visible(0, 6)).document_starts >= {0, 2, 5}
