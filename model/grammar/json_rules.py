"""The Lark rules for the JSON values that a schema allows, as JSON or in a model family's own `Notation`."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from latentserve.model.grammar.characters import in_json, in_single_quotes, unescaped
from latentserve.model.grammar.notation import BARE_KEY, IN_SINGLE_QUOTES, JSON, PYTHON_CONSTANTS, Notation
from latentserve.model.grammar.rules import Rules, StringRules, repetition
from latentserve.model.grammar.schema import NUMBER_BOUNDS, Branch, Schema, SchemaDocument

INTEGER = "-?(0|[1-9][0-9]*)"
NUMBER = INTEGER + r"(\.[0-9]+)?([eE](-[0-9]{1,3}|\+?([0-2]?[0-9]{1,2}|30[0-8])))?"
LARGEST_EXACT = 2**53  # llguidance holds a bound as a double
ANY_TEXT = "/(?s:.*)/"
NO_TEXT = "/a/ & /b/"
LINE_BREAK = r"( |\n[ \t]{0,32})?"  # it is bounded, or a small model fills its whole answer with whitespace

# An object's rule has a 64-bit parameter, which remembers the keys that have been written. These are its fields.
NUM_KEY_BITS = 40  # bits 0 to 39: one for each key that may come in any order, set once it is written
ORDERED_COUNT = "[40:52]"  # how many of the required keys that come in order have been written
OTHER_COUNT = "[52:64]"  # how many keys with neither a bit nor an order have been written
MAX_COUNT = 4095  # the most that either 12-bit count holds


class JsonStyle(NamedTuple):
    """How freely JSON may be laid out. Each field but the first is a pattern for whitespace."""

    ordered: bool  # required keys come in the schema's order. Optional ones may come anywhere.
    inside_brackets: str
    after_comma: str
    after_colon: str


# A structured output follows its schema's key order, which the author may have chosen so that reasoning comes first.
# A tool call's arguments keep whatever order and layout the model prefers.
ANSWER_STYLE = JsonStyle(ordered=True, inside_brackets="", after_comma=" ", after_colon=" ")
CALL_STYLE = JsonStyle(ordered=False, inside_brackets=LINE_BREAK, after_comma=LINE_BREAK, after_colon=" ?")


class TextSet(NamedTuple):
    """The texts that match `allowed` and not `excluded`. Each is the body of a terminal, without any quotes."""

    allowed: str
    excluded: str | None = None


class Compound(NamedTuple):
    """A value that takes a rule, and not just a terminal: an array, an object, or a number with bounds."""

    first_character: str  # a pattern
    rule: str


class JsonRules:
    """Adds the rules for values of one schema document to a grammar."""

    def __init__(
        self,
        rules: Rules,
        document: SchemaDocument,
        style: JsonStyle,
        notation: Notation = JSON,
        forbidden: str | None = None,
    ) -> None:
        """`forbidden` is a pattern that no quoted string may match, taken with its quotes and escapes."""
        self.rules = rules
        self.document = document
        self.style = style
        self.notation = notation
        self.forbidden = forbidden
        self.comma = f"/,{style.after_comma}/"
        self.strings = StringRules(rules, in_json if notation.escapes else unescaped)
        self.single_quoted_strings = StringRules(rules, in_single_quotes) if notation.single_quotes else None
        closer = rf"/{style.inside_brackets}\}}/"
        self.objects = ObjectRules(document, self.strings, self._member, self.comma, closer, style.ordered)
        self._rule_names: dict[tuple[int, ...], str | None] = {}  # by the ids of the schemas
        self._kept_alive: list[tuple[Schema, ...]] = []  # so that those ids are not reused

    def rule(self, *schemas: Schema) -> str | None:
        """Return the rule for a value that fits all these schemas, or None if no value does."""
        key = tuple(sorted({id(schema) for schema in schemas if schema is not True}))
        if key in self._rule_names:
            return self._rule_names[key]
        self._kept_alive.append(schemas)
        name = self.rules.new_name()
        self._rule_names[key] = name  # before the rule is built, as a part of it may refer back to it
        branches = self.document.branches(*schemas)
        lexemes = [lexeme for branch in branches for lexeme in (*self._strings(branch), *self.scalars(branch))]
        alternatives = [self.rules.terminal(" | ".join(lexemes))] if lexemes else []
        alternatives += (compound.rule for branch in branches for compound in self.compounds(branch))
        self.rules.add(f"{name}: {' | '.join(alternatives) or self.rules.terminal(NO_TEXT)}")
        self._rule_names[key] = name if alternatives else None
        return self._rule_names[key]

    def keyword_arguments(self, objects: list[Branch]) -> str | None:
        """Return the rule for one of these objects, written as the arguments of a call in Python."""
        arguments = replace(self.objects, member=partial(self._member, as_keyword=True), closer=r"/\)/")
        alternatives = list(filter(None, map(arguments.rule, objects)))
        return self.rules.rule(rf"/\(/ ({' | '.join(alternatives)})") if alternatives else None

    def scalars(self, branch: Branch, python_constants: bool = False) -> Iterator[str]:
        """Yield lexemes for a branch's null, booleans and unbounded numbers, or for its `enum`'s non-string values."""
        values = branch.enum
        if values is None:
            values = [None] if "null" in branch.types else []
            if "boolean" in branch.types:
                values += [True, False]
            if "integer" in branch.types and not _bounds(branch):
                yield f"/{NUMBER if 'number' in branch.types else INTEGER}/"
        for value in values:
            if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
                continue
            as_json = json.dumps(value)
            yield json.dumps(as_json)
            if as_json in PYTHON_CONSTANTS and (python_constants or self.notation != JSON):
                yield json.dumps(PYTHON_CONSTANTS[as_json])

    def compounds(self, branch: Branch) -> Iterator[Compound]:
        """Yield a branch's values other than strings and `scalars`."""
        if branch.enum is not None:
            return
        space = self.style.inside_brackets
        if "integer" in branch.types and _bounds(branch) and (number := self._bounded_number(branch)):
            yield Compound("[-0-9]", number)
        if "array" in branch.types and (items := self._items(branch)):
            yield Compound(r"\[", rf"/\[{space}/ {items} /{space}\]/")
        if "object" in branch.types and (members := self.objects.rule(branch)):
            yield Compound(r"\{", rf"/\{{{space}/ {members}")

    def _strings(self, branch: Branch) -> list[str]:
        terminals = []
        if text := self.strings.allowed_by(branch):
            terminals.append(self._quoted(TextSet(text)))
        if self.single_quoted_strings and (text := self.single_quoted_strings.allowed_by(branch)):
            terminals.append(self._single_quoted(TextSet(text)))
        return terminals

    def _quoted(self, text: TextSet) -> str:
        quote = json.dumps(self.notation.quote)
        excluded = []
        if text.excluded:
            excluded.append(f"{quote} ({text.excluded}) {quote}")
        if self.forbidden:
            excluded.append(f"/{self.forbidden}/")
        if not self.notation.escapes:  # so a string cannot hold its own quote
            excluded.append(f"{quote} {ANY_TEXT} {quote} {ANY_TEXT} {quote}")
        return self.rules.terminal(
            f"({quote} ({text.allowed}) {quote})" + "".join(f" & ~({body})" for body in excluded)
        )

    def _single_quoted(self, text: TextSet) -> str:
        excluded = f""" & ~("'" ({text.excluded}) "'")""" if text.excluded else ""
        return self.rules.terminal(f"""("'" ({text.allowed}) "'") & /'{IN_SINGLE_QUOTES}'+/{excluded}""")

    def _member(self, key: TextSet, schemas: tuple[Schema, ...], as_keyword: bool = False) -> str | None:
        """Return the rule for `"key": value` or, `as_keyword`, for `key=value`. None if no value fits."""
        name = self._quoted(key)
        if self.single_quoted_strings and not as_keyword:
            name = self.rules.terminal(f"{name} | {self._single_quoted(key)}")
        if as_keyword or self.notation.bare_keys:
            excluded = f" & ~({key.excluded})" if key.excluded else ""
            name = self.rules.terminal(f"{name} | (({key.allowed}) & /{BARE_KEY}/{excluded})")
        value = self.rule(*schemas)
        sign = "=" if as_keyword else ":"
        return f"{name} /{sign}{self.style.after_colon}/ {value}" if value else None

    def _items(self, branch: Branch) -> str | None:
        """Return the rule for what stands between an array's brackets, or None if no array fits."""
        min_items, max_items = branch.size_range("Items")
        prefix_length = max([1, *map(len, branch.all("prefixItems"))])  # the first item has no comma before it
        item_rules = [self.rule(*branch.item_schemas(index)) for index in range(prefix_length + 1)]
        if None in item_rules:
            max_items = min(max_items, item_rules.index(None))
        if min_items > max_items:
            return None
        tail = '""'
        if max_items > prefix_length:
            times = repetition(max(min_items - prefix_length, 0), max_items - prefix_length)
            tail = f"({self.comma} {item_rules[-1]}){times}"
        for index in reversed(range(int(min(prefix_length, max_items)))):
            comma = self.comma if index else ""
            optional = "?" if index >= min_items else ""
            tail = self.rules.rule(f"({comma} {item_rules[index]} {tail}){optional}")
        return tail

    def _bounded_number(self, branch: Branch) -> str | None:
        """Return the rule for a number between bounds, which llguidance's own compiler builds."""
        from llguidance import LLMatcher  # here, so that the engine loads on a host without llguidance

        number_type = "number" if "number" in branch.types else "integer"
        bounds = _bounds(branch)
        schema = {"x-guidance": {"whitespace_flexible": False}, "type": number_type, "allOf": bounds}
        rule = f"%json {json.dumps(schema)}"
        if all(abs(value) <= LARGEST_EXACT for bound in bounds for value in bound.values()):
            problem = LLMatcher.validate_grammar(f"start: {rule}")
            if not problem:
                return self.rules.rule(rule)
            if self.document.strict and "Unsatisfiable" in problem:
                return None
        self.document.cannot_enforce(f"a number with {json.dumps(bounds):.80}")
        return f"/{NUMBER if number_type == 'number' else INTEGER}/"


