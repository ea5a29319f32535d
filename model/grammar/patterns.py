"""Turning a schema's regular expression into a Lark terminal, in which each character may be written escaped."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import regex

from latentserve.model.grammar.characters import ANY, Characters, matched_by
from latentserve.model.grammar.limits import TooComplex, Unenforceable, check_time

TOKEN = regex.compile(
    r"""(?P<flags>\(\?[is]+\)) | (?P<open>\((?:\?[is]*:|\?P?<\w+>|(?!\?))) | (?P<close>\)) | (?P<bar>\|)
    | (?P<start>\^|\\A) | (?P<end>\$|\\[zZ]) | (?P<quantifier>[*+?]|\{\d+,?\d*\}|\{,\d+\})\??
    | (?P<unsupported>\(\?|\\[bBk1-9])
    | (?P<atom>\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\] | \\[pPux]\{[^}]*\} | \\u\w{4} | \\x\w\w | \\[pP]\w | \\. | .)""",
    regex.VERBOSE | regex.DOTALL,
)
MATCH_SECONDS = 0.1


class Node(NamedTuple):
    """A node of a parsed pattern."""

    body: "Characters | list[list[Node]] | str"  # one character, a group's alternatives, or the anchor "start" or "end"
    quantifier: str = ""


def parse(pattern: str, any_dialect: bool = False) -> Node:
    """Parse a pattern.

    Regex dialects disagree on a few characters, such as whether `\\w` matches "é". By default such a character does not
    match, which is safe for a pattern that must match. With `any_dialect` it does, which is safe for one that must not.
    """
    try:
        # This checks the syntax. The counts are taken out first, as the library would write each repeat out.
        regex.compile(regex.sub(r"(?<!\\)\{[\d,]+\}", "{1}", _for_python(pattern)))
        return Node(_parse_alternatives(TOKEN.finditer(pattern), "", any_dialect))
    except (regex.error, re.error, OverflowError) as error:
        raise Unenforceable(f"a pattern that cannot be read ({error})") from error


def check(pattern: str) -> None:
    """Raise `Unenforceable` for a pattern that cannot become a terminal."""
    to_terminal(parse(pattern), lambda characters: "")


def matches(pattern: str, text: str) -> bool:
    """Return whether a search finds the pattern in the text, within a time limit."""
    check_time()
    try:
        return bool(regex.search(_for_python(pattern), text, concurrent=False, timeout=MATCH_SECONDS))
    except TimeoutError as error:
        raise TooComplex from error


def to_terminal(pattern: Node, set_terminal: Callable[[Characters], str]) -> str:
    """Return a terminal's body for the texts in which a search finds the pattern.

    `set_terminal` returns the terminal for one set of characters.

    A search allows any text around the match, unless an anchor forbids it. So `before` and `after` are handed down to
    the nodes at the pattern's two edges. They are None for a node that has others on that side.
    """

    def convert(node: Node, before: str | None, after: str | None) -> str:
        if isinstance(node.body, str):
            raise Unenforceable("a pattern with an anchor in its middle")
        if isinstance(node.body, tuple):
            body = set_terminal(node.body)
        elif node.quantifier:
            body = f"({' | '.join(convert_sequence(nodes, None, None) for nodes in node.body)})"
        else:
            return f"({' | '.join(convert_sequence(nodes, before, after) for nodes in node.body)})"
        return f"{before or ''} {body}{node.quantifier} {after or ''}"

    def convert_sequence(nodes: list[Node], before: str | None, after: str | None) -> str:
        if nodes and nodes[0] == Node("start") and before is not None:
            return convert_sequence(nodes[1:], "", after)
        if nodes and nodes[-1] == Node("end") and after is not None:
            return convert_sequence(nodes[:-1], before, "")
        parts = [
            convert(node, before if index == 0 else None, after if index == len(nodes) - 1 else None)
            for index, node in enumerate(nodes)
        ]
        return " ".join(parts) or before or after or '""'

    any_text = f"{set_terminal(ANY)}*"
    return convert(pattern, any_text, any_text)


def _parse_alternatives(tokens: Iterator[regex.Match], flags: str, any_dialect: bool) -> list[list[Node]]:
    """Parse up to the end of a group, or of the whole pattern."""
    alternatives: list[list[Node]] = [[]]
    for token in tokens:
        check_time()
        kind = token.lastgroup
        text = token[kind]
        nodes = alternatives[-1]
        if kind == "close":
            break
        if kind == "unsupported" or (kind == "quantifier" and (not nodes or nodes[-1].quantifier)):
            raise Unenforceable("a pattern with look-around, a backreference or the like")
        if kind == "flags":
            flags += text[2:-1]
        elif kind == "bar":
            alternatives.append([])
        elif kind == "quantifier" and regex.fullmatch(r"\{0*,?0+\}", text):  # no times at all
            nodes.pop()
        elif kind == "quantifier":
            with_both_bounds = regex.sub(r"\{(\d+)\}", r"{\1,\1}", text).replace("{,", "{0,")
            nodes[-1] = nodes[-1]._replace(quantifier=with_both_bounds)
        elif kind == "open":
            group_flags = text[2:-1] if text.endswith(":") else ""
            nodes.append(Node(_parse_alternatives(tokens, flags + group_flags, any_dialect)))
        else:
            nodes.append(Node(_characters(text, flags, any_dialect) if kind == "atom" else kind))
    return alternatives


def _characters(atom: str, flags: str, any_dialect: bool) -> Characters:
    """Return the characters that one atom, such as `a`, `.`, `\\d` or `[^x]`, matches."""
    ignores_case = "i" in flags
    if len(atom) == 1 and atom != "." and not (ignores_case and atom.isascii()):
        cases = sorted({atom, atom.swapcase() if ignores_case else atom})
        return tuple((ord(case), ord(case)) for case in cases if len(case) == 1)
    characters = matched_by(_for_python(atom), flags, any_dialect)
    if not characters:
        raise Unenforceable(f"a pattern with {atom!a}, a set of no whole character")
    return characters


def _for_python(pattern: str) -> str:
    """Rewrite the escapes `\\u{...}` and `\\x{...}`, which Python lacks."""
    return regex.sub(r"\\\\|\\[ux]\{(\w{1,8})\}", lambda match: rf"\U{match[1]:0>8}" if match[1] else match[0], pattern)
