"""A schema as a client wrote it, read into branches: a value must fit one of them."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote, urldefrag, urljoin

from latentserve.model.grammar import formats, patterns
from latentserve.model.grammar.deadline import check_time
from latentserve.model.grammar.errors import TooComplex, Unenforceable
from latentserve.model.grammar.patterns import matches

Schema: TypeAlias = Any  # an object, or true or false; and from a client, anything

KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
KINDS |= {dict: "object"}
BOUNDS = {
    "minimum": lambda value, bound: value >= bound,
    "maximum": lambda value, bound: value <= bound,
    "exclusiveMinimum": lambda value, bound: value > bound,
    "exclusiveMaximum": lambda value, bound: value < bound,
    "multipleOf": lambda value, unit: not Fraction(str(value)) % Fraction(str(unit)),
}


def kind_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else KINDS[type(value)]


@dataclass(frozen=True)
class Branch:
    parts: tuple[dict[str, Any], ...] = ()  # as `Document` tidies them

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def span(self, of: str) -> tuple[int, float]:
        """The least and the most `Length`, `Items` or `Properties`."""
        return max(self.all(f"min{of}"), default=0), min(self.all(f"max{of}"), default=math.inf)

    @cached_property
    def kinds(self) -> set[str]:
        """A number that may be whole is an integer too."""
        return set(KINDS.values()).intersection(*self.all("type"))

    @cached_property
    def listed(self) -> list[Any] | None:
        """Its only values, if it names them. None is an array or an object."""
        lists = self.all("enum")
        return [value for value in lists[0].values() if self.admits(value)] if lists else None

    @property
    def is_empty(self) -> bool:
        return not self.kinds or self.listed == []

    def admits(self, value: Any) -> bool:
        """Of an array or an object, only its kind is looked at."""
        if (kind := kind_of(value)) not in self.kinds:
            return False
        if kind in ("array", "object"):
            return not self.all("enum")
        if not all((kind, value) in listed for listed in self.all("enum")):
            return False
        if kind == "string":
            least, most = self.span("Length")
            return least <= len(value) <= most and all(matches(pattern, value) for pattern in self.patterns)
        bounds = BOUNDS.items() if kind in ("integer", "number") else ()
        return all(holds(value, bound) for keyword, holds in bounds for bound in self.all(keyword))

    @property
    def patterns(self) -> list[str]:
        return self.all("pattern") + self.all("format")

    def item(self, index: int) -> Iterator[Schema]:
        for part in self.parts:
            prefix = part.get("prefixItems", ())
            yield prefix[index] if index < len(prefix) else part.get("items", True)

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.all("required") for name in names))

    @property
    def key_patterns(self) -> list[str]:
        return list(dict.fromkeys(pattern for patterns in self.all("patternProperties") for pattern in patterns))

    def member(self, name: str) -> Iterator[Schema]:
        return self.matching([pattern for pattern in self.key_patterns if matches(pattern, name)], name)

    def matching(self, patterns: list[str], name: str | None = None) -> Iterator[Schema]:
        """The schemas of a value whose key is found by these of the `key_patterns`."""
        for part in self.parts:
            by_name, by_pattern = part.get("properties", {}), part.get("patternProperties", {})
            own = [by_name[name]] if name in by_name else []
            own += [by_pattern[pattern] for pattern in patterns if pattern in by_pattern]
            yield from own or [part.get("additionalProperties", True)]


MOST_BRANCHES = 8192
LACKING = {"contains", "not", "if", "dependentRequired", "dependentSchemas", "dependencies", "uniqueItems"}
LACKING |= {"unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"}


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _list_of(holds: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda given: isinstance(given, list) and all(map(holds, given))


WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), _list_of(_is_schema)),
    **dict.fromkeys(
        ("properties", "patternProperties"),
        lambda given: isinstance(given, dict) and all(map(_is_schema, given.values())),
    ),
    **dict.fromkeys(("items", "additionalProperties", "propertyNames"), _is_schema),
    **dict.fromkeys(("$ref", "pattern", "format"), lambda value: isinstance(value, str)),
    **dict.fromkeys(BOUNDS, _is_number),
    **dict.fromkeys(
        (f"{end}{of}" for end in ("min", "max") for of in ("Length", "Items", "Properties")),
        lambda value: _is_number(value) and 0 <= value == int(value),
    ),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "type": _list_of(lambda kind: kind in tuple(KINDS.values())),
    "required": _list_of(lambda name: isinstance(name, str)),
    "enum": lambda value: isinstance(value, list),
}


class Tidied(NamedTuple):
    plain: dict[str, Any]  # the keywords that `Branch` reads
    all_of: list[Schema]
    unions: list[tuple[list[Schema], bool]]  # each with whether a value may fit only one of its schemas
    source: Schema  # held, as it is looked up by its identity


class Document:
    def __init__(self, root: Schema, *, strict: bool) -> None:
        """Unless it is `strict`, whatever cannot be enforced is passed over."""
        self.strict = strict
        self._tidied: dict[int, Tidied] = {}
        self._addressed, self._bases = {"": root}, dict[int, str]()
        self._index(root, "")

    @contextmanager
    def if_possible(self) -> Iterator[None]:
        with suppress(*[] if self.strict else [Unenforceable]):
            yield

    def lacks(self, part: str) -> None:
        if self.strict:
            raise Unenforceable(part)

    def branches(self, *schemas: Schema) -> list[Branch]:
        """Of a value that must fit all the schemas."""
        return [branch for branch in self._all_of(schemas, [Branch()], ()) if not branch.is_empty]

    def _all_of(self, schemas: Iterable[Schema], so_far: list[Branch], within: tuple[int, ...]) -> list[Branch]:
        for schema in schemas:
            check_time()
            if id(schema) in within:
                self.lacks("a reference that leads only to itself")
            elif isinstance(schema, dict):
                so_far = self._narrowed(so_far, self._tidy(schema), (*within, id(schema)))
            elif not schema:
                return []
        return so_far

    def _narrowed(self, so_far: list[Branch], own: Tidied, within: tuple[int, ...]) -> list[Branch]:
        if plain := own.plain:
            so_far = [
                one if any(plain is part for part in one.parts) else Branch((*one.parts, plain)) for one in so_far
            ]
        so_far = self._all_of(own.all_of, [branch for branch in so_far if branch.kinds], within)
        for choices, exclusive in own.unions:
            if len(choices) * len(so_far) > MOST_BRANCHES:
                raise TooComplex
            each = [self._all_of([choice], so_far, within) for choice in choices]
            if exclusive and self.strict and not all(self._apart(*pair) for pair in combinations(each, 2)):
                raise Unenforceable("a oneOf whose branches overlap")
            so_far = [branch for some in each for branch in some]
        return so_far

    def _apart(self, these: list[Branch], those: list[Branch], depth: int = 3) -> bool:
        """Whether it is sure that no value fits both."""

        def apart(one: Branch, other: Branch) -> bool:
            check_time()
            if (both := Branch(one.parts + other.parts)).is_empty:
                return True
            return bool(depth and both.kinds == {"object"}) and any(
                self._apart(self.branches(*one.member(name)), self.branches(*other.member(name)), depth - 1)
                for name in both.required
            )

        return all(apart(one, other) for one in these for other in those)

    def _tidy(self, schema: dict[str, Any]) -> Tidied:
        if id(schema) not in self._tidied:
            plain = self._keywords(schema)
            every = [*plain.pop("allOf", ()), *self._target(schema, plain.pop("$ref", None))]
            unions = [(plain.pop(name), name == "oneOf") for name in ("anyOf", "oneOf") if name in plain]
            every += [_exactly(schema["const"])] if "const" in schema else []
            if any(isinstance(value, list | dict) for value in plain.get("enum", ())):
                unions.append((list(map(_exactly, plain.pop("enum"))), False))
            if "enum" in plain:
                plain["enum"] = {(kind_of(value), value): value for value in plain["enum"]}
            self._tidied[id(schema)] = Tidied(plain, every, unions, schema)
        return self._tidied[id(schema)]

    def _keywords(self, schema: dict[str, Any]) -> dict[str, Any]:
        plain = {}
        for keyword, value in _in_todays_spelling(schema).items():
            with self.if_possible():
                if keyword in LACKING:
                    raise Unenforceable(keyword)
                if keyword in WELL_FORMED:
                    plain[keyword] = self._read(keyword, value)
        if "patternProperties" in schema and "patternProperties" not in plain:
            plain.pop("additionalProperties", None)  # or it would meet the keys that the patterns were for
        return plain

    def _read(self, keyword: str, value: Any) -> Any:
        if not WELL_FORMED[keyword](value):
            raise Unenforceable(f"{keyword}: {value!a:.40}")
        if keyword == "type":
            return {*value, *(["integer"] if "number" in value else [])}
        if keyword == "format":
            if value not in formats.PATTERNS:
                raise Unenforceable(f"format: {value!a:.40}")
            return f"^({formats.PATTERNS[value]})$"
        for pattern in [value] if keyword == "pattern" else value if keyword == "patternProperties" else ():
            patterns.terminal(patterns.parse(pattern), lambda _: "")
        return int(value) if keyword.endswith(("Length", "Items", "Properties")) and _is_number(value) else value

    def _index(self, part: Any, base: str) -> None:
        """Note what a reference may name, and what each one is relative to."""
        if isinstance(part, dict):
            with suppress(ValueError):
                if isinstance(part.get("$id"), str):
                    self._addressed[address := _joined(base, part["$id"]).removesuffix("#")] = part
                    base = urldefrag(address).url
            if isinstance(part.get("$anchor"), str):
                self._addressed[f"{base}#{part['$anchor']}"] = part
            self._bases[id(part)] = base
        for child in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
            self._index(child, base)

    def _target(self, schema: dict[str, Any], reference: str | None) -> list[Schema]:
        if reference is None:
            return []
        with suppress(LookupError, ValueError, TypeError):
            address = _joined(self._bases[id(schema)], reference)
            resource, _, path = address.partition("#")
            found = self._addressed[resource if not path or path.startswith("/") else address]
            for step in unquote(path).split("/")[1:]:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
            if _is_schema(found):
                return [found]
        self.lacks(f"a reference to {reference!a:.80}, outside itself")
        return []


def _joined(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _in_todays_spelling(schema: dict[str, Any]) -> dict[str, Any]:
    """Older drafts' forms are rewritten, and keywords that ask for nothing are left out."""
    own = {key: value for key, value in schema.items() if value is not None}
    if isinstance(own.get("type"), str):
        own["type"] = [own["type"]]
    if isinstance(own.get("items"), list):
        own |= {"prefixItems": own["items"], "items": own.get("additionalItems", True)}
    for end in ("Minimum", "Maximum"):
        if isinstance(own.get(f"exclusive{end}"), bool) and own.pop(f"exclusive{end}") and end.lower() in own:
            own[f"exclusive{end}"] = own[end.lower()]
    if own.get("uniqueItems") is False or own.get("maxItems") in (0, 1):
        own.pop("uniqueItems", None)
    if own.get("format") in formats.ANY_STRING:
        del own["format"]
    return own


def _exactly(value: Any) -> Schema:
    if isinstance(value, list):
        return {"type": "array", "prefixItems": list(map(_exactly, value)), "items": False, "minItems": len(value)}
    if isinstance(value, dict):
        members = {name: _exactly(member) for name, member in value.items()}
        return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}
    return {"enum": [value]}
