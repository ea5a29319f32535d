"""Harmony, in which gpt-oss answers: messages, each under a heading that names its channel and perhaps a tool."""

import re
from collections.abc import Iterator
from typing import Literal

from latentserve.model.chat.arguments import JsonArguments
from latentserve.model.chat.reader import AnswerFormat, Piece, Reader
from latentserve.model.chat.syntaxes import CALL_SYNTAXES, REASONING_SYNTAXES, literal

CALLS, REASONING = CALL_SYNTAXES["openai"], REASONING_SYNTAXES["openai_gptoss"]
START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>assistant", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
RECIPIENT = CALLS.opener


def reader_for(form: AnswerFormat) -> Reader:
    return ChannelReader(form) if form.channels else Reader(form)


class ChannelReader(Reader):
    def __init__(self, form: AnswerFormat) -> None:
        super().__init__(form)
        self.kind: Literal["reasoning", "content"] = "reasoning" if form.thinking else "content"
        self.state = self._heading if not form.continues else self._body
        self.trimming, self.said = False, set[str]()

    @property
    def is_reasoning(self) -> bool:
        return self.kind == "reasoning" and self.state == self._body

    def _heading(self) -> Iterator[Piece]:
        heading, found, rest = self.held.partition(MESSAGE)
        if not any(one.startswith(heading[: len(one)]) for one in (START, CHANNEL, " to=")):
            self.state = self._rest
        elif found and (name := self._called(heading)):
            self.held, self.arguments, self.state = rest, JsonArguments(), self._arguments
            yield Piece("name", name)
        elif found:
            to_itself = f"{CHANNEL}analysis" in heading or " to=" in heading
            self.held, self.kind = rest, "reasoning" if to_itself else "content"
            self.state = self._rest if f"{CHANNEL}final" in heading else self._body
            yield Piece(self.kind, "\n\n" * (self.kind in self.said))

    def _called(self, heading: str) -> str | None:
        """The longest name that fits, as one may end with "json"."""
        recipient = heading.partition(RECIPIENT)[2]
        names = (name for name in self.form.tools if re.match(f"{literal(name)}( ?json)?( ?<|$)", recipient))
        return max(names, key=len, default=None)

    def _body(self) -> Iterator[Piece]:
        text, closed = self._up_to(END)
        self.said |= {self.kind} if text else set()
        self.state = self._heading if closed else self._body
        yield Piece(self.kind, text)

    def _rest(self) -> Iterator[Piece]:
        text, self.held = self.held, ""
        yield Piece("content", text)

    def _name(self) -> Iterator[Piece]:
        """Nothing follows a call."""
        yield from ()
