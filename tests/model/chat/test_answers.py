"""Answers as trained models write them, which the grammar must allow and the reader must keep."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latentserve.model.chat.chat_format import ChatFormat
from latentserve.model.chat.tokenizer import Tokenizer
from tests.model.chat.answers import SCHEMAS, accepts, decoded, matcher_for, read
from tests.model.chat.quirks import QUIRKS
from tests.model.templates import TEMPLATES

CALLS = [("find", {"text": "a"}), ("find.all", {})]
ANY_ARGUMENTS = {"weather": {"type": "object", "properties": {"unit": {"enum": ["C", "it's"]}}}}


def read_however_cut(form, text):
    reasoning, content, calls = whole = read(form, text)
    assert read(form, text, range(len(text))) == whole
    return reasoning, content, decoded(calls)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "llama3_json"])
def test_a_calls_opener_ends_the_reasoning(chat_format, name):
    chat = ChatFormat(chat_format(name).tokenizer, reasoning_syntax="qwen3")
    for prompt, opening in [("<think>\n", ""), ("", "<think>")]:
        form = chat.answer_format(prompt, SCHEMAS, free_text=True)
        matcher = matcher_for(chat, form)
        for ending in ("", "\n</think>"):
            text = f"{opening}I will look.\n{chat.syntax.write(CALLS)}{ending}"
            assert accepts(matcher, chat, text)
            assert read_however_cut(form, text) == ("I will look.", "", CALLS)
        assert not accepts(matcher, chat, f"{opening}Hm.{chat.syntax.write([('lose', {})])}</think>No.")


def test_an_opener_is_reasoning_where_there_is_no_tool(chat_format):
    form = chat_format("hermes").answer_format("<think>", {}, free_text=True)
    assert read_however_cut(form, "Not <tool_call> now.</think>No.") == ("Not <tool_call> now.", "No.", [])


@pytest.fixture(scope="module")
def python_calls(chat_format):
    chat = chat_format("lfm2")
    form = chat.answer_format("", ANY_ARGUMENTS, free_text=True)
    matcher = matcher_for(chat, form)

    def parse(arguments):
        text = f"<|tool_call_start|>[weather({arguments})]<|tool_call_end|>"
        return read_however_cut(form, text)[2][0][1] if accepts(matcher, chat, text) else None

    return parse


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("city='Paris'", {"city": "Paris"}),
        ("""city='', note="it's", unit='C'""", {"city": "", "note": "it's", "unit": "C"}),
        (r"""unit='it\'s', text='a "b"\n\\'""", {"unit": "it's", "text": 'a "b"\n\\'}),
        ("unit='it's', command='echo 'hi'', text='a\nb'", {"unit": "it's", "command": "echo 'hi'", "text": "a\nb"}),
        ("cities=['a', 'b'], near={'x': None}", {"cities": ["a", "b"], "near": {"x": None}}),
        ("unit='F'", None),
    ],
)
def test_a_python_call_may_have_single_quotes(python_calls, written, meant):
    assert python_calls(written) == meant


def test_a_string_reads_as_python_wrote_it(python_calls):
    @settings(max_examples=60)
    @given(st.lists(st.text("a '\"\\\n,)é", max_size=5), max_size=2))
    def check(texts):
        assert python_calls(f"texts={texts!r}") == {"texts": texts}

    check()


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("<think>Hm.</think>\n<response>\nParis.\n</response>\n", "Paris."),
        ("<think>Hm.</think><response>Paris.</response> Or Rome.", "Paris. Or Rome."),
        ("<think>Hm.</think><response>Par", "Par"),
        ("<think>Hm.</think>Write </response>", "Write </response>"),
        ("<response>As you asked.</response>", "<response>As you asked.</response>"),
    ],
)
def test_the_tags_around_an_answer_that_follows_reasoning_are_dropped(folder, text, content):
    form = ChatFormat(Tokenizer.load(folder("plain"), QUIRKS["answer in tags"])).answer_format(
        "", SCHEMAS, free_text=True
    )
    assert read_however_cut(form, text)[1] == content
