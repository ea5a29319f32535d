"""Building a Lark grammar a definition at a time.

Lark has *rules*, which the parser matches and which may recurse, and *terminals*, which the lexer matches as regular
expressions. llguidance lets terminals be intersected with `&` and negated with `~`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from latentserve.model.grammar import patterns
from latentserve.model.grammar.characters import ANY, Characters, only
from latentserve.model.grammar.limits import TooComplex, check_time
from latentserve.model.grammar.schema import Branch

MAX_BYTES = 4 * 2**20


def repetition(minimum: int, maximum: float) -> str:
    """Return the suffix `{minimum,maximum}`, where `maximum` may be infinite."""
    return f"{{{minimum},{'' if maximum == math.inf else maximum}}}"


class Rules:
    """The definitions of a grammar, under generated names. Sets with different prefixes can share a grammar."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.lines: list[str] = []
        self._names: dict[str, str] = {}  # by definition, so that equal ones are written once
        self._size = 0
        self._num_names = 0

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def new_name(self) -> str:
        self._num_names += 1
        return f"{self.prefix}{self._num_names}"

    def add(self, line: str) -> None:
        """Add a whole definition, for a name from `new_name`."""
        check_time()
        self.lines.append(line)
        self._size += len(line)
        if self._size > MAX_BYTES:
            raise TooComplex

    def rule(self, body: str, options: str = "") -> str:
        """Define a rule, with options such as "[lazy]", and return its name."""
        return self._define(f"{options}: {body}", str.lower)

    def terminal(self, body: str) -> str:
        """Define a terminal, and return its name."""
        return self._define(f" : {body}", str.upper)

    def _define(self, definition: str, case: Callable[[str], str]) -> str:
        if definition not in self._names:
            self._names[definition] = case(self.new_name())
            self.add(self._names[definition] + definition)
        return self._names[definition]


@dataclass(frozen=True)
class StringRules:
    """Terminals for the inside of a string, in one way of escaping characters. Each method returns a name."""

    rules: Rules
    regex_for: Callable[[Characters], str]  # matches every way to write one of the characters
    _terminals: dict[Characters, str] = field(default_factory=dict)

    def character(self, characters: Characters) -> str:
        if characters not in self._terminals:
            self._terminals[characters] = self.rules.terminal(f"/{self.regex_for(characters)}/")
        return self._terminals[characters]

    def one_of(self, texts: Iterable[str]) -> str:
        alternatives = (" ".join(self.character(only(character)) for character in text) or '""' for text in texts)
        return self.rules.terminal(" | ".join(alternatives))

    def containing(self, pattern: str, any_dialect: bool = False) -> str:
        """Match the texts in which a search finds `pattern`. `any_dialect` is as in `patterns.parse`."""
        return self.rules.terminal(patterns.to_terminal(patterns.parse(pattern, any_dialect), self.character))

    def allowed_by(self, branch: Branch) -> str | None:
        """Match the strings that a branch of a schema allows, or return None if it allows none."""
        min_length, max_length = branch.size_range("Length")
        if branch.enum is not None:
            texts = [value for value in branch.enum if isinstance(value, str)]
            return self.one_of(texts) if texts else None
        if "string" not in branch.types or min_length > max_length:
            return None
        conditions = list(map(self.containing, branch.patterns))
        if not conditions or (min_length, max_length) != (0, math.inf):
            conditions.append(self.character(ANY) + repetition(min_length, max_length) if max_length else '""')
        return self.rules.terminal(" & ".join(conditions))
