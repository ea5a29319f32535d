"""What evaluation harnesses use: /score, returned token ids, and token offsets."""

import math

import pytest

from tests.model.checkpoints import oracle_logprobs
from tests.service.requests import tokens

USER = [{"role": "user", "content": "The café"}]


def test_scores_are_prompt_logprobs_and_the_prompt_runs_once(server, checkpoint):
    prompt = tokens(81, 70)
    greedy = server.answer(prompt=prompt, max_tokens=3, ignore_eos=True, cache_salt="apart")["token_ids"]
    before = server.metric("prefix_cache_hits_total")
    scores = server.answer("/score", prompt=prompt, candidates=[greedy, " the city", [5]])["scores"]
    assert server.metric("prefix_cache_hits_total") - before >= 2 * 79
    assert [score["is_greedy"] for score in scores] == [True, False, False]
    assert scores[1]["token_ids"] == server.answer("/tokenize", prompt=" the city")["tokens"]
    for score in scores:
        ids = prompt + score["token_ids"]
        alone = server.answer(prompt=ids, max_tokens=0, prompt_logprobs=True, cache_salt="alone")["prompt_logprobs"]
        assert (score["token_logprobs"], score["logprob"]) == (alone[81:], math.fsum(alone[81:]))
        expected = oracle_logprobs(checkpoint("dense"), ids)[range(80, len(ids) - 1), ids[81:]].sum()
        assert score["logprob"] == pytest.approx(float(expected), abs=1e-3)


def test_candidates_answer_a_chat(server):
    scored = server.answer("/score", messages=USER, candidates=["Paris"])
    assert scored["prompt_token_ids"] == server.answer("/tokenize", messages=USER)["tokens"]


@pytest.mark.parametrize(
    ("route", "body"), [("/v1/completions", {"prompt": "The café"}), ("/v1/chat/completions", {"messages": USER})]
)
def test_token_ids_whole_and_streamed(server, route, body):
    body = body | {"max_tokens": 5, "temperature": 0}
    native = server.answer(**body)
    whole, chunks = (ask(route, **body, return_token_ids=True) for ask in (server.answer, server.events))
    assert whole["choices"][0]["token_ids"] == native["token_ids"]
    assert [id for chunk in chunks for id in chunk["choices"][0]["token_ids"]] == native["token_ids"]
    for answer in (whole, chunks[0]):
        home = answer if "messages" in body else answer["choices"][0]
        assert home["prompt_token_ids"] == native["prompt_token_ids"]


def test_offsets_count_characters(server):
    answer = server.answer("/tokenize", prompt="é the<|im_end|>", return_offsets=True)
    assert answer["offsets"] == [[0, 1], [0, 1], [1, 5], [5, 15]]
    chat = server.answer("/tokenize", messages=USER, return_offsets=True)
    assert chat["text"][slice(*chat["offsets"][0])] == "<|im_start|>"
