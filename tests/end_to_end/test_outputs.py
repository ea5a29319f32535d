"""What researchers and trainers read back: hidden states, logits, and vLLM's fields for logprobs."""

import base64

import numpy as np
import pytest
import torch

from tests.end_to_end.servers import cached_tokens, refusal
from tests.model.checkpoints import load_oracle, oracle_logprobs
from tests.service.requests import tokens

USER = [{"role": "user", "content": "The café"}]
AS_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


def decoded(tensor):
    return np.frombuffer(base64.b64decode(tensor["data"], validate=True), "<f4").reshape(tensor["shape"])


def test_hidden_states_and_logits_whole_and_streamed(server, checkpoint):
    body = {"prompt": tokens(200), "max_tokens": 5, "ignore_eos": True}
    body |= {"return_hidden_states": True, "return_logits": True}
    whole = server.answer(**body)
    chunks = server.events(**body)
    ids_run = torch.tensor([tokens(200) + whole["token_ids"][:-1]])
    expected = load_oracle(checkpoint("dense"))(ids_run, output_hidden_states=True)
    for name, rows in (("hidden_states", expected.hidden_states[-1][0]), ("logits", expected.logits[0])):
        np.testing.assert_allclose(decoded(whole[name]), rows.detach(), atol=1e-3)
        assert [chunk[name]["shape"][0] for chunk in chunks] == [200, 1, 1, 1, 1]
        assert np.array_equal(np.concatenate([decoded(chunk[name]) for chunk in chunks]), decoded(whole[name]))
    assert not {"hidden_states", "logits"} & server.answer(prompt=[5], max_tokens=1).keys()


def test_rows_that_cannot_fit_are_refused_before_any_step_and_others_are_charged(start, monkeypatch):
    monkeypatch.setattr("latentserve.service.api.native.generate.MAX_REQUEST_MEMORY", 2**20)
    held = start().ready()
    body = {"prompt": tokens(500), "return_logits": True}
    error = refusal(held.client.post("/generate", json=body | {"max_tokens": 400}))
    assert (error["param"], error["code"]) == ("return_logits", "answer_too_large")
    assert "899 tokens" in error["message"]
    held.open_request(**body, max_tokens=1)
    assert held.server.state.jobs.charged_bytes > 500 * 320 * 4


@pytest.mark.parametrize("num_top", [0, 3, 100])
def test_a_number_of_prompt_logprobs_gives_vllms_form(server, checkpoint, num_top):
    ids = server.answer("/tokenize", messages=USER)["tokens"]
    fields = {"max_tokens": 1, "prompt_logprobs": num_top}
    first, *entries = found = server.answer("/v1/completions", prompt=ids, **fields)["choices"][0]["prompt_logprobs"]
    assert first is None
    for entry, token_id, row in zip(entries, ids[1:], oracle_logprobs(checkpoint("dense"), ids)[:-1], strict=True):
        order = row.argsort(descending=True).tolist()
        assert {int(key): value["rank"] for key, value in entry.items()} == {
            listed: order.index(listed) + 1 for listed in [token_id, *order[:num_top]]
        }
        logprobs = [value["logprob"] for value in entry.values()]
        assert logprobs == pytest.approx(row[list(map(int, entry))].tolist(), abs=1e-3)
    assert "<|im_end|>" in [value["decoded_token"] for entry in entries for value in entry.values()]

    assert server.answer(prompt=ids, **fields)["prompt_logprobs"] == found
    chat = server.answer("/v1/chat/completions", messages=USER, n=2, **fields)
    assert chat["prompt_logprobs"] == found
    assert "prompt_logprobs" not in chat["choices"][0]
    assert server.events("/v1/chat/completions", messages=USER, **fields)[-1]["prompt_logprobs"] == found


def test_echo_and_prompt_logprobs_each_have_their_own_count(server):
    body = {"prompt": tokens(9), "max_tokens": 0, "echo": True, "logprobs": 1}
    (plain,) = server.answer("/v1/completions", **body)["choices"]
    (both,) = server.answer("/v1/completions", **body, prompt_logprobs=4)["choices"]
    assert both["logprobs"] == plain["logprobs"]
    assert {len(entry) for entry in both["prompt_logprobs"][1:]} <= {4, 5}


def test_tokens_as_ids_pair_with_token_ids_up_to_the_end_token(server):
    body = {"max_tokens": 4, "temperature": 0, "logit_bias": {2: 100}, **AS_IDS}
    (choice,) = server.answer("/v1/completions", prompt="The", logprobs=2, **body)["choices"]
    assert (choice["token_ids"], choice["logprobs"]["tokens"]) == ([2], ["token_id:2"])
    assert all(key.startswith("token_id:") for key in choice["logprobs"]["top_logprobs"][0])
    (choice,) = server.answer("/v1/chat/completions", messages=USER, logprobs=True, **body)["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["token_id:2"]


def test_logprob_token_ids_on_each_route(server):
    body = {"max_tokens": 1, "temperature": 0, "logprob_token_ids": [40, 9, 40]}
    native = server.answer(messages=USER, **body)
    chosen = {f"token_id:{entry['token_id']}": entry["logprob"] for entry in native["top_logprobs"][0]}
    assert list(chosen) == ["token_id:40", "token_id:9"]
    expected = {f"token_id:{native['token_ids'][0]}": native["logprobs"][0]} | chosen
    completion = server.answer("/v1/completions", prompt=native["prompt_token_ids"], logprobs=5, **body, **AS_IDS)
    assert completion["choices"][0]["logprobs"]["top_logprobs"] == [expected]
    chat = server.answer("/v1/chat/completions", messages=USER, logprobs=True, **body, **AS_IDS)
    (entry,) = chat["choices"][0]["logprobs"]["content"]
    assert [(top["token"], top["logprob"]) for top in entry["top_logprobs"]] == list(expected.items())


def test_resetting_the_prefix_cache_empties_the_memory_and_the_disk(start, server, tmp_path):
    assert server.post("/reset_prefix_cache").status_code == 404
    client = start(engine={"enable_weight_updates": True, "prefix_cache_dir": str(tmp_path)}).running()
    assert [cached_tokens(client), cached_tokens(client)] == [0, 48]
    assert client.post("/reset_prefix_cache").json() == {"success": True}
    assert {path.name for path in (tmp_path / "latentserve-pages").iterdir()} <= {"lock"}
    assert [cached_tokens(client), cached_tokens(client)] == [0, 48]
    assert refusal(client.post("/reset_prefix_cache?model=other"), 404)["code"] == "model_not_found"
