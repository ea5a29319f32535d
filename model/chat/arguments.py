"""Reading a call's arguments as they are written, a piece at a time, into the text of a JSON object."""

import json
import re
from contextlib import suppress

from latentserve.model.chat.syntaxes import ARGUMENT_END, ARGUMENT_KEY, ARGUMENT_VALUE, pattern
from latentserve.model.schemas.branch import Schema
from latentserve.model.schemas.document import Document

AN_OBJECT = {"type": "object"}
HEADING = re.compile(rf"\s*{pattern(ARGUMENT_KEY)}(.*?){pattern(ARGUMENT_VALUE)}", re.DOTALL)


class JsonArguments:
    def __init__(self) -> None:
        self.depth, self.in_string, self.escaped, self.done = 0, False, False, False

    def read(self, text: str) -> tuple[str, str]:
        """What it adds to the arguments, and the text that is left."""
        for at, character in enumerate(text):
            if self.in_string:
                self.in_string = self.escaped or character != '"'
                self.escaped = not self.escaped and character == "\\"
                continue
            self.in_string = character == '"'
            self.depth += (character in "{[") - (character in "}]")
            if not self.depth:
                self.done = True
                return text[: at + 1], text[at + 1 :]
        return text, ""


class TaggedArguments:
    """GLM's. A string stands bare and any other value is JSON, so the tool's schema must tell them apart."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.done = schema, False
        self.key: str | None = None
        self.value: list[str] = []
        self.opening = "{"

    def read(self, text: str) -> tuple[str, str]:
        added = ""
        while not self.done:
            if self.key is not None:
                value, found, rest = text.partition(ARGUMENT_END)
                if not found:
                    self.value.append(text[: -len(ARGUMENT_END)])
                    return added, text[-len(ARGUMENT_END) :]
                member = {self.key: self._meant(self.key, "".join([*self.value, value]))}
                added += self.opening + json.dumps(member, ensure_ascii=False)[1:-1]
                text, self.key, self.value, self.opening = rest, None, [], ", "
            elif heading := HEADING.match(text):
                text, self.key = text[heading.end() :], heading[1]
            elif ARGUMENT_KEY.startswith(text.lstrip()[: len(ARGUMENT_KEY)]):
                break
            else:
                added, self.done = added + ("{}" if self.opening == "{" else "}"), True
        return added, text

    def _meant(self, key: str, text: str) -> object:
        document = Document(self.schema, strict=False)
        choices = [
            way for one in document.branches(self.schema, AN_OBJECT) for way in document.branches(*one.member(key))
        ]
        if any(text in (choice.listed or ()) for choice in choices):
            return text
        with suppress(ValueError, RecursionError):
            json.dumps(value := json.loads(text), allow_nan=False, ensure_ascii=False).encode()
            if not isinstance(value, str) and any(choice.admits(value) for choice in choices):
                return value
        return text
