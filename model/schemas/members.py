"""The rule for an object's members. A rule's 64-bit parameter remembers which keys have been written."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from latentserve.model.schemas.branch import Branch, Schema
from latentserve.model.schemas.document import Document
from latentserve.model.schemas.rules import Spelling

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
