"""Rendering a chat's turns to a prompt with its template, and checking that the template drops none of them.

The turns come from `fitting.py`, which has already adapted them to what the template can render.
"""

import secrets
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from latentserve.model.chat.capabilities import THINKING_PART, CallCapabilities, Capabilities
from latentserve.model.chat.history import IMAGE_TAG, IMAGE_TAG_REGEX, TOOL, Call, Turn, short_id
from latentserve.model.chat.syntaxes import CallSyntax, as_text
from latentserve.model.chat.template import ChatError, Message

RenderChat = Callable[..., str]  # `Tokenizer.render_chat`, with any of its variables bound

RAW_ARGUMENTS = "raw_arguments"  # the key for arguments that are no JSON object, where a template needs one
# Placeholders pass through the template and are then taken out of its text. No client can guess them.
# EMPTY fills a message for a template that cannot take empty content. CALL_TAG marks a tool call whose accompanying
# text the template would not render, so that `_insert_contents` can insert that text afterwards.
EMPTY = f"p{secrets.token_hex(8)}"
CALL_TAG = f"p{secrets.token_hex(8)}"


def render_turns(render: RenderChat, turns: list[Turn], caps: Capabilities) -> str:
    """Render turns that `fit_history` has fitted to the template's capabilities."""
    inserts_content = caps.calls is not None and caps.calls.content == "inserted"
    messages = []
    inserted: list[str] = []
    for turn in turns:
        if IMAGE_TAG in turn.content and turn.role not in caps.image_roles:
            turn = replace(turn, content=IMAGE_TAG_REGEX.sub(lambda _: caps.image_marker, turn.content))
        if inserts_content and turn.calls and turn.content:
            tag = f"{CALL_TAG}{len(inserted)}x"
            inserted.append(turn.content)
            first, *rest = turn.calls
            turn = replace(turn, content="", calls=(replace(first, name=first.name + tag), *rest))
        messages.append(_message(turn, caps))
    text = render(messages).replace(EMPTY, "")
    return _insert_contents(text, inserted, caps.syntax) if inserted and caps.syntax else text


def _insert_contents(text: str, contents: list[str], syntax: CallSyntax) -> str:
    """Insert each turn's text before its tool calls, where the model wrote it. A tag ends the first call's name."""
    first, *tagged = text.split(CALL_TAG)
    pieces = [first]
    done = 0
    for piece in tagged:
        number, _, rest = piece.partition("x")
        if int(number) == done:  # the name comes again if the template puts it before the result
            before, opener, after = pieces[-1].rpartition(syntax.opener)
            if not opener:
                raise ChatError("The model's chat template writes a call without its opener.")
            pieces[-1] = before + syntax.content_before.format(contents[done]) + opener + after
            done += 1
        pieces.append(rest)
    return "".join(pieces)


def _message(turn: Turn, caps: Capabilities) -> Message:
    message: Message = {"role": turn.role, "content": _content(turn, caps)}
    if turn.name:
        message["name"] = turn.name
    if turn.reasoning and caps.reasoning_field and caps.reasoning_field != THINKING_PART:
        message[caps.reasoning_field] = turn.reasoning
    if turn.calls and caps.calls:
        message["tool_calls"] = [_call(call, caps.calls) for call in turn.calls]
    if turn.role == TOOL:
        message["tool_call_id"] = _id(turn.call_id, turn.name, turn.call_number, caps.calls)
    return message


def _content(turn: Turn, caps: Capabilities) -> str | list[dict[str, str]] | None:
    text = turn.content
    if not (turn.calls or text.strip() or caps.empty_content):
        text += EMPTY
    if IMAGE_TAG in text:
        return _parts_with_images(text)
    parts = [{"type": "text", "text": text}]
    if turn.reasoning and caps.reasoning_field == THINKING_PART:
        return [{"type": "thinking", "thinking": turn.reasoning}, *parts]
    if caps.content_as_parts:
        return parts
    return caps.calls.no_content if caps.calls and turn.calls and not text else text


def _parts_with_images(content: str) -> list[dict[str, str]]:
    """Split a text at its images' tags, into the typed parts that transformers' processors give a template."""
    parts = []
    for index, text in enumerate(IMAGE_TAG_REGEX.split(content)[::2]):  # the odd entries are the tags' numbers
        if index:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return parts


def _call(call: Call, caps: CallCapabilities) -> dict[str, Any]:
    arguments = call.arguments
    if isinstance(arguments, str) and not caps.unparsed_arguments:
        arguments = {RAW_ARGUMENTS: arguments}
    function = {"name": call.name, "arguments": as_text(arguments) if caps.arguments_as_text else arguments}
    return {"id": _id(call.id, call.name, call.number, caps), "type": "function", "function": function}


def _id(given: str, name: str | None, number: int | None, caps: CallCapabilities | None) -> str:
    if caps and caps.ids == "numbered" and number is not None:
        return f"functions.{name}:{number}"
    return short_id(given) if caps and caps.ids == "short" else given


class Span(NamedTuple):
    """Where a turn's texts start and end in a prompt."""

    start: int
    end: int


class DroppedTurn(ChatError):
    """The template left a message out of the prompt, or moved it."""

    def __init__(self, turn: Turn) -> None:
        super().__init__(
            f"The model's chat template leaves out a {turn.role} message. Give it another --chat-template."
        )


def locate_turns(render: RenderChat, turns: list[Turn], caps: Capabilities) -> tuple[str, list[Span]]:
    """Render the turns with a marker in the place of each text, and find the markers, in order.

    Returns that prompt and each turn's span in it. Raises `DroppedTurn` if the template drops or moves a text.
    """
    markers = (f"kept{number}mark" for number in count())
    marked = []
    expected = []
    for turn in turns:
        content = next(markers) if turn.content.strip() else ""
        calls = [(call, next(markers)) for call in turn.calls]
        marked_calls = tuple(_with_marker(call, marker) for call, marker in calls)
        marked.append(replace(turn, content=content, reasoning=turn.reasoning[:1], calls=marked_calls))
        expected.append([content, *(marker for _, marker in calls)])
    text = render_turns(render, marked, caps)

    spans = []
    end = 0
    for turn, turn_markers in zip(turns, expected, strict=True):
        starts = []
        for marker in filter(None, turn_markers):
            start = text.find(marker, end)
            if start < 0:
                raise DroppedTurn(turn)
            starts.append(start)
            end = start + len(marker)
        spans.append(Span(min(starts, default=end), end))
    return text, spans


def _with_marker(call: Call, marker: str) -> Call:
    return replace(call, arguments=marker if isinstance(call.arguments, str) else {"word": marker})
