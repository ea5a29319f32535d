"""Faults and overload. The server runs in this process, so that a test can hold its steps or break them."""

import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest

from latentserve.kernels.progress import progress_task
from latentserve.model.chat import template as chat
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.engine.engine import Engine
from latentserve.service.engine.pipeline.link import StageLost
from tests.end_to_end.held import raw_request
from tests.end_to_end.servers import refusal, wait_until
from tests.end_to_end.soak_costly import PATTERNS, SLOW_TO_COMPILE
from tests.end_to_end.soak_costly import chat as chat_fitting

LONG = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True}


def test_alive_but_not_ready_while_loading_and_says_how_far_it_is(start, monkeypatch, caplog):
    def warm_up(_):
        with progress_task("Warming up", 4):
            loaded.wait()

    loaded = threading.Event()
    monkeypatch.setattr(Engine, "warm_up", warm_up)
    monkeypatch.setattr("latentserve.service.cli.serve.REPORT_EVERY", 0.05)
    caplog.set_level("INFO", "latentserve")
    held = start()
    held.stack.callback(loaded.set)
    wait_until(lambda: "Still loading. Warming up: 0%." in caplog.text)
    assert "Warming up: 0%." in held.client.get("/ready").text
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
    held.server.state.engine_thread.call(lambda: None).result()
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
    monkeypatch.setattr("latentserve.service.api.gateway.CLIENT_TIMEOUT", 0.5)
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


@pytest.mark.parametrize(
    ("error", "words"),
    [(ZeroDivisionError(), "engine has stopped in a step of tiny"), (StageLost("Stage 1 is gone."), "Stage 1 is gone")],
)
def test_a_dead_engine_ends_its_streams_with_an_error(start, error, words):
    held = start().ready()
    held.engine.step = Mock(side_effect=error)
    last = held.client.post("/generate", json=LONG | {"stream": True}).text.strip().splitlines()[-1]
    assert words in json.loads(last.removeprefix("data: "))["error"]["message"]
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
        wait_until(lambda: held.server.state.closed)
        if timeout:
            for refused in (held.client.get("/ready"), held.client.post("/generate", json=LONG)):
                assert "shutting down" in refusal(refused, 503)["message"]
        held.go.set()
        assert answer.result().status_code == status
    wait_until(lambda: not held.thread.is_alive())


def test_many_choices_share_the_slots_and_keep_their_bits(start):
    held = start(max_num_seqs=4, max_queued_requests=2).ready()
    many = {"prompt": [5] * 20, "n": 8, "max_tokens": 30, "ignore_eos": True, "seed": 1, "logprobs": 0}
    held.go.set()
    alone = held.client.answer("/v1/completions", **many)["choices"]
    step = held.engine.step
    turns = threading.Semaphore(5)
    finished = []

    def rationed_step():
        turns.acquire()
        events = step()
        finished.extend(event.request.max_tokens for event in events if event.finish_reason)
        return events

    held.engine.step = rationed_step
    before = held.steps
    with ThreadPoolExecutor() as pool:
        shared = pool.submit(held.client.answer, "/v1/completions", **many)
        wait_until(lambda: held.steps == before + 5)
        short = held.open_request(prompt=[6], max_tokens=1)
        wait_until(lambda: held.server.state.engine_thread.inbox.qsize() or len(held.engine.outputs) == 9)
        turns.release(1000)
        assert shared.result()["choices"] == alone
    assert (short.recv(12), finished[0]) == (b"HTTP/1.1 200", 1)


def trial_children(seconds):
    return [child for child in psutil.Process().children() if child.cmdline()[-1:] == [str(seconds)]]


