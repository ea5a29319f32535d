"""Reading a JSON schema into *branches*, which have no references or unions left. A value must fit one of them."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote, urldefrag, urljoin

from latentserve.model.grammar import formats, patterns
from latentserve.model.grammar.limits import TooComplex, Unenforceable, check_time
from latentserve.model.grammar.patterns import matches

Schema: TypeAlias = Any  # a valid one is an object, true or false, but a client may send anything

MAX_BRANCHES = 8192
JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
NUMBER_BOUNDS = {
    "minimum": lambda value, bound: value >= bound,
    "maximum": lambda value, bound: value <= bound,
    "exclusiveMinimum": lambda value, bound: value > bound,
    "exclusiveMaximum": lambda value, bound: value < bound,
    "multipleOf": lambda value, unit: not Fraction(str(value)) % Fraction(str(unit)),
}
SIZE_KEYWORDS = [f"{end}{size}" for end in ("min", "max") for size in ("Length", "Items", "Properties")]
UNSUPPORTED_KEYWORDS = {
    *("contains", "not", "if", "dependentRequired", "dependentSchemas", "dependencies", "uniqueItems"),
    *("unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef"),
}


def json_type(value: Any) -> str:
    """Return a value's type. As in JSON Schema, 1.0 is an integer."""
    return "integer" if isinstance(value, float) and value.is_integer() else JSON_TYPES[type(value)]


@dataclass(frozen=True)
class Branch:
    """The conjunction of some schemas that have no reference or union, as they apply to one value."""

    parts: tuple[dict[str, Any], ...] = ()  # each is the `keywords` of a `_Normalized`

    def all(self, keyword: str) -> list[Any]:
        """Return the keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def size_range(self, size: str) -> tuple[int, float]:
        """Return the least and the most "Length", "Items" or "Properties"."""
        return max(self.all(f"min{size}"), default=0), min(self.all(f"max{size}"), default=math.inf)

    @cached_property
    def types(self) -> set[str]:
        """The types that the value may have. Wherever "number" is allowed, so is "integer"."""
        return set(JSON_TYPES.values()).intersection(*self.all("type"))

    @cached_property
    def enum(self) -> list[Any] | None:
        """The only values allowed, if the branch lists them. They are never arrays or objects."""
        enums = self.all("enum")
        return [value for value in enums[0].values() if self.admits(value)] if enums else None

    @property
    def is_empty(self) -> bool:
        """Whether the types or the `enum` show that no value fits."""
        return not self.types or self.enum == []

    @property
    def patterns(self) -> list[str]:
        """The regular expressions that a string must match."""
        return self.all("pattern") + self.all("format")

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.all("required") for name in names))

    @property
    def key_patterns(self) -> list[str]:
        return list(dict.fromkeys(pattern for by_pattern in self.all("patternProperties") for pattern in by_pattern))

    def admits(self, value: Any) -> bool:
        """Return whether a value fits. Of an array or an object, only the type is checked."""
        value_type = json_type(value)
        if value_type not in self.types:
            return False
        if value_type in ("array", "object"):
            return not self.all("enum")
        if not all((value_type, value) in enum for enum in self.all("enum")):
            return False
        if value_type == "string":
            min_length, max_length = self.size_range("Length")
            return min_length <= len(value) <= max_length and all(matches(pattern, value) for pattern in self.patterns)
        if value_type in ("integer", "number"):
            return all(holds(value, bound) for keyword, holds in NUMBER_BOUNDS.items() for bound in self.all(keyword))
        return True

    def item_schemas(self, index: int) -> Iterator[Schema]:
        """Yield the schemas that an array's item at `index` must fit."""
        for part in self.parts:
            prefix = part.get("prefixItems", ())
            yield prefix[index] if index < len(prefix) else part.get("items", True)

    def property_schemas(self, name: str) -> Iterator[Schema]:
        """Yield the schemas that the value of an object's key `name` must fit."""
        return self.schemas_for_key([pattern for pattern in self.key_patterns if matches(pattern, name)], name)

    def schemas_for_key(self, matching: list[str], name: str | None = None) -> Iterator[Schema]:
        """Yield the schemas for the value of a key that matches just these of the `key_patterns`."""
        for part in self.parts:
            by_name = part.get("properties", {})
            by_pattern = part.get("patternProperties", {})
            schemas = [by_name[name]] if name in by_name else []
            schemas += [by_pattern[pattern] for pattern in matching if pattern in by_pattern]
            yield from schemas or [part.get("additionalProperties", True)]


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_list_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(check, value))


