"""Streaming parsers that turn a tool call's arguments, in any family's notation, into the text of a JSON object.

Each parser's `read` takes the text so far. It returns the JSON that this adds, and the text that it has not consumed.
Its `done` says that the arguments have ended.
"""

import json
import re
from contextlib import suppress
from typing import TypeAlias

import regex

from latentserve.model.chat.syntaxes import ArgumentTags, loose, value_tag_pattern
from latentserve.model.grammar.notation import (
    AFTER_STRING,
    BARE_KEY,
    IN_SINGLE_QUOTES,
    JSON,
    PYTHON_CONSTANTS,
    Notation,
)
from latentserve.model.grammar.schema import Schema, SchemaDocument

AN_OBJECT = {"type": "object"}
JSON_CONSTANTS = {python: as_json for as_json, python in PYTHON_CONSTANTS.items()}
JSON_PUNCTUATION = {"{": "{", "(": "{", "[": "[", "}": "}", ")": "}", "]": "]", ",": ", ", ":": ": ", "=": ": "}
KEY = re.compile(f"{BARE_KEY}(?=[:=])")
WORD = re.compile(r"[-+.\w]+(?=[^-+.\w])")  # a number or a constant, once it is known to have ended
WITHIN_QUOTES = re.compile(r'(?:[^"\\]|\\.)*', re.DOTALL)
WITHIN_SINGLE_QUOTES = re.compile(IN_SINGLE_QUOTES)
CLOSING_QUOTES = re.compile(f"'+(?=[{AFTER_STRING}])")  # only the last quote closes the string
# What a single-quoted string may spell differently from a JSON string, and the JSON spelling of each.
UNLIKE_JSON = re.compile(r'\\.|["\t\n]')
AS_IN_JSON = {"\\'": "'", '"': '\\"', "\t": "\\t", "\n": "\\n"}


class JsonArguments:
    """Passes JSON through unchanged, and finds where the object ends."""

    def __init__(self) -> None:
        self.depth = 0
        self.in_string = False
        self.escaped = False
        self.done = False

    def read(self, text: str) -> tuple[str, str]:
        for index, character in enumerate(text):
            if self.in_string:
                self.in_string = self.escaped or character != '"'
                self.escaped = not self.escaped and character == "\\"
                continue
            self.in_string = character == '"'
            self.depth += (character in "{[") - (character in "}]")
            if not self.depth:
                self.done = True
                return text[: index + 1], text[index + 1 :]
        return text, ""


class NotatedArguments:
    """Translates a `Notation` that is like JSON, such as a Python call, a lexeme at a time."""

    def __init__(self, notation: Notation) -> None:
        self.notation = notation
        self.open_brackets: list[str] = []
        self.open_quote = ""  # of the string that is being read
        self.expects_key = False
        self.done = False

    def read(self, text: str) -> tuple[str, str]:
        translated = []
        previous = None
        while not self.done and previous != (len(text), self.open_quote):  # until a step gets no further
            previous = len(text), self.open_quote
            if not self.open_quote:
                piece, text = self._lexeme(text.lstrip())
            elif self.open_quote == "'":
                piece, text = self._single_quoted(text)
            else:
                piece, text = self._quoted(text)
            translated.append(piece)
        return "".join(translated), text

    def _quoted(self, text: str) -> tuple[str, str]:
        quote = self.notation.quote
        if self.notation.escapes:
            inside = text[: _prefix_length(WITHIN_QUOTES, text)]
        else:  # the end of the text may be the start of a closing quote
            inside = text.partition(quote)[0] if quote in text else text[: -len(quote)]
        rest = text[len(inside) :]
        if not self.notation.escapes:
            inside = json.dumps(inside, ensure_ascii=False)[1:-1]
        if not rest.startswith(quote):
            return inside, rest
        self.open_quote = ""
        return inside + '"', rest.removeprefix(quote)

    def _single_quoted(self, text: str) -> tuple[str, str]:
        end = _prefix_length(WITHIN_SINGLE_QUOTES, text)
        inside = UNLIKE_JSON.sub(lambda match: AS_IN_JSON.get(match[0], match[0]), text[:end])
        closing = CLOSING_QUOTES.match(text, end)
        if not closing:
            return inside, text[end:]
        self.open_quote = ""
        return inside + closing[0][:-1] + '"', text[closing.end() :]

    def _lexeme(self, text: str) -> tuple[str, str]:
        """Translate one opening quote, key, word or punctuation mark. An incomplete one is not consumed."""
        quote = "'" if self.notation.single_quotes and text.startswith("'") else self.notation.quote
        if text.startswith(quote):
            self.open_quote = quote
            self.expects_key = False
            return '"', text.removeprefix(quote)
        if self.expects_key and (key := KEY.match(text)):
            self.expects_key = False
            return json.dumps(key[0], ensure_ascii=False), text[key.end() :]
        if not self.expects_key and (word := WORD.match(text)):
            return JSON_CONSTANTS.get(word[0], word[0]), text[word.end() :]
        mark = text[:1]
        allowed_marks = ("}", ")") if self.expects_key else JSON_PUNCTUATION
        if mark not in allowed_marks:
            return "", text
        if mark in "{[(":
            self.open_brackets.append(mark)
        elif mark in "}])":
            del self.open_brackets[-1:]
        self.done = not self.open_brackets
        self.expects_key = mark in "{(," and self.open_brackets[-1:] != ["["]
        return JSON_PUNCTUATION[mark], text[1:]


