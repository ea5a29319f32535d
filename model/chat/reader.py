"""Reading an answer's text into reasoning, content and calls. The result does not depend on how the text is cut."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import regex

from latentserve.model.chat.arguments import Arguments, JsonArguments, arguments_reader
from latentserve.model.chat.syntaxes import (
    BARE_MIDDLE,
    NAME,
    SPACE,
    CallSyntax,
    ReasoningSyntax,
    bare_opening,
    literal,
    pattern,
)
from latentserve.model.grammar.schema import Schema


class Piece(NamedTuple):
    kind: Literal["reasoning", "content", "name", "arguments"]  # a name begins a call
    text: str


@dataclass(frozen=True)
class AnswerFormat:
    """What an answer may hold. Its grammar and its reader are both made from this."""

    reasoning: ReasoningSyntax | None = None
    thinking: bool = False  # the prompt has opened the reasoning
    syntax: CallSyntax | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # that may be called, with their arguments' schemas
    free_text: bool = True  # otherwise it is calls or a structured value
    channels: bool = False  # it is messages with headings, as in Harmony
    continues: bool = False  # a message that the prompt has begun
    answer_tags: tuple[str, str] | None = None  # that the model puts around the content after its reasoning

    @property
    def call_opener(self) -> str | None:
        """The mark that opens a call wherever it stands, even in the reasoning."""
        return self.syntax.opener if self.syntax and not self.syntax.bare else None

    @property
    def calls_lead(self) -> bool:
        """No content may come before a call."""
        return not self.free_text or bool(self.syntax and self.syntax.bare)


class Reader:
    """The space around reasoning, and before a call, belongs to the syntax and is dropped."""

    def __init__(self, form: AnswerFormat) -> None:
        self.form, self.held, self.ended = form, "", False
        self.trimming = form.thinking
        self.answer_closer = ""  # once the content has opened with its tag
        self.arguments: Arguments | None = None  # of the latest call
        self.state: Callable[[], Iterator[Piece]] = self._reasoning if form.thinking else self._opening

    @property
    def is_reasoning(self) -> bool:
        return self.state == self._reasoning

    @property
    def called(self) -> bool:
        """Whether there are calls, and the last is whole."""
        return self.arguments is not None and self.arguments.done

    def read(self, text: str, last: bool = False) -> list[Piece]:
        self.held, self.ended = self.held + text, last
        pieces, before = list[Piece](), None
        while before != self.state:
            before = self.state
            if self.trimming:
                self.held = self.held.lstrip()
                self.trimming = not self.held
            pieces += (piece for piece in self.state() if piece.text)
        return pieces

    def _opening(self) -> Iterator[Piece]:
        opened = self._starts_with(self.form.reasoning.opener) if self.form.reasoning else False
        if opened is not None:
            self.state, self.trimming = self._reasoning if opened else self._answer, opened
        yield from ()

    def _reasoning(self) -> Iterator[Piece]:
        """A model may begin a call without closing its reasoning."""
        assert self.form.reasoning
        text, mark = self._up_to(self.form.reasoning.closer, self.form.call_opener)
        if mark == self.form.reasoning.closer:
            self.state, self.trimming = self._closed, True
        elif mark:
            self.state = self._name
        yield Piece("reasoning", text)

    def _closed(self) -> Iterator[Piece]:
        """A small model may close its reasoning twice."""
        assert self.form.reasoning
        while again := self._starts_with(self.form.reasoning.closer):
            self.held = self.held.lstrip()
        if again is not None:
            self.state, self.trimming = self._answer_tag, True
        yield from ()

    def _answer_tag(self) -> Iterator[Piece]:
        opener, closer = self.form.answer_tags or ("", "")
        opened = self._starts_with(opener)
        if opened is not None:
            self.answer_closer = closer if opened else ""
            self.state, self.trimming = self._answer, True
        yield from ()

    def _answer(self) -> Iterator[Piece]:
        if (syntax := self.form.syntax) and syntax.bare:
            yield from self._bare_call()
        elif (opened := self._starts_with(syntax.opener) if syntax else False) is not None:
            self.state = self._name if opened else self._content

    def _bare_call(self) -> Iterator[Piece]:
        heading = rf"{bare_opening(self.form.tools)}{BARE_MIDDLE}{SPACE}(?=\{{)"
        if not (found := regex.match(heading, self.held, partial=not self.ended)):
            self.state = self._content
        elif not found.partial:
            self.arguments, self.held, self.state = JsonArguments(), self.held[found.end() :], self._arguments
            yield Piece("name", found[1])

    def _content(self) -> Iterator[Piece]:
        call_opener = None if self.form.calls_lead else self.form.call_opener
        text, mark = self._up_to(call_opener, self.answer_closer)
        if mark:
            self.state = self._name if mark == call_opener else self._after_answer
        yield Piece("content", text)

    def _after_answer(self) -> Iterator[Piece]:
        """Space after the answer's closing tag is dropped. Anything else is more of the answer."""
        if self.held.strip():
            self.state = self._content
        yield from ()

    def _name(self) -> Iterator[Piece]:
        syntax = self.form.syntax
        assert syntax
        before = syntax.after_arguments + pattern(syntax.next) if self.arguments else pattern(syntax.first)
        after = syntax.after_name + pattern(syntax.between) + f"(?={literal(syntax.arguments.opener)})"
        if found := re.match(rf"\s*{before}\s?({NAME}?){after}", self.held):
            self.arguments = arguments_reader(syntax.arguments, self.form.tools.get(found[1], {}))
            self.held, self.state = self.held[found.end() :], self._arguments
            yield Piece("name", found[1])

    def _arguments(self) -> Iterator[Piece]:
        assert self.arguments
        text, self.held = self.arguments.read(self.held)
        self.state = self._name if self.arguments.done else self._arguments
        yield Piece("arguments", text)

    def _starts_with(self, mark: str) -> bool | None:
        """Take the mark from the start of the text. None while it is too early to say."""
        if (text := self.held.lstrip()).startswith(mark):
            self.held = text.removeprefix(mark)
            return True
        return None if not self.ended and mark.startswith(text) else False

    def _up_to(self, *optional_marks: str | None) -> tuple[str, str | None]:
        """Take the text that is surely before the first of the marks and its space. Returns it and any such mark."""
        marks = [mark for mark in optional_marks if mark]
        found = [(start, mark) for mark in marks if (start := self.held.find(mark)) >= 0]
        if found:
            start, mark = min(found)
            text, self.held = self.held[:start], self.held[start + len(mark) :]
            return text.rstrip(), mark
        text = self.held
        if marks and not self.ended:
            begun = max(size for mark in marks for size in range(len(mark)) if text.endswith(mark[:size]))
            text = text[: len(text) - begun].rstrip()
        self.held = self.held[len(text) :]
        return text, None
