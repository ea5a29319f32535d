"""A schema's `pattern` as a Lark terminal, in which the caller says how each set of characters is spelled."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import regex

from latentserve.model.grammar.characters import ANY, Characters, matched_by
from latentserve.model.grammar.deadline import check_time
from latentserve.model.grammar.errors import TooComplex, Unenforceable

TOKEN = regex.compile(
    r"""(?P<flags>\(\?[is]+\)) | (?P<open>\((?:\?[is]*:|\?P?<\w+>|(?!\?))) | (?P<close>\)) | (?P<bar>\|)
    | (?P<start>\^|\\A) | (?P<end>\$|\\[zZ]) | (?P<times>[*+?]|\{\d+,?\d*\}|\{,\d+\})\??
    | (?P<lacking>\(\?|\\[bBk1-9])
    | (?P<atom>\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\] | \\[pPux]\{[^}]*\} | \\u\w{4} | \\x\w\w | \\[pP]\w | \\. | .)""",
    regex.VERBOSE | regex.DOTALL,
)
MATCH_SECONDS = 0.1


class Item(NamedTuple):
    part: "Characters | list[list[Item]] | str"  # one character, a group's alternatives, or "start" or "end"
    times: str = ""


def parse(pattern: str, wide: bool = False) -> Item:
    """`wide` is for a pattern whose texts are to be kept out."""
    try:
        regex.compile(regex.sub(r"(?<!\\)\{[\d,]+\}", "{1}", _for_python(pattern)))  # a count would be written out
        return Item(_alternatives(TOKEN.finditer(pattern), "", wide))
    except (regex.error, re.error, OverflowError) as error:
        raise Unenforceable(f"a pattern that cannot be read ({error})") from error


def matches(pattern: str, text: str) -> bool:
    check_time()
    try:
        return bool(regex.search(_for_python(pattern), text, concurrent=False, timeout=MATCH_SECONDS))
    except TimeoutError as error:
        raise TooComplex from error


def terminal(pattern: Item, spell: Callable[[Characters], str]) -> str:
    """For the texts in which the pattern is found."""

    def one(item: Item, before: str | None, after: str | None) -> str:
        """`before` is what may come between the text's start and the item, or None if other items do."""
        if isinstance(item.part, str):
            raise Unenforceable("a pattern with an anchor in its middle")
        if isinstance(item.part, tuple):
            own = spell(item.part)
        else:
            edges = (None, None) if item.times else (before, after)
            own = f"({' | '.join(row(items, *edges) for items in item.part)})"
            if not item.times:
                return own
        return f"{before or ''} {own}{item.times} {after or ''}"

    def row(items: list[Item], before: str | None, after: str | None) -> str:
        if items and items[0] == Item("start") and before is not None:
            return row(items[1:], "", after)
        if items and items[-1] == Item("end") and after is not None:
            return row(items[:-1], before, "")
        last = len(items) - 1
        parts = [one(item, None if at else before, after if at == last else None) for at, item in enumerate(items)]
        return " ".join(parts) or before or after or '""'

    return one(pattern, anything := f"{spell(ANY)}*", anything)


def _alternatives(tokens: Iterator[regex.Match], flags: str, wide: bool) -> list[list[Item]]:
    rows: list[list[Item]] = [[]]
    for token in tokens:
        check_time()
        kind, text = token.lastgroup, token[token.lastgroup]
        if kind == "close":
            break
        if kind == "lacking" or (kind == "times" and (not rows[-1] or rows[-1][-1].times)):
            raise Unenforceable("a pattern with look-around, a backreference or the like")
        if kind == "flags":
            flags += text[2:-1]
        elif kind == "bar":
            rows.append([])
        elif kind == "times" and regex.fullmatch(r"\{0*,?0+\}", text):
            rows[-1].pop()
        elif kind == "times":
            rows[-1][-1] = rows[-1][-1]._replace(times=regex.sub(r"\{(\d+)\}", r"{\1,\1}", text).replace("{,", "{0,"))
        elif kind == "open":
            rows[-1].append(Item(_alternatives(tokens, flags + text[2:-1] * text.endswith(":"), wide)))
        else:
            rows[-1].append(Item(_characters(text, flags, wide) if kind == "atom" else kind))
    return rows


def _characters(atom: str, flags: str, wide: bool) -> Characters:
    if len(atom) == 1 and atom != "." and not ("i" in flags and atom.isascii()):
        return tuple(
            (ord(one), ord(one)) for one in sorted({atom, atom.swapcase() if "i" in flags else atom}) if not one[1:]
        )
    if not (characters := matched_by(_for_python(atom), flags, wide)):
        raise Unenforceable(f"a pattern with {atom!a}, a set of no whole character")
    return characters


def _for_python(pattern: str) -> str:
    return regex.sub(r"\\\\|\\[ux]\{(\w{1,8})\}", lambda found: rf"\U{found[1]:0>8}" if found[1] else found[0], pattern)
