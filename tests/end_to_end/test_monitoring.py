"""The log and the metrics say who used what, and agree with the answers."""

import json
import re
import shutil
import threading
from collections import Counter
from contextlib import ExitStack

import pytest

from latentserve.service.api.options import KeyOptions
from tests.end_to_end.held import Held
from tests.end_to_end.servers import serving, wait_until
from tests.end_to_end.usage import (
    answered_tokens,
    counted_tokens,
    generating_requests,
    last_message,
    logged_tokens,
    other_requests,
    streamed,
)
from tests.model.encoders import MEAN, write_encoder
from tests.model.templates import write_fim_tokenizer
from tests.service.requests import tokens

TEXT = "The river runs through the town, and under the bridge, to the sea. " * 2
GENERATING = generating_requests(TEXT, max_tokens=5)
DEDENTING = {"n_predict": 99, "n_indent": 2, "structured_outputs": {"regex": "a\nbc{40}"}}
REQUESTS = {
    **{route: (route, body) for route, body in (GENERATING | other_requests(TEXT)).items()},
    **{f"{route} streamed": (route, streamed(route, body)) for route, body in GENERATING.items()},
    "/infill ended by its indent": ("/infill", GENERATING["/infill"] | DEDENTING),
}
ENDLESS = {"max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def held(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    model = write_fim_tokenizer(shutil.copytree(checkpoint("dense"), folder / "model"))
    encoders = {
        "embedding_model": str(write_encoder(tmp_path_factory.mktemp("embedding"), "bert", MEAN)),
        "rerank_model": str(write_encoder(tmp_path_factory.mktemp("rerank"), "bert")),
    }
    with ExitStack() as stack:
        held = Held(stack, model, engine={"max_num_batched_tokens": 64, "speculative_tokens": 0, **encoders})
        held.running()
        yield held


class Records:
    """The request lines and the counted tokens, since this was made."""

    def __init__(self, client, caplog):
        caplog.set_level("INFO", "latentserve")
        self.client = client
        self.caplog = caplog
        self.before = self._counters()

    def _counters(self):
        by_model = Counter(
            prompt=self.client.metric("prompt_tokens_total"), completion=self.client.metric("generation_tokens_total")
        )
        return counted_tokens(self.client), by_model

    def lines(self, count):
        def lines():
            return [record.msg for record in self.caplog.records if isinstance(record.msg, dict)]

        wait_until(lambda: len(lines()) >= count)
        assert len(lines()) == count
        return lines()

    def counted(self):
        by_key, by_model = (now - before for now, before in zip(self._counters(), self.before, strict=True))
        assert (by_model["prompt"], by_model["completion"]) == (by_key["prompt"], by_key["completion"])
        return by_key


@pytest.fixture
def records(held, caplog):
    yield Records(held.client, caplog)
    held.go.set()
    wait_until(lambda: not held.server.state.jobs.open and not held.engine.busy)


@pytest.mark.parametrize(("route", "body"), REQUESTS.values(), ids=REQUESTS)
def test_the_counters_and_the_log_equal_the_answers_usage(held, records, route, body):
    responses = [held.client.post(route, json=body) for _ in range(2)]  # the second finds its prompt cached
    answered = [answered_tokens(route, last_message(response.text)) for response in responses]
    lines = {line["id"]: line for line in records.lines(2)}
    assert [logged_tokens(lines[response.headers["x-request-id"]]) for response in responses] == answered
    assert records.counted() == answered[0] + answered[1]
    assert answered[1]["prompt"] and bool(answered[1]["cached"]) == (route not in ("/v1/embeddings", "/v1/rerank"))
    (model,) = {line["model"] for line in lines.values()}
    assert counted_tokens(held.client, model=model) >= answered[0] + answered[1]


def hold_after(held, num_steps, monkeypatch):
    """Have the engine take so many steps, and then wait. Returns an event that is set when it has taken them."""
    step = held.engine.step
    last = held.steps + num_steps
    taken = threading.Event()

    def counted_step(**options):
        if held.steps == last:
            held.go.clear()
            taken.set()
        return step(**options)

    monkeypatch.setattr(held.engine, "step", counted_step)
    return taken


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt_length", "num_steps", "expected"),
    [(10, 0, {}), (100, 1, {"prompt": 100}), (10, 3, {"prompt": 10, "completion": 3})],
    ids=["queued", "in prefill", "decoding"],
)
def test_a_client_that_leaves_pays_for_what_had_begun(
    held, records, monkeypatch, stream, prompt_length, num_steps, expected
):
    taken = hold_after(held, num_steps, monkeypatch)
    salt = f"{stream} {num_steps}"
    connection = held.send("/generate", prompt=tokens(prompt_length), stream=stream, cache_salt=salt, **ENDLESS)
    assert taken.wait(60)
    connection.close()
    (line,) = records.lines(1)
    assert line["status"] == 499
    assert logged_tokens(line) == records.counted() == Counter(expected)


