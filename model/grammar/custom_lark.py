"""Embedding a client's own Lark grammar in ours, so that it constrains the inside of a string, escapes and all.

The lexer does not backtrack, and every escape starts with a backslash. So every definition that is not
recursive becomes a terminal.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from latentserve.model.grammar.limits import SchemaError
from latentserve.model.grammar.rules import StringRules

STRING = r'"(?:[^"\\\n]|\\.)*"'
TOKEN = re.compile(
    rf"""(?P<skipped>(?://|\#).* | ->[ ]*\w+ | (?m:^)[ \t]*[?!](?=\w) | \s)
    | %import[ ]+common(?:\.(?P<single>\w+)(?:[ ]*->[ ]*(?P<alias>\w+))? | [ ]*\((?P<several>[\w, ]+)\))
    | (?P<defined>\w+)(?:\.-?\d+)?[ ]*:
    | (?P<first>{STRING})\.\.(?P<last>{STRING})
    | (?P<string>{STRING})(?P<any_case>i\b)?
    | /(?P<regex>(?:[^/\\\n]|\\.)+)/(?P<flags>[is]*)
    | (?P<name>[^\W\d]\w*)
    | (?P<operator>[|()\[\]?*+] | ~[ ]*\d+(?:\.\.\d+)? | \{{\d*,?\d*\}})
    | (?P<unknown>.{{1,20}})""",
    re.VERBOSE,
)
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = "[eE][+-]?[0-9]+"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"(?:{_FLOAT}|[0-9]+)"}
COMMON = {  # what Lark's own terminals match
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{pattern}" for name, pattern in _NUMBERS.items()},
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
    """A reference to a rule or a terminal that the client's grammar defines."""


def whole_match(strings: StringRules, pattern: str, flags: str = "") -> str:
    """Return a terminal for the texts that the pattern matches from start to end."""
    return strings.containing(f"^(?{flags}:{pattern})$")


def embed_grammar(strings: StringRules, grammar: str) -> str:
    """Add a client's grammar under new names, and return its start's name: a terminal or, if it recurses, a rule."""
    rules = strings.rules
    bodies = _read_definitions(strings, grammar)
    uses = {name: {part for part in body if isinstance(part, _Name)} for name, body in bodies.items()}
    if undefined := {"start"}.union(*uses.values()) - bodies.keys():
        raise SchemaError(f"does not define {min(undefined)}.")
    new_names: dict[str, str] = {}
    # A definition that uses only terminals becomes one itself. Those that are left are recursive, or use one that is.
    while regular := [name for name in bodies if name not in new_names and uses[name] <= new_names.keys()]:
        new_names |= {name: rules.new_name().upper() for name in regular}
        for name in regular:
            rules.add(_definition(name, bodies[name], new_names))
    recursive = {name: rules.new_name() for name in bodies if name not in new_names}
    new_names |= recursive
    for name in recursive:
        rules.add(_definition(name, bodies[name], new_names))
    return new_names["start"]


def _read_definitions(strings: StringRules, grammar: str) -> dict[str, list[str]]:
    """Return the parts of each definition's body, by its name."""
    bodies: dict[str, list[str]] = {}
    body: list[str] = []
    for defined, part in _parts(strings, grammar):
        if defined in bodies:
            raise SchemaError(f"defines {defined} twice.")
        if defined:
            body = bodies[defined] = []
        body.append(part)
    return bodies


def _definition(name: str, body: list[str], new_names: dict[str, str]) -> str:
    parts = " ".join(new_names[part] if isinstance(part, _Name) else part for part in body).strip()
    return f"{new_names[name]}: " + (parts or '""')


def _parts(strings: StringRules, grammar: str) -> Iterator[tuple[str | None, str]]:
    """Yield (name, part) for each part of the grammar's bodies. The name is None unless a definition begins there."""
    for token in TOKEN.finditer(grammar):
        if token["unknown"]:
            raise SchemaError(f"has {token['unknown']!a}, which is not plain Lark, or cannot be enforced.")
        if imported := token["single"] or token["several"]:
            for name in imported.replace(",", " ").split():
                if name not in COMMON:
                    raise SchemaError(f"imports {name}. Choose from {', '.join(COMMON)}.")
                yield token["alias"] or name, whole_match(strings, COMMON[name])
        elif token["first"]:
            first, last = (re.escape(_unquote(token[end])) for end in ("first", "last"))
            yield None, whole_match(strings, f"[{first}-{last}]")
        elif token["string"]:
            yield None, whole_match(strings, re.escape(_unquote(token["string"])), "i" if token["any_case"] else "")
        elif token["regex"]:
            yield None, whole_match(strings, token["regex"], token["flags"])
        elif not token["skipped"]:
            yield token["defined"], _Name(token["name"]) if token["name"] else token["operator"] or ""


def _unquote(literal: str) -> str:
    """Return the text of a Lark string, which has JSON's escapes, and also `\\xNN`."""
    with suppress(ValueError):
        return json.loads(re.sub(r"\\\\|\\x", lambda escape: escape[0].replace("x", "u00"), literal), strict=False)
    raise SchemaError(f"has the string {literal!a:.40}, with an unknown escape.")
