"""The rules for JSON values."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from latentserve.model.schemas.branch import BOUNDS, Branch, Schema
from latentserve.model.schemas.characters import bare, in_json, in_single_quotes
from latentserve.model.schemas.document import Document
from latentserve.model.schemas.members import Key, Members
from latentserve.model.schemas.notation import BARE_KEY, IN_SINGLE_QUOTES, JSON, PYTHONS, Notation
from latentserve.model.schemas.rules import Rules, Spelling, times

INTEGER = "-?(0|[1-9][0-9]*)"
NUMBER = INTEGER + r"(\.[0-9]+)?([eE](-[0-9]{1,3}|\+?([0-2]?[0-9]{1,2}|30[0-8])))?"
LARGEST_EXACT = 2**53  # llguidance holds a bound as a double
ANYTHING = "/(?s:.*)/"
BREAK = r"( |\n[ \t]{0,32})?"  # bounded, or a small model fills its whole answer with it


class Layout(NamedTuple):
    ordered: bool  # required keys come in the schema's order. Optional ones come anywhere.
    inside: str  # patterns for the space within brackets, after a comma and after a colon
    after_comma: str
    after_colon: str


# An answer's author put its keys in the order in which the model is to think. A call is the model's own.
ANSWER, CALL = Layout(True, "", " ", " "), Layout(False, BREAK, BREAK, " ?")


class Values:
    def __init__(
        self, rules: Rules, document: Document, layout: Layout, notation: Notation = JSON, barred: str | None = None
    ) -> None:
        """No string may match the pattern `barred`, as it is written."""
        self.rules, self.document, self.layout, self.notation, self.barred = rules, document, layout, notation, barred
        self.spelling, self.comma = Spelling(rules, in_json if notation.escapes else bare), f"/,{layout.after_comma}/"
        self.single_quoted = Spelling(rules, in_single_quotes) if notation.single_quotes else None
        self.members = Members(
            document, self.spelling, self._member, self.comma, rf"/{layout.inside}\}}/", layout.ordered
        )
        self._known: dict[tuple[int, ...], str | None] = {}
        self._held: list[tuple[Schema, ...]] = []

    def rule(self, *schemas: Schema) -> str | None:
        """For a value that fits them all. None if there is none."""
        key = tuple(sorted({id(schema) for schema in schemas if schema is not True}))
        if key not in self._known:
            self._held.append(schemas)
            name = self._known[key] = self.rules.new_name()  # a part may refer back to it
            branches = self.document.branches(*schemas)
            lexemes = [one for branch in branches for one in (*self._strings(branch), *self.scalars(branch))]
            ways = [self.rules.terminal(" | ".join(lexemes))] if lexemes else []
            ways += (way for branch in branches for _, way in self.compounds(branch))
            self.rules.add(f"{name}: {' | '.join(ways) or self.rules.terminal('/a/ & /b/')}")
            self._known[key] = name if ways else None
        return self._known[key]

    def keywords(self, objects: list[Branch]) -> str | None:
        """For one of these, as the arguments of a call in Python."""
        members = replace(self.members, member=partial(self._member, keyword=True), closer=r"/\)/")
        ways = list(filter(None, map(members.rule, objects)))
        return self.rules.rule(rf"/\(/ ({' | '.join(ways)})") if ways else None

    def scalars(self, branch: Branch, pythons_too: bool = False) -> Iterator[str]:
        """Terminals for its null, its booleans and its plain numbers, and for any other value that it lists."""
        values = branch.listed
        if values is None:
            values = [None] * ("null" in branch.kinds) + [True, False] * ("boolean" in branch.kinds)
            if "integer" in branch.kinds and not _bounds(branch):
                yield f"/{NUMBER if 'number' in branch.kinds else INTEGER}/"
        for value in values:
            if not isinstance(value, str) and (not isinstance(value, float) or math.isfinite(value)):
                ways = [json.dumps(value)] if self.notation == JSON else [self.notation.write(value)]
                if (pythons_too or self.notation != JSON) and (as_json := json.dumps(value)) in PYTHONS:
                    ways = [as_json, PYTHONS[as_json]]
                yield from map(json.dumps, ways)

    def compounds(self, branch: Branch) -> Iterator[tuple[str, str]]:
        """Rules for the rest but strings, each with a pattern for its first character."""
        kinds, inside = branch.kinds if branch.listed is None else (), self.layout.inside
        if "integer" in kinds and _bounds(branch) and (number := self._bounded(branch)):
            yield "[-0-9]", number
        if "array" in kinds and (items := self._items(branch)):
            yield r"\[", rf"/\[{inside}/ {items} /{inside}\]/"
        if "object" in kinds and (members := self.members.rule(branch)):
            yield r"\{", rf"/\{{{inside}/ {members}"

    def _strings(self, branch: Branch) -> list[str]:
        ways = [self._quoted(Key(text))] if (text := self.spelling.strings(branch)) else []
        if self.single_quoted and (text := self.single_quoted.strings(branch)):
            ways.append(self._in_single_quotes(Key(text)))
        return ways

    def _in_single_quotes(self, text: Key) -> str:
        excluded = f""" & ~("'" ({text.excluded}) "'")""" if text.excluded else ""
        return self.rules.terminal(f"""("'" ({text.allowed}) "'") & /'{IN_SINGLE_QUOTES}'+/{excluded}""")

    def _quoted(self, text: Key) -> str:
        quote = json.dumps(self.notation.quote)
        excluded = [f"{quote} ({text.excluded}) {quote}"] if text.excluded else []
        excluded += [f"/{self.barred}/"] if self.barred else []
        excluded += [] if self.notation.escapes else [f"{quote} {ANYTHING} {quote} {ANYTHING} {quote}"]
        return self.rules.terminal(" & ~".join(f"({one})" for one in (f"{quote} ({text.allowed}) {quote}", *excluded)))

    def _member(self, key: Key, schemas: tuple[Schema, ...], keyword: bool = False) -> str | None:
        name = self._quoted(key)
        if self.single_quoted and not keyword:
            name = self.rules.terminal(f"{name} | {self._in_single_quotes(key)}")
        if keyword or self.notation.bare_keys:
            unquoted = f"({key.allowed}) & /{BARE_KEY}/" + f" & ~({key.excluded})" * bool(key.excluded)
            name = self.rules.terminal(f"{name} | ({unquoted})")
        return (value := self.rule(*schemas)) and f"{name} /{'=' if keyword else ':'}{self.layout.after_colon}/ {value}"

    def _items(self, branch: Branch) -> str | None:
        least, most = branch.span("Items")
        count = max([1, *map(len, branch.all("prefixItems"))])
        *first, rest = items = [self.rule(*branch.item(index)) for index in range(count + 1)]
        most = min(most, items.index(None)) if None in items else most
        if least > most:
            return None
        tail = f"({self.comma} {rest}){times(max(least - count, 0), most - count)}" if most > count else '""'
        for index in reversed(range(int(min(count, most)))):
            tail = self.rules.rule(f"({self.comma * bool(index)} {first[index]} {tail}){'?' * (index >= least)}")
        return tail

    def _bounded(self, branch: Branch) -> str | None:
        """Digits between bounds are llguidance's own work."""
        from llguidance import LLMatcher  # here, so that the engine loads on a host without llguidance

        kind, bounds = "number" if "number" in branch.kinds else "integer", _bounds(branch)
        rule = "%json " + json.dumps({"x-guidance": {"whitespace_flexible": False}, "type": kind, "allOf": bounds})
        exact = all(abs(bound) <= LARGEST_EXACT for one in bounds for bound in one.values())
        if exact and not (problem := LLMatcher.validate_grammar(f"start: {rule}")):
            return self.rules.rule(rule)
        if self.document.strict and exact and "Unsatisfiable" in problem:
            return None
        self.document.lacks(f"a number with {json.dumps(bounds):.80}")
        return f"/{NUMBER if kind == 'number' else INTEGER}/"


def _bounds(branch: Branch) -> list[dict[str, float]]:
    """One that lies past what a double holds exactly is drawn in, as those of a 64-bit integer are."""
    drawn_in = {"minimum": lambda bound: max(bound, -LARGEST_EXACT), "maximum": lambda bound: min(bound, LARGEST_EXACT)}
    return [
        {keyword: drawn_in.get(keyword[-7:].lower(), lambda unit: unit)(bound)}
        for keyword in BOUNDS
        for bound in branch.all(keyword)
    ]