# The keywords that are enforced, each with a check of its value's form.
WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), _is_list_of(_is_schema)),
    **dict.fromkeys(
        ("properties", "patternProperties"),
        lambda value: isinstance(value, dict) and all(map(_is_schema, value.values())),
    ),
    **dict.fromkeys(("items", "additionalProperties", "propertyNames"), _is_schema),
    **dict.fromkeys(("$ref", "pattern", "format"), lambda value: isinstance(value, str)),
    **dict.fromkeys(NUMBER_BOUNDS, _is_number),
    **dict.fromkeys(SIZE_KEYWORDS, lambda value: _is_number(value) and 0 <= value == int(value)),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "type": _is_list_of(lambda name: name in tuple(JSON_TYPES.values())),
    "required": _is_list_of(lambda name: isinstance(name, str)),
    "enum": lambda value: isinstance(value, list),
}


class _Union(NamedTuple):
    """An `anyOf`, a `oneOf`, or an `enum` that lists arrays or objects."""

    choices: list[Schema]
    exclusive: bool  # a value may fit only one choice, as under `oneOf`


class _Normalized(NamedTuple):
    """One schema object, with its references and unions set apart from its other keywords."""

    keywords: dict[str, Any]
    all_of: list[Schema]  # from `allOf`, `$ref` and `const`
    unions: list[_Union]
    source: Schema  # kept alive, because its `id` is the key of this entry


class SchemaDocument:
    """A client's whole schema, within which references are resolved.

    A `strict` document refuses what cannot be enforced. Any other ignores it, and so allows more.
    """

    def __init__(self, root: Schema, *, strict: bool) -> None:
        self.strict = strict
        self._normalized: dict[int, _Normalized] = {}  # by the id of a schema object
        self._by_address = {"": root}  # whatever a reference may name
        self._base_uris: dict[int, str] = {}  # by the id of a schema object
        self._index(root, "")

    def cannot_enforce(self, part: str) -> None:
        """Refuse a strict schema for having this part."""
        if self.strict:
            raise Unenforceable(part)

    def branches(self, *schemas: Schema) -> list[Branch]:
        """Return the branches of a value that must fit all these schemas."""
        return [branch for branch in self._all_of(schemas, [Branch()], ()) if not branch.is_empty]

    def _all_of(self, schemas: Iterable[Schema], branches: list[Branch], ancestors: tuple[int, ...]) -> list[Branch]:
        """Narrow `branches` by each schema. `ancestors` are the ids of the schemas that led here."""
        for schema in schemas:
            check_time()
            if id(schema) in ancestors:
                self.cannot_enforce("a reference that leads only to itself")
            elif isinstance(schema, dict):
                branches = self._narrow(branches, self._normalize(schema), (*ancestors, id(schema)))
            elif not schema:
                return []
        return branches

    def _narrow(self, branches: list[Branch], schema: _Normalized, ancestors: tuple[int, ...]) -> list[Branch]:
        def with_keywords(branch: Branch) -> Branch:
            already_there = any(part is schema.keywords for part in branch.parts)
            return branch if already_there else Branch((*branch.parts, schema.keywords))

        if schema.keywords:
            branches = list(map(with_keywords, branches))
        branches = self._all_of(schema.all_of, [branch for branch in branches if branch.types], ancestors)
        for choices, exclusive in schema.unions:
            if len(choices) * len(branches) > MAX_BRANCHES:
                raise TooComplex
            by_choice = [self._all_of([choice], branches, ancestors) for choice in choices]
            if exclusive and self.strict and not all(self._disjoint(*pair) for pair in combinations(by_choice, 2)):
                raise Unenforceable("a oneOf whose branches overlap")
            branches = [branch for choice_branches in by_choice for branch in choice_branches]
        return branches

    def _disjoint(self, these: list[Branch], those: list[Branch], depth: int = 3) -> bool:
        """Return whether it is sure that no value fits both, looking `depth` levels into required properties."""

        def disjoint(first: Branch, second: Branch) -> bool:
            check_time()
            both = Branch(first.parts + second.parts)
            if both.is_empty:
                return True
            if not depth or both.types != {"object"}:
                return False
            for name in both.required:
                first_values = self.branches(*first.property_schemas(name))
                second_values = self.branches(*second.property_schemas(name))
                if self._disjoint(first_values, second_values, depth - 1):
                    return True
            return False

        return all(disjoint(first, second) for first in these for second in those)

    def _normalize(self, schema: dict[str, Any]) -> _Normalized:
        if id(schema) not in self._normalized:
            keywords = self._read_keywords(schema)
            all_of = [*keywords.pop("allOf", ()), *self._resolve(schema, keywords.pop("$ref", None))]
            unions = [_Union(keywords.pop(name), name == "oneOf") for name in ("anyOf", "oneOf") if name in keywords]
            if "const" in schema:
                all_of.append(_exactly(schema["const"]))
            if any(isinstance(value, list | dict) for value in keywords.get("enum", ())):
                unions.append(_Union(list(map(_exactly, keywords.pop("enum"))), exclusive=False))
            if "enum" in keywords:  # keyed by type too, as Python takes true for 1
                keywords["enum"] = {(json_type(value), value): value for value in keywords["enum"]}
            self._normalized[id(schema)] = _Normalized(keywords, all_of, unions, schema)
        return self._normalized[id(schema)]

    def _read_keywords(self, schema: dict[str, Any]) -> dict[str, Any]:
        keywords = {}
        for keyword, value in _in_current_draft(schema).items():
            try:
                if keyword in UNSUPPORTED_KEYWORDS:
                    raise Unenforceable(keyword)
                if keyword in WELL_FORMED:
                    keywords[keyword] = _read_keyword(keyword, value)
            except Unenforceable:
                if self.strict:
                    raise
        if "patternProperties" in schema and "patternProperties" not in keywords:
            # Otherwise `additionalProperties` would apply to the keys that the patterns were for.
            keywords.pop("additionalProperties", None)
        return keywords

    def _index(self, node: Any, base_uri: str) -> None:
        """Note what a reference may name, and the base URI of every object."""
        if isinstance(node, list):
            for child in node:
                self._index(child, base_uri)
        elif isinstance(node, dict):
            with suppress(ValueError):
                if isinstance(node.get("$id"), str):
                    address = _join_uri(base_uri, node["$id"]).removesuffix("#")
                    self._by_address[address] = node
                    base_uri = urldefrag(address).url
            if isinstance(node.get("$anchor"), str):
                self._by_address[f"{base_uri}#{node['$anchor']}"] = node
            self._base_uris[id(node)] = base_uri
            for child in node.values():
                self._index(child, base_uri)

    def _resolve(self, schema: dict[str, Any], reference: str | None) -> list[Schema]:
        """Return the target of a schema's `$ref`, in a list that is empty if there is none."""
        if reference is None:
            return []
        with suppress(LookupError, ValueError, TypeError):
            address = _join_uri(self._base_uris[id(schema)], reference)
            resource, _, fragment = address.partition("#")
            is_pointer = not fragment or fragment.startswith("/")
            target = self._by_address[resource if is_pointer else address]
            for step in unquote(fragment).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            if _is_schema(target):
                return [target]
        self.cannot_enforce(f"a reference to {reference!a:.80}, outside itself")
        return []


