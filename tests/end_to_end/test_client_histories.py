"""What real clients put in a conversation, on each chat route."""

import json

import pytest

from latentserve.model.chat.parser import Piece
from latentserve.service.api.openai.chat import ChoiceState

USER = {"role": "user", "content": "Hi"}
CALL = {"id": "a", "name": "look", "arguments": "{}"}
NOTE = "[The tool returned an image, which you cannot see.]"


def prompt_of(server, route, **body):
    limit = "max_output_tokens" if route == "/v1/responses" else "max_tokens"
    ids = server.answer(route, **body, **{limit: 1}, return_token_ids=True)["prompt_token_ids"]
    return server.answer("/detokenize", tokens=ids)["prompt"]


@pytest.mark.parametrize("field", [{"images": ["aGk="]}, {"audio": {"id": "a"}}, {"prefix": True}, {"partial": True}])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/generate", "/tokenize", "/v1/messages", "/v1/responses"])
def test_a_message_field_that_would_change_the_answer_is_refused_by_name(server, route, field):
    answer = server.post(route, json={"input" if route == "/v1/responses" else "messages": [USER | field]})
    assert answer.status_code == 400 and f"{next(iter(field))} is not supported" in answer.text


def test_calls_are_refused_where_they_would_be_dropped(server):
    turn = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    for route, body in [
        ("/v1/messages", {"messages": [USER, turn]}),
        ("/v1/responses", {"input": [USER, turn]}),
        ("/v1/chat/completions", {"messages": [turn | USER]}),
    ]:
        answer = server.post(route, json=body)
        assert answer.status_code == 400 and "tool_calls" in answer.text


def test_ollamas_fields_are_honoured_or_ask_for_nothing(hermes):
    turn = {"role": "assistant", "thinking": "Let me see.", "images": [], "tool_calls": [CALL]}
    assert "<think>Let me see.</think>" in prompt_of(hermes, "/v1/chat/completions", messages=[USER, turn])


def test_what_the_model_cannot_see_in_a_result_becomes_a_note(hermes):
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]}
    parts = [
        {"type": "text", "text": "Found:"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}},
        {"type": "document", "title": "Plan", "source": {}},
        {"type": "tool_reference", "tool_name": "grep"},
    ]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": parts}]}
    assert (
        f"Found:\n{NOTE}\n[The tool returned a document (Plan), which you cannot see.]\n"
        "[The tool returned a reference to a tool (grep), which you cannot see.]"
    ) in prompt_of(hermes, "/v1/messages", messages=[USER, use, result])

    output = {
        "type": "function_call_output",
        "call_id": "a",
        "output": [{"type": "input_image", "image_url": "data:,"}],
    }
    assert NOTE in prompt_of(hermes, "/v1/responses", input=[USER, output])
    message = {"role": "tool", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    assert NOTE in prompt_of(hermes, "/v1/chat/completions", messages=[USER, message])


@pytest.mark.parametrize(
    "system",
    [
        "x-anthropic-billing-header: v=1\nBe brief.",
        [{"type": "text", "text": "x-anthropic-billing-header: v=1"}, {"type": "text", "text": "Be brief."}],
    ],
)
def test_only_the_billing_line_is_dropped(server, system):
    prompt = prompt_of(server, "/v1/messages", system=system, messages=[USER])
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_a_stream_past_the_context_fails_with_the_code_on_which_codex_compacts(server):
    body = {"input": "Z" * 5000}
    answer = server.post("/v1/responses", json=body | {"stream": True})
    created, failed = (json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: "))
    assert (answer.status_code, created["type"], failed["type"]) == (200, "response.created", "response.failed")
    assert (failed["response"]["status"], failed["response"]["error"]["code"]) == ("failed", "context_length_exceeded")
    whole = server.post("/v1/responses", json=body)
    assert (whole.status_code, whole.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert server.post("/v1/responses", json={"input": [], "stream": True}).status_code == 400


def test_a_whole_answer_keeps_every_piece_of_its_reasoning_and_text():
    pieces = [
        Piece("reasoning", "Hm."),
        Piece("content", "One."),
        Piece("reasoning", " So."),
        Piece("content", " Two."),
    ]
    assert ChoiceState(parser=None).message_delta(pieces) == {"reasoning_content": "Hm. So.", "content": "One. Two."}