def test_a_schema_that_never_compiles_is_refused_and_the_next_is_served(start, monkeypatch):
    monkeypatch.setattr("latentserve.service.api.core.grammars.TRIAL_SECONDS", (0.05, 0.2))
    held = start().ready()
    held.go.set()
    for body, param in (chat_fitting(PATTERNS), "response_format"), (SLOW_TO_COMPILE, "structured_outputs"):
        error = held.client.post("/v1/chat/completions", json=body).json()["error"]
        assert (error["code"], error["param"]) == ("schema_too_complex", param)
    answer = held.client.answer("/v1/chat/completions", **chat_fitting({"const": 7}))
    assert answer["choices"][0]["message"]["content"] == "7"


def test_compiling_is_load_holds_up_no_other_schema_and_ends_with_its_client(start, monkeypatch):
    monkeypatch.setattr("latentserve.service.api.core.grammars.TRIAL_SECONDS", (0.05, 600))
    held = start().ready()
    held.go.set()
    connections = [held.send("/v1/chat/completions", **SLOW_TO_COMPILE) for _ in range(3)]
    wait_until(lambda: trial_children(600) and held.client.metric("num_requests_waiting") == 3)
    assert held.client.answer("/v1/chat/completions", **chat_fitting({"const": 7}))["choices"]
    for connection in connections:
        connection.close()
    wait_until(lambda: not held.client.metric("num_requests_waiting"), 10)
    assert not trial_children(600)
    assert held.client.metric("request_memory_bytes") == 0


def test_large_texts_queue_apart_from_small_ones(start, monkeypatch):
    held = start().ready()
    free = threading.Event()
    begun = []
    encode = Tokenizer.encode
    held.stack.callback(free.set)

    def stuck_if_large(tokenizer, text, **options):
        if len(text) < 1000:
            return encode(tokenizer, text, **options)
        begun.append(text)
        free.wait()
        return [5]

    monkeypatch.setattr(Tokenizer, "encode", stuck_if_large)
    connections = [held.send("/tokenize", prompt="a" * 600_000) for _ in range(3)]
    wait_until(lambda: begun and held.client.metric("num_requests_waiting") == 3)
    assert held.client.answer("/tokenize", prompt="a")["count"]
    for connection in connections:
        connection.close()
    wait_until(lambda: held.client.metric("num_requests_waiting") == 1)
    free.set()
    wait_until(lambda: not held.client.metric("num_requests_waiting"))
    assert len(begun) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_outgrows_the_memory_for_requests_ends_with_an_error(start, monkeypatch, stream):
    monkeypatch.setattr("latentserve.service.api.http.jobs.MAX_REQUEST_MEMORY", 100_000)
    held = start().ready()
    held.go.set()
    text = held.client.post("/generate", json=LONG | {"top_logprobs": 20, "stream": stream}).text
    assert json.loads(text.strip().splitlines()[-1].removeprefix("data: "))["error"]["code"] == "answer_too_large"
    assert held.client.answer(prompt=[5], max_tokens=20, top_logprobs=20)["token_ids"]


def test_when_memory_is_full_the_largest_request_makes_room(start, monkeypatch):
    monkeypatch.setattr("latentserve.service.api.http.jobs.MAX_REQUEST_MEMORY", 100_000)
    held = start().ready()
    large = held.open_request(prompt=[5] * 900, max_tokens=1)
    small = held.send("/generate", prompt=[5] * 200, max_tokens=1)
    assert large.recv(12) == b"HTTP/1.1 429"
    held.go.set()
    assert small.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for a in range(99999) %}{% for b in messages * 99 %}{% endfor %}{% endfor %}", "takes over"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(40) }}", "takes over"),
        ("{% for a in range(99) %}{{ messages[0].content * 99 }}{% endfor %}", "over 1000 characters"),
        ("{{ (messages | tojson(indent=999))[0] }}", "over 1000 characters"),
    ],
)
def test_a_template_is_bounded_in_time_and_size(monkeypatch, template, words):
    monkeypatch.setattr(chat, "MAX_SECONDS", 0.1)
    monkeypatch.setattr(chat, "MAX_CHARACTERS", 1000)
    with pytest.raises(chat.ChatError, match=words):
        chat.render(template, [{"role": "user", "content": "Hi"}], {})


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
