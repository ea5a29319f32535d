"""Any history, fitted to templates that each have one quirk."""

import functools
import json

import pytest

from latentserve.model.cancellation import cancellable
from latentserve.model.chat import template
from latentserve.model.chat.capabilities import Capabilities
from latentserve.model.chat.chat_format import ChatFormat
from latentserve.model.chat.fitting import AFTER_RESULTS
from latentserve.model.chat.history import read_history
from latentserve.model.chat.tokenizer import Tokenizer
from tests.model.chat import quirks
from tests.model.chat.quirks import QUIRKS
from tests.model.templates import HARMONY, TEMPLATES
from tests.published.templates import problems_with


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def calling(*ids, content="", arguments="{}", **fields):
    calls = [{"id": id, "function": {"name": "f", "arguments": arguments}} for id in ids]
    return turn("assistant", content, tool_calls=calls, **fields)


def result(id, content):
    return turn("tool", content, tool_call_id=id)


def tool(**properties):
    return {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}


S1 = turn("system", "S1")
S2 = turn("system", "S2")
Q1 = turn("user", "Q1")
Q2 = turn("user", "Q2")
A1 = turn("assistant", "A1")
R1 = result("a", "R1")
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
ALL = QUIRKS | TEMPLATES | {"harmony": HARMONY}


@pytest.fixture(scope="module")
def under(folder):
    return functools.cache(lambda name: ChatFormat(Tokenizer.load(folder("plain"), ALL.get(name, name))))


def prompt(chat, messages, tools=(), **variables):
    return chat.quoting.offsets(chat.render(messages, list(tools), **variables).text)[0]


@pytest.mark.parametrize("name", ALL)
def test_every_history_keeps_its_texts_in_order_and_its_earlier_tokens(under, name, monkeypatch):
    monkeypatch.delattr(Capabilities, "plainest")  # the last resort must not be needed
    assert problems_with(under(name), range(30)) == {}


def test_the_check_finds_a_lost_text_and_a_prompt_that_changes(under):
    assert "lost" in str(problems_with(under(quirks.template(body="{{ m.content | replace('text', '') }}")), range(9)))
    assert "changes" in str(problems_with(under(quirks.template(start="{{ messages | length }}")), range(9)))


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("none", [S1, S2, Q1, Q2], "<system>S1</><system>S2</><user>Q1</><user>Q2</>"),
        ("none", [A1, A1, S1], "<assistant>A1</><assistant>A1</><system>S1</>"),
        ("one system turn", [S1, S2, Q1, Q2], "<system>S1\n\nS2</><user>Q1</><user>Q2</>"),
        ("one system turn", [Q1, S1], "<user>Q1</><user>S1</>"),
        ("system turns move up", [S1, Q1, A1, S2, Q2], "S1<user>Q1</><assistant>A1</><user>S2</><user>Q2</>"),
        ("later system turns are dropped", [S1, Q1, S2], "<system>S1</><user>Q1</><user>S2</>"),
        ("system text moves to the last question", [S1, Q1, A1, Q2], "<user>S1\n\nQ1</><assistant>A1</><user>Q2</>"),
        ("system only after the user", [Q1, S1, A1, S2], "<user>Q1</><system>S1</><assistant>A1</><user>S2</>"),
        ("roles alternate", [S1, S2, Q1, Q2], "<system>S1\n\nS2</><user>Q1\n\nQ2</>"),
        ("roles alternate", [A1, A1, Q1], "<user></><assistant>A1\n\nA1</><user>Q1</>"),
        (
            "roles alternate",
            [Q1, calling("a"), R1, Q2],
            f"<user>Q1</><assistant>{CALL}</><tool>R1</><assistant></><user>Q2</>",
        ),
        ("needs a question", [S1], "<system>S1</><user></>"),
        ("no empty turn", [Q1, turn("assistant"), Q2], "<user>Q1</><assistant></><user>Q2</>"),
        ("results only after calls", [Q1, R1], f"<user>Q1</><user>Result of the tool: R1\n\n{AFTER_RESULTS}</>"),
        (
            "every call needs its result",
            [Q1, calling("a"), Q2],
            f"<user>Q1</><assistant>{CALL}</><tool>This call has no result.</><user>Q2</>",
        ),
        (
            "none",
            [Q1, calling("z", "a"), R1],
            f"<user>Q1</><assistant>{CALL}{CALL}</><tool>This call has no result.</><tool>R1</>",
        ),
        (
            "arguments must be an object",
            [Q1, calling("a", arguments='{"x":'), R1],
            '<user>Q1</><assistant><tool_call><function=f><parameter=raw_arguments>\n{"x":\n</parameter></function>'
            "</tool_call></><tool>R1</>",
        ),
        ("no text beside calls", [Q1, calling("a", content="A1"), R1], f"<user>Q1</><assistant>A1{CALL}</><tool>R1</>"),
        (
            "results inside the turn",
            [Q1, calling("a", content="A1"), R1, Q2],
            f"<user>Q1</><assistant>A1{CALL}<result>R1</result></><user>Q2</>",
        ),
        (
            "results inside the turn",
            [Q1, A1, calling("a"), R1, A1, Q2],
            f"<user>Q1</><assistant>A1{CALL}<result>R1</result>A1</><user>Q2</>",
        ),
        (
            "only the first call opens",
            [Q1, calling("a"), R1, calling("a"), R1],
            "<user>Q1</>" + "<assistant>[TOOL_CALLS]f[ARGS]{}</><tool>R1</>" * 2,
        ),
        ("content is parts", [S1, Q1], "<system>S1</><user>Q1</>"),
        (
            "reasoning is a part",
            [Q1, calling("a", reasoning_content="Hm."), R1],
            f"<user>Q1</><assistant>[THINK]Hm.[/THINK]{CALL}</><tool>R1</>",
        ),
        (
            "python calls",
            [Q1, calling("a", arguments='{"x": "y"}', reasoning_content="Hm."), R1],
            "<user>Q1</><assistant><think>Hm.</think><|tool_call_start|>[f(x='y')]<|tool_call_end|></><tool>R1</>",
        ),
        ("reasoning is refused", [Q1, A1 | {"reasoning_content": "Hm."}, Q2], "<user>Q1</><assistant>A1</><user>Q2</>"),
    ],
)
def test_a_history_is_changed_no_more_than_its_template_needs(under, name, messages, expected):
    assert prompt(under(name), messages) == expected + "<assistant>"


