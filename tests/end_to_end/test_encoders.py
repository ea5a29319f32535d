"""The routes for embeddings and reranking."""

import json
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import tiktoken

from tests.end_to_end.servers import refusal
from tests.model.checkpoints import edit_json
from tests.model.encoders import MEAN, TEXTS, encoded, oracle_rows, oracle_score, write_encoder
from tests.service.command_line import run

ROUTE = "/v1/embeddings"
LONG = "river " * 400


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    embedding = write_encoder(tmp_path_factory.mktemp("embedding"), "bert", MEAN | {"include_prompt": False})
    (embedding / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "the "}}))
    kinds = {kind: write_encoder(tmp_path_factory.mktemp(kind), kind) for kind in ("bert", "xlm-roberta")}
    return SimpleNamespace(embedding=embedding, rerank=kinds)


def vectors(server, **body):
    return np.array([item["embedding"] for item in server.answer(ROUTE, **body)["data"]])


def test_embeddings_beside_a_chat(start, folders):
    name = str(folders.embedding)
    server = start(engine={"embedding_model": name}).running()
    plain = vectors(server, input=TEXTS)
    ids = [encoded(folders.embedding, text).ids for text in TEXTS]
    answer = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").embeddings.create(model=name, input=TEXTS)
    assert [item.embedding for item in answer.data] == plain.tolist() == vectors(server, input=ids).tolist()
    assert answer.usage.total_tokens == sum(map(len, ids)) and server.metric("encoded_texts_total") == 15
    assert vectors(server, input=TEXTS[0]).tolist() == vectors(server, input=ids[0]).tolist() == plain[:1].tolist()
    short = plain[:, :8] / np.linalg.norm(plain[:, :8], axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(server, input=TEXTS, dimensions=8), short, atol=1e-6)
    cut = encoded(folders.embedding, LONG, longest=400).ids
    assert np.array_equal(vectors(server, input=LONG, truncate_prompt_tokens=-1), vectors(server, input=cut))
    pooled = oracle_rows(folders.embedding, "the \nParis")[len(encoded(folders.embedding, "the ").ids) - 1 :].mean(0)
    np.testing.assert_allclose(
        vectors(server, input="\nParis", prompt_name="query")[0], pooled / pooled.norm(), atol=1e-5
    )
    assert [model["id"] for model in server.get("/v1/models").json()["data"]] == ["tiny", name]
    bad = {"input[1]": {"input": ["a", LONG]}, "input[0]": {"input": [1, 999, 2]}, "input": {"input": []}}
    bad |= {
        field: {"input": "a", field: value}
        for field, value in [("dimensions", 49), ("prompt_name", "x"), ("truncate_prompt_tokens", 2)]
    }
    others = {"lora_path": "a", "embed_dtype": "float16", "truncation_side": "left", "normalize": False}
    bad |= {field: {"input": "a", field: value} for field, value in others.items()}
    bad["input[2]"] = {"input": ["a", "b", None]}
    assert [refusal(server.post(ROUTE, json=body))["param"] for body in bad.values()] == list(bad)
    assert server.post(ROUTE, json={"input": "a", "model": "tiny"}).status_code == 404
    assert "--rerank-model" in server.post("/rerank", json={"query": "a", "documents": ["b"]}).text


def test_ids_without_the_models_marks_are_openais(start, folders, monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"is": 256}
    (loaded := Future()).set_result(tiktoken.Encoding("own", pat_str=".+", mergeable_ranks=ranks, special_tokens={}))
    monkeypatch.setattr("latentserve.service.api.encoders.embeddings._openai_vocabulary", lambda: loaded)
    server = start(folders.embedding).running()
    assert np.array_equal(vectors(server, input=[[*b"Par", 256]]), vectors(server, input="Paris"))
    for ids in ([*b"Paris"], [999], [-1]):
        assert "special tokens" in refusal(server.post(ROUTE, json={"input": ids}))["message"]


def test_ids_are_ambiguous_where_a_model_adds_no_marks(start, tmp_path):
    folder = write_encoder(tmp_path, "bert", MEAN)
    edit_json(folder / "tokenizer.json", post_processor=None)
    server = start(folder).running()
    ids = encoded(folder, "Paris").ids
    assert "add_special_tokens: false" in refusal(server.post(ROUTE, json={"input": ids}))["message"]
    assert np.array_equal(vectors(server, input=ids, add_special_tokens=False), vectors(server, input="Paris"))


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta"])
def test_a_reranker_served_alone(start, folders, kind):
    server = start(folders.rerank[kind]).running()
    folder = folders.rerank[kind]
    query = "Which river is it?"
    expected = sorted(((oracle_score(folder, query, text), index) for index, text in enumerate(TEXTS)), reverse=True)
    for route, documents in (("/v1/rerank", TEXTS), ("/v2/rerank", [{"text": text} for text in TEXTS])):
        results = server.answer(route, model="tiny", query=query, documents=documents, top_n=4)["results"]
        assert [(result["index"], result["document"]["text"]) for result in results] == [
            (at, TEXTS[at]) for _, at in expected[:4]
        ]
        assert [result["relevance_score"] for result in results] == pytest.approx(
            [score for score, _ in expected[:4]], abs=1e-5
        )
    for pair in ((query, LONG), (LONG, query), (LONG, LONG + "a"), (LONG + "a", LONG)):
        (result,) = server.answer("/rerank", query=pair[0], documents=pair[1:], truncate_prompt_tokens=64)["results"]
        assert result["relevance_score"] == pytest.approx(oracle_score(folder, *pair, longest=64), abs=1e-5)
    assert refusal(server.post("/rerank", json={"query": query, "documents": [LONG]}))["param"] == "documents[0]"
    assert refusal(server.post("/rerank", json={"query": LONG, "documents": [query]}))["param"] == "query"
    assert "no model that generates" in server.post("/generate", json={"prompt": "a"}).text
    assert [server.get(path).status_code for path in ("/ready", "/metrics", "/diagnostics/kernels")] == [200] * 3


def test_a_batch_embeds(folders, tmp_path):
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": ROUTE, "body": {"input": TEXTS}}))
    status, _ = run("run-batch", "-i", tmp_path / "in", "-o", tmp_path / "out", "--model", folders.embedding)
    assert (status, len(json.loads((tmp_path / "out").read_text())["response"]["body"]["data"])) == (0, 5)
