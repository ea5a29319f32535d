import math
import random
import shutil
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from latentserve.model.errors import ModelError
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.grammar.matcher import GrammarCompiler
from latentserve.service.engine.request import Request, Sampling
from latentserve.service.engine.spec_decode.ngram import NgramProposer
from latentserve.service.engine.spec_decode.speculator import StepCostModel
from tests.model.checkpoints import write_sentencepiece
from tests.service.requests import MASKS, alone, bits, request, run, tokens

SAMPLINGS = [
    Sampling(),
    Sampling(1.0, seed=1),
    Sampling(0.7, top_p=0.9, seed=2, repetition_penalty=1.3, frequency_penalty=0.5, logit_bias={7: 3.0}),
]
SCHEMA = {
    "type": "object",
    "properties": {"the river through the city": {"enum": ["the Seine", "the other"]}, "n": {"type": "integer"}},
    "required": ["the river through the city", "n"],
    "additionalProperties": False,
}


class FreeRows(StepCostModel):
    """So that what is guessed does not depend on the clock."""

    def ratio(self, rows, plain_rows):
        return 1.0

    def is_worth_recording(self, shape, gain):
        return True


def eager(engine):
    engine.speculator.costs, engine.pacer.prefill_limit = FreeRows(1), None
    engine.speculator._draft_model_cost = lambda: 0.0
    return engine


def guess_from(monkeypatch, texts, wrong=0.0, wrong_token=None):
    """A guesser that knows each answer, and gets some share of its tokens wrong on purpose."""
    chance = random.Random(0)

    def continuation(self, so_far):
        text = next((text for text in texts if text[: len(so_far)] == so_far), [])
        for token in [*text[len(so_far) :], 5, 6, 7]:
            yield (wrong_token or (token + 1) % 300 if chance.random() < wrong else token), 32

    monkeypatch.setattr(NgramProposer, "propose", continuation)


def grammar_for(engine):
    from latentserve.service.api.core.structured_outputs import Structure, grammar_source  # not on a bare GPU host

    compiler = GrammarCompiler(engine.tokenizer, engine.decoder.spec.vocab_size, engine.end_tokens)
    structure = Structure.of_schema(SCHEMA, "")
    return compiler.compile(grammar_source(f"start: {structure.rule}", structure), "schema")


@pytest.mark.parametrize(
    ("kind", "options"),
    [("mrope", {}), ("window", {}), ("v32", {}), ("qwen3_moe", {"quantization": "int4", "kv_cache_dtype": "int8"})],
)
def test_any_guesser_gives_the_plain_answer(new_engine, kind, options):
    plain = new_engine(kind, speculative_tokens=0, enable_prefix_caching=False, **options)
    grammar, totals = grammar_for(plain), {"accepted": 0, "rejected": 0, "preempted": 0, "cached": 0}

    @st.composite
    def requests(draw):
        length = draw(st.sampled_from([1, 15, 16, 33, 48]))
        fields = {
            "seed": draw(st.integers(0, 1)),
            "mask": draw(st.sampled_from(list(MASKS))),
            "max_tokens": draw(st.sampled_from([1, 2, 19, 45])),
            "sampling": draw(st.sampled_from(SAMPLINGS)),
            "top_logprobs": draw(st.integers(0, 2)),
            "prompt_logprobs": draw(st.sampled_from([None, 1])),
            "positions": draw(st.sampled_from([None, np.arange(length) * 2])),
            "stop": draw(st.sampled_from([(), ("e", "th")])),
            "stop_token_ids": draw(st.sampled_from([(), range(40, 60)])),
            "grammar": draw(st.sampled_from([None, None, grammar])),
        }
        return request(length, **fields)

    @settings(max_examples=25)
    @example([request(15, seed, max_tokens=45) for seed in range(3)], 0.2, 7)  # too few pages, so one is preempted
    @given(st.lists(requests(), min_size=1, max_size=4), st.sampled_from([0, 0.2, 1]), st.sampled_from([7, 9, 64]))
    def check(asked, wrong, pages):
        expected = alone(plain, asked)
        texts = [[*one.prompt, *(token.id for token in answer[0])] for one, answer in zip(asked, expected, strict=True)]
        engine = eager(new_engine(kind, kv_cache_tokens=16 * pages, **options))
        # A longer prompt would read any wrong row that had been offered to the prefix cache.
        sequels = [Request(text, 2) for text in texts]
        with pytest.MonkeyPatch.context() as monkeypatch:
            guess_from(monkeypatch, texts, wrong)
            assert list(map(bits, run(engine, asked))) == expected
            later = run(engine, sequels)
            assert list(map(bits, later)) == alone(plain, sequels)
        totals["accepted"] += engine.speculator.num_accepted_tokens
        totals["rejected"] += engine.speculator.num_draft_tokens - engine.speculator.num_accepted_tokens
        totals["preempted"] += engine.scheduler.stats.preemptions
        totals["cached"] += sum(completion.cached_tokens for completion in later)

    check()
    assert all(totals.values()), totals


@pytest.mark.parametrize("name", ["reference", "triton"])
def test_the_other_backends_speculate(checkpoint, monkeypatch, ordered_triton, name):
    asked = request(5, max_tokens=6)
    plain, engine = (
        Engine.load(checkpoint("dense"), attention_backend=name, kv_cache_tokens=64, speculative_tokens=most)
        for most in (0, None)
    )
    expected = run(plain, [asked])[0].tokens
    guess_from(monkeypatch, [[*asked.prompt, *(token.id for token in expected)]])
    events = list(eager(engine).stream([asked]))
    assert [event.guessed for event in events] == [False, True, True, True, False, False]
    assert [event.token.id for event in events] == [token.id for token in expected]
    assert name == "reference" or [event.token for event in events] == expected


