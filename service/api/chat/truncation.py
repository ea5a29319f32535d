"""`truncation: "auto"`: dropping a chat's oldest turns, so that its prompt and an answer fit the context.

Dropping one turn for each new one would change the start of every prompt, and nothing would hit the prefix cache. So
the history is divided into segments of half the context, and whole segments are dropped. Segments are measured from the
chat's start, so later requests find the same ones, and the server keeps no state.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import pairwise, takewhile
from typing import NamedTuple

from anyio.from_thread import check_cancelled

from latentserve.model.chat.history import ASSISTANT, SYSTEM, TOOL, USER
from latentserve.model.chat.syntaxes import as_text
from latentserve.model.chat.template import Message
from latentserve.service.api.core.images import MAX_IMAGES, open_images
from latentserve.service.api.core.messages import MAX_MESSAGES
from latentserve.service.api.core.prompts import tokenize_within_context
from latentserve.service.api.core.service import Service
from latentserve.service.engine.errors import RequestError

# Both are shares of what the system turn and the tools leave of the context.
SEGMENT_SHARE = 1 / 2
ANSWER_SHARE = 1 / 4  # kept free for the answer, unless `max_tokens` is less

SAMPLE_CHARACTERS = 256  # of a message, from which the tokens of all its text are estimated
DELIMITER_TOKENS = 5  # about what a template puts around a message


class Cut(NamedTuple):
    """A place in a history before which the messages may be dropped."""

    start: int  # the index of the first message after it
    question: int | None = None  # within a run of tool calls, the index of the user's message that led to them


def truncate(
    service: Service, messages: list[Message], render: Callable[[list[Message]], str], max_tokens: int | None
) -> list[Message]:
    """Return the messages that stay, with their images opened. `render` gives the prompt of some messages.

    The opening system messages and the last turn stay even if they are too long, for the caller to refuse.
    """
    context = service.engine.max_model_len
    encode = service.chat_format("messages").quoting.encode
    messages = open_images(service, messages, limit=MAX_MESSAGES)
    system = list(takewhile(lambda message: message["role"] == SYSTEM, messages))
    history = messages[len(system) :]
    cuts = find_cuts(history)
    if len(cuts) == 1:
        return messages

    def count_tokens(some: list[Message]) -> int:
        return len(tokenize_within_context(service, render(system + some), "messages", encode))

    room = context - count_tokens([{"role": USER, "content": "?"}])
    answer_tokens = min(ANSWER_SHARE * room, context if max_tokens is None else max_tokens)

    @cache
    def fits(cut: Cut) -> bool:
        try:
            return count_tokens(kept_after(cut, history)) + answer_tokens <= context
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    sizes = [_estimate_tokens(service, message) for message in history]
    cut = _first_that_fits(segment_starts(cuts, sizes, SEGMENT_SHARE * room), fits)
    if not fits(cut):  # even the last segment is too long, so it loses single turns
        cut = _first_that_fits(cuts[cuts.index(cut) :], fits)
    return system + kept_after(cut, history)


def find_cuts(history: list[Message]) -> list[Cut]:
    """Return the cut that drops nothing, and then those before a user's message or a later step of the assistant's.

    None lies between a tool call and one of its results.
    """
    cuts = [Cut(0)]
    question = None
    first_call = 0  # the index of the first of the latest messages with calls
    num_unanswered = 0
    previous: Message = {"role": USER}
    for index, message in enumerate(history):
        role = message["role"]
        if role == USER:
            question = index
            if index:
                cuts.append(Cut(index))
        elif role == ASSISTANT and previous["role"] in (ASSISTANT, TOOL):
            cuts.append(Cut(index, question))
        elif role == TOOL and num_unanswered:
            num_unanswered -= 1
            while cuts[-1].start > first_call:
                cuts.pop()
        if calls := message.get("tool_calls"):
            if not previous.get("tool_calls"):
                first_call = index
                num_unanswered = 0
            num_unanswered += len(calls)
        previous = message
    return cuts


def kept_after(cut: Cut, history: list[Message]) -> list[Message]:
    question = [] if cut.question is None else [history[cut.question]]
    return question + history[cut.start :]


def segment_starts(cuts: list[Cut], sizes: list[float], segment_size: float) -> list[Cut]:
    """Return the cuts that divide messages of these sizes into segments. A turn past `segment_size` is one alone."""
    starts = cuts[:1]
    filled = 0.0
    for cut, following in pairwise([*cuts, Cut(len(sizes))]):
        size = sum(sizes[cut.start : following.start])
        if filled and filled + size > segment_size:
            starts.append(cut)
            filled = 0
        filled += size
    return starts


def _first_that_fits(cuts: list[Cut], fits: Callable[[Cut], bool]) -> Cut:
    """Return the earliest cut that fits, or else the last.

    This is an exponential search from the end, so it never renders much more of a history than the context holds.
    """
    distance = 2
    while distance < len(cuts) and fits(cuts[-distance]):
        distance *= 2
    return cuts[bisect_left(cuts, True, lo=max(0, len(cuts) - distance), hi=len(cuts) - 1, key=fits)]


def _estimate_tokens(service: Service, message: Message) -> float:
    """Estimate a message's tokens from that message alone. An error moves a segment's end, and overflows nothing."""
    check_cancelled()
    engine = service.engine
    content = message["content"]
    parts = [content] if isinstance(content, str) else list(content)
    if calls := message.get("tool_calls"):
        # Most templates keep past reasoning only beside calls.
        parts += [message.get("reasoning_content", ""), *(as_text(call["function"]) for call in calls)]
    text = "\n".join(part for part in parts if isinstance(part, str))
    sample = text[:SAMPLE_CHARACTERS].encode(errors="replace").decode()
    num_sampled = len(service.tokenizer("messages").encode(sample, add_special_tokens=False))
    num_tokens = DELIMITER_TOKENS + num_sampled * len(text) / max(1, len(sample))
    if prompter := engine.image_prompter:
        least = engine.max_model_len / MAX_IMAGES  # so that a segment keeps within the limit on images too
        layouts = (prompter.layout(part) for part in parts if not isinstance(part, str))
        num_tokens += sum(max(least, layout.num_embeddings) for layout in layouts)
    return num_tokens
