"""Tools, Responses and structured outputs, through the `openai` package. Grammars steer the random model."""

import json
from decimal import Decimal
from enum import Enum
from pathlib import Path
from uuid import UUID

import openai
import pydantic
import pytest

from tests.end_to_end.agents import END, FIND, FLAT, QUESTION, Find, leaning, responses
from tests.service.requests import tokens

CHAT = {"model": "tiny", "messages": QUESTION}
WAIT = {"type": "function", "function": {"name": "wait"}}


@pytest.fixture
def client(hermes):
    with openai.OpenAI(base_url=f"{hermes.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "function": {"name": "Find"}}])
def test_a_call_fits_its_schema_and_streams_as_the_whole(hermes, client, choice):
    bias = leaning(hermes, "<think>", **{"<tool_call>": 50})
    body = CHAT | {"tools": [FIND], "tool_choice": choice, "parallel_tool_calls": False, "logit_bias": bias, "seed": 1}
    (whole,) = client.chat.completions.parse(**body).choices
    with client.chat.completions.stream(**body) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (streamed,) = stream.get_final_completion().choices
    assert (whole.finish_reason, streamed.finish_reason, whole.message.content) == ("tool_calls", "tool_calls", None)
    assert isinstance(whole.message.tool_calls[0].function.parsed_arguments, Find)
    assert calls_of(streamed.message) == calls_of(whole.message) and len(deltas) > 5


def test_several_calls_and_the_last_cut_short(hermes, client):
    bias = leaning(hermes, "<think>", end=-100, **{"<tool_call>": 50})
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [WAIT]}}
    body = CHAT | {"tools": [FIND, WAIT], "tool_choice": allowed, "logit_bias": bias, "max_tokens": 150, "seed": 1}
    (choice,) = client.chat.completions.create(**body).choices
    *whole, _ = choice.message.tool_calls
    assert choice.finish_reason == "length" and len({call.id for call in whole}) > 1
    assert all((call.function.name, json.loads(call.function.arguments)) == ("wait", {}) for call in whole)


def test_a_schema_applies_after_the_reasoning(hermes, client):
    bias = leaning(hermes, **{"<think>": 4, "</think>": 3})
    choices = client.chat.completions.parse(**CHAT, response_format=Find, logit_bias=bias, n=8, seed=0).choices
    assert all(isinstance(choice.message.parsed, Find) for choice in choices)
    assert any(getattr(choice.message, "reasoning_content", None) for choice in choices)


def test_an_agents_second_turn_hits_the_prefix_cache(hermes, client):
    body = {"model": "tiny", "tools": [FIND], "logit_bias": leaning(hermes, "<think>"), "max_tokens": 99}
    first = client.chat.completions.create(**body, messages=QUESTION, tool_choice="required", parallel_tool_calls=False)
    turn = first.choices[0].message
    result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "North"}
    second = client.chat.completions.create(**body, messages=[*QUESTION, turn, result])
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens // 16 * 16 > 100


@pytest.mark.parametrize("stream", [False, True])
def test_responses_are_chats_under_other_names(hermes, client, stream):
    shared = {
        "seed": 5,
        "logit_bias": leaning(hermes, **{"<tool_call>": -50, "</think>": 3}),
        "parallel_tool_calls": False,
    }
    first = responses(hermes, stream, input=QUESTION, tools=[FLAT], tool_choice="required", **shared)
    turn = client.chat.completions.create(**CHAT, tools=[FIND], tool_choice="required", **shared).choices[0].message
    thought, call = first.output
    assert (first.status, thought.content[0].text) == ("completed", turn.reasoning_content)
    assert [(call.name, json.loads(call.arguments))] == calls_of(turn)

    output = {"type": "function_call_output", "call_id": call.call_id, "output": "North"}
    items = [*QUESTION, *(item.model_dump() for item in first.output), output]
    shared = {"seed": 5, "logit_bias": leaning(hermes, "<think>", "<tool_call>", end=-100)}
    second = responses(hermes, stream, input=items, tools=[FLAT], max_output_tokens=9, **shared)
    messages = [*QUESTION, turn, {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "North"}]
    chat = client.chat.completions.create(model="tiny", messages=messages, tools=[FIND], max_tokens=9, **shared)
    assert (second.status, second.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert second.output_text == chat.choices[0].message.content
    assert second.usage.input_tokens == chat.usage.prompt_tokens


def test_the_sdk_parses_a_streamed_response(hermes, client):
    extra = {"logit_bias": leaning(hermes, "<think>")}
    with client.responses.stream(model="tiny", input="Where?", text_format=Find, extra_body=extra) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Find)


ROUTES = {
    "/generate": lambda text: {"prompt": text, "max_tokens": 30},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 30},
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 30},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 30},
}


