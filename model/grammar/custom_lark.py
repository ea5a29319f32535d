"""A client's own Lark grammar, with its text spelled as a string's inside must be.

The lexer does not go back, and every escape starts alike. So whatever is not recursive becomes part of one terminal.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from latentserve.model.grammar.errors import SchemaError
from latentserve.model.grammar.rules import Spelling

STRING = r'"(?:[^"\\\n]|\\.)*"'
TOKEN = re.compile(
    rf"""(?P<skipped>(?://|\#).* | ->[ ]*\w+ | (?m:^)[ \t]*[?!](?=\w) | \s)
    | %import[ ]+common(?:\.(?P<one>\w+)(?:[ ]*->[ ]*(?P<alias>\w+))? | [ ]*\((?P<several>[\w, ]+)\))
    | (?P<defined>\w+)(?:\.-?\d+)?[ ]*:
    | (?P<first>{STRING})\.\.(?P<last>{STRING})
    | (?P<string>{STRING})(?P<any_case>i\b)?
    | /(?P<regex>(?:[^/\\\n]|\\.)+)/(?P<flags>[is]*)
    | (?P<name>[^\W\d]\w*)
    | (?P<sign>[|()\[\]?*+] | ~[ ]*\d+(?:\.\.\d+)? | \{{\d*,?\d*\}})
    | (?P<unknown>.{{1,20}})""",
    re.VERBOSE,
)
_DECIMAL, _EXPONENT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)", "[eE][+-]?[0-9]+"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"(?:{_FLOAT}|[0-9]+)"}
COMMON = {  # what Lark's own terminals match
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{own}" for name, own in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "DECIMAL": _DECIMAL,
    "ESCAPED_STRING": STRING,
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


class _Name(str):
    """One that the client's grammar defines."""


def whole_match(spelling: Spelling, pattern: str, flags: str = "") -> str:
    return spelling.found(f"^(?{flags}:{pattern})$")


def spelled(spelling: Spelling, grammar: str) -> str:
    """The name of its start: a terminal or, if the grammar is recursive, a rule."""
    bodies: dict[str, list[str]] = {}
    body: list[str] = []
    for defined, part in _parts(spelling, grammar):
        if defined in bodies:
            raise SchemaError(f"defines {defined} twice.")
        body = bodies.setdefault(defined, []) if defined else body
        body.append(part)
    used = {name: {part for part in own if isinstance(part, _Name)} for name, own in bodies.items()}
    for name in sorted({"start"}.union(*used.values()) - bodies.keys()):
        raise SchemaError(f"does not define {name}.")
    names: dict[str, str] = {}
    while regular := [name for name in bodies if name not in names and used[name] <= names.keys()]:
        names |= {name: spelling.rules.new_name().upper() for name in regular}
        for name in regular:
            spelling.rules.add(_definition(name, bodies[name], names))
    recursive = {name: spelling.rules.new_name() for name in bodies if name not in names}
    names |= recursive
    for name in recursive:
        spelling.rules.add(_definition(name, bodies[name], names))
    return names["start"]


def _definition(name: str, body: list[str], names: dict[str, str]) -> str:
    parts = " ".join(names[part] if isinstance(part, _Name) else part for part in body).strip()
    return f"{names[name]}: " + (parts or '""')


def _parts(spelling: Spelling, grammar: str) -> Iterator[tuple[str | None, str]]:
    """Each with the name that it starts to define, if any."""
    for token in TOKEN.finditer(grammar):
        if token["unknown"]:
            raise SchemaError(f"has {token['unknown']!a}, which is not plain Lark, or cannot be enforced.")
        if imported := token["one"] or token["several"]:
            for name in imported.replace(",", " ").split():
                if name not in COMMON:
                    raise SchemaError(f"imports {name}. Choose from {', '.join(COMMON)}.")
                yield token["alias"] or name, whole_match(spelling, COMMON[name])
        elif token["first"]:
            yield (
                None,
                whole_match(spelling, "[{}-{}]".format(*(re.escape(_text(token[end])) for end in ("first", "last")))),
            )
        elif token["string"]:
            yield None, whole_match(spelling, re.escape(_text(token["string"])), "i" if token["any_case"] else "")
        elif token["regex"]:
            yield None, whole_match(spelling, token["regex"], token["flags"])
        elif not token["skipped"]:
            yield token["defined"], _Name(token["name"]) if token["name"] else token["sign"] or ""


def _text(literal: str) -> str:
    with suppress(ValueError):
        return json.loads(re.sub(r"\\\\|\\x", lambda escape: escape[0].replace("x", "u00"), literal), strict=False)
    raise SchemaError(f"has the string {literal!a:.40}, with an unknown escape.")
