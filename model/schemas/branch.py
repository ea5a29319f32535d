"""What some schemas with no reference or union say of one value, all at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeAlias

from latentserve.model.schemas.patterns import matches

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