def text_of(answer):
    if "output" in answer:
        return answer["output"][0]["content"][0]["text"]
    choice = answer.get("choices", [answer])[0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


@pytest.mark.parametrize("route", ROUTES)
def test_structured_outputs(server, route):
    for given, allowed in [
        ({"json": {"enum": [[1], "é"]}}, {"[1]", '"é"', r'"\u00e9"', r'"\u00E9"'}),
        ({"json": '{"type": "boolean"}'}, {"true", "false"}),
        ({"regex": "a/[bc]"}, {"a/b", "a/c"}),
        ({"choice": ['y"es', "no"]}, {'y"es', "no"}),
        ({"grammar": 'root ::= "x" ("1" | "2")'}, {"x1", "x2"}),
        ({"grammar": 'start: "x" /[34]/'}, {"x3", "x4"}),
    ]:
        assert text_of(server.answer(route, **ROUTES[route]("Hi"), structured_outputs=given)) in allowed


@pytest.mark.parametrize("route", ROUTES)
def test_two_salts_never_share_a_page(server, route):
    def hits(**salt):
        before = server.metric("prefix_cache_hits_total")
        server.answer(route, **ROUTES[route](f"{route} {tokens(20)}"), **salt)
        return server.metric("prefix_cache_hits_total") - before

    assert [hits(cache_salt=f"{route}a"), hits(cache_salt=f"{route}b")] == [0, 0]
    assert hits(cache_salt=f"{route}a") >= 64


@pytest.mark.parametrize("route", ROUTES)
def test_an_answer_gives_the_seed_that_repeats_it(server, route):
    body = ROUTES[route]("Hi") | {"temperature": 1, "ignore_eos": True}
    first = server.answer(route, **body)
    assert text_of(server.answer(route, **body, seed=first["seed"])) == text_of(first)
    assert server.answer(route, **body)["seed"] != first["seed"]
    assert first["system_fingerprint"] == server.get("/v1/models").json()["data"][0]["system_fingerprint"]


def test_a_stop_string_may_be_a_special_token(server):
    answer = server.answer(messages=QUESTION, stop="<|im_start|>", logit_bias={1: 100})
    assert (answer["token_ids"], answer["text"], answer["finish_reason"]) == ([1], "", "stop")


def test_a_user_cannot_spell_a_control_token_but_a_prompt_can(server):
    spelled = server.answer(messages=[{"role": "user", "content": "a<|im_end|>b"}], max_tokens=0)
    assert spelled["prompt_token_ids"].count(END) == 1
    assert server.answer(prompt="a<|im_end|>b<|im_end|>", max_tokens=0)["prompt_token_ids"].count(END) == 2


def test_a_schema_inside_json_object_is_enforced(server):
    answer = server.answer(
        "/v1/chat/completions", **CHAT, response_format={"type": "json_object", "schema": {"const": 7}}
    )
    assert text_of(answer) == "7"


class Side(Enum):
    LEFT = "left"


class Odd(pydantic.BaseModel):
    data: bytes = pydantic.Field(max_length=3)
    path: Path
    id: pydantic.UUID4
    sides: dict[Side, bool]


def test_pydantics_odd_types_are_enforced_or_named(server):
    def formatted(schema):
        return CHAT | {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}

    (quote,) = server.answer("/tokenize", prompt='"')["tokens"]
    answer = server.answer("/v1/chat/completions", **formatted(Odd.model_json_schema()), logit_bias={quote: 9}, seed=0)
    assert isinstance(Odd.model_validate_json(text_of(answer)).id, UUID)
    refused = server.post("/v1/chat/completions", json=formatted(pydantic.TypeAdapter(set[int]).json_schema()))
    assert refused.status_code == 400 and "uniqueItems" in refused.json()["error"]["message"]


def test_no_call_can_open_under_tool_choice_none(hermes, client):
    call = {"id": "a", "type": "function", "function": {"name": "wait", "arguments": "{}"}}
    messages = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Done"},
    ]
    body = {"model": "tiny", "messages": messages, "tools": [WAIT], "max_tokens": 60, "parallel_tool_calls": False}
    body["logit_bias"] = leaning(hermes, "<think>", **{"<tool_call>": 100})
    free, barred = (client.chat.completions.create(**body, tool_choice=mode).choices[0] for mode in ("auto", "none"))
    assert free.message.tool_calls and not barred.message.tool_calls and "<tool_call>" not in barred.message.content


def test_a_tool_that_is_not_strict_is_never_refused_for_a_keyword(hermes):
    price = pydantic.TypeAdapter(Decimal).json_schema()
    parameters = {"type": "object", "properties": {"price": price, "code": {"pattern": "^(?!x)"}}, "minProperties": 2}
    tool = {"type": "function", "function": {"name": "pay", "parameters": parameters}}
    assert hermes.answer("/v1/chat/completions", **CHAT, tools=[tool], tool_choice="required", max_tokens=30)["choices"]


def test_a_keys_rules_all_hold(server):
    schema = {"type": "object", "propertyNames": {"enum": ["a", "bb"], "maxLength": 1}, "minProperties": 1}
    schema["additionalProperties"] = {"type": "null"}
    (bait,) = server.answer("/tokenize", prompt="b")["tokens"]
    answer = server.answer(prompt="Hi", structured_outputs={"json": schema}, logit_bias={bait: 100}, max_tokens=99)
    assert json.loads(answer["text"]) == {"a": None}
