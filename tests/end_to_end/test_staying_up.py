"""Faults and overload. The server runs in this process, so that a test can hold its steps or break them."""

import asyncio
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import uvloop

from latentserve.service.api.core.service import Service
from latentserve.service.api.server import Server
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.options import EngineOptions
from latentserve.service.options import ServerOptions
from tests.end_to_end.servers import Client, wait_until

LONG = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True}


class Held:
    """A server whose steps wait while `go` is clear."""

    def __init__(self, stack, folder, max_num_seqs=64, **options):
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.address, self.stack, self.steps = listener.getsockname(), stack, 0
        self.server, self.go = Server(Service(ServerOptions(**options), "tiny")), threading.Event()
        engine = EngineOptions(str(folder), dtype="float32", threads=1, max_num_seqs=max_num_seqs)
        self.thread = threading.Thread(target=uvloop.run, args=[self.server.run_with(engine, listener)])
        self.thread.start()
        stack.callback(self.close)
        self.client = stack.enter_context(Client(f"http://127.0.0.1:{self.address[1]}"))

    def ready(self):
        wait_until(lambda: self.status("/ready") == 200)
        self.engine, step = self.server.service.engine, self.server.service.engine.step

        def held_step():
            self.go.wait()
            self.steps += 1
            return step()

        self.engine.step = held_step
        return self

    def status(self, path):
        return self.client.get(path).status_code

    def open_request(self, **body):
        """A request whose answer nobody reads."""
        connection, count = self.stack.enter_context(socket.create_connection(self.address)), self.open_count()
        connection.sendall(raw_request(body))
        wait_until(lambda: self.open_count() > count)
        return connection

    def open_count(self):
        return len(self.server.service.inboxes)

    def close(self):
        self.go.set()
        self.server.should_exit = True
        self.thread.join()


def raw_request(body):
    data = json.dumps(body).encode()
    return b"POST /generate HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (
        len(data),
        data,
    )


@pytest.fixture
def start(checkpoint):
    with ExitStack() as stack:
        yield lambda **options: Held(stack, checkpoint("dense"), **options)


def test_alive_but_not_ready_while_loading(start, monkeypatch):
    loaded = threading.Event()
    monkeypatch.setattr(Engine, "warm_up", lambda _: loaded.wait())
    held = start()
    assert (held.status("/health"), held.status("/ready"), held.status("/metrics")) == (200, 503, 200)
    assert held.client.post("/generate", json=LONG).json()["error"]["code"] == "loading"
    loaded.set()
    held.ready()


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work_queued_or_running(start, stream):
    held = start(max_num_seqs=1).ready()
    for connection in [held.open_request(**LONG, stream=stream) for _ in range(2)]:
        connection.close()
    wait_until(lambda: not held.open_count())
    held.go.set()
    held.server.service.worker.call(lambda: None).result()
    assert held.steps <= 1
    assert [held.client.metric(name) for name in ("kv_cache_usage_perc", "num_requests_waiting")] == [0, 0]


def test_one_more_than_the_queue_holds_gets_429(start):
    held = start(max_num_seqs=1, max_queued_requests=2).ready()
    connections = [held.open_request(prompt=[5], max_tokens=2) for _ in range(3)]
    response = held.client.post("/generate", json=LONG)
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    held.go.set()
    assert [connection.recv(12) for connection in connections] == [b"HTTP/1.1 200"] * 3


def test_a_client_that_stops_reading_is_dropped_and_holds_up_nobody(start, monkeypatch):
    monkeypatch.setattr("latentserve.service.api.core.gateway.CLIENT_TIMEOUT", 0.5)
    monkeypatch.setattr(
        "latentserve.service.api.core.reply.Reply.token_text", lambda *_: "x" * 5000
    )  # to fill the buffers
    held = start().ready()
    held.open_request(**LONG, stream=True, top_logprobs=20)
    held.go.set()
    assert held.client.answer(**LONG)["finish_reason"] == "length"
    wait_until(lambda: held.client.metric("http_responses_total") == 2)
    assert 'status="499"} 1' in held.client.get("/metrics").text


def test_a_step_that_hangs_turns_health_503_and_an_idle_engine_does_not(start):
    held = start(stall_timeout=0.2).ready()
    threading.Event().wait(0.4)
    assert held.status("/health") == 200
    held.open_request(prompt=[5], max_tokens=1)
    wait_until(lambda: held.status("/health") == 503)
    held.go.set()
    wait_until(lambda: held.status("/health") == 200)


def test_a_dead_engine_ends_its_streams_with_an_error(start):
    held = start().ready()
    held.engine.step = lambda: 1 / 0
    last = held.client.post("/generate", json=LONG | {"stream": True}).text.strip().splitlines()[-1]
    assert "engine has stopped" in json.loads(last.removeprefix("data: "))["error"]["message"]
    assert (held.status("/health"), held.status("/ready")) == (503, 503)


def test_requests_are_taken_during_the_shutdown_delay(start):
    held = start(shutdown_delay=600).ready()
    held.go.set()
    held.server.handle_exit(signal.SIGTERM, None)
    assert (held.status("/ready"), held.status("/health")) == (503, 200)
    assert held.client.answer(prompt=[5], max_tokens=1)["token_ids"]


@pytest.mark.parametrize(("timeout", "status"), [(600, 200), (0, 503)])
def test_open_requests_have_the_timeout_to_finish(start, timeout, status):
    held = start(shutdown_timeout=timeout).ready()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(held.client.post, "/generate", json=LONG)
        wait_until(held.open_count)
        held.server.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: held.server.should_exit)
        held.go.set()
        assert answer.result().status_code == status
    wait_until(lambda: not held.thread.is_alive())


def test_a_burst_gets_only_right_answers_and_429s(start):
    held = start(max_num_seqs=16, max_queued_requests=100).ready()
    bodies = [{"prompt": [5 + i] * 20, "max_tokens": 4} for i in range(10)]
    held.go.set()
    expected = [held.client.answer(**body)["token_ids"] for body in bodies]
    held.go.clear()

    async def ask(index, gate):
        async with gate:
            reader, writer = await asyncio.open_connection(*held.address)
            writer.write(raw_request(bodies[index % 10]))
            head, body = (await reader.read()).split(b"\r\n\r\n")
            writer.close()
        if index > 500:
            held.go.set()
        assert head[9:12] == b"429" or json.loads(body)["token_ids"] == expected[index % 10]
        return int(head[9:12])

    async def burst():
        gate = asyncio.Semaphore(400)  # both ends share this process's limit on open files
        return await asyncio.gather(*(ask(index, gate) for index in range(1000)))

    assert set(asyncio.run(burst())) == {200, 429}
    assert held.client.metric("kv_cache_usage_perc") == 0
