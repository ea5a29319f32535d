"""What a chat template would leave out of one chat, found by rendering it with a mark in place of each text."""

import re
from collections.abc import Callable
from typing import Any

from latentserve.model.chat.template import Message

MARK = "kept{}mark"
MARKS = re.compile(MARK.format(r"(\d+)"), re.IGNORECASE)

Tools = list[dict[str, Any]]


def first_lost(render: Callable[..., str], messages: list[Message], tools: Tools) -> Message | None:
    """A turn with calls is kept by them, and `Habits` sees to any text beside those."""
    texts = {place for place, message in enumerate(messages) if message["content"] and "tool_calls" not in message}
    kept = set(map(int, MARKS.findall(render(_marked(messages), tools=tools or None))))
    return messages[min(texts - kept)] if texts - kept else None


def keeps_tools(render: Callable[..., str], messages: list[Message], tools: Tools) -> bool:
    last, mark = tools[-1], MARK.format(len(messages))
    return mark in render(_marked(messages), tools=[last | {"function": last["function"] | {"description": mark}}])


def _marked(messages: list[Message]) -> list[Message]:
    return [one | {"content": MARK.format(place)} if one["content"] else one for place, one in enumerate(messages)]
