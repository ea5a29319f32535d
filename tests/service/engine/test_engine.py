"""How answers end and fail, and which requests are refused."""

import math
from dataclasses import replace

import numpy as np
import pytest

from latentserve.kernels import masks
from latentserve.model.decoder import Decoder
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.request import Request, RequestError, Sampling
from tests.service.requests import alone, bits, request, run


def test_a_short_request_behind_a_long_prompt_starts_at_once(new_engine):
    engine = new_engine(max_num_batched_tokens=32)
    engine.add(request(1000))
    engine.step()
    short = request(10, seed=1)
    engine.add(short)
    assert [event.request for event in engine.step()] == [short]


def test_the_context_and_the_last_position_end_an_answer(new_engine):
    late = request(4, max_tokens=10**6, positions=np.arange(1017, 1021))
    completions = run(new_engine(kv_cache_tokens=40), [request(30, max_tokens=10**6), request(40), late])
    assert [len(completion.tokens) for completion in completions] == [10, 0, 3]
    assert {completion.finish_reason for completion in completions} == {"length"}


def test_end_tokens_stop_an_answer_unless_ignored(new_engine):
    ending = Request([5], 3, Sampling(logit_bias={2: 100}))
    stopped, ignored = run(new_engine(), [ending, replace(ending, ignore_eos=True)])
    assert (len(stopped.tokens), stopped.text, stopped.finish_reason) == (1, "", "stop")
    assert (len(ignored.tokens), ignored.text, ignored.finish_reason) == (3, "", "length")


def test_nan_logits_fail_their_own_request_alone(new_engine):
    engine = new_engine()
    run(engine, [request(16)])
    (entry,) = engine.scheduler.kv_cache.full.pool.cached.values()
    engine.executor.runner.cache[0].rows.scales[entry.page] = math.nan
    others = [request(20, 1), request(30, 2)]
    failed, *served = run(engine, [request(20), *others])
    assert failed.finish_reason == "error"
    assert "NaN" in failed.error
    assert list(map(bits, served)) == alone(new_engine(), others)


def test_a_bias_that_forbids_every_token_fails_only_its_own_request(new_engine):
    nothing = Sampling(1.0, logit_bias=dict.fromkeys(range(320), -math.inf))
    failed, served = new_engine().generate([request(5, sampling=nothing), request(5)])
    assert (failed.finish_reason, served.finish_reason) == ("error", "length")


def test_scoring_makes_few_rows_of_logits_at_a_time(new_engine, monkeypatch):
    row_counts = []
    logits = Decoder.logits

    def count_rows(decoder, hidden, *arguments, **keywords):
        row_counts.append(len(hidden))
        return logits(decoder, hidden, *arguments, **keywords)

    monkeypatch.setattr(Decoder, "logits", count_rows)
    run(new_engine(), [request(1024, prompt_logprobs=0)])
    assert (sum(row_counts), max(row_counts)) == (1024, 64)


@pytest.mark.parametrize("options", [{"prefill_form": "expanded"}, {"cache_write": "spliced"}], ids=str)
def test_the_other_forms_of_mla_give_the_same_answers(checkpoint, new_engine, options):
    def logprobs(engine):
        return [token.logprob for completion in run(engine, requests) for token in completion.tokens]

    requests = [request(50), request(20, 1, "documents"), request(40, 2, "dense")]
    engine = Engine.load(str(checkpoint("dense")), dtype="float32", threads=1, max_num_batched_tokens=24, **options)
    assert logprobs(engine) == pytest.approx(logprobs(new_engine(dtype="float32")), abs=1e-4)


def test_a_prompt_that_can_never_fit_is_refused(new_engine):
    with pytest.raises(RequestError, match="41 tokens and the context holds 40"):
        new_engine(kv_cache_tokens=40).generate([request(41)])


def test_a_bidirectional_span_past_the_limit_is_refused(new_engine):
    engine = new_engine()
    engine.max_model_len = 8192
    with pytest.raises(RequestError, match="4097 tokens together"):
        engine.check(Request([5] * 5000, mask=masks.bidirectional(5000, [[3, 4100]])))


def test_a_sparse_model_refuses_a_mask_for_each_head(new_engine):
    by_head = masks.dense(np.random.default_rng(0).random((3, 6, 6)) < 0.5)
    with pytest.raises(RequestError, match="sparse"):
        new_engine("v32").check(Request([5] * 6, mask=by_head))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": "text"}, "prompt"),
        ({"prompt": [1.5]}, "prompt"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"sampling": Sampling(math.nan)}, "temperature"),
        ({"sampling": Sampling(temperature=None)}, "temperature"),
        ({"sampling": Sampling(1, min_p=2)}, "min_p"),
        ({"sampling": Sampling(1.0, top_k=2.5)}, "top_k"),
        ({"sampling": Sampling(logit_bias={5: math.inf})}, "logit_bias"),
        ({"sampling": Sampling(logit_bias={5: math.nan})}, "logit_bias"),
        ({"positions": [[0, 0], [1, 1]]}, "positions"),
        ({"positions": [0.5, 1.5]}, "positions"),
        ({"prompt_logprobs": math.inf}, "prompt_logprobs"),
        ({"return_prompt_ranks": True}, "return_prompt_ranks"),
        ({"stop": [""]}, "stop"),
        ({"mask": np.ones((2, 2), bool)}, "mask"),
    ],
)
def test_a_refusal_names_the_bad_field(new_engine, fields, named):
    with pytest.raises(RequestError) as refusal:
        new_engine().generate([Request(**{"prompt": [5, 6]} | fields)])
    assert refusal.value.field == named


def test_a_request_may_have_a_lone_stop_string_and_plain_lists(new_engine):
    engine = new_engine()
    (plain,) = engine.generate([Request([5, 6], 20)])
    loose = Request([5, 6], 20, stop=f"{plain.text}!", stop_token_ids=[319], positions=[0, 1])
    assert engine.generate([loose])[0].text == plain.text


def test_only_one_stream_is_open_at_a_time(new_engine):
    engine = new_engine()
    unfinished = engine.stream([request(2)])
    next(unfinished)
    with pytest.raises(RuntimeError, match="still open"):
        engine.generate([request(2)])
    unfinished.close()
