"""Anthropic's Messages API, and Responses as coding agents use it, held to their SDKs' types."""

import asyncio
import json
import math
import re
import time
from itertools import islice
from types import SimpleNamespace

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from latentserve.service.api.core import reply
from tests.end_to_end.agents import EVENT, FIND, FLAT, QUESTION, Find, leaning, responses

THEIR_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
THEIR_FIND = {"name": "Find", "input_schema": FIND["function"]["parameters"], "strict": True}
PATCH = """start: "*** Begin" LF line~2 "*** End"  // as an editor's tool has it
line: "+" /[a-c"\\\\]{1,3}/ LF
%import common.LF"""


@pytest.fixture
def claude(hermes):
    with anthropic.Anthropic(base_url=hermes.url, api_key="unused", max_retries=0) as client:
        yield client


def events_in(text):
    return [json.loads(block.splitlines()[-1].removeprefix("data: ")) for block in text.split("\n\n")[:-1]]


def test_the_sdk_makes_a_call_and_sends_its_result_whole_and_streamed(hermes, claude):
    extra = {"seed": 5, "logit_bias": leaning(hermes, **{"<tool_call>": -50, "</think>": 3})}
    body = {"model": "tiny", "max_tokens": 900, "messages": QUESTION, "tools": [THEIR_FIND]}
    body["tool_choice"] = {"type": "any", "disable_parallel_tool_use": True}
    whole = Message.model_validate(hermes.answer("/v1/messages", **body, **extra))
    with claude.messages.stream(**body, extra_body=extra) as stream:
        streamed = stream.get_final_message()
    for answer in (whole, streamed):
        thought, call = answer.content
        assert (answer.stop_reason, thought.thinking, call.input) == (
            "tool_use",
            whole.content[0].thinking,
            whole.content[1].input,
        )
    assert Find(**call.input) and streamed.usage.cache_read_input_tokens > 100
    for event in events_in(hermes.post("/v1/messages", json=body | extra | {"stream": True}).text):
        THEIR_EVENT.validate_python(event)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "North"}]}
    turns = [*QUESTION, {"role": "assistant", "content": streamed.content}, {"role": "user", "content": [result]}]
    asked = {"model": "tiny", "messages": turns, "tools": [THEIR_FIND]}
    usage = claude.messages.create(**asked, max_tokens=1).usage
    assert claude.messages.count_tokens(**asked).input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_three_protocols_give_the_same_tokens(hermes):
    arguments = {"city": "Paris", "near": True}
    flat = {"type": "function", "name": "Find", "strict": True}
    flat["parameters"] = THEIR_FIND["input_schema"]
    text = json.dumps(arguments)
    shared = {"seed": 3, "return_token_ids": True, "temperature": 0.8}
    call = {"id": "a", "type": "function", "function": {"name": "Find", "arguments": text}}
    turn = {"role": "assistant", "reasoning_content": "Hm.", "content": "Looking.", "tool_calls": [call]}
    messages = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        turn,
        {"role": "tool", "tool_call_id": "a", "content": "N"},
    ]
    chat = hermes.answer(
        "/v1/chat/completions",
        messages=messages,
        tools=[{"type": "function", "function": flat}],
        max_tokens=30,
        **shared,
    )
    items = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": "Looking."},
        {"type": "function_call", "call_id": "a", "name": "Find", "arguments": text},
        {"type": "function_call_output", "call_id": "a", "output": "N"},
    ]
    hinted = {"reasoning": {"effort": "medium"}, "text": {"verbosity": "low"}, "tools": [flat, {"type": "web_search"}]}
    response = hermes.answer(
        "/v1/responses", instructions="Be brief.", input=QUESTION + items, max_output_tokens=30, **hinted, **shared
    )
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "text", "text": "Looking."}]
    turns = [
        {
            "role": "assistant",
            "content": [*blocks, {"type": "tool_use", "id": "a", "name": "Find", "input": arguments}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "N"}]},
    ]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    tools = [THEIR_FIND, {"type": "web_search_20250305", "name": "web_search"}]
    message = hermes.answer(
        "/v1/messages", system=system, messages=QUESTION + turns, tools=tools, max_tokens=30, **shared
    )
    expected = chat["prompt_token_ids"], chat["choices"][0]["token_ids"]
    assert [(answer["prompt_token_ids"], answer["token_ids"]) for answer in (response, message)] == [expected] * 2
    assert response["tools"] == [flat]


@pytest.mark.parametrize("remark", [[], [{"role": "assistant", "content": "And one more."}]])
def test_results_in_any_order_stay_with_their_calls(hermes, remark):
    def prompt(*results):
        first, second = ({"type": "function_call", "call_id": id, "name": "Find", "arguments": "{}"} for id in "ab")
        outputs = [{"type": "function_call_output", "call_id": id, "output": text} for id, text in results]
        items = [*QUESTION, {"role": "assistant", "content": "Looking."}, first, *remark, second, *outputs]
        answer = hermes.answer("/v1/responses", input=items, max_output_tokens=1, return_token_ids=True)
        return answer["prompt_token_ids"]

    assert prompt("aN", "bS") == prompt("bS", "aN") != prompt("bN", "aS")


def test_a_schema_with_pythons_infinity_is_echoed_as_json(hermes):
    tool = {"type": "function", "name": "a", "parameters": {"properties": {"x": {"default": math.inf}}}}
    answer = hermes.post("/v1/responses", content=json.dumps({"input": "Go.", "max_output_tokens": 1, "tools": [tool]}))
    assert answer.json()["tools"][0]["parameters"]["properties"] == {"x": {"default": None}}


