"""`thinking_token_budget` and `budget_tokens`. A bias makes the random model reason, and never stop by itself."""

import json
import shutil
from contextlib import ExitStack

import pytest

from latentserve.model.chat.chat_format import ChatFormat
from latentserve.model.chat.harmony import parser_for
from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.engine.grammar.thinking_budget import BudgetMatcher, ThinkingBudget
from tests.end_to_end.agents import FIND, IDS, QUESTION, Find, leaning, responses
from tests.end_to_end.held import Held
from tests.end_to_end.servers import refusal
from tests.model.templates import TEMPLATES, write_chat_tokenizer
from tests.service.engine.speculation import always_speculating, propose_from

ROUTE = "/v1/chat/completions"
CLOSER = IDS["</think>"]
SCHEMA = {"type": "json_schema", "json_schema": {"schema": Find.model_json_schema() | {"additionalProperties": False}}}
CALL = {"tools": [FIND], "tool_choice": "required", "parallel_tool_calls": False}


@pytest.fixture(scope="module")
def held(checkpoint, tmp_path_factory):
    """A server whose template opens the reasoning."""
    folder = shutil.copytree(checkpoint("dense"), tmp_path_factory.mktemp("budget") / "model")
    template = TEMPLATES["hermes"].replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
    (write_chat_tokenizer(folder, "hermes") / "chat_template.jinja").write_text(template)
    with ExitStack() as stack:
        held = Held(stack, folder)
        held.running()
        yield held


@pytest.fixture
def steering(held):
    """Keep to ASCII, so that no character is cut short."""
    tokenizer = held.engine.tokenizer
    others = {id: -100 for id in range(320) if not tokenizer.token_bytes(id).isascii()}
    bias = leaning(held.client, "</think>", "<tool_call>", end=-100) | others
    return {"logit_bias": bias, "seed": 3, "return_token_ids": True}


def choice_of(held, **body):
    return held.client.answer(ROUTE, **{"messages": QUESTION, "max_tokens": 30} | body)["choices"][0]


@pytest.mark.parametrize("budget", [0, 1, 9])
def test_the_reasoning_is_closed_at_the_budget_and_is_the_same_until_then(held, steering, budget):
    free = choice_of(held, **steering)
    limited = choice_of(held, **steering, thinking_token_budget=budget)
    assert CLOSER not in free["token_ids"] and not free["message"]["content"]
    expected = free["token_ids"][:budget] + held.engine.tokenizer.encode("\n</think>\n\n")
    assert limited["token_ids"][: len(expected)] == expected
    assert limited["token_ids"].count(CLOSER) == 1 and limited["message"]["content"]


def test_a_budget_that_is_not_reached_changes_nothing(held, steering):
    assert choice_of(held, **steering, thinking_token_budget=30) == choice_of(held, **steering)
    steering["logit_bias"][CLOSER] = 4
    early = choice_of(held, **steering)
    assert early["token_ids"].index(CLOSER) < 20 and choice_of(held, **steering, thinking_token_budget=20) == early


def test_the_three_protocols_agree(held, steering):
    token_ids = choice_of(held, **steering, thinking_token_budget=5)["token_ids"]
    response = responses(held.client, True, input=QUESTION, max_output_tokens=30, thinking_token_budget=5, **steering)
    thinking = {"type": "enabled", "budget_tokens": 5}
    message = held.client.answer("/v1/messages", messages=QUESTION, max_tokens=30, thinking=thinking, **steering)
    assert response.token_ids == message["token_ids"] == token_ids
    assert [block["type"] for block in message["content"]] == ["thinking", "text"]
    for route, budget in ((ROUTE, -2), ("/generate", 5)):
        error = refusal(held.client.post(route, json={"messages": QUESTION, "thinking_token_budget": budget}))
        assert error["param"] == "thinking_token_budget"


@pytest.mark.parametrize("extra", [{}, {"response_format": SCHEMA}, CALL], ids=["text", "schema", "call"])
def test_speculative_decoding_changes_no_bit(held, steering, monkeypatch, extra):
    body = steering | extra | {"logprobs": True, "max_tokens": 120 if extra else 30}
    speculator = always_speculating(held.engine).speculator
    with monkeypatch.context() as patch:
        patch.setattr(speculator, "max_draft_tokens", 0)
        plain = choice_of(held, **body, thinking_token_budget=9)
        unlimited = choice_of(held, **body)
    message = plain["message"]
    assert plain["token_ids"].index(CLOSER) == 10  # after a line break
    if extra:
        Find(**json.loads(message["tool_calls"][0]["function"]["arguments"] if extra is CALL else message["content"]))

    prompt = held.client.answer("/tokenize", messages=QUESTION, tools=extra.get("tools"))["tokens"]
    for drafts in (plain, unlimited):  # the second would run on past the budget
        propose_from(monkeypatch, [prompt + drafts["token_ids"]])
        num_accepted = speculator.num_accepted_tokens
        drafted = choice_of(held, **body, thinking_token_budget=9)
        assert (drafted["token_ids"], drafted["logprobs"]) == (plain["token_ids"], plain["logprobs"])
        assert speculator.num_accepted_tokens >= num_accepted + 8


def test_a_grammar_finishes_its_character_first(held, steering):
    first, second = held.engine.tokenizer.encode("\xf1")
    steering["logit_bias"] |= {first: 100, second: 50}
    choice = choice_of(held, **steering, response_format=SCHEMA, thinking_token_budget=3)
    assert choice["token_ids"][:6] == [first, second, first, second, *held.engine.tokenizer.encode("\n"), CLOSER]


@pytest.mark.parametrize(
    ("parser", "opener", "closer"),
    [
        ("qwen3", "\n<think>", "\n</think>\n\n"),
        ("granite", "Here is my thought process:", "Here is my response:"),
        ("openai_gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>"),
    ],
)
def test_each_familys_reasoning_is_counted_from_its_opener(tmp_path, parser, opener, closer):
    tokenizer = Tokenizer.load(write_chat_tokenizer(tmp_path, "openai" if "gptoss" in parser else "hermes"))
    chat_format = ChatFormat(tokenizer, reasoning_syntax=parser)
    answer_format = chat_format.answer_format("", {}, free_text=True)
    matcher = BudgetMatcher(ThinkingBudget.of(3, chat_format, answer_format, 320), None)
    written = tokenizer.encode(opener) + tokenizer.encode("123")
    for token_id in written:
        assert matcher.forced() is None
        matcher.accept(token_id)
    while (token_id := matcher.forced()) is not None:
        written.append(token_id)
        matcher.accept(token_id)
    text = tokenizer.decode(written, skip_special_tokens=False)
    assert text == f"{opener}123{closer}" and parser_for(answer_format).read(text) == [("reasoning", "123")]
    assert matcher.permits(tokenizer.encode("analysis")[0]) != answer_format.harmony
