"""The tokens that one HTTP request has used. Its log line, the metrics and its key's limit all read this count."""

from collections.abc import Callable
from operator import add
from typing import NamedTuple


class TokenCounts(NamedTuple):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0  # the prompt tokens that came from the prefix cache


class TokenMeter:
    """A running count. It ends at the answer's `usage` or, if the request is cut short, at the work done until then."""

    def __init__(self) -> None:
        self.total = TokenCounts()
        self.listeners: list[Callable[[TokenCounts], None]] = []  # each is called with every addition

    def add(self, counts: TokenCounts) -> None:
        self.total = TokenCounts(*map(add, self.total, counts))
        for listener in self.listeners:
            listener(counts)
