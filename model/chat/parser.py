"""The streaming reasoning parser and tool-call parser. Their result does not depend on how the text is split."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import regex

from latentserve.model.chat.arguments import ArgumentsParser, JsonArguments, arguments_parser
from latentserve.model.chat.syntaxes import (
    BARE_MIDDLE,
    NAME,
    SPACE,
    CallSyntax,
    ReasoningSyntax,
    bare_opening,
    literal,
    loose,
)
from latentserve.model.grammar.schema import Schema


class Piece(NamedTuple):
    """A piece of a parsed answer. A "name" begins a tool call, and the "arguments" that follow are that call's."""

    kind: Literal["reasoning", "content", "name", "arguments"]
    text: str


@dataclass(frozen=True)
class AnswerFormat:
    """What one answer may hold. Its grammar and its parser are both made from this."""

    reasoning: ReasoningSyntax | None = None
    thinking: bool = False  # the prompt has opened the reasoning
    syntax: CallSyntax | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # each callable tool's argument schema, by its name
    free_text: bool = True  # otherwise the answer is calls or a structured output
    harmony: bool = False  # the answer is messages with headers, in gpt-oss's format
    continues: bool = False  # the answer continues a message that the prompt has begun
    answer_tags: tuple[str, str] | None = None  # the tags around the content that follows the reasoning

    @property
    def call_opener(self) -> str | None:
        """The marker that opens a call wherever it stands, even in the reasoning."""
        return self.syntax.opener if self.syntax and not self.syntax.bare else None

    @property
    def calls_come_first(self) -> bool:
        """Whether a call can only open the answer, and so never follows content."""
        return not self.free_text or bool(self.syntax and self.syntax.bare)


