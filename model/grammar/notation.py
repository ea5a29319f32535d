"""Notations in which some families write a tool call's arguments in place of JSON, such as a Python call."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PYTHON_CONSTANTS = {"null": "None", "true": "True", "false": "False"}
BARE_KEY = r"""[^\s:=<"'\\,)}][^\n:=<"\\]*"""  # any other key is written as a string
# Chat templates render past calls' strings unescaped, so a model may write a bare single quote inside a string.
# A single quote therefore ends a string only if one of these characters follows it.
AFTER_STRING = r",:=)\]} \t\r\n"
IN_SINGLE_QUOTES = rf"(?:[^'\\]|\\.|'+(?:[^{AFTER_STRING}'\\]|\\.))*"


@dataclass(frozen=True)
class Notation:
    """How a notation differs from JSON."""

    quote: str = '"'  # the string delimiter. Only with the double quote do strings have escapes.
    bare_keys: bool = False  # keys have no quotes, and no space follows a comma or a colon
    keywords: bool = False  # the outermost object is `(key=value, ...)`, and its constants are Python's
    single_quotes: bool = False  # a string may also stand between these, as in Python

    @property
    def escapes(self) -> bool:
        return self.quote == '"'

    @property
    def opener(self) -> str:
        return "(" if self.keywords else "{"

    def write(self, value: Any, outermost: bool = False) -> str:
        """Write a JSON value in this notation. `outermost` says that it is a call's whole arguments."""
        as_json = json.dumps(value, ensure_ascii=False)
        if self == JSON:
            return as_json
        space = "" if self.bare_keys else " "
        if isinstance(value, str):
            return as_json if self.escapes else self.quote + value + self.quote
        if isinstance(value, list):
            return "[" + f",{space}".join(map(self.write, value)) + "]"
        if not isinstance(value, Mapping):
            return PYTHON_CONSTANTS.get(as_json, as_json) if self.keywords else as_json
        is_call = outermost and self.keywords
        sign = "=" if is_call else f":{space}"
        members = (self._key(key, is_call or self.bare_keys) + sign + self.write(item) for key, item in value.items())
        inside = f",{space}".join(members)
        return f"({inside})" if is_call else f"{{{inside}}}"

    def _key(self, key: str, bare: bool) -> str:
        return key if bare and re.fullmatch(BARE_KEY, key) and key.isprintable() else self.write(key)


JSON = Notation()
