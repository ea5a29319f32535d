"""A chat's past turns, from the ways that clients write them to the way that a template wants them."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, groupby
from operator import itemgetter
from typing import Any

from latentserve.model.chat.habits import Habits
from latentserve.model.chat.syntaxes import CallSyntax, as_text
from latentserve.model.chat.template import Message

TOOLS_TEXT = """You have these tools:
{tools}

To use a tool, answer with a call in exactly this form, and nothing else:
{example}
If no tool is needed, answer in plain words."""
RESULT_TEXT = "Result of {name}: {content}"
# Without this a small model repeats its call, and naming that fault makes it likelier.
AFTER_RESULTS = "Unless you need another tool, write the answer to my question in plain sentences."


def tidied(messages: list[Message]) -> list[Message]:
    """Each call has an id, a type and a function with decoded arguments, and each result its call's id and name.

    Results come in the order of their calls, as that is all that most templates tell them apart by.
    """
    ranked, unanswered, ranks = list[tuple[float, Message]](), list[tuple[int, str, str]](), count()
    for place, message in enumerate(messages):
        rank, message = math.inf, {key: value for key, value in message.items() if key != "tool_calls" or value}
        if calls := message.get("tool_calls"):
            message["tool_calls"] = calls = [_tidy_call(call, f"{place} {index}") for index, call in enumerate(calls)]
            unanswered = unanswered if place and "tool_calls" in ranked[-1][1] else []
            unanswered += ((next(ranks), call["id"], call["function"]["name"]) for call in calls)
        elif message["role"] == "tool" and unanswered:
            ids = [id for _, id, _ in unanswered]
            rank, id, name = unanswered.pop(ids.index(given) if (given := message.get("tool_call_id")) in ids else 0)
            message = {"name": name, "tool_call_id": id} | message
        ranked.append((rank, message))
    runs = (run for _, run in groupby(ranked, key=lambda entry: entry[1]["role"] == "tool"))
    return [message for run in runs for _, message in sorted(run, key=itemgetter(0))]


def _tidy_call(call: dict[str, Any], place: str) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    with suppress(ValueError, RecursionError):  # a call that was cut short stays the text that it is
        arguments = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id") or _short_id(place), "type": "function", "function": function}


def _short_id(id: str) -> str:
    return id if re.fullmatch("[a-zA-Z0-9]{9}", id) else hashlib.sha256(id.encode()).hexdigest()[:9]


def as_template_wants(messages: list[Message], habits: Habits) -> list[Message]:
    ids: dict[str, str] = {}  # for the latest call that had each
    numbers = count()

    def fitted(message: Message) -> Message:
        if "tool_call_id" in message:
            return message | {"tool_call_id": ids.get(given := message["tool_call_id"]) or plain_id(given)}
        if "tool_calls" not in message:
            return message
        rest = {key: value for key, value in message.items() if key != "reasoning_content"}
        content, thought = message["content"] if habits.takes_content else "", message.get("reasoning_content")
        if thought and content and not habits.takes_thought_and_content:
            content = f"{thought}\n\n{content}"
        elif thought:
            rest[habits.thought_name] = thought
        return rest | {"content": content or habits.no_content, "tool_calls": list(map(call, message["tool_calls"]))}

    def plain_id(id: str) -> str:
        return id if habits.takes_any_id else _short_id(id)

    def call(given: dict[str, Any]) -> dict[str, Any]:
        function, numbered = given["function"], habits.syntax and habits.syntax.numbered
        function = function | {"arguments": as_text(function["arguments"])} if habits.arguments_as_text else function
        ids[given["id"]] = f"functions.{function['name']}:{next(numbers)}" if numbered else plain_id(given["id"])
        return given | {"id": ids[given["id"]], "function": function}

    if habits.takes_remark_apart and not habits.takes_content:
        messages = list(_remarks_apart(messages))
    return list(map(fitted, messages if habits.takes_several else _one_call_a_turn(messages)))


def _remarks_apart(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message and message["content"]:
            yield {"role": "assistant", "content": message["content"]}
        yield message


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call comes just before its result."""
    turn, waiting = Message(), list[dict[str, Any]]()
    for message in [*messages, None]:
        is_result = message is not None and message["role"] == "tool"
        due = [call for call in waiting if not (message and is_result) or call["id"] == message.get("tool_call_id")]
        for call in due:
            waiting.remove(call)
            yield turn | {"tool_calls": [call]}
            turn = {"role": "assistant", "content": ""}
        if message and "tool_calls" in message:
            turn, waiting = message, list(message["tool_calls"])
        elif message:
            yield message


def as_plain_turns(messages: list[Message], syntax: CallSyntax, keeps_results: bool) -> list[Message]:
    """Calls become the assistant's text, and results a turn of the user's unless it `keeps_results`."""
    plain = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results and not keeps_results:
            lines = [RESULT_TEXT.format(name=one.get("name", "the tool"), content=one["content"]) for one in run]
            plain.append({"role": "user", "content": "\n".join([*lines, "", AFTER_RESULTS])})
            continue
        for message in run:
            if calls := [tuple(call["function"].values()) for call in message.get("tool_calls", ())]:
                message = message | {"content": f"{message['content']}\n{syntax.write(calls)}".lstrip()}
            plain.append({key: value for key, value in message.items() if key != "tool_calls"})
    return plain


def with_tools_listed(
    messages: list[Message], tools: list[dict[str, Any]], syntax: CallSyntax, habits: Habits
) -> list[Message]:
    """At the end of the system turn or, where there can be none, before the first turn's text."""
    example = syntax.write([("tool_name", {"argument": "value"})])
    text, (first, *rest) = TOOLS_TEXT.format(tools=as_text(tools), example=example), messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    listed = [{"role": "system", "content": text}, *messages]
    return listed if habits.takes_system else with_no_system_turn(listed)


def with_one_system_turn(messages: list[Message]) -> list[Message]:
    texts = [message["content"] for message in messages if message["role"] == "system"]
    rest = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *rest] if texts else rest


def with_no_system_turn(messages: list[Message]) -> list[Message]:
    """The text of one that opens the chat goes before the user's first."""
    first, *rest = messages
    if first["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [first | {"role": "user"}, *rest]