def test_the_flag_bounds_each_streams_guesses(new_engine, monkeypatch):
    asked = request(5, max_tokens=10)
    guess_from(monkeypatch, [[*asked.prompt, *(token.id for token in alone(new_engine(), [asked])[0][0])]])
    events = eager(new_engine(speculative_tokens=2)).stream([asked])
    assert "".join("-g"[event.guessed] for event in events) == "-gg-gg-gg-"


def test_a_wrong_guess_of_nan_fails_nothing(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("low_rank"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][319] = math.nan
    save_file(tensors, folder / "model.safetensors")
    engine, asked = eager(Engine.load(folder, kv_cache_tokens=64)), request(5, sampling=Sampling(logit_bias={319: -99}))
    expected = alone(Engine.load(folder, kv_cache_tokens=64, speculative_tokens=0), [asked])
    guess_from(monkeypatch, [], wrong=1, wrong_token=319)
    assert alone(engine, [asked]) == expected


def test_tokens_that_a_grammar_forces_are_guessed(new_engine):
    engine = eager(new_engine())
    longest_first = {token: 9.0 * len(engine.tokenizer.token_bytes(token)) for token in range(300)}
    longest_first[engine.tokenizer.encode("\\")[0]] = -100  # which would open an escape
    events = list(engine.stream([Request([5], 40, Sampling(logit_bias=longest_first), grammar=grammar_for(engine))]))
    assert "r through the city" in "".join(event.text for event in events if event.guessed)


def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose", lambda *_: iter(()))
    plain = Engine.load(checkpoint("llama"), kv_cache_tokens=256, speculative_tokens=0)
    engine = eager(Engine.load(checkpoint("llama"), kv_cache_tokens=256, draft_model=checkpoint("llama")))
    engine.warm_up()
    engine.draft_model.runner.cache[0].rows.fill_(math.nan)
    # Later ones start on cached pages, and on pages that others have used.
    for asked in ([request(40, max_tokens=30)], [request(50 + i, i % 2, max_tokens=40) for i in range(4)]) * 2:
        before = eager(engine).speculator.num_draft_tokens
        assert list(map(bits, run(engine, asked))) == alone(plain, asked)
        assert engine.speculator.num_accepted_tokens == engine.speculator.num_draft_tokens > before + 10


def test_a_draft_of_another_family_changes_no_bit(checkpoint):
    engine = eager(Engine.load(checkpoint("experts"), kv_cache_tokens=160, draft_model=checkpoint("qwen2")))
    asked = [request(20 + 9 * i, i % 2, list(MASKS)[i], 30, sampling=SAMPLINGS[i % 3]) for i in range(6)]
    plain = Engine.load(checkpoint("experts"), kv_cache_tokens=160, speculative_tokens=0)
    assert list(map(bits, run(engine, asked))) == alone(plain, asked)
    assert engine.speculator.num_draft_tokens > engine.speculator.num_accepted_tokens


def test_a_draft_with_another_tokenizer_is_refused(checkpoint, tmp_path):
    other = write_sentencepiece(shutil.copytree(checkpoint("llama"), tmp_path / "other"))
    with pytest.raises(ModelError, match=r"draft model .*other has another tokenizer .* token 0 is '<unk>'"):
        Engine.load(checkpoint("dense"), draft_model=other)


def test_lookup_takes_the_longest_match_and_then_the_latest():
    def guesses(text):
        return list(islice(NgramProposer().propose(text), 4))

    assert guesses([1, 2, 3, 4, 9, 3, 5, 1, 2, 3]) == [(4, 3), (9, 4), (3, 5), (5, 6)]
    assert guesses([3, 4, 3, 5, 3]) == [(5, 1), (3, 2), (5, 3), (3, 4)]
    assert guesses([1, 2, 3]) == []


@pytest.mark.parametrize("step", [1, 7, 300])
def test_lookup_finds_a_far_match_however_the_tokens_came(step):
    text, lookup = [*tokens(1000), *tokens(1000, seed=1), *tokens(20)[10:]], NgramProposer()
    for end in range(5, len(text), step):
        next(lookup.propose(text[:end]), None)
    assert next(lookup.propose(text)) == (tokens(21)[20], 10)


def test_row_costs_are_learned_through_drift_and_a_stall():
    costs, true = StepCostModel(12), {1: 1, 2: 1.35, 4: 2.1}
    for step in range(120):
        rows = (1, 2, 1, 4)[step % 4]
        costs.observe(rows, 1, rows, true[rows] * 1.005**step * (30 if step == 50 else 1))
    assert [costs.ratio(rows, 1) for rows in true] == pytest.approx(list(true.values()), rel=0.04)


def test_a_new_shape_waits_until_it_would_have_paid():
    costs = StepCostModel(12)
    assert [costs.is_worth_recording("small", 0.6) for _ in range(3)] == [False, False, True]
    assert costs.is_worth_recording("large", 4)


def test_costly_rows_or_a_run_of_misses_stop_the_guessing(new_engine, monkeypatch):
    guess_from(monkeypatch, [], wrong=1)
    missing, costly = new_engine(), new_engine()
    missing.speculator.costs.ratio = lambda rows, plain: 1 + 0.2 * (rows - plain)
    costly.speculator.costs.ratio = lambda rows, plain: rows / plain
    run(missing, [asked := request(5, max_tokens=100)])
    so_far = missing.speculator.num_draft_tokens
    run(missing, [replace(asked, max_tokens=300)])
    run(costly, [asked])
    assert 0 < so_far <= missing.speculator.num_draft_tokens - so_far < 2 * so_far
    assert costly.speculator.num_draft_tokens == 0