def test_text_beside_a_call_is_harmonys_preamble(under):
    expected = "<|start|>assistant<|channel|>commentary<|message|>A1<|end|><|start|>assistant to=functions.f<|channel|>"
    assert expected in prompt(under("harmony"), [Q1, calling("a", content="A1"), R1])


@pytest.mark.parametrize("name", ["content is parts", "reasoning is a part", "needs a question", "no empty turn"])
def test_a_begun_answer_stays_last(under, name):
    begun = turn("assistant", "It is", reasoning_content="Hm.")
    assert prompt(under(name), [S1, begun], continue_final_message=True).endswith("It is")


def test_a_history_that_the_samples_did_not_foresee_becomes_plain_turns(under):
    chat = under(quirks.template(check=quirks.refuse("m.role == 'system' and m.content == 'S1'")))
    assert prompt(chat, [S1, Q1]) == "<user>S1\n\nQ1</><assistant>"


@pytest.mark.parametrize(
    ("schema", "listed"),
    [
        ({"type": "string"}, "f:  p=string"),
        ({"type": "integer", "enum": [1, 2], "default": 1}, "f:  p=integer/1"),
        (True, 'f: Its arguments follow this JSON schema: {"type": "object", "properties": {"p": true}}'),
    ],
)
def test_only_a_tool_that_the_template_fails_on_is_simplified(under, schema, listed):
    sound = tool(q={"type": "number"})
    text = prompt(under("typed tools"), [Q1], [tool(p=schema), sound])
    assert text.startswith(f"<tools>{listed}</><tools>f:  q=number</>")


@pytest.mark.parametrize(
    ("name", "thinking", "effort", "shown"),
    [
        ("three efforts", None, "minimal", "low"),
        ("three efforts", None, "medium", "medium"),
        ("three efforts", None, "high", "xhigh"),
        ("three efforts", None, "max", "xhigh"),
        ("three efforts", None, "unheard_of", "xhigh"),
        ("three efforts", True, None, "xhigh"),
        ("three efforts", None, "none", ""),
        ("effort is the switch", None, "minimal", "high"),
        ("effort is the switch", None, "medium", "high"),
        ("effort is the switch", True, None, "high"),
        ("effort is the switch", False, "high", "none"),
        ("effort is the switch", None, None, "none"),
        ("any effort", None, "high", "high"),
        ("any effort", None, "none", "medium"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(under, name, thinking, effort, shown):
    assert prompt(under(name), [Q1], **under(name).efforts.variables(thinking, effort)).startswith(f"{shown}<user>")


def test_a_result_with_an_unknown_id_does_not_take_the_call_that_a_later_one_names():
    *_, first, second = read_history([calling("a", "b"), result("lost", "for b"), result("a", "for a")])
    assert [(turn.call_id, turn.content) for turn in (first, second)] == [("a", "for a"), ("b", "for b")]


def test_arguments_that_spell_half_a_surrogate_pair_stay_text(under):
    assert json.dumps(r'{"x": "\ud800"}') in prompt(under("none"), [Q1, calling("a", arguments=r'{"x": "\ud800"}'), R1])


class CountedId(str):
    comparisons = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        CountedId.comparisons += 1
        return str.__eq__(self, other)


def test_results_are_matched_to_many_calls_in_linear_work(under, monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 60)
    results = [result(CountedId(number), f"R{number}.") for number in reversed(range(500))]
    messages = [Q1, calling(*map(CountedId, range(500))), *results]
    text = prompt(under("llama3_json"), messages)
    assert CountedId.comparisons < 5000 and text.index("R0.") < text.index("R499.")


def test_all_the_renderings_of_one_chat_share_a_time_limit_and_none_follows_it(under, monkeypatch):
    chat = under("none")
    clock = [0.0]
    renderings = []

    def slow(*arguments, **variables):
        renderings.append(clock[0])
        clock[0] += 0.75 * template.MAX_SECONDS
        return Tokenizer.render_chat(chat.tokenizer, *arguments, **variables)

    monkeypatch.setattr(template.time, "thread_time", lambda: clock[0])
    monkeypatch.setattr(template, "CHECK_INTERVAL", 0)
    monkeypatch.setattr(chat.tokenizer, "render_chat", slow)
    with pytest.raises(template.TooCostly):
        chat.render([Q1], [])
    assert len(renderings) == 2


def test_a_cancelled_rendering_stops(under):
    def cancel():
        raise KeyboardInterrupt

    chat = under("none")
    with cancellable(cancel), pytest.raises(KeyboardInterrupt):
        chat.render([Q1], [])
