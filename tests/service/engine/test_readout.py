"""Hidden states, logits, ranks and the logprobs of chosen tokens. `mixed_requests` has them in the same-bits tests."""

from dataclasses import replace

import pytest
import torch

from latentserve.kernels import masks
from latentserve.service.engine.request import Request, Sampling
from tests.model.adapters import trained
from tests.model.checkpoints import load_oracle, oracle_logprobs
from tests.service.engine.speculation import always_speculating, propose_from
from tests.service.requests import alone, bits, load_engine, output_ids, request, run, together, tokens, whole_texts

BOTH = {"return_hidden_states": True, "return_logits": True}


def assert_as_in(model, completion):
    ids_run = [*completion.request.prompt, *output_ids(completion)[:-1]]
    expected = model(torch.tensor([ids_run]), output_hidden_states=True, use_cache=False)
    torch.testing.assert_close(completion.hidden_states, expected.hidden_states[-1][0], atol=1e-3, rtol=0)
    torch.testing.assert_close(completion.logits, expected.logits[0], atol=1e-3, rtol=0)


# Granite and MiniCPM scale their logits, Gemma caps them and offsets its norms' weights, and Qwen3-Next is recurrent.
@pytest.mark.parametrize("kind", ["dense", "granite", "minicpm3", "gemma4_text", "qwen3_next"])
def test_rows_are_transformers_whatever_the_sampler_adds(new_engine, checkpoint, kind):
    sampling = Sampling(0.7, seed=1, repetition_penalty=1.5, logit_bias={7: 3.0})
    engine = new_engine(kind, dtype="float32", max_num_batched_tokens=24, max_num_seqs=4)
    for completion in run(engine, [request(50, max_tokens=count, sampling=sampling, **BOTH) for count in (0, 1, 5)]):
        assert_as_in(load_oracle(checkpoint(kind)), completion)


def test_rows_are_pefts_with_an_adapter_that_replaces_the_final_norm(checkpoint, tmp_path):
    folder = checkpoint("llama")
    tuned = trained(folder, tmp_path, target_modules=["q_proj", "lm_head"], modules_to_save=["model.norm"])
    engine = load_engine(folder, dtype="float32", lora=[f"a={tmp_path}"])
    adapted, plain = run(engine, [request(20, adapter="a", **BOTH), request(20, **BOTH)])
    assert_as_in(tuned, adapted)
    assert_as_in(load_oracle(folder), plain)


@pytest.mark.parametrize("kind", ["dense", "gemma3_text", "qwen3_next"])
def test_a_cached_prompt_is_run_again_and_gives_the_same_bits(new_engine, kind):
    asked = request(100, **BOTH)
    engine = new_engine(kind)
    assert [completion.cached_tokens > 0 for completion in run(engine, [request(100)] * 2)] == [False, True]
    (completion,) = run(engine, [asked])
    assert completion.cached_tokens == 0
    assert [bits(completion)] == alone(new_engine(kind, enable_prefix_caching=False), [asked])


def test_generated_rows_equal_a_prompts(new_engine):
    (generated,) = run(new_engine(), [request(20, max_tokens=30, **BOTH)])
    (read,) = run(new_engine(), [Request([*tokens(20), *output_ids(generated)[:-1]], 0, **BOTH)])
    assert torch.equal(generated.hidden_states, read.hidden_states)
    assert torch.equal(generated.logits, read.logits)
    assert generated.logits[19:].argmax(dim=1).tolist() == output_ids(generated)


def test_each_event_has_the_rows_before_its_token_and_none_come_after_a_stop(new_engine, monkeypatch):
    asked = request(20, max_tokens=30, sampling=Sampling(1.0, seed=2), return_hidden_states=True)
    (whole,) = run(new_engine(speculative_tokens=0), [asked])
    propose_from(monkeypatch, whole_texts([asked], [whole]))
    stopping = replace(asked, stop_token_ids={whole.tokens[4].id})
    events = list(always_speculating(new_engine()).stream([stopping]))
    assert events[-1].guessed
    rows = [event.outputs["hidden_states"] for event in events]
    assert list(map(len, rows)) == [20, 1, 1, 1, 1]
    assert torch.equal(torch.cat(rows), whole.hidden_states[:24])
    assert whole.logits is None


def test_layerwise_prefill_gives_the_rows_of_one_step(new_engine):
    spanned = Request(tokens(300), 2, mask=masks.bidirectional(300, [[0, 300]]), **BOTH)
    in_pieces = new_engine(max_num_batched_tokens=16, max_num_seqs=4)
    assert together(in_pieces, [request(5, max_tokens=40), spanned])[1:] == alone(new_engine(), [spanned])


def test_ranks_are_places_in_the_vocabulary_even_if_the_scores_are_cached(new_engine, checkpoint):
    engine = new_engine(dtype="float32", max_num_batched_tokens=24)
    ids = tokens(60)
    run(engine, [Request(ids, 0, prompt_logprobs=0)])
    (ranked,) = run(engine, [Request(ids, 0, prompt_logprobs=0, return_prompt_ranks=True)])
    by_likelihood = oracle_logprobs(checkpoint("dense"), ids).argsort(dim=1, descending=True).tolist()
    expected = [order.index(token_id) + 1 for order, token_id in zip(by_likelihood, ids[1:], strict=False)]
    assert ranked.prompt_ranks == expected


def test_chosen_tokens_take_the_place_of_the_likeliest(new_engine, checkpoint):
    asked = request(10, top_logprobs=2, logprob_token_ids=[9, 4, 200], sampling=Sampling(logit_bias={4: -50}))
    (answer,) = run(new_engine(dtype="float32"), [asked])
    expected = oracle_logprobs(checkpoint("dense"), whole_texts([asked], [answer])[0])
    for token, row in zip(answer.tokens, expected[9:-1], strict=True):
        ids, logprobs = zip(*token.top, strict=True)
        assert ids == (9, 4, 200)
        assert logprobs == pytest.approx(row[[9, 4, 200]].tolist(), abs=1e-3)
