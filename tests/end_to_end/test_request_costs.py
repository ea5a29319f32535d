"""A request's work grows with its input, counts against it before it is done, and stops when its client leaves."""

import asyncio
import itertools
import math
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from latentserve.model.chat import template
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.model.grammar import limits
from latentserve.service.api.core.structured_outputs import LARK_START, StructuredOutputs, as_lark
from latentserve.service.api.http import jobs
from latentserve.service.api.openai import responses
from latentserve.service.api.options import ServerOptions
from latentserve.service.engine.errors import RequestError
from tests.end_to_end.servers import wait_until

USER = {"role": "user", "content": "Hi"}
LONG_NAME = "n" * 257
LONG_ID = "i" * 16_385
FUNCTIONS = [{"type": "function", "name": f"f{number}"} for number in range(128)]


def namespace(name):
    return {"type": "namespace", "name": name, "tools": FUNCTIONS}


def chat_with(message):
    return {"messages": [USER, {"content": ""} | message]}


def block(**fields):
    return chat_with({"role": "user", "content": [fields]})


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/responses", {"input": "Hi", "tools": [namespace("n" * 10**6)]}, "at most 256"),
        ("/v1/responses", {"input": "Hi", "tools": [namespace("a"), namespace("b")]}, "256 tools"),
        ("/v1/responses", {"previous_response_id": LONG_ID}, "at most 16384"),
        ("/v1/responses", {"input": [{"type": "function_call", "call_id": "a", "name": LONG_NAME}]}, "at most 256"),
        ("/v1/responses", {"input": "Hi", "metadata": {"key": LONG_ID}}, "at most 16384"),
        ("/v1/chat/completions", chat_with({"role": "user", "name": LONG_NAME}), "at most 256"),
        ("/v1/chat/completions", chat_with({"role": "tool", "tool_call_id": LONG_ID}), "at most 16384"),
        ("/v1/chat/completions", {"messages": [USER], "reasoning_effort": LONG_NAME}, "at most 256"),
        ("/v1/messages", block(type="tool_use", id="a", name=LONG_NAME), "at most 256"),
        ("/v1/messages", block(type="tool_result", tool_use_id=LONG_ID), "at most 16384"),
    ],
)
def test_every_name_and_id_has_a_limit(server, route, body, words):
    answer = server.post(route, json=body)
    assert answer.status_code == 400 and words in answer.json()["error"]["message"]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/tokenize", "/generate"])
def test_calls_count_towards_the_length_of_a_history(server, route):
    turns = [{"role": "assistant", "tool_calls": [{"name": "f"}] * 4096}] * 5
    error = server.post(route, json={"messages": [USER, *turns]}).json()["error"]
    assert "20486 messages, tool calls and results" in error["message"]


def test_anthropics_blocks_count_towards_the_length_of_a_history(server):
    calls = [{"type": "tool_use", "id": "a", "name": "f"}] * 17_000
    answer = server.post("/v1/messages", json={"messages": [USER, {"role": "assistant", "content": calls}]})
    assert answer.status_code == 400 and "the limit is 16384" in answer.text


def test_a_reference_is_charged_before_it_is_parsed(start, monkeypatch):
    held = start()
    charged = []
    parse = responses.parse_conversation
    client = held.running()
    # The template has no place for reasoning, so the conversation is large and its prompt small.
    thought = {"type": "reasoning", "summary": [{"text": "a" * 10**6}]}
    first = client.answer("/v1/responses", input=[USER, thought, USER], max_output_tokens=1)

    def watched(entries):
        charged.append(held.server.state.jobs.charged_bytes)
        return parse(entries)

    monkeypatch.setattr(responses, "parse_conversation", watched)
    client.answer("/v1/responses", previous_response_id=first["id"], input="And?", max_output_tokens=1)
    assert charged[0] > 4 * 10**6