class TaggedArguments:
    """Translates XML-like arguments, each between its own tags. It emits an argument when its end tag arrives."""

    def __init__(self, tags: ArgumentTags, schema: Schema) -> None:
        self.tags = tags
        self.schema = schema
        before_value = "|".join(value_tag_pattern(tag) for tag in (tags.value, tags.not_string) if tag)
        self.opening_regex = re.compile(rf"\s*{loose(tags.key)}(?P<key>.*?)(?P<tag>{before_value})", re.DOTALL)
        self.opening: re.Match[str] | None = None  # the tags and the name that opened the current argument
        self.value_pieces: list[str] = []
        self.has_members = False
        self.done = False

    def read(self, text: str) -> tuple[str, str]:
        translated = ""
        end = self.tags.end
        while not self.done:
            if self.opening:
                last_piece, found, rest = text.partition(end)
                if not found:  # the end of the text may be the start of the end tag
                    self.value_pieces.append(text[: -len(end)])
                    return translated, text[-len(end) :]
                value = self._typed(self.opening, "".join([*self.value_pieces, last_piece]))
                translated += ", " if self.has_members else "{"
                translated += json.dumps({self.opening["key"]: value}, ensure_ascii=False)[1:-1]
                text = rest
                self.opening = None
                self.value_pieces = []
                self.has_members = True
            elif opening := self.opening_regex.match(text):
                text = text[opening.end() :]
                self.opening = opening
            elif regex.match(rf"\s*{loose(self.tags.key)}", text, partial=True):
                break
            else:
                translated += "}" if self.has_members else "{}"
                self.done = True
        return translated, text

    def _typed(self, opening: re.Match[str], text: str) -> object:
        """Return the value that an argument's text means. Its tag says whether it is a string, or else the schema."""
        if self.tags.not_string:
            return _parse_json(text) if "false" in opening["tag"] else text
        document = SchemaDocument(self.schema, strict=False)
        objects = document.branches(self.schema, AN_OBJECT)
        branches = [
            branch for parent in objects for branch in document.branches(*parent.property_schemas(opening["key"]))
        ]
        value = _parse_json(JSON_CONSTANTS.get(text, text) if self.tags.python_constants else text)
        if isinstance(value, str) or any(text in (branch.enum or ()) for branch in branches):
            return text
        return value if any(branch.admits(value) for branch in branches) else text


ArgumentsParser: TypeAlias = JsonArguments | NotatedArguments | TaggedArguments


def arguments_parser(notation: Notation | ArgumentTags, schema: Schema) -> ArgumentsParser:
    if isinstance(notation, ArgumentTags):
        return TaggedArguments(notation, schema)
    return JsonArguments() if notation == JSON else NotatedArguments(notation)


def _prefix_length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0


def _parse_json(text: str) -> object:
    """Return the value that the text spells, or the text itself if it is not JSON that can be sent on."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # fails on NaN, and on half a surrogate pair
        return value
    return text
