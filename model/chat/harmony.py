"""Parsing Harmony, gpt-oss's format: an answer is messages, each under a header that names its channel and any tool."""

import re
from collections.abc import Iterator
from typing import Literal

from latentserve.model.chat.arguments import JsonArguments
from latentserve.model.chat.parser import AnswerFormat, AnswerParser, Piece
from latentserve.model.chat.syntaxes import CALL_SYNTAXES, REASONING_SYNTAXES, literal

CALLS = CALL_SYNTAXES["openai"]
REASONING = REASONING_SYNTAXES["openai_gptoss"]
START = "<|start|>assistant"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
RECIPIENT = CALLS.opener


def parser_for(answer: AnswerFormat) -> AnswerParser:
    """Return a new parser for an answer of any format."""
    return HarmonyParser(answer) if answer.harmony else AnswerParser(answer)


class HarmonyParser(AnswerParser):
    """Parses the `analysis` channel as reasoning, and `commentary` and `final` as content, with one call at most."""

    def __init__(self, answer: AnswerFormat) -> None:
        super().__init__(answer)
        self.kind: Literal["reasoning", "content"] = "reasoning" if answer.thinking else "content"
        self.kinds_begun: set[str] = set()  # kinds that already have text, so that more starts a new paragraph
        self.skips_space = False
        self.state = self._in_message if answer.continues else self._at_header

    @property
    def is_reasoning(self) -> bool:
        return self.kind == "reasoning" and self.state == self._in_message

    @property
    def may_reason(self) -> bool:
        return self.state in (self._at_header, self._in_message)

    def _at_header(self) -> Iterator[Piece]:
        header, is_whole, rest = self.buffer.partition(MESSAGE)
        if not any(start.startswith(header[: len(start)]) for start in (START, CHANNEL, " to=")):
            self.state = self._in_final  # the model wrote no header
        elif is_whole and (name := self._called_tool(header)):
            yield self._begin_call(name, JsonArguments(), rest)
        elif is_whole:
            is_private = f"{CHANNEL}analysis" in header or " to=" in header
            self.buffer = rest
            self.kind = "reasoning" if is_private else "content"
            self.state = self._in_final if f"{CHANNEL}final" in header else self._in_message
            if self.kind in self.kinds_begun:
                yield Piece(self.kind, "\n\n")

    def _called_tool(self, header: str) -> str | None:
        """Return the tool that a header names. The longest name that fits wins, as one may end with "json"."""
        recipient = header.partition(RECIPIENT)[2]
        names = (name for name in self.answer.tools if re.match(f"{literal(name)}( ?json)?( ?<|$)", recipient))
        return max(names, key=len, default=None)

    def _in_message(self) -> Iterator[Piece]:
        text, ended = self._take_until(END)
        if text:
            self.kinds_begun.add(self.kind)
        if ended:
            self.state = self._at_header
        yield Piece(self.kind, text)

    def _in_final(self) -> Iterator[Piece]:
        text = self.buffer
        self.buffer = ""
        yield Piece("content", text)

    def _at_name(self) -> Iterator[Piece]:
        """Ignore whatever follows the answer's one call."""
        yield from ()