def test_a_begun_answer_goes_on_and_a_stop_sequence_is_named(server):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    regex = {"structured_outputs": {"regex": " north; south"}, "return_token_ids": True}
    answer = server.answer("/v1/messages", messages=messages, max_tokens=30, stop_sequences=["x", ";"], **regex)
    assert (answer["content"][0]["text"], answer["stop_reason"], answer["stop_sequence"]) == (
        " north",
        "stop_sequence",
        ";",
    )
    assert server.answer("/detokenize", tokens=answer["prompt_token_ids"])["prompt"].endswith("assistant\nIt is")


def test_its_errors_have_its_own_shape(server):
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    begun = [*QUESTION, {"role": "assistant", "content": "{"}]
    for body, headers, kind, words in [
        ({"messages": QUESTION}, {"Authorization": "Bearer wrong"}, "authentication_error", "API key"),
        ({"messages": QUESTION, "model": "other"}, {}, "not_found_error", "'other'"),
        ({"messages": image}, {}, "invalid_request_error", "no vision tower"),
        ({"messages": QUESTION, "tools": [FIND]}, {}, "invalid_request_error", "tools[0].type"),
        (
            {"messages": begun, "output_format": {"type": "json_schema", "schema": {}}},
            {},
            "invalid_request_error",
            "begun",
        ),
        ({"messages": QUESTION * 200}, {}, "invalid_request_error", "prompt is too long"),
    ]:
        error = ErrorResponse.model_validate(server.post("/v1/messages", json=body, headers=headers).json()).error
        assert error.type == kind and words in error.message


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_in_a_namespace_follows_its_grammar(hermes, stream):
    custom = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": PATCH}}
    tools = [FLAT, {"type": "namespace", "name": "files", "description": "Files.", "tools": [custom]}]
    choice = {"type": "custom", "name": "patch"} | ({"namespace": "files"} if stream else {})
    bias = leaning(hermes, "<think>")
    (call,) = responses(hermes, stream, input="Go.", tools=tools, tool_choice=choice, logit_bias=bias, seed=1).output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "files", "patch")
    assert re.fullmatch(r'\*{3} Begin\n(\+[a-c"\\]{1,3}\n){2}\*{3} End', call.input)
    refused = hermes.post("/v1/responses", json={"input": "Go.", "tool_choice": {"type": "web_search"}})
    assert refused.status_code == 400 and "hosts no tool" in refused.text


def test_references_stand_for_the_whole_conversation_and_only_for_their_owner(hermes):
    ids = {"return_token_ids": True, "max_output_tokens": 20, "seed": 1}
    first = responses(hermes, True, input=QUESTION, **ids)
    more = [{"role": "user", "content": "And?"}]
    whole = [*QUESTION, *(item.model_dump() for item in first.output), *more]
    referring = [*QUESTION, *({"type": "item_reference", "id": item.id} for item in first.output), *more]
    bodies = [{"input": whole, "store": False}, {"input": referring}, {"input": more, "previous_response_id": first.id}]
    unstored, *others = (hermes.answer("/v1/responses", **body, **ids) for body in bodies)
    assert [other["prompt_token_ids"] for other in others] == [unstored["prompt_token_ids"]] * 2
    with hermes.from_address("127.0.0.2") as stranger:
        refusals = [stranger.post("/v1/responses", json=body) for body in bodies[1:]]
    refusals.append(hermes.post("/v1/responses", json={"input": more, "previous_response_id": unstored["id"]}))
    assert all(refused.status_code == 404 and "Send the whole conversation" in refused.text for refused in refusals)


def test_a_stream_is_kept_alive_while_its_tokens_send_nothing():
    async def run():
        inbox = asyncio.Queue()
        stream = SimpleNamespace(_last_send_time=time.monotonic() - 11)
        sent = asyncio.Queue()
        for token in "ab":
            inbox.put_nowait(token)
        return [await reply.Reply._next_event(stream, inbox, lambda: sent.put("alive")) for _ in "ab"], sent.qsize()

    assert asyncio.run(run()) == (["a", "b"], 1)


@pytest.mark.parametrize(
    ("route", "body", "alive", "failed"),
    [
        ("/v1/responses", {"input": "Hi"}, "response.in_progress", "response.failed"),
        ("/v1/messages", {"messages": QUESTION}, "ping", "error"),
        ("/v1/chat/completions", {"messages": QUESTION}, None, None),
    ],
)
def test_a_waiting_stream_is_kept_alive_and_a_failure_is_its_last_event(start, monkeypatch, route, body, alive, failed):
    monkeypatch.setattr(reply, "KEEP_ALIVE", 0.01)
    held = start().ready()
    with held.client.stream("POST", route, json=body | {"stream": True}) as answer:
        lines = (json.loads(line[6:]) for line in answer.iter_lines() if line.startswith("data: "))
        waiting = list(islice(lines, 5))
        held.server.loop.call_soon_threadsafe(held.server.state.abort, "It broke.", "engine_fault")
        *_, last = lines
    assert (waiting[-1].get("type"), last.get("type")) == (alive, failed) and "It broke." in json.dumps(last)
    for event in [*waiting, last] if "responses" in route else ():
        EVENT.validate_python(event)
