"""Named keys: their models, their limits, and reading them again."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import anthropic
import openai
import pytest

from latentserve.service.api.options import KeyOptions
from latentserve.service.cli.config import settings_for
from latentserve.service.engine.options import EngineOptions
from tests.end_to_end.held import Held
from tests.end_to_end.servers import GREETING, Client, cached_tokens, refusal, wait_until
from tests.model.adapters import write_adapter
from tests.model.encoders import MEAN, write_encoder

SHORT = {"prompt": [5, 6], "max_tokens": 1}
CHAT = {"messages": GREETING, "max_tokens": 3}


def client_of(held, key):
    return held.stack.enter_context(Client(held.client.url, headers={"Authorization": f"Bearer {key}"}))


def open_stream(held, client, route="/generate", **body):
    """Return a stream that has begun, and whose steps are held."""
    stream = held.stack.enter_context(client.stream("POST", route, json=body | {"stream": True}))
    assert stream.status_code == 200
    return stream


def last_event(stream):
    return json.loads(stream.read().decode().rpartition("data: ")[2])


# Models


@pytest.fixture(scope="module")
def team(checkpoint, tmp_path_factory):
    """A server with `tiny`, its adapter `tuned` and its encoder, and `llama`. Each has a key that is held to it."""
    encoder = str(write_encoder(tmp_path_factory.mktemp("encoder"), "bert", MEAN))
    adapter, _ = write_adapter(checkpoint("dense"), tmp_path_factory.mktemp("adapter"))
    models = {"tiny": "tiny", "tuned": "tuned", "embed": encoder, "llama": "llama"}
    keys = {name: KeyOptions(f"{name}-key", admin=True, models=[model]) for name, model in models.items()}
    keys["limited"] = KeyOptions("limited-key", tokens_per_minute=10)
    engine = {"embedding_model": encoder, "lora": [f"tuned={adapter}"], "enable_weight_updates": True}
    others = [("llama", EngineOptions(str(checkpoint("llama")), dtype="float32", threads=1))]
    with ExitStack() as stack:
        held = Held(stack, checkpoint("dense"), engine=engine, others=others, named_keys=keys)
        held.running()
        held.models = models
        yield held


def test_a_key_sees_and_reaches_only_its_models(team):
    bodies = {
        "/generate": SHORT,
        "/score": {"prompt": [5], "candidates": [[6]]},
        "/infill": {"input_prefix": "a", "input_suffix": "b"},
        "/tokenize": {"prompt": "a"},
        "/detokenize": {"tokens": [5]},
        "/v1/completions": SHORT,
        "/v1/chat/completions": CHAT,
        "/v1/responses": {"input": "a"},
        "/v1/messages": CHAT,
        "/v1/messages/count_tokens": {"messages": GREETING},
        "/v1/embeddings": {"input": "a"},
        "/diagnostics/trace": {"prompt": [5]},
    }
    loaded = set(team.server.state.loaded)
    for name, own in team.models.items():
        client = client_of(team, f"{name}-key")
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == [own]
        for other in set(team.models.values()) - {own}:
            responses = [client.post(route, json=body | {"model": other}) for route, body in bodies.items()]
            responses += [client.get(f"/v1/models/{other}"), client.get("/tokenizer_info", params={"model": other})]
            assert [response.status_code for response in responses] == [404] * len(responses)
    assert set(team.server.state.loaded) == loaded


def test_a_left_out_model_is_the_first_that_the_key_may_use(team):
    tiny, tuned, embed, llama = (client_of(team, f"{name}-key") for name in team.models)
    assert [client.answer("/v1/completions", **SHORT)["model"] for client in (tiny, llama)] == ["tiny", "llama"]
    assert refusal(tuned.post("/generate", json=SHORT), 404)["message"] == "Name a model. This key may use 'tuned'."
    assert tuned.answer("/v1/completions", model="tuned", **SHORT)["model"] == "tuned"
    assert embed.answer("/v1/embeddings", input="a")["model"] == team.models["embed"]
    refusal(embed.post("/generate", json=SHORT), 404)
    refusal(tiny.post("/v1/embeddings", json={"input": "a"}), 404)


def test_an_adapter_or_an_encoder_is_no_way_to_the_model_beside_it(team):
    embed = client_of(team, "embed-key")
    refusal(embed.get("/tokenizer_info"), 404)
    refusal(embed.get("/tokenizer_info", params={"model": team.models["embed"]}), 404)
    update = {"model": "tuned", "model_path": "absent"}
    for key in ("tuned-key", "embed-key", "llama-key"):
        refusal(client_of(team, key).post("/update_weights_from_disk", json=update), 404)
    assert refusal(client_of(team, "tiny-key").post("/update_weights_from_disk", json=update))["param"] == "model_path"
    refusal(client_of(team, "tuned-key").post("/reset_prefix_cache?model=tuned"), 404)
    assert client_of(team, "tiny-key").post("/reset_prefix_cache").status_code == 200


# Limits


def test_embeddings_count_against_tokens_per_minute(team):
    client = client_of(team, "limited-key")
    assert refusal(client.post("/v1/embeddings", json={"input": ["river"] * 5}))["code"] == "request_over_token_limit"
    used = client.answer("/v1/embeddings", input="river " * 20)["usage"]["total_tokens"]
    assert refusal(client.post("/v1/embeddings", json={"input": "a"}), 429)["code"] == "tokens_per_minute"
    assert 1 < int(client.post("/generate", json=SHORT).headers["Retry-After"]) <= (used - 10) * 6 + 1


def test_a_key_with_no_tokens_left_loads_no_model(start, checkpoint):
    others = [("llama", EngineOptions(str(checkpoint("llama")), dtype="float32", threads=1))]
    held = start(others=others, named_keys={"ada": KeyOptions("a", tokens_per_minute=1)})
    held.running()
    ada = client_of(held, "a")
    ada.answer(prompt=[5] * 60, max_tokens=1)
    assert refusal(ada.post("/generate", json=SHORT | {"model": "llama"}), 429)["code"] == "tokens_per_minute"
    assert list(held.server.state.loaded) == ["tiny"]
    ada.answer("/tokenize", prompt="a")


def test_max_concurrent_is_a_429_in_each_protocol_until_a_request_ends(start):
    held = start(named_keys={"ada": KeyOptions("a", max_concurrent=1), "bob": KeyOptions("b")}).ready()
    ada = client_of(held, "a")
    first = open_stream(held, ada, **SHORT)
    with pytest.raises(openai.RateLimitError) as raised:
        openai.OpenAI(base_url=f"{ada.url}/v1", api_key="a", max_retries=0).completions.create(model="tiny", **SHORT)
    assert (raised.value.code, raised.value.response.headers["Retry-After"]) == ("too_many_open_requests", "1")
    with pytest.raises(anthropic.RateLimitError) as raised:
        anthropic.Anthropic(base_url=ada.url, api_key="a", max_retries=0).messages.create(model="tiny", **CHAT)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "rate_limit_error")
    assert ada.get("/v1/models").status_code == 200
    open_stream(held, client_of(held, "b"), **SHORT)
    first.close()
    wait_until(lambda: held.open_count() == 1)
    held.go.set()
    for _ in range(20):
        ada.answer(**SHORT)


def test_a_burst_gets_only_what_a_minute_allows(start):
    held = start(named_keys={"ada": KeyOptions("a", tokens_per_minute=100)}).ready()
    post = partial(client_of(held, "a").post, "/generate", json={"prompt": [5] * 10, "max_tokens": 30})
    with ThreadPoolExecutor(12) as threads:
        answers = [threads.submit(post) for _ in range(12)]
        wait_until(lambda: sum(answer.done() for answer in answers) + held.open_count() == 12)
        held.go.set()
    assert sorted(answer.result().status_code for answer in answers) == [200] * 3 + [429] * 9


def test_a_hang_up_pays_for_the_work_that_was_done(start):
    held = start(named_keys={"ada": KeyOptions("a", tokens_per_minute=10)})
    held.running()
    ada = client_of(held, "a")
    with ada.stream("POST", "/generate", json={"prompt": [5] * 60, "ignore_eos": True, "stream": True}) as stream:
        next(stream.iter_lines())
    wait_until(lambda: not held.server.state.jobs.open)
    assert int(ada.post("/generate", json=SHORT).headers["Retry-After"]) > 240


# Reloading


@pytest.fixture
def reloading(start, tmp_path, caplog):
    """A server with the keys `ada` and `bob`. Its `reload` writes the config file, and returns what is then logged."""
    caplog.set_level(logging.INFO, "latentserve")
    held = start(named_keys={"ada": KeyOptions("ada-secret"), "bob": KeyOptions("bob-secret")}).ready()

    def reload(text, **flags):
        (tmp_path / "team.toml").write_text(text)
        held.server.read_settings = partial(settings_for, flags, [], tmp_path / "team.toml")
        caplog.clear()
        held.server.handle_reload(1, None)
        wait_until(lambda: "keys" in caplog.text)
        return caplog.text

    held.reload = reload
    return held


def test_a_revoked_keys_requests_end_without_waiting_for_a_step_and_others_go_on(reloading):
    held = reloading
    ada, bob = client_of(held, "ada-secret"), client_of(held, "bob-secret")
    streams = [open_stream(held, ada, route, **CHAT) for route in ("/v1/chat/completions", "/v1/messages")]
    kept = open_stream(held, bob, **CHAT)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(ada.post, "/generate", json=SHORT)
        wait_until(lambda: held.open_count() == 4)
        assert "Reloaded the keys: bob. Revoked: ada." in held.reload('[keys.bob]\nkey = "bob-secret"')
        refusal(waiting.result(), 401)
    assert [last_event(stream)["error"]["type"] for stream in streams] == ["authentication_error"] * 2
    assert "revoked" in refusal(ada.get("/v1/models"), 401)["message"]
    held.go.set()
    assert kept.read().endswith(b"data: [DONE]\n\n")


def test_a_narrowed_keys_open_request_finishes_and_its_next_is_refused(reloading):
    ada = client_of(reloading, "ada-secret")
    stream = open_stream(reloading, ada, **SHORT)
    reloading.reload('[keys.ada]\nkey = "ada-secret"\nmodels = []')
    refusal(ada.post("/generate", json=SHORT), 404)
    reloading.go.set()
    assert stream.read().endswith(b"data: [DONE]\n\n")


def test_a_wrong_file_changes_nothing(reloading):
    for text, cause in [
        ('[keys.bob]\nkey = "bob-secret', "is not TOML"),
        ('[keys.bob]\nkey = "bob-secret"\n[keys.cy]\nkey = "bob-secret"', "bob and cy are the same"),
        ('port = "x"\n[keys.bob]\nkey = "bob-secret"', "an error at port"),
        ("", "would let everyone in"),
        ("a = " + "[" * 2000, "recursion"),
    ]:
        logged = reloading.reload(text)
        assert "The keys were not changed." in logged and cause in logged and "bob-secret" not in logged
    statuses = [client_of(reloading, key).get("/v1/models").status_code for key in ("ada-secret", "bob-secret", "x")]
    assert statuses == [200, 200, 401]


def test_pages_and_stored_responses_follow_the_secret_and_not_the_name(reloading):
    reloading.go.set()
    old, new = client_of(reloading, "ada-secret"), client_of(reloading, "new-secret")
    cached_tokens(old)
    stored = "/v1/responses/" + old.answer("/v1/responses", input="Hi", max_output_tokens=16)["id"]
    reloading.reload('[keys.ada]\nkey = "new-secret"\n[keys.renamed]\nkey = "ada-secret"')
    assert [(cached_tokens(client), client.get(stored).status_code) for client in (new, old)] == [(0, 404), (48, 200)]


def test_an_api_key_outlasts_a_reload_and_is_an_admins(reloading):
    reloading.go.set()
    reloading.reload('[keys.ada]\nkey = "ada-secret"', api_key=["flag"])
    ada, admin = client_of(reloading, "ada-secret"), client_of(reloading, "flag")
    assert [client.get("/diagnostics/kernels").status_code for client in (ada, admin)] == [403, 200]


def test_the_first_key_ends_the_requests_that_had_none(start):
    held = start().ready()
    stream = open_stream(held, held.client, **SHORT)
    held.server.loop.call_soon_threadsafe(held.server.state.replace_keys, {"ada": KeyOptions("a")})
    assert last_event(stream)["error"]["code"] == "invalid_api_key"
