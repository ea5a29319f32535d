import math
from dataclasses import replace

import numpy as np
import pytest

from latentserve.kernels import masks
from latentserve.model.decoder import Decoder
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import Request, Sampling
from tests.service.requests import alone, bits, request, run, tokens


def hit_after(new_engine, first, second):
    engine = new_engine()
    run(engine, [first])
    (completion,) = run(engine, [second])
    assert [bits(completion)] == alone(new_engine(), [second])
    return completion.cached_tokens


def test_a_prompt_cached_to_its_last_token_runs_that_token_again(new_engine):
    assert hit_after(new_engine, request(48), request(48)) == 47


def test_a_second_turn_reuses_the_first_answer(new_engine):
    first = request(20, max_tokens=30)
    answer = [token.id for token in run(new_engine(), [first])[0].tokens]
    assert hit_after(new_engine, first, Request([*first.prompt, *answer, 5, 6], 4)) == 48


@pytest.mark.parametrize(
    ("change", "hit"),
    [
        ({"mask": masks.documents(60, [0, 40])}, 32),
        ({"mask": masks.window(20)}, 16),
        ({"mask": masks.bidirectional(60, [[30, 40]])}, 16),
        ({"positions": np.arange(60) * 2}, 0),
    ],
)
def test_another_mask_or_other_positions_hit_only_what_they_leave_alone(new_engine, change, hit):
    assert hit_after(new_engine, request(60), replace(request(60), **change)) == hit


def test_no_hit_inside_a_span_whose_last_token_changed(new_engine):
    first = replace(request(60), mask=masks.bidirectional(60, [[20, 50]]))
    assert hit_after(new_engine, first, replace(first, prompt=[*tokens(49), 1, *tokens(60)[50:]])) == 16


@pytest.mark.parametrize(("first", "second", "hit"), [(0, 5, 47), (None, 0, 0), (0, 6, 0), (0, None, 48)])
def test_a_scoring_hit_ends_where_the_kept_scores_do(new_engine, first, second, hit):
    assert hit_after(new_engine, request(50, prompt_logprobs=first), request(60, prompt_logprobs=second)) == hit


def test_continuations_sent_together_score_their_context_once(new_engine):
    requests = [Request([*tokens(64), end, end], 0, prompt_logprobs=1) for end in range(4)]
    assert [completion.cached_tokens for completion in run(new_engine(), requests)] == [0, 63, 63, 63]


def test_a_short_request_behind_a_long_prompt_starts_at_once(new_engine):
    engine, short = new_engine(max_num_batched_tokens=32), request(10, seed=1)
    engine.add(request(1000))
    engine.step()
    engine.add(short)
    assert [event.request for event in engine.step()] == [short]


def test_the_context_and_the_last_position_end_an_answer(new_engine):
    late = request(4, max_tokens=10**6, positions=np.arange(1017, 1021))
    completions = run(new_engine(kv_cache_tokens=40), [request(30, max_tokens=10**6), request(40), late])
    assert [(len(one.tokens), one.finish_reason) for one in completions] == [
        (10, "length"),
        (0, "length"),
        (3, "length"),
    ]


def test_a_prompt_that_can_never_fit_is_refused(new_engine):
    with pytest.raises(RequestError, match="41 tokens and the context holds 40"):
        new_engine(kv_cache_tokens=40).generate([request(41)])


def test_cuts_too_far_apart_are_refused(new_engine):
    engine = new_engine()
    engine.max_model_len = 8192
    with pytest.raises(RequestError, match="4097 tokens together"):
        engine.check(Request([5] * 5000, mask=masks.bidirectional(5000, [[3, 4100]])))


def test_a_sparse_model_refuses_a_mask_for_each_head(new_engine):
    with pytest.raises(RequestError, match="sparse"):
        new_engine("v32").check(Request([5] * 6, mask=masks.dense(np.random.default_rng(0).random((3, 6, 6)) < 0.5)))


def test_nan_logits_fail_their_own_request_alone(new_engine):
    engine, others = new_engine(), [request(20, 1), request(30, 2)]
    poisoned = request(16)
    run(engine, [poisoned])
    (entry,) = engine.scheduler.kv_cache.full.pool.cached.values()
    engine.executor.runner.cache[0].rows[entry.page] = math.nan
    failed, *rest = run(engine, [request(20), *others])
    assert (failed.finish_reason, "NaN" in failed.error) == ("error", True)
    assert list(map(bits, rest)) == alone(new_engine(), others)


def test_scoring_makes_few_rows_of_logits_at_a_time(new_engine, monkeypatch):
    sizes, logits = [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda *given, out: sizes.append(len(given[1])) or logits(*given, out))
    run(new_engine(), [request(1024, prompt_logprobs=0)])
    assert (sum(sizes), max(sizes)) == (1024, 64)


def test_end_tokens_stop_an_answer_unless_ignored(new_engine):
    ending = Request([5], 3, Sampling(logit_bias={2: 100}))
    stopped, ignored = run(new_engine(), [ending, replace(ending, ignore_eos=True)])
    assert [(len(one.tokens), one.text, one.finish_reason) for one in (stopped, ignored)] == [
        (1, "", "stop"),
        (3, "", "length"),
    ]


@pytest.mark.parametrize("options", [{"prefill_form": "expanded"}, {"cache_write": "spliced"}], ids=str)
def test_the_other_forms_give_the_same_answers(checkpoint, new_engine, options):
    engine = Engine.load(str(checkpoint("dense")), dtype="float32", threads=1, max_num_batched_tokens=24, **options)
    requests = [request(50), request(20, 1, "documents"), request(40, 2, "dense")]
    for actual, expected in zip(run(engine, requests), run(new_engine(dtype="float32"), requests), strict=True):
        assert [t.logprob for t in actual.tokens] == pytest.approx([t.logprob for t in expected.tokens], abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"prompt": "text"}, "prompt"),
        ({"prompt": [1.5]}, "prompt"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"sampling": Sampling(math.nan)}, "temperature"),
        ({"sampling": Sampling(1, min_p=2)}, "min_p"),
    ],
)
def test_the_library_names_a_bad_field(new_engine, fields, name):
    with pytest.raises(RequestError) as refusal:
        new_engine().generate([Request(**{"prompt": [5]} | fields)])
    assert refusal.value.field == name


def test_the_library_takes_a_lone_stop_string_and_plain_lists(new_engine):
    engine = new_engine()
    (plain,) = engine.generate([Request([5, 6], 20)])
    loose = Request([5, 6], 20, stop=f"{plain.text}!", stop_token_ids=[319], positions=[0, 1])
    assert engine.generate([loose])[0].text == plain.text
    next(unfinished := engine.stream([loose]))
    with pytest.raises(RuntimeError, match="still open"):
        engine.generate([loose])
    unfinished.close()
