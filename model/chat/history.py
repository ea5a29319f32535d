"""A chat's history as turns, read from the ways that clients write calls and their results."""

import hashlib
import json
import math
import re
import secrets
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import Any

from latentserve.model.chat.image_files import ImageFile
from latentserve.model.chat.syntaxes import as_text
from latentserve.model.chat.template import Message

SYSTEM = "system"
USER = "user"
ASSISTANT = "assistant"
TOOL = "tool"

# A turn's content is one text, which fitting may move and join. An image stands in it as a tag no client can guess.
IMAGE_TAG = f"i{secrets.token_hex(8)}"
IMAGE_TAG_REGEX = re.compile(rf"{IMAGE_TAG}(\d+)x")


@dataclass(frozen=True)
class Call:
    """A tool call that the assistant made."""

    number: int  # its index among all the calls of the history
    id: str
    name: str
    arguments: dict[str, Any] | str  # text if they are no JSON object, as when `max_tokens` cut them short


@dataclass(frozen=True)
class Turn:
    """One message of a chat, in the one form that fitting and rendering work on."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str | None = None  # of the speaker, or of a result's tool
    call_id: str = ""  # in a tool result, the id of its call
    call_number: int | None = None  # of the call that a result answers, if the history has that call


def result_of(call: Call, content: str) -> Turn:
    return Turn(TOOL, content, name=call.name, call_id=call.id, call_number=call.number)


def short_id(id: str) -> str:
    """Return an id of nine letters and digits, which is the only kind that Mistral's templates take."""
    return id if re.fullmatch("[a-zA-Z0-9]{9}", id) else hashlib.sha256(id.encode()).hexdigest()[:9]


def image_tag(number: int) -> str:
    return f"{IMAGE_TAG}{number}x"


def tag_images(messages: list[Message]) -> tuple[list[Message], list[ImageFile]]:
    """Join each list of texts and images into one text. A tag's number indexes the images that are returned.

    A line break goes between two texts, and nothing goes beside an image.
    """
    images: list[ImageFile] = []

    def joined(parts: list[Any]) -> str:
        pieces = []
        for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
            if is_text:
                pieces.append("\n".join(run))
                continue
            for image in run:
                pieces.append(image_tag(len(images)))
                images.append(image)
        return "".join(pieces)

    tagged = [
        message | {"content": joined(message["content"])} if isinstance(message.get("content"), list) else message
        for message in messages
    ]
    return tagged, images


def read_history(messages: list[Message]) -> list[Turn]:
    """Decode the calls' arguments, and match each result to its call.

    Adjacent results are put in the order of their calls, as that is all that most templates tell them apart by.
    """
    turns: list[Turn] = []
    numbers = count()
    unanswered = _Unanswered()
    for are_results, run in groupby(enumerate(messages), key=lambda entry: entry[1]["role"] == TOOL):
        if are_results:
            turns += unanswered.match([_read_result(place, message) for place, message in run])
            continue
        for place, message in run:
            given = enumerate(message.get("tool_calls") or ())
            calls = tuple(_read_call(call, next(numbers), f"{place} {index}") for index, call in given)
            if calls and not (turns and turns[-1].calls):
                unanswered = _Unanswered()
            unanswered.add(calls)
            reasoning = message.get("reasoning_content") or ""
            turns.append(Turn(message["role"], message.get("content") or "", reasoning, calls, message.get("name")))
    return turns


def _read_call(call: dict[str, Any], number: int, place: str) -> Call:
    function = call["function"]
    return Call(number, call.get("id") or short_id(place), function["name"], _decoded(function.get("arguments") or {}))


def _decoded(arguments: dict[str, Any] | str) -> dict[str, Any] | str:
    if not isinstance(arguments, str):
        return arguments
    with suppress(ValueError, RecursionError):
        decoded = json.loads(arguments.strip() or "{}")
        as_text(decoded).encode()  # an escape may spell half of a surrogate pair
        if isinstance(decoded, dict):
            return decoded
    return arguments


def _read_result(place: int, message: Message) -> Turn:
    call_id = message.get("tool_call_id") or short_id(str(place))
    return Turn(TOOL, message.get("content") or "", name=message.get("name"), call_id=call_id)


class _Unanswered:
    """The latest calls that have no result yet."""

    def __init__(self) -> None:
        self.in_order = deque[Call]()
        self.by_id = defaultdict[str, deque[Call]](deque)
        self.answered = set[int]()

    def add(self, calls: tuple[Call, ...]) -> None:
        self.in_order += calls
        for call in calls:
            self.by_id[call.id].append(call)

    def match(self, results: list[Turn]) -> list[Turn]:
        """Results are matched by id first. Each of the rest answers the earliest call that is left, if any is."""
        named = [self._take(self.by_id[result.call_id]) for result in results]
        matched = []
        for result, named_call in zip(results, named, strict=True):
            if call := named_call or self._take(self.in_order):
                matched.append(replace(result, name=call.name, call_id=call.id, call_number=call.number))
            else:
                matched.append(result)
        return sorted(matched, key=lambda result: math.inf if result.call_number is None else result.call_number)

    def _take(self, calls: deque[Call]) -> Call | None:
        while calls:
            call = calls.popleft()
            if call.number not in self.answered:
                self.answered.add(call.number)
                return call
        return None
