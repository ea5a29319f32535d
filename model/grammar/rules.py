"""A Lark grammar that is built up a definition at a time."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from latentserve.model.grammar import patterns
from latentserve.model.grammar.characters import ANY, Characters, only
from latentserve.model.grammar.deadline import check_time
from latentserve.model.grammar.errors import TooComplex
from latentserve.model.grammar.schema import Branch

MAX_BYTES = 4 * 2**20


def times(least: int, most: float) -> str:
    return f"{{{least},{'' if most == math.inf else most}}}"


class Rules:
    def __init__(self, prefix: str) -> None:
        """Rules of different prefixes can stand in one grammar."""
        self.prefix, self.lines, self._names, self._size, self._count = prefix, list[str](), dict[str, str](), 0, 0

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def new_name(self) -> str:
        self._count += 1
        return f"{self.prefix}{self._count}"

    def add(self, line: str) -> None:
        check_time()
        self.lines.append(line)
        self._size += len(line)
        if self._size > MAX_BYTES:
            raise TooComplex

    def rule(self, body: str, options: str = "") -> str:
        return self._define(f"{options}: {body}", str.lower)

    def terminal(self, body: str) -> str:
        return self._define(f" : {body}", str.upper)

    def _define(self, definition: str, case: Callable[[str], str]) -> str:
        if definition not in self._names:
            self._names[definition] = case(self.new_name())
            self.add(self._names[definition] + definition)
        return self._names[definition]


@dataclass(frozen=True)
class Spelling:
    """How text is written. Each method gives a part of a terminal."""

    rules: Rules
    regex_for: Callable[[Characters], str]
    _known: dict[Characters, str] = field(default_factory=dict)

    def character(self, characters: Characters) -> str:
        if characters not in self._known:
            self._known[characters] = self.rules.terminal(f"/{self.regex_for(characters)}/")
        return self._known[characters]

    def one_of(self, texts: Iterable[str]) -> str:
        spelled = (" ".join(self.character(only(one)) for one in text) or '""' for text in texts)
        return self.rules.terminal(" | ".join(spelled))

    def found(self, pattern: str, wide: bool = False) -> str:
        return self.rules.terminal(patterns.terminal(patterns.parse(pattern, wide), self.character))

    def strings(self, branch: Branch) -> str | None:
        """Those that it allows, if there are any."""
        least, most = branch.span("Length")
        if branch.listed is not None:
            texts = [value for value in branch.listed if isinstance(value, str)]
            return self.one_of(texts) if texts else None
        if "string" not in branch.kinds or least > most:
            return None
        rules = list(map(self.found, branch.patterns))
        if not rules or (least, most) != (0, math.inf):
            rules.append(self.character(ANY) + times(least, most) if most else '""')
        return self.rules.terminal(" & ".join(rules))