def _read_keyword(keyword: str, value: Any) -> Any:
    """Check a keyword's value, and return it as `Branch` reads it. A format becomes a pattern."""
    if not WELL_FORMED[keyword](value):
        raise Unenforceable(f"{keyword}: {value!a:.40}")
    if keyword == "type":
        return {*value, "integer"} if "number" in value else set(value)
    if keyword == "format":
        if value not in formats.PATTERNS:
            raise Unenforceable(f"format: {value!a:.40}")
        return f"^({formats.PATTERNS[value]})$"
    if keyword == "pattern":
        patterns.check(value)
    elif keyword == "patternProperties":
        for pattern in value:
            patterns.check(pattern)
    return int(value) if keyword in SIZE_KEYWORDS else value


def _join_uri(base: str, reference: str) -> str:
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _in_current_draft(schema: dict[str, Any]) -> dict[str, Any]:
    """Rewrite the forms of older drafts, and leave out keywords that ask for nothing."""
    keywords = {key: value for key, value in schema.items() if value is not None}
    if isinstance(keywords.get("type"), str):
        keywords["type"] = [keywords["type"]]
    if isinstance(keywords.get("items"), list):
        keywords |= {"prefixItems": keywords["items"], "items": keywords.get("additionalItems", True)}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and bound in keywords:
            keywords[exclusive] = keywords[bound]
    if keywords.get("uniqueItems") is False or keywords.get("maxItems") in (0, 1):
        keywords.pop("uniqueItems", None)
    if keywords.get("format") in formats.ANY_STRING:
        del keywords["format"]
    return keywords


def _exactly(value: Any) -> Schema:
    """Return a schema that only this value fits."""
    if isinstance(value, list):
        return {"type": "array", "prefixItems": list(map(_exactly, value)), "items": False, "minItems": len(value)}
    if isinstance(value, dict):
        properties = {name: _exactly(member) for name, member in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    return {"enum": [value]}
