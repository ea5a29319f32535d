"""gpt-oss's Harmony format: its parser, its grammar, and its past calls."""

import pytest

from latentserve.service.api.core.structured_outputs import Structure
from tests.model.chat.answers import PLACE, SCHEMAS, accepts, decoded, history, matcher_for, read, text_of

AGAIN = "<|end|><|start|>assistant"
CALL = '<|message|>{"text": "<|end|>"}'
THOUGHT = f"<|channel|>analysis<|message|>Hm.{AGAIN}"
FOUND = [("find", {"text": "<|end|>"})]


@pytest.fixture
def chat(chat_format):
    return chat_format("harmony")


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"{THOUGHT}<|channel|>final<|message|>Here.", "Hm.", "Here.", []),
        (f"{THOUGHT}{THOUGHT}<|channel|>final<|message|> to=functions.find", "Hm.\n\nHm.", " to=functions.find", []),
        (f"{THOUGHT}<|channel|>commentary to=functions.find <|constrain|>json{CALL}", "Hm.", "", FOUND),
        (f" to=functions.find<|channel|>commentary json{CALL}", "", "", FOUND),
        (
            f"<|channel|>commentary<|message|>Wait.{AGAIN}<|channel|>commentary to=functions.find{CALL}",
            "",
            "Wait.",
            FOUND,
        ),
        ("<|channel|>commentary to=functions.find.all json<|message|>{}", "", "", [("find.all", {})]),
    ],
)
def test_an_answer_fits_the_grammar_and_reads_alike_however_it_is_cut(chat, text, reasoning, content, calls):
    form = chat.answer_format("<|start|>assistant", SCHEMAS, free_text=True)
    assert accepts(matcher_for(chat, form), chat, text)
    thought, said, made = read(form, text)
    assert (thought, said, decoded(made)) == (reasoning, content, calls)
    for end in range(len(text) + 1):
        assert read(form, text[:end], range(end)) == read(form, text[:end])


def test_the_grammar_holds_calls_and_the_final_message_to_their_schemas(chat):
    assert str(chat) == "tool_call_parser=openai reasoning_parser=openai_gptoss"
    forced = matcher_for(chat, chat.answer_format("", SCHEMAS, free_text=False), must_call=True)
    assert accepts(forced, chat, f"{THOUGHT}<|channel|>commentary to=functions.find{CALL}")
    for text in ("<|channel|>final<|message|>No.", f"<|channel|>commentary to=functions.lose{CALL}"):
        assert not accepts(forced, chat, THOUGHT + text)
    structured = matcher_for(chat, chat.answer_format("", {}, free_text=False), Structure.of_schema(PLACE, ""))
    answers = (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{text}" for text in ('{"x": 1}', "{}"))
    assert [accepts(structured, chat, answer) for answer in answers] == [True, False]


def test_a_message_that_the_prompt_began_goes_on_in_its_channel(chat):
    form = chat.answer_format("<|channel|>final<|message|>It is", SCHEMAS, free_text=True, continues=True)
    assert accepts(matcher_for(chat, form), chat, " here.") and read(form, " here.") == ("", " here.", [])


@pytest.mark.parametrize("content", ["", "Let me look."])
def test_past_calls_keep_their_reasoning_and_come_one_at_a_time(chat, content):
    text = text_of(chat, history([("find", {"text": "a"}), ("find.all", {})], content, reasoning_content="Hm."))
    assert [text.count(words) for words in ("Hm.", "Let me look.", " to=functions.")] == [1, bool(content), 2]
    assert text.index("RESULT") < text.index("to=functions.find.all")
