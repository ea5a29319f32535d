"""A field is read alike on every route, and one that would change the result is never ignored."""

import pytest

from tests.end_to_end.servers import refusal
from tests.model.encoders import MEAN, TEXTS, oracle_score, write_encoder

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
BODIES = {
    "/generate": {"prompt": "Hi", "max_tokens": 1},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
}
FOREIGN_INPUT_FIELDS = {
    "images": ["aGk="],
    "attention_mask": [0, 1],
    "position_ids": [3, 4],
    "output_hidden_states": True,
}
FOREIGN_GENERATION_FIELDS = {
    "regex": "a+",
    "min_tokens": 5,
    "options": {"seed": 1},
    "max_new_tokens": 5,
    "enable_thinking": False,
}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    embedding = write_encoder(tmp_path_factory.mktemp("embedding"), "bert", MEAN)
    return {"embedding_model": embedding, "rerank_model": write_encoder(tmp_path_factory.mktemp("rerank"), "bert")}


@pytest.mark.parametrize("route", BODIES)
def test_another_servers_field_is_refused_by_name_unless_it_asks_for_nothing(server, route):
    for name, value in (FOREIGN_INPUT_FIELDS | FOREIGN_GENERATION_FIELDS).items():
        error = server.post(route, json=BODIES[route] | {name: value})
        assert error.status_code == 400 and f"{name} is not supported" in error.json()["error"]["message"]
    if route != "/generate":
        assert server.answer(route, **BODIES[route], images=[], regex=None, return_hidden_states=False, user="me")


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/messages", {"stop": ["a"], "n": 2, "response_format": {"type": "json_object"}, "logprobs": True}),
        ("/v1/chat/completions", {"stop_sequences": ["a"], "system": "Be brief.", "max_output_tokens": 5}),
        ("/v1/completions", {"return_hidden_states": True, "return_logits": True}),
        ("/v1/responses", {"n": 2, "reasoning_effort": "high", "prompt_logprobs": 2, "logprob_token_ids": [5]}),
    ],
)
def test_another_routes_field_is_refused_by_name(server, route, fields):
    for name, value in fields.items():
        error = server.post(route, json=BODIES[route] | {name: value})
        assert error.status_code == 400 and f"{name} is not supported" in error.json()["error"]["message"]


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages", "/infill"])
def test_prompt_logprobs_of_0_asks_for_them_and_false_does_not(server, route):
    body = BODIES.get(route, {"input_prefix": "a", "input_suffix": "b", "n_predict": 1})
    zero, false = (server.post(route, json=body | {"prompt_logprobs": value}) for value in (0, False))
    assert zero.status_code == 400 and "prompt_logprobs is not supported" in zero.text
    assert false.status_code == server.post(route, json=body).status_code and "prompt_logprobs is" not in false.text


def test_a_token_id_may_be_written_with_a_zero_fraction(server):
    assert server.answer(prompt=[5.0, 6], max_tokens=2.0)["prompt_token_ids"] == [5, 6]
    for wrong in (5.5, True, "5", 2.0**31):
        assert refusal(server.post("/generate", json={"prompt": [6, wrong]}))["param"] == "prompt[1]"


def test_encoders_read_whole_numbers_and_refuse_foreign_fields(start, encoders):
    server = start(engine=encoders).running()
    ranking = {"query": "Which river?", "documents": TEXTS}
    whole = {"top_n": 2.0, "max_tokens_per_doc": 9.0, "truncate_prompt_tokens": -1.0}
    assert len(server.answer("/v1/rerank", **ranking, **whole)["results"]) == 2
    assert len(server.answer("/v1/embeddings", input="Hi", dimensions=3.0)["data"][0]["embedding"]) == 3
    for wrong in (2.5, True, -1):
        assert refusal(server.post("/v1/rerank", json=ranking | {"top_n": wrong}))["param"] == "top_n"
    for route, body in (("/v1/rerank", ranking), ("/v1/embeddings", {"input": "Hi"}), ("/tokenize", {"prompt": "Hi"})):
        for name, value in FOREIGN_INPUT_FIELDS.items():
            assert refusal(server.post(route, json=body | {name: value}))["param"] == name


def test_max_tokens_per_doc_never_cuts_the_query(start, encoders):
    folder = encoders["rerank_model"]
    held = start(folder)
    server = held.running()
    context = held.engine.encoder.spec.context
    body = {"documents": [" a" * context], "max_tokens_per_doc": context}
    error = refusal(server.post("/v1/rerank", json=body | {"query": " the" * context}))
    assert (error["param"], error["code"]) == ("query", "context_length_exceeded")
    query = " the" * (context - 10)  # with the special tokens, it leaves 7 for the document
    answer = server.answer("/v1/rerank", **body, query=query)
    assert answer["usage"]["total_tokens"] == context
    assert answer["results"][0]["relevance_score"] == pytest.approx(oracle_score(folder, query, " a" * 7), abs=1e-5)


def test_a_models_name_has_a_limit(server):
    for route, body in (*BODIES.items(), ("/tokenize", {"prompt": "Hi"}), ("/v1/embeddings", {"input": "Hi"})):
        error = server.post(route, json=body | {"model": "m" * 16_385})
        assert error.status_code == 400 and "at most 16384 characters" in error.json()["error"]["message"]
