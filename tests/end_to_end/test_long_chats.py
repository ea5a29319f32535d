"""Chats that outgrow the context, under `truncation: "auto"`."""

import shutil
from contextlib import ExitStack

import pytest

from latentserve.model.chat.chat_format import ChatFormat
from tests.end_to_end.agents import responses
from tests.end_to_end.held import Held
from tests.end_to_end.servers import refusal
from tests.model.templates import write_chat_tokenizer

CONTEXT = 1024
ROUTE = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": "Be brief."}
AUTO = {"truncation": "auto", "temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("dense"), tmp_path_factory.mktemp("long") / "model")
    with ExitStack() as stack:
        yield Held(stack, write_chat_tokenizer(folder, "hermes"), engine={"max_model_len": CONTEXT}).running()


def user(text):
    return {"role": "user", "content": text}


def exchanges(count):
    return [message for n in range(count) for message in (user(f"Q{n}?"), {"role": "assistant", "content": f"A{n}."})]


def prompt_of(server, answer):
    return server.answer("/detokenize", tokens=answer["prompt_token_ids"])["prompt"]


def test_a_chat_of_ten_contexts_never_fails_and_mostly_hits_the_cache(server):
    messages = [SYSTEM]
    usages = []
    while len(usages) % 20 or server.answer("/tokenize", messages=messages)["count"] < 10 * CONTEXT:
        messages.append(user(f"Where is river {len(usages)}?" + " the" * (len(usages) % 30)))
        answer = server.answer(ROUTE, messages=messages, max_tokens=2, ignore_eos=True, **AUTO)
        assert answer["usage"]["completion_tokens"] == 2
        usages.append(answer["usage"])
        messages.append({"role": "assistant", "content": "North."})
    num_cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert num_cached > 0.8 * sum(usage["prompt_tokens"] for usage in usages)
    assert min(usage["prompt_tokens"] for usage in usages[40:]) > 0.4 * CONTEXT
    prompt = prompt_of(server, answer)
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|><|im_start|>user\n")
    assert messages[-2]["content"] in prompt and "river 0?" not in prompt


def test_the_default_is_a_refusal_and_a_chat_that_fits_is_unchanged(server):
    error = refusal(server.post(ROUTE, json={"messages": [*exchanges(100), user("Why?")]}))
    assert error["code"] == "context_length_exceeded"
    body = {"messages": [SYSTEM, *exchanges(30), user("Why?")], "max_tokens": 1, **AUTO}
    whole = server.answer(ROUTE, **body | {"truncation": "disabled"})
    assert server.answer(ROUTE, **body)["prompt_token_ids"] == whole["prompt_token_ids"]


def test_the_last_turn_stays_whole_or_is_refused(server):
    answer = server.answer(ROUTE, messages=[*exchanges(3), user(" the" * 1000)], **AUTO)
    assert prompt_of(server, answer) == f"<|im_start|>user\n{' the' * 1000}<|im_end|><|im_start|>assistant\n"
    error = refusal(server.post(ROUTE, json={"messages": [*exchanges(3), user(" the" * CONTEXT)], **AUTO}))
    assert (error["param"], error["code"]) == ("messages", "context_length_exceeded")


def test_an_agent_keeps_its_task_and_each_result_its_call(server):
    items = [user("Find it.")]
    for n in range(60):
        items.append({"type": "function_call", "call_id": f"c{n}", "name": "look", "arguments": f'{{"at": {n}}}'})
        items.append({"type": "function_call_output", "call_id": f"c{n}", "output": f"Not at {n}."})
    response = responses(server, False, input=items, instructions="Be brief.", max_output_tokens=1, **AUTO)
    prompt = prompt_of(server, response.model_dump())
    assert response.truncation == "auto" and "Be brief." in prompt and "Find it." in prompt
    kept = [n for n in range(60) if f"Not at {n}." in prompt]
    assert kept == [n for n in range(60) if f'"at": {n}}}' in prompt] == list(range(kept[0], 60))
    assert 0 < kept[0] < 57


def test_no_more_is_rendered_as_the_history_grows(server, monkeypatch):
    counts = []
    render = ChatFormat.render

    def counting_render(self, messages, *arguments, **variables):
        counts.append(len(messages))
        return render(self, messages, *arguments, **variables)

    monkeypatch.setattr(ChatFormat, "render", counting_render)
    server.answer(ROUTE, messages=[*exchanges(2000), user("Why?")], max_tokens=1, **AUTO)
    assert 0 < sum(counts) < 600