class AnswerParser:
    """A state machine that splits an answer into reasoning, content and tool calls.

    Each state is a method. It consumes what it can of `buffer`, yields pieces, and may set the next state. Text that
    may be the start of a marker stays in the buffer. Whitespace around reasoning, and before a call, is dropped.
    """

    def __init__(self, answer: AnswerFormat) -> None:
        self.answer = answer
        self.buffer = ""
        self.ended = False  # no more text will come
        self.skips_space = answer.thinking  # drop whitespace up to the next other character
        self.answer_closer = ""  # set once the content has opened with its tag
        self.arguments: ArgumentsParser | None = None  # of the latest call
        self.state: Callable[[], Iterator[Piece]] = self._in_reasoning if answer.thinking else self._at_start

    @property
    def is_reasoning(self) -> bool:
        return self.state == self._in_reasoning

    @property
    def may_reason(self) -> bool:
        """Whether the reasoning is open, or may yet open."""
        return self.state in (self._at_start, self._in_reasoning)

    @property
    def has_complete_call(self) -> bool:
        """Whether the answer has calls, and the last is whole."""
        return self.arguments is not None and self.arguments.done

    def read(self, text: str, last: bool = False) -> list[Piece]:
        """Take more of the answer's text, and return the pieces that are now certain."""
        self.buffer += text
        self.ended = last
        pieces: list[Piece] = []
        previous_state = None
        while self.state != previous_state:
            previous_state = self.state
            if self.skips_space:
                self.buffer = self.buffer.lstrip()
                self.skips_space = not self.buffer
            pieces += (piece for piece in self.state() if piece.text)
        return pieces

    def _at_start(self) -> Iterator[Piece]:
        opened = self._take_prefix(self.answer.reasoning.opener) if self.answer.reasoning else False
        if opened is not None:
            self.state = self._in_reasoning if opened else self._at_answer
            self.skips_space = opened
        yield from ()

    def _in_reasoning(self) -> Iterator[Piece]:
        assert self.answer.reasoning
        text, marker = self._take_until(self.answer.reasoning.closer, self.answer.call_opener)
        if marker == self.answer.reasoning.closer:
            self.state = self._after_reasoning
            self.skips_space = True
        elif marker:  # a model may begin a call without closing its reasoning
            self.state = self._at_name
        yield Piece("reasoning", text)

    def _after_reasoning(self) -> Iterator[Piece]:
        """Drop any repeats of the closer, as a small model may close its reasoning twice."""
        assert self.answer.reasoning
        while repeated := self._take_prefix(self.answer.reasoning.closer):
            self.buffer = self.buffer.lstrip()
        if repeated is not None:
            self.state = self._at_answer_tag
            self.skips_space = True
        yield from ()

    def _at_answer_tag(self) -> Iterator[Piece]:
        opener, closer = self.answer.answer_tags or ("", "")
        opened = self._take_prefix(opener)
        if opened is not None:
            self.answer_closer = closer if opened else ""
            self.state = self._at_answer
            self.skips_space = True
        yield from ()

    def _at_answer(self) -> Iterator[Piece]:
        """Decide whether the answer opens with a call or with content."""
        syntax = self.answer.syntax
        if syntax and syntax.bare:
            yield from self._try_bare_call()
            return
        opened = self._take_prefix(syntax.opener) if syntax else False
        if opened is not None:
            self.state = self._at_name if opened else self._in_content

    def _try_bare_call(self) -> Iterator[Piece]:
        heading = rf"{bare_opening(self.answer.tools)}{BARE_MIDDLE}{SPACE}(?=\{{)"
        match = regex.match(heading, self.buffer, partial=not self.ended)
        if not match:
            self.state = self._in_content
        elif not match.partial:
            yield self._begin_call(match[1], JsonArguments(), self.buffer[match.end() :])

    def _in_content(self) -> Iterator[Piece]:
        call_opener = None if self.answer.calls_come_first else self.answer.call_opener
        text, marker = self._take_until(call_opener, self.answer_closer)
        if marker:
            self.state = self._at_name if marker == call_opener else self._after_answer_tag
        yield Piece("content", text)

    def _after_answer_tag(self) -> Iterator[Piece]:
        """Drop whitespace after the answer's closing tag. Anything else is more of the answer."""
        if self.buffer.strip():
            self.state = self._in_content
        yield from ()

    def _at_name(self) -> Iterator[Piece]:
        """Wait for a call's whole name, after the opener or after the call before."""
        syntax = self.answer.syntax
        assert syntax
        is_first_call = not self.arguments
        before = loose(syntax.first) if is_first_call else syntax.after_arguments + loose(syntax.next)
        after = syntax.after_name + loose(syntax.between) + f"(?={literal(syntax.arguments.opener)})"
        if match := re.match(rf"\s*{before}\s?({NAME}?){after}", self.buffer):
            arguments = arguments_parser(syntax.arguments, self.answer.tools.get(match[1], {}))
            yield self._begin_call(match[1], arguments, self.buffer[match.end() :])

    def _in_arguments(self) -> Iterator[Piece]:
        assert self.arguments
        text, self.buffer = self.arguments.read(self.buffer)
        if self.arguments.done:
            self.state = self._at_name
        yield Piece("arguments", text)

    def _begin_call(self, name: str, arguments: ArgumentsParser, rest: str) -> Piece:
        self.arguments = arguments
        self.buffer = rest
        self.state = self._in_arguments
        return Piece("name", name)

    def _take_prefix(self, marker: str) -> bool | None:
        """Consume the marker if the buffer starts with it, and return whether it did. None means too early to say."""
        text = self.buffer.lstrip()
        if text.startswith(marker):
            self.buffer = text.removeprefix(marker)
            return True
        return None if not self.ended and marker.startswith(text) else False

    def _take_until(self, *optional_markers: str | None) -> tuple[str, str | None]:
        """Consume the text up to the first marker. Return that text, and the marker or None if none has come.

        Whitespace before a marker is dropped. What may be the start of a marker stays in the buffer.
        """
        markers = [marker for marker in optional_markers if marker]
        found = [(start, marker) for marker in markers if (start := self.buffer.find(marker)) >= 0]
        if found:
            start, marker = min(found)
            text = self.buffer[:start]
            self.buffer = self.buffer[start + len(marker) :]
            return text.rstrip(), marker
        text = self.buffer
        if markers and not self.ended:
            held_back = max(size for marker in markers for size in range(len(marker)) if text.endswith(marker[:size]))
            text = text[: len(text) - held_back].rstrip()
        self.buffer = self.buffer[len(text) :]
        return text, None
