"""Reading a call's arguments as they are written, a piece at a time, into the text of a JSON object."""

import json
import re
from contextlib import suppress
from typing import TypeAlias

import regex

from latentserve.model.chat.syntaxes import Tags, heading_pattern, pattern
from latentserve.model.grammar.notation import AFTER_STRING, BARE_KEY, IN_SINGLE_QUOTES, JSON, PYTHONS, Notation
from latentserve.model.grammar.schema import Document, Schema

AN_OBJECT = {"type": "object"}
IN_JSON = {python: own for own, python in PYTHONS.items()}
SIGNS = {"{": "{", "(": "{", "[": "[", "}": "}", ")": "}", "]": "]", ",": ", ", ":": ": ", "=": ": "}
KEY, WORD = re.compile(f"{BARE_KEY}(?=[:=])"), re.compile(r"[-+.\w]+(?=[^-+.\w])")
WITHIN_QUOTES = re.compile(r'(?:[^"\\]|\\.)*', re.DOTALL)
WITHIN_SINGLE_QUOTES = re.compile(IN_SINGLE_QUOTES)
CLOSING_QUOTES = re.compile(f"'+(?=[{AFTER_STRING}])")  # all but the last are the string's own
UNLIKE_JSON = re.compile(r'\\.|["\t\n]')
RESPELLED = {"\\'": "'", '"': '\\"', "\t": "\\t", "\n": "\\n"}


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


class NotatedArguments:
    """Those in a notation that is like JSON, word for word."""

    def __init__(self, notation: Notation) -> None:
        self.notation, self.brackets, self.done = notation, list[str](), False
        self.quote = ""  # that opened the string which is being read
        self.wants_key = False

    def read(self, text: str) -> tuple[str, str]:
        added, before = [], None
        while not self.done and before != (len(text), self.quote):
            before = len(text), self.quote
            if not self.quote:
                word, text = self._word(text.lstrip())
            elif self.quote == "'":
                word, text = self._single_quoted(text)
            else:
                word, text = self._string(text)
            added.append(word)
        return "".join(added), text

    def _string(self, text: str) -> tuple[str, str]:
        quote = self.notation.quote
        if self.notation.escapes:
            inside = text[: WITHIN_QUOTES.match(text).end()]  # type: ignore[union-attr]
        else:
            inside = text.partition(quote)[0] if quote in text else text[: -len(quote)]
        rest = text[len(inside) :]
        self.quote = "" if rest.startswith(quote) else quote
        inside = inside if self.notation.escapes else json.dumps(inside, ensure_ascii=False)[1:-1]
        return (inside, rest) if self.quote else (inside + '"', rest.removeprefix(quote))

    def _single_quoted(self, text: str) -> tuple[str, str]:
        end = WITHIN_SINGLE_QUOTES.match(text).end()  # type: ignore[union-attr]
        inside = UNLIKE_JSON.sub(lambda found: RESPELLED.get(found[0], found[0]), text[:end])
        closing = CLOSING_QUOTES.match(text, end)
        if not closing:
            return inside, text[end:]
        self.quote = ""
        return inside + closing[0][:-1] + '"', text[closing.end() :]

    def _word(self, text: str) -> tuple[str, str]:
        """Nothing, while it may go on."""
        quote = "'" if self.notation.single_quotes and text.startswith("'") else self.notation.quote
        if text.startswith(quote):
            self.quote = quote
            self.wants_key = False
            return '"', text.removeprefix(quote)
        if self.wants_key and (key := KEY.match(text)):
            self.wants_key = False
            return json.dumps(key[0], ensure_ascii=False), text[key.end() :]
        if not self.wants_key and (word := WORD.match(text)):
            return IN_JSON.get(word[0], word[0]), text[word.end() :]
        if (sign := text[:1]) not in (("}", ")") if self.wants_key else SIGNS):
            return "", text
        self.brackets = [*self.brackets, sign] if sign in "{[(" else self.brackets[: -1 if sign in "}])" else None]
        self.done, self.wants_key = not self.brackets, sign in "{(," and self.brackets[-1:] != ["["]
        return SIGNS[sign], text[1:]


class TaggedArguments:
    def __init__(self, tags: Tags, schema: Schema) -> None:
        self.tags, self.schema, self.done = tags, schema, False
        endings = "|".join(heading_pattern(one) for one in (tags.value, tags.not_string) if one)
        self.headings = re.compile(rf"\s*{pattern(tags.key)}(.*?)({endings})", re.DOTALL)
        self.heading: re.Match[str] | None = None
        self.value: list[str] = []
        self.opening = "{"

    def read(self, text: str) -> tuple[str, str]:
        added, end = "", self.tags.end
        while not self.done:
            if self.heading:
                value, found, rest = text.partition(end)
                if not found:
                    self.value.append(text[: -len(end)])
                    return added, text[-len(end) :]
                member = {self.heading[1]: self._meant(self.heading, "".join([*self.value, value]))}
                added += self.opening + json.dumps(member, ensure_ascii=False)[1:-1]
                text, self.heading, self.value, self.opening = rest, None, [], ", "
            elif heading := self.headings.match(text):
                text, self.heading = text[heading.end() :], heading
            elif regex.match(rf"\s*{pattern(self.tags.key)}", text, partial=True):
                break
            else:
                added, self.done = added + ("{}" if self.opening == "{" else "}"), True
        return added, text

    def _meant(self, heading: re.Match[str], text: str) -> object:
        if self.tags.not_string:
            return _parsed(text) if "false" in heading[2] else text
        document = Document(self.schema, strict=False)
        objects = document.branches(self.schema, AN_OBJECT)
        choices = [way for one in objects for way in document.branches(*one.member(heading[1]))]
        value = _parsed(IN_JSON.get(text, text) if self.tags.pythons_too else text)
        if isinstance(value, str) or any(text in (choice.listed or ()) for choice in choices):
            return text
        return value if any(choice.admits(value) for choice in choices) else text


Arguments: TypeAlias = JsonArguments | NotatedArguments | TaggedArguments


def arguments_reader(form: Notation | Tags, schema: Schema) -> Arguments:
    if isinstance(form, Tags):
        return TaggedArguments(form, schema)
    return JsonArguments() if form == JSON else NotatedArguments(form)


def _parsed(text: str) -> object:
    """The text itself, if it is not JSON that can be sent on."""
    with suppress(ValueError, RecursionError):
        json.dumps(value := json.loads(text), allow_nan=False, ensure_ascii=False).encode()
        return value
    return text
