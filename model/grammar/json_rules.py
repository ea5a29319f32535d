"""The rules for JSON values."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from latentserve.model.grammar.characters import bare, in_json, in_single_quotes
from latentserve.model.grammar.notation import BARE_KEY, IN_SINGLE_QUOTES, JSON, PYTHONS, Notation
from latentserve.model.grammar.rules import Rules, Spelling, times
from latentserve.model.grammar.schema import BOUNDS, Branch, Document, Schema

# The parameter has a bit for each of so many keys, then counts the other required keys, and then all the rest.
BITS, IN_TURN, EXTRA, MOST_COUNTED = 40, "[40:52]", "[52:64]", 4095


class Key(NamedTuple):
    """A terminal's parts."""

    allowed: str
    excluded: str | None = None


@dataclass(frozen=True)
class Members:
    document: Document
    spelling: Spelling  # of keys
    member: Callable[[Key, tuple[Schema, ...]], str | None]  # the rule for a key and its value, if any value fits
    separator: str
    closer: str
    ordered: bool  # required keys come in the schema's order

    def rule(self, branch: Branch) -> str | None:
        """Up to the end of the closer. None if no object fits."""
        required, key_rules = set(branch.required), self.document.branches(*branch.all("propertyNames"))
        named = dict(self._named(branch, key_rules))
        if None in (named[name] for name in required):
            return None
        needed = [rule for name, rule in named.items() if rule and name in required]
        optional = [rule for name, rule in named.items() if rule and name not in required]
        free = list(self._free(branch, key_rules, list(named)))
        least, most = (count - len(needed) for count in branch.span("Properties"))
        in_turn = needed if self.ordered or len(needed) > BITS else []
        tracked = [] if in_turn else needed
        if least > 1 and (free or len(tracked) + len(optional) > BITS):  # a key that came twice would count twice
            self.document.lacks("minProperties, beside keys that it does not name")
            least = 1
        if least > most or most < 0 or least > len(optional) + len(free):
            return None

        name, whole = self.spelling.rules.new_name(), f"eq({IN_TURN}, {len(in_turn)})"
        whole = f"and({whole}, is_ones([0:{len(tracked)}]))" if tracked else whole
        bits = range(len(tracked), min(len(tracked) + len(optional), BITS))
        room = _fewer(int(most), bits) if most < math.inf else "true"
        # A schema that names its keys, and is silent on others, hardly wants those first.
        eager = not named or branch.all("additionalProperties") or branch.key_patterns
        ways = [f"{rule} {name}_on::incr({IN_TURN}) %if eq({IN_TURN}, {at})" for at, rule in enumerate(in_turn)]
        ways += (f"{rule} {name}_on::set_bit({at}) %if bit_clear({at})" for at, rule in enumerate(tracked))
        for at, rule in zip(bits, optional, strict=False):
            ways.append(f"{rule} {name}_on::set_bit({at}) %if and(bit_clear({at}), {room})")
        ways += (f"{rule} {name}_on::incr({EXTRA}) %if {room}" for rule in optional[len(bits) :])
        ways += (f"{rule} {name}_on::incr({EXTRA}) %if and({'true' if eager else whole}, {room})" for rule in free)
        # llguidance mishandles a parameter's change in a rule that may be empty, or in a way that holds nothing else.
        end = f"{self.closer} %if " + (f"and({whole}, not({_fewer(int(least), bits)}))" if least > 0 else whole)
        self.spelling.rules.add(f"{name}::_: {' | '.join([end, *ways])}")
        self.spelling.rules.add(f"{name}_on::_: {' | '.join([end, *(f'{self.separator} {way}' for way in ways)])}")
        return f"{name}::0"

    def _named(self, branch: Branch, key_rules: list[Branch]) -> Iterator[tuple[str, str | None]]:
        listed = (name for rule in key_rules for name in rule.listed or () if isinstance(name, str))
        required = set(branch.required)
        for name in dict.fromkeys(
            [*(key for own in branch.all("properties") for key in own), *branch.required, *listed]
        ):
            key, rule = Key(self.spelling.one_of([name])), None
            if any(one.admits(name) for one in key_rules):
                rule = self.member(key, tuple(branch.member(name)))
            yield name, self.member(key, ()) if not rule and name in required and not self.document.strict else rule

    def _free(self, branch: Branch, key_rules: list[Branch], names: list[str]) -> Iterator[str]:
        """Keys that are not named. Each is found by one of the patterns, or by none."""
        spelling, patterns = self.spelling, branch.key_patterns
        if not (texts := [text for one in key_rules if one.listed is None and (text := spelling.strings(one))]):
            return
        found, taken = (
            {one: spelling.found(one, wide=True) for one in patterns},
            [spelling.one_of(names)] if names else [],
        )
        for own in [*([one] for one in patterns), []]:
            allowed = " & ".join([f"({' | '.join(texts)})", *map(spelling.found, own)])
            excluded = " | ".join([*taken, *(found[one] for one in patterns if one not in own)])
            if rule := self.member(Key(allowed, excluded or None), tuple(branch.matching(own))):
                yield rule


def _fewer(count: int, bits: range) -> str:
    """The condition that there are fewer optional keys so far than `count`: those that have a bit, and the rest."""
    rest = [f"lt({EXTRA}, {min(count - own, MOST_COUNTED)})" for own in range(min(len(bits), count - 1) + 1)]
    if bits:
        rest = [f"and(bit_count_le([{bits.start}:{bits.stop}], {own}), {one})" for own, one in enumerate(rest)]
    return _any(rest or ["not(true)"])


def _any(conditions: list[str]) -> str:
    half = len(conditions) // 2
    return f"or({_any(conditions[:half])}, {_any(conditions[half:])})" if half else conditions[0]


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
