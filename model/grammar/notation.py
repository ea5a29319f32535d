"""How a family writes a JSON value, where that is not as JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PYTHONS = {"null": "None", "true": "True", "false": "False"}
BARE_KEY = r"""[^\s:=<"'\\,)}][^\n:=<"\\]*"""  # any other key is written as a string
# Templates show a model its past strings without escapes, so a single quote ends one only before what may follow it.
AFTER_STRING = r",:=)\]} \t\r\n"
IN_SINGLE_QUOTES = rf"(?:[^'\\]|\\.|'+(?:[^{AFTER_STRING}'\\]|\\.))*"


@dataclass(frozen=True)
class Notation:
    quote: str = '"'  # between any other, a string has no escapes
    bare_keys: bool = False
    keywords: bool = False  # the outermost object is `(key=value, ...)`, and its constants are Python's
    single_quotes: bool = False  # a string may also stand between these, as in Python

    @property
    def escapes(self) -> bool:
        return self.quote == '"'

    @property
    def opener(self) -> str:
        return "(" if self.keywords else "{"

    def write(self, value: Any, outermost: bool = False) -> str:
        as_json, comma = json.dumps(value, ensure_ascii=False), "," if self.bare_keys else ", "
        if self == JSON:
            return as_json
        if isinstance(value, str):
            return as_json if self.escapes else self.quote + value + self.quote
        if isinstance(value, list):
            return f"[{comma.join(map(self.write, value))}]"
        if not isinstance(value, Mapping):
            return PYTHONS.get(as_json, as_json) if self.keywords else as_json
        called = outermost and self.keywords
        sign, bare = "=" if called else comma.replace(",", ":"), called or self.bare_keys
        members = comma.join(self._key(key, bare) + sign + self.write(own) for key, own in value.items())
        return f"({members})" if called else f"{{{members}}}"

    def _key(self, key: str, bare: bool) -> str:
        return key if bare and re.fullmatch(BARE_KEY, key) and key.isprintable() else self.write(key)


JSON = Notation()