def test_a_request_that_fails_counts_what_it_had_used_and_a_refused_one_nothing(held, records, monkeypatch):
    taken = hold_after(held, 2, monkeypatch)
    held.send("/v1/completions", prompt=tokens(9), n=2, **ENDLESS)
    assert taken.wait(60)
    held.server.loop.call_soon_threadsafe(held.server.state.abort, "A fault.", "engine_fault")
    (failed,) = records.lines(1)
    held.client.post("/generate", json={"prompt": tokens(9), "max_tokens": -1})
    _, refused = records.lines(2)
    assert (failed["status"], failed["reason"], refused["status"]) == (503, "engine_fault", 400)
    assert logged_tokens(failed) == records.counted() == Counter(prompt=9, completion=4)


def test_usage_is_by_the_keys_name_and_only_an_admin_sees_it(start, caplog):
    caplog.set_level("INFO", "latentserve")
    keys = {"ops": KeyOptions("sk-ops", admin=True), "app": KeyOptions("sk-app", tokens_per_minute=1)}
    client = start(named_keys=keys).running()

    def generate(secret, prompt_length):
        body = {"prompt": tokens(prompt_length), "max_tokens": 3, "ignore_eos": True}
        return client.post("/generate", json=body, headers={"x-api-key": secret}).status_code

    statuses = [generate("sk-ops", 5), generate("sk-app", 15), generate("sk-app", 15), generate("sk-wrong", 5)]
    assert statuses == [200, 200, 429, 401]
    for headers in ({}, {"x-api-key": "sk-app"}, {"x-api-key": "sk-wrong"}):
        public = client.get("/metrics", headers=headers).text
        assert 'http_rejections_total{reason="tokens_per_minute"} 1' in public and "key=" not in public
    client.headers["x-api-key"] = "sk-ops"
    assert counted_tokens(client, key="ops", model="tiny") == Counter(prompt=5, completion=3)
    assert counted_tokens(client, key="app", model="tiny") == Counter(prompt=15, completion=3)
    private = client.get("/metrics").text
    assert 'latentserve_requests_total{key="app",status="429"} 1' in private
    assert re.findall(r'key="(\w+)"', caplog.text) == ["ops", "app", "app", "anonymous"]
    assert "route=/generate status=401" in caplog.text
    assert "sk-" not in private + caplog.text


def test_a_json_log_has_objects_alone_and_no_prompt_or_key(checkpoint, tmp_path):
    key = "sk-hush"
    flags = "--dtype", "float32", "--api-key", key, "--log-format", "json", "--pipeline-parallel-size", 2
    with serving(checkpoint("dense"), tmp_path / "log", *flags) as server:
        server.headers["Authorization"] = f"Bearer {key}"
        server.post("/generate", json={"prompt": "hush", "max_tokens": 2}, headers={"X-Request-Id": 'a" \\n{}'})
        server.get(f"/{key}")
        server.get(f"/v1/responses/{key}?model={key}")
        server.get("/v1/models", headers={"X-Request-Id": "x" * 122 + key})
        server.post("/generate", json={"prompt": "hush", "model": key})
        server.post("/generate", json={"prompt": "hush", key: 1})
        server.post("/generate", json={"prompt": "hush", "hush, it is a secret": 1})
        wait_until(lambda: server.log.read_text().count('"route"') == 7)
        assert "hush" not in server.log.read_text() + server.get("/metrics").text
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert all({"timestamp", "level", "logger", "message"} <= line.keys() for line in lines)
    assert any(line["message"].startswith("Stage 1 is ready") for line in lines)
    requests = [line for line in lines if "route" in line]
    assert [line["status"] for line in requests] == [200, 404, 404, 200, 404, 400, 400]
    assert (requests[0]["client_id"], requests[0]["completion_tokens"]) == ('a" \\n{}', 2)
    assert requests[3]["client_id"] == requests[5]["param"] == requests[6]["param"] == "[redacted]"
