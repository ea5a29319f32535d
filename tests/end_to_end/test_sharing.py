"""Two owners on one server: the queue, the memory for requests, and loading models. Each address is an owner."""

import asyncio
import threading

from latentserve.service.api.gateway import Throttle
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.options import EngineOptions
from tests.end_to_end.servers import GREETING, refusal, wait_until

OTHER = "127.0.0.2"
SHORT = {"prompt": [5], "max_tokens": 2}
OK = b"HTTP/1.1 200"


def test_a_request_does_not_start_behind_another_owners_burst():
    started = []

    async def arrive(throttle, owner):
        await throttle.wait(owner)
        started.append(owner)

    async def burst():
        throttle = Throttle()
        await asyncio.gather(*(arrive(throttle, owner) for owner in "aaaaab"))

    asyncio.run(burst())
    assert "".join(started) == "aabaaa"


def test_a_full_queue_refuses_the_owner_that_holds_most_of_it(start):
    held = start(max_num_seqs=1, max_queued_requests=3).ready()
    flood = [held.open_request(**SHORT, stream=index == 2) for index in range(4)]
    others = [held.send("/generate", source=OTHER, **SHORT)]
    answer = flood[3].makefile("rb").read().lower()
    assert answer.startswith(b"http/1.1 429") and b"retry-after: 1" in answer and b"queue_full" in answer
    others.append(held.send("/generate", source=OTHER, **SHORT))
    assert b"queue_full" in flood[2].makefile("rb").read()
    for client in (held.client, held.stack.enter_context(held.client.from_address(OTHER))):  # each has half
        assert refusal(client.post("/generate", json=SHORT), 429)["code"] == "queue_full"
    held.go.set()
    assert [connection.recv(12) for connection in (*flood[:2], *others)] == [OK] * 4


def test_one_owners_many_choices_do_not_keep_anothers_few_out(start):
    held = start(max_num_seqs=1, max_queued_requests=3).ready()
    held.open_request("/v1/completions", **SHORT, n=8)
    assert held.client.post("/v1/completions", json=SHORT | {"n": 2}).status_code == 429
    other = held.open_request("/v1/completions", source=OTHER, **SHORT, n=2)
    held.go.set()
    assert other.recv(12) == OK


def test_full_memory_ends_a_request_of_the_owner_that_holds_most(start, monkeypatch):
    held = start().ready()
    flood = [held.open_request(prompt=[5] * length, max_tokens=1) for length in (200, 200, 250, 200)]
    monkeypatch.setattr(
        "latentserve.service.api.http.jobs.MAX_REQUEST_MEMORY", held.server.state.jobs.charged_bytes * 5 // 4
    )
    largest = held.send("/generate", source=OTHER, prompt=[5] * 300, max_tokens=1)
    assert flood.pop(2).recv(12) == b"HTTP/1.1 429"
    held.go.set()
    assert [connection.recv(12) for connection in (*flood, largest)] == [OK] * 4


def test_owners_take_turns_at_loading_models(start, checkpoint, monkeypatch):
    options = EngineOptions(str(checkpoint("dense")), dtype="float32", threads=1, kv_cache_tokens=64)
    held = start(others=[(name, options) for name in "abcd"])
    held.running()
    finish = threading.Event()
    held.stack.callback(finish.set)
    monkeypatch.setattr(Engine, "warm_up", lambda _: finish.wait())
    connections = []
    for name, source in [("a", None), ("b", None), ("c", None), ("d", OTHER)]:
        connections.append(held.send("/generate", source=source, model=name, **SHORT))
        wait_until(lambda name=name: held.server.registry.catalog.entries[name].loading)
    finish.set()
    assert [connection.recv(12) for connection in connections] == [OK] * 4
    assert list(held.server.state.loaded) == ["tiny", *"adbc"]


def test_priority_reaches_the_engine_from_every_protocol(start):
    held = start().ready()
    chat = {"messages": GREETING}
    bodies = {"/generate": SHORT, "/v1/completions": SHORT, "/v1/chat/completions": chat, "/v1/messages": chat}
    for route, body in (bodies | {"/v1/responses": {"input": "Hi"}}).items():
        held.open_request(route, **body, priority=-3)
        assert "priority" in held.client.post(route, json=body | {"priority": "high"}).json()["error"]["message"]
    assert [request.priority for request in held.server.state.open_sequences] == [-3] * 5


def test_a_scores_priority_reaches_the_engine(start):
    held = start().ready()
    held.open_request("/score", prompt=[5], candidates=[[6], [7]], priority=3)
    wait_until(lambda: held.open_count() == 2)
    assert [request.priority for request in held.server.state.open_sequences] == [3, 3]
