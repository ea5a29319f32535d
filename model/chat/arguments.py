"""Reading a call's arguments as they are written, a piece at a time, into the text of a JSON object."""

import json
import re
from contextlib import suppress

from latentserve.model.chat.schemas import Schema, branches, listed_values, may_be
from latentserve.model.chat.syntaxes import ARGUMENT_END, ARGUMENT_KEY, ARGUMENT_VALUE, pattern

KINDS = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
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
        choices = list(branches(members(self.schema).get(key, True), self.schema))
        if any(text in (listed_values(choice) or ()) for choice in choices):
            return text
        with suppress(ValueError, KeyError, RecursionError):
            kind = KINDS[type(value := json.loads(text))]
            json.dumps(value, allow_nan=False)
            if any(may_be(choice, kind) or (kind == "integer" and may_be(choice, "number")) for choice in choices):
                return value
        return text


def object_schema(schema: Schema) -> dict[str, Schema]:
    return next(branches(schema, schema), {})


def members(schema: Schema) -> dict[str, Schema]:
    found = object_schema(schema).get("properties")
    return found if isinstance(found, dict) else {}
