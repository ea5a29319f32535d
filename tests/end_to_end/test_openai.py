"""OpenAI's completions and chat routes."""

import asyncio
from typing import Literal

import openai
import pydantic
import pytest

from latentserve.service.api.openai.chat import ChatCompletion
from latentserve.service.api.openai.completions import Completions
from tests.service.requests import tokens

BACKSLASH = 62
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


class City(pydantic.BaseModel):
    name: Literal["Paris", "Zürich"]
    capital: bool


class Trip(pydantic.BaseModel):
    to: City


def exactly(value):
    """With no escape, which a random model would choose as readily as the character."""
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": value}}}
    return {"response_format": response_format, "logit_bias": {BACKSLASH: -100}}


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0) as client:
        yield client


def test_chat_is_generate_under_other_names(client, server):
    answer = client.chat.completions.create(**CHAT, temperature=0, max_tokens=99, max_completion_tokens=7, user="u")
    native = server.answer(messages=CHAT["messages"], max_tokens=7)
    assert (answer.choices[0].message.content, answer.usage.completion_tokens) == (native["text"], 7)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


def test_answers_fit_their_schemas(server):
    ChatCompletion.model_validate(
        server.answer("/v1/chat/completions", **CHAT, max_tokens=2, top_logprobs=1, tools=TOOLS)
    )
    Completions.model_validate(server.answer("/v1/completions", prompt="a b", echo=True, logprobs=1, unheard_of=1))


def test_choices_differ_repeat_and_share_their_prompt(client, server):
    before = server.metric("prefix_cache_hits_total")
    body = {
        "model": "tiny",
        "prompt": [tokens(70, 40), tokens(70, 41)],
        "n": 3,
        "seed": 1,
        "extra_body": {"ignore_eos": True},
    }
    answer = client.completions.create(**body)
    assert server.metric("prefix_cache_hits_total") - before == 4 * 64
    assert len({choice.text for choice in answer.choices}) == 6
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (140, 96)
    streamed = [""] * 6
    for chunk in client.completions.create(**body, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in answer.choices]


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_starts_with_a_token_and_ends_with_usage_if_asked(server, include_usage):
    options = {"stream_options": {"include_usage": include_usage}, **exactly("a")}
    chunks = server.events("/v1/chat/completions", **CHAT, **options)
    assert chunks[0]["choices"][0]["delta"] == {"role": "assistant", "content": '"'}
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks if not chunk["choices"]] == [3] * include_usage


def test_characters_of_several_tokens_and_line_breaks(server):
    text = "é😀\u2028\x85"
    chunks = server.events("/v1/chat/completions", **CHAT, logprobs=True, **exactly(text))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["delta"]["content"] for choice in choices) == f'"{text}"'
    assert (
        bytes(b for choice in choices for entry in choice["logprobs"]["content"] for b in entry["bytes"]).decode()
        == f'"{text}"'
    )


def test_parse_with_a_pydantic_model(client):
    for choice in client.chat.completions.parse(
        **CHAT, response_format=Trip, n=4, logprobs=True, top_logprobs=3
    ).choices:
        assert choice.message.parsed.to.name in ("Paris", "Zürich")
        assert len(choice.logprobs.content[0].top_logprobs) == 3


def test_json_object_is_enforced(client, server):
    (brace,) = server.answer("/tokenize", prompt="}")["tokens"]
    answer = client.chat.completions.create(**CHAT, response_format={"type": "json_object"}, logit_bias={brace: 100})
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("{}", "stop")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_lm_evals_call_cold_and_cached(client, server, max_tokens):
    prompts = [tokens(50, 50 + max_tokens), tokens(3)]
    body = {"model": "tiny", "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0, "max_tokens": max_tokens}
    cold = client.completions.create(**body)
    cached = client.completions.create(**body)
    assert (cold.choices, cached.usage.prompt_tokens_details.cached_tokens) == (cached.choices, 47)
    for choice, prompt in zip(cold.choices, prompts, strict=True):
        logprobs = choice.logprobs
        native = server.answer(prompt=prompt, max_tokens=max_tokens, logprobs=True, prompt_logprobs=True)
        assert logprobs.token_logprobs == native["prompt_logprobs"] + native["logprobs"]
        assert [
            top[token] for top, token in zip(logprobs.top_logprobs[1:], logprobs.tokens[1:], strict=True)
        ] == logprobs.token_logprobs[1:]


def test_echo_offsets_point_into_the_text(client):
    (choice,) = client.completions.create(
        model="tiny", prompt="The capital", echo=True, logprobs=0, max_tokens=0
    ).choices
    pieces = zip(choice.logprobs.text_offset, choice.logprobs.tokens, strict=True)
    assert [choice.text[at : at + len(token)] for at, token in pieces] == choice.logprobs.tokens
    assert choice.text == "The capital"


def test_error_classes(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.completions.create(model="tiny", prompt=[5] * 2000)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_the_async_client(server):
    async def talk():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="secret") as client:
            whole = await client.chat.completions.create(**CHAT, seed=3, max_tokens=9)
            stream = await client.chat.completions.create(**CHAT, seed=3, max_tokens=9, stream=True)
            assert (
                "".join([chunk.choices[0].delta.content async for chunk in stream]) == whole.choices[0].message.content
            )
            assert (await client.chat.completions.parse(**CHAT, response_format=City)).choices[0].message.parsed
            assert (await client.completions.create(model="tiny", prompt="a", logprobs=2)).choices[0].logprobs.tokens
            with pytest.raises(openai.BadRequestError):
                await client.completions.create(model="tiny", prompt="")

    asyncio.run(talk())


def test_the_tokenizer_routes(server):
    ids = server.answer("/tokenize", prompt="Hello<|im_end|> é", add_special_tokens=False)["tokens"]
    assert server.answer("/detokenize", tokens=ids) == {"prompt": "Hello<|im_end|> é"}
    assert server.answer("/tokenize", **CHAT)["tokens"] == server.answer(**CHAT, max_tokens=0)["prompt_token_ids"]
    assert server.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


@pytest.mark.parametrize("stream", [False, True])
def test_logprob_bytes_end_where_a_stop_string_cuts_the_text(server, stream):
    (the,) = server.answer("/tokenize", prompt=" the")["tokens"]
    body = CHAT | {"logprobs": True, "logit_bias": {the: 100}, "stop": "he the t", "max_tokens": 9}
    chunks = (
        server.events("/v1/chat/completions", **body) if stream else [server.answer("/v1/chat/completions", **body)]
    )
    entries = [entry for chunk in chunks for entry in chunk["choices"][0]["logprobs"]["content"]]
    assert [(entry["token"], entry["bytes"]) for entry in entries] == [(" t", [32, 116])]


def test_a_schema_may_spell_a_special_token(server):
    answer = server.answer("/v1/chat/completions", **CHAT, **exactly("<|im_end|>"))
    assert answer["choices"][0]["message"]["content"] == '"<|im_end|>"'


def test_tokens_with_no_text_take_no_offset_and_logprobs_false_means_none(server):
    body = {"prompt": "a", "max_tokens": 3, "logit_bias": {2: 100}, "ignore_eos": True, "echo": True}
    assert server.answer("/v1/completions", **body, logprobs=0)["choices"][0]["logprobs"]["text_offset"] == [0, 1, 1, 1]
    assert server.answer("/v1/completions", **body, logprobs=False)["choices"][0]["logprobs"] is None