def _bounds(branch: Branch) -> list[dict[str, float]]:
    """Return a schema for each bound. A looser bound than +/-`LARGEST_EXACT`, such as int64's, is clamped to it."""
    bounds = []
    for keyword in NUMBER_BOUNDS:
        for value in branch.all(keyword):
            if keyword in ("minimum", "exclusiveMinimum"):
                value = max(value, -LARGEST_EXACT)
            elif keyword in ("maximum", "exclusiveMaximum"):
                value = min(value, LARGEST_EXACT)
            bounds.append({keyword: value})
    return bounds


@dataclass(frozen=True)
class ObjectRules:
    """Builds the rule for an object's members, in any order, with llguidance's parametric rules."""

    document: SchemaDocument
    strings: StringRules  # for the keys
    member: Callable[[TextSet, tuple[Schema, ...]], str | None]  # the rule for a key and its value, if any value fits
    separator: str
    closer: str
    ordered: bool  # required keys come in the schema's order

    def rule(self, branch: Branch) -> str | None:
        """Return the rule for the members and the closer, or None if no object fits."""
        required_names = set(branch.required)
        key_branches = self.document.branches(*branch.all("propertyNames"))
        named = dict(self._named_members(branch, key_branches))
        if any(named[name] is None for name in required_names):
            return None
        required = [rule for name, rule in named.items() if rule and name in required_names]
        optional = [rule for name, rule in named.items() if rule and name not in required_names]
        unnamed = list(self._unnamed_members(branch, key_branches, list(named)))
        min_extra, max_extra = (count - len(required) for count in branch.size_range("Properties"))
        in_order = required if self.ordered or len(required) > NUM_KEY_BITS else []
        any_order = [] if in_order else required
        # A key that has no bit may come twice, and would then count twice.
        if min_extra > 1 and (unnamed or len(any_order) + len(optional) > NUM_KEY_BITS):
            self.document.cannot_enforce("minProperties, beside keys that it does not name")
            min_extra = 1
        if min_extra > max_extra or max_extra < 0 or min_extra > len(optional) + len(unnamed):
            return None

        # The conditions on the parameter.
        optional_bits = range(len(any_order), min(len(any_order) + len(optional), NUM_KEY_BITS))
        has_required = f"eq({ORDERED_COUNT}, {len(in_order)})"
        if any_order:
            has_required = f"and({has_required}, is_ones([0:{len(any_order)}]))"
        below_max_properties = _fewer_extra_keys(int(max_extra), optional_bits) if max_extra < math.inf else "true"
        # If a schema names its keys and says nothing of others, those may come only after the required keys.
        expects_unnamed = not named or branch.all("additionalProperties") or branch.key_patterns
        allows_unnamed = "true" if expects_unnamed else has_required
        may_close = has_required
        if min_extra > 0:
            may_close = f"and({has_required}, not({_fewer_extra_keys(int(min_extra), optional_bits)}))"

        # Each alternative is a member, then the rule for the rest with the parameter changed, then its condition.
        first = self.strings.rules.new_name()
        rest = f"{first}_on"
        alternatives = []
        for index, rule in enumerate(in_order):
            alternatives.append(f"{rule} {rest}::incr({ORDERED_COUNT}) %if eq({ORDERED_COUNT}, {index})")
        for bit, rule in enumerate(any_order):
            alternatives.append(f"{rule} {rest}::set_bit({bit}) %if bit_clear({bit})")
        for bit, rule in zip(optional_bits, optional, strict=False):
            alternatives.append(f"{rule} {rest}::set_bit({bit}) %if and(bit_clear({bit}), {below_max_properties})")
        for rule in optional[len(optional_bits) :]:
            alternatives.append(f"{rule} {rest}::incr({OTHER_COUNT}) %if {below_max_properties}")
        for rule in unnamed:
            alternatives.append(f"{rule} {rest}::incr({OTHER_COUNT}) %if and({allows_unnamed}, {below_max_properties})")
        # The closer is part of these rules, because llguidance mishandles a parameter's change in a rule that may be
        # empty, or in an alternative that holds nothing else.
        close = f"{self.closer} %if {may_close}"
        separated = (f"{self.separator} {alternative}" for alternative in alternatives)
        self.strings.rules.add(f"{first}::_: {' | '.join([close, *alternatives])}")
        self.strings.rules.add(f"{rest}::_: {' | '.join([close, *separated])}")
        return f"{first}::0"

    def _named_members(self, branch: Branch, key_branches: list[Branch]) -> Iterator[tuple[str, str | None]]:
        """Yield each key that the schema names, with the rule for that member, or None if it cannot be written."""
        declared = (name for properties in branch.all("properties") for name in properties)
        enumerated = (name for keys in key_branches for name in keys.enum or () if isinstance(name, str))
        required = set(branch.required)
        for name in dict.fromkeys([*declared, *branch.required, *enumerated]):
            key = TextSet(self.strings.one_of([name]))
            rule = None
            if any(keys.admits(name) for keys in key_branches):
                rule = self.member(key, tuple(branch.property_schemas(name)))
            if not rule and name in required and not self.document.strict:
                rule = self.member(key, ())  # unless strict, a required key that nothing fits takes any value
            yield name, rule

    def _unnamed_members(self, branch: Branch, key_branches: list[Branch], names: list[str]) -> Iterator[str]:
        """Yield the rules for other keys: those that match just one of the key patterns, and those that match none."""
        free_keys = [text for keys in key_branches if keys.enum is None and (text := self.strings.allowed_by(keys))]
        if not free_keys:
            return
        key_patterns = branch.key_patterns
        may_match = {pattern: self.strings.containing(pattern, any_dialect=True) for pattern in key_patterns}
        named = [self.strings.one_of(names)] if names else []
        for matching in [*([pattern] for pattern in key_patterns), []]:
            allowed = " & ".join([f"({' | '.join(free_keys)})", *map(self.strings.containing, matching)])
            excluded = " | ".join(
                [*named, *(may_match[pattern] for pattern in key_patterns if pattern not in matching)]
            )
            if rule := self.member(TextSet(allowed, excluded or None), tuple(branch.schemas_for_key(matching))):
                yield rule


def _fewer_extra_keys(limit: int, bits: range) -> str:
    """Return the condition that fewer than `limit` non-required keys are written: the set `bits` plus OTHER_COUNT."""
    cases = []
    for with_bit in range(min(len(bits), limit - 1) + 1):
        case = f"lt({OTHER_COUNT}, {min(limit - with_bit, MAX_COUNT)})"
        cases.append(f"and(bit_count_le([{bits.start}:{bits.stop}], {with_bit}), {case})" if bits else case)
    return _any_of(cases or ["not(true)"])


def _any_of(conditions: list[str]) -> str:
    """Join conditions in a balanced tree, as llguidance's `or` takes two."""
    half = len(conditions) // 2
    return f"or({_any_of(conditions[:half])}, {_any_of(conditions[half:])})" if half else conditions[0]