def test_a_template_stops_when_its_client_leaves(start, monkeypatch):
    held = start().ready()
    begun = threading.Event()
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{{ begin() or '' }}{% endfor %}{% endfor %}"
    assert held.engine.chat_format
    monkeypatch.setattr(template, "MAX_SECONDS", 100)
    monkeypatch.setattr(Tokenizer, "render_chat", lambda *_, **__: template.render(endless, [], {"begin": begun.set}))
    connection = held.send("/tokenize", messages=[USER])
    assert begun.wait(60)
    connection.close()
    wait_until(lambda: not held.client.metric("num_requests_waiting"), 30)


def test_stuck_work_ends_its_own_request_and_only_many_stuck_threads_fail_the_health_check(start, monkeypatch):
    held = start().ready()
    free = threading.Event()
    encode = Tokenizer.encode
    held.stack.callback(free.set)
    state = held.server.state

    def stuck_on_a_word(tokenizer, text, **options):
        if text == "stuck":
            free.wait()
        return encode(tokenizer, text, **options)

    def refusal():
        with monkeypatch.context() as patch:
            patch.setattr(state.jobs, "work_timeout", 0.2)
            return held.client.post("/tokenize", json={"prompt": "stuck"}).json()["error"]["code"]

    monkeypatch.setattr(Tokenizer, "encode", stuck_on_a_word)
    monkeypatch.setattr(jobs, "MAX_STUCK_THREADS", 4)
    monkeypatch.setattr(state, "options", ServerOptions(stall_timeout=0.1))
    assert [refusal(), refusal()] == ["request_too_slow"] * 2  # as many as the lane has threads
    assert held.status("/health") == 200 and held.client.answer("/tokenize", prompt="a")["count"]
    assert [refusal(), refusal()] == ["request_too_slow"] * 2
    assert "Preparing a request" in held.client.get("/health").text
    free.set()
    wait_until(lambda: held.status("/health") == 200)


def test_json_within_a_string_is_measured_before_it_is_parsed(server):
    text = "[" + "[]," * 400_000 + "[]]"
    schema = server.post("/generate", json={"prompt": "a", "structured_outputs": {"json": text}})
    assert schema.status_code == 400 and "at most 1048576" in schema.text
    turn = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": text}]}
    arguments = server.post("/v1/chat/completions", json={"messages": [USER, turn]})
    assert arguments.status_code == 400 and "calls have 1200004 characters" in arguments.text


def test_telling_lark_from_gbnf_does_not_scan_blank_lines_again_and_again():
    assert LARK_START.search('\n\n  start: "a"')[0] == "  start:"
    assert 'start: "a"' in as_lark("\n" * 65_000 + 'root ::= "a"')


def test_a_long_chain_of_gbnf_rules_is_held_to_the_time_limit(monkeypatch):
    monkeypatch.setattr(limits, "time", SimpleNamespace(thread_time=itertools.count(0, 0.1).__next__))
    chain = "".join(f'r{number} ::= "a" r{number + 1}\n' for number in range(100))
    assert StructuredOutputs(grammar='root ::= r0\nr0 ::= "a"').structure().grammar
    with pytest.raises(RequestError) as refusal:
        StructuredOutputs(grammar=f'root ::= r0\n{chain}r100 ::= "a"').structure()
    assert refusal.value.code == "schema_too_complex"


def test_owners_take_turns_in_a_lane():
    async def run():
        lanes = jobs.ThreadLanes({math.inf: 1})
        order = []
        owners = ["busy"] * 5 + ["other"]
        await asyncio.gather(*(lanes.run(owner, 1, math.inf, partial(order.append, owner)) for owner in owners))
        return order

    assert asyncio.run(run()) == ["busy", "other", *["busy"] * 4]


def test_a_chat_that_is_too_large_to_render_has_the_code_on_which_agents_compact(start, monkeypatch):
    client = start().running()
    monkeypatch.setattr(template, "MAX_CHARACTERS", 100)
    error = client.post("/v1/chat/completions", json={"messages": [USER] * 20}).json()["error"]
    assert error["code"] == "context_length_exceeded" and "over 100 characters" in error["message"]
