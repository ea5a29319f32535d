"""What a chat template does with tools and past calls, found by rendering samples."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from latentserve.model.chat import channels
from latentserve.model.chat.reader import Form
from latentserve.model.chat.syntaxes import CALL_SYNTAXES, CallSyntax
from latentserve.model.chat.template import ChatError, Message

Render = Callable[[list[Message], list[dict[str, Any]] | None], str]

SCHEMA = {"type": "object", "properties": {"word": {"type": "string", "description": "A word"}}, "required": ["word"]}
TOOL = {"type": "function", "function": {"name": "sample_tool", "description": "sample_purpose", "parameters": SCHEMA}}
UNDESCRIBED_TOOL = {"type": "function", "function": {"name": "sample_tool", "parameters": SCHEMA}}
QUESTION, ARGUMENTS = {"role": "user", "content": "sample_question"}, {"word": "sample_word"}
REMARK = {"role": "assistant", "content": "sample_remark"}
SHORT_ID, NAMING_ID = "sample123", "functions.sample_tool:0"
THOUGHT_NAMES = "reasoning_content", "thinking"


@dataclass(frozen=True)
class Habits:
    lists_tools: bool = False
    needs_descriptions: bool = False  # of tools, if only empty ones
    takes_system: bool = True
    syntax: CallSyntax | None = None  # in which it writes past calls, if it writes them and their results
    foreign: bool = False  # it writes them in a syntax that has no entry
    arguments_as_text: bool = False
    no_content: str | None = ""  # of a turn that has only calls
    takes_content: bool = True  # beside calls
    takes_remark_apart: bool = False  # as a turn of its own, before the calls
    takes_several: bool = True  # calls in one turn
    takes_any_id: bool = True  # and not only nine letters and digits
    takes_results: bool = False  # in turns that differ from the user's
    thought_name: str = THOUGHT_NAMES[0]  # under which it reads the reasoning that led to calls
    takes_thought_and_content: bool = True


def find_habits(render: Render) -> Habits:
    def rendered(*messages: Message, tool: dict[str, Any] = TOOL) -> str:
        with suppress(ChatError):
            return render(list(messages), [tool])
        return ""

    def after(
        habits: Habits, content: str = "", ids: tuple[str, ...] = (SHORT_ID,), apart: bool = False, thought: str = ""
    ) -> str:
        """The text from the end of the question on, for some calls and their results."""
        arguments = json.dumps(ARGUMENTS) if habits.arguments_as_text else ARGUMENTS
        calls = [
            {"id": id, "type": "function", "function": {"name": "sample_tool", "arguments": arguments}} for id in ids
        ]
        turn = {"role": "assistant", "content": content or habits.no_content, "tool_calls": calls}
        turn |= {thought: "sample_thought"} if thought else {}
        results = (
            {"role": "tool", "name": "sample_tool", "tool_call_id": id, "content": "sample_result"} for id in ids
        )
        remarks = [REMARK] * apart  # the second is the final answer, which a template may want to follow a question
        return rendered(QUESTION, *remarks, turn, *results, *remarks).rpartition("sample_question")[2]

    as_tool, as_user = (
        rendered(QUESTION, REMARK, {"role": role, "content": "sample_result"}) for role in ("tool", "user")
    )
    found = Habits(
        lists_tools="sample_purpose" in rendered(QUESTION),
        needs_descriptions=not rendered(QUESTION, tool=UNDESCRIBED_TOOL),
        takes_system="sample_rule" in rendered({"role": "system", "content": "sample_rule"}, QUESTION),
        takes_results="sample_result" in as_tool and as_tool != as_user,
    )
    for id, as_text, no_content in product((SHORT_ID, NAMING_ID), (False, True), ("", None)):
        habits = replace(found, arguments_as_text=as_text, no_content=no_content)
        text = after(habits, ids=(id,))
        found = replace(found, foreign=found.foreign or "sample_word" in text)
        if "sample_result" in text and (
            syntax := next((one for one in CALL_SYNTAXES.values() if _reads(one, text)), None)
        ):
            thought = next(
                (one for one in THOUGHT_NAMES if "sample_thought" in after(habits, thought=one)), habits.thought_name
            )
            before_result = after(habits, "sample_remark").partition("sample_result")[0]
            return replace(
                habits,
                syntax=syntax,
                foreign=False,
                takes_content="sample_word" in before_result and "sample_remark" in before_result,
                takes_remark_apart=after(habits, apart=True).count("sample_remark") == 2,
                takes_several=after(habits, ids=(SHORT_ID, SHORT_ID[::-1])).count("sample_word") == 2,
                takes_any_id=bool(after(habits, ids=("call_with_a_long_id",))),
                thought_name=thought,
                takes_thought_and_content=bool(after(habits, "sample_remark", thought=thought)),
            )
    return found


def _reads(syntax: CallSyntax, text: str) -> bool:
    """Whether the sample call reads back as itself."""
    # Most syntaxes hold JSON that would pass for a bare call, but for the name that they give the arguments.
    start = -1 if syntax.bare and syntax.between not in text else text.find(syntax.opener)
    form = Form(syntax=syntax, tools={"sample_tool": SCHEMA}, channels=syntax == channels.CALLS)
    pieces = channels.reader_for(form).read(text[start:]) if start >= 0 else []
    with suppress(ValueError):
        return len(pieces) > 1 and (pieces[0].text, json.loads(pieces[1].text)) == ("sample_tool", ARGUMENTS)
    return False
