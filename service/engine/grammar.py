"""Structured output: llguidance says which tokens can continue a JSON value that fits a schema."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from latentserve.model.tokenizer import Tokenizer
from latentserve.service.engine.errors import AnswerError, RequestError

MAX_SCHEMA_BYTES = 65_536

# Free whitespace lets a small model fill its whole answer with it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# Forcing works out all the text that a schema dictates, however long, and may spell it with a special token.
GRAMMAR = '%llguidance {"no_forcing": true}\nstart: %json '
LARGEST_EXACT = 2**53  # llguidance holds a number as a double
COST_KEPT = 0.98  # by each mask, so that cheap ones between the costly do not hide them
MOST_FORCED = 16  # tokens that are beginnings of one

Allowed: TypeAlias = NDArray[np.int32]  # a bit for each of the model's tokens


@dataclass
class Grammar:
    start: LLMatcher
    field: str  # of the request, where the schema stood
    vocab_size: int
    token_bytes: Callable[[int], bytes]
    token_seconds: float = 0.0  # the most that a token has lately cost any of its matchers

    def matcher(self) -> "Matcher":
        return Matcher(self.start.deep_copy(), self)


class Matcher:
    def __init__(self, inner: LLMatcher, grammar: Grammar) -> None:
        self.inner, self.grammar = inner, grammar
        self._mask_seconds = 0.0
        self._allowed: Allowed | None = None

    @property
    def complete(self) -> bool:
        return self.inner.is_stopped()

    def allowed(self) -> Allowed:
        """If the grammar fails here, `check` says so."""
        if self._allowed is None:
            start = time.thread_time()
            self._allowed = np.frombuffer(self.inner.compute_bitmask(), np.int32)[: -(-self.grammar.vocab_size // 32)]
            self._mask_seconds = time.thread_time() - start
        return self._allowed

    def permits(self, token: int) -> bool:
        return bool(self.allowed()[token // 32] >> token % 32 & 1)

    def forced(self) -> int | None:
        """The longest allowed token, if every other is a beginning of it."""
        words = np.flatnonzero(self.allowed())
        if not 0 < len(words) <= MOST_FORCED:
            return None
        found, bits = np.nonzero(self.allowed()[words, None] >> np.arange(32) & 1)
        texts = {token: self.grammar.token_bytes(token) for token in (32 * words[found] + bits).tolist()}
        longest = max(texts, key=lambda token: len(texts[token]))
        return longest if all(map(texts[longest].startswith, texts.values())) else None

    def fork(self) -> "Matcher":
        return Matcher(self.inner.deep_copy(), self.grammar)

    def goes_on_after(self, token: int) -> bool:
        """Take a guessed token. Nothing is raised."""
        self._allowed = None
        return (
            self.inner.consume_token(token)
            and not self.complete
            and bool(self.allowed().any())
            and not self.inner.is_error()
        )

    def accept(self, token: int) -> None:
        start = time.thread_time()
        self.inner.consume_token(token)
        self._allowed = None
        seconds = self._mask_seconds + time.thread_time() - start
        self.grammar.token_seconds = max(seconds, COST_KEPT * self.grammar.token_seconds)
        self.check()

    def check(self) -> None:
        if self.inner.is_error():
            reason = self.inner.get_error().splitlines()[0]
            reason = "no JSON value fits it" if reason.startswith("NoExtension") else reason
            raise AnswerError(f"The schema in {self.grammar.field} cannot be followed: {reason}", self.grammar.field)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        ends = sorted(end_tokens) or None
        self.tokenizer = LLTokenizer(tokenizer.to_json(), n_vocab=max(vocab_size, tokenizer.size), eos_token=ends)
        self.vocab_size, self.token_bytes = vocab_size, tokenizer.token_bytes

    def compile(self, source: str, field: str) -> Grammar:
        """Nothing bounds or interrupts this, so put a stranger's grammar through a `Trial` first."""
        grammar = Grammar(LLMatcher(self.tokenizer, source, log_level=0), field, self.vocab_size, self.token_bytes)
        first = Matcher(grammar.start, grammar)
        first.allowed()
        try:
            first.check()
        except AnswerError as error:
            raise RequestError(field, str(error)) from error
        return grammar


def schema_source(schema: dict[str, Any], field: str) -> str:
    """A JSON schema in llguidance's language."""
    text = ""
    for piece in json.JSONEncoder().iterencode({"x-guidance": LAYOUT} | schema):
        if len(text := text + piece) > MAX_SCHEMA_BYTES:
            raise RequestError(field, f"The schema in {field} is over the limit of {MAX_SCHEMA_BYTES} bytes.")
    for number in _literals(schema):
        if abs(number) > LARGEST_EXACT:
            raise RequestError(field, f"The schema names {number}, too large to be kept exact. Make it a string.")
    return GRAMMAR + text


def _literals(part: Any, literal: bool = False) -> Iterator[int]:
    """The integers under any `const` or `enum`."""
    if isinstance(part, dict | list):
        for key, child in part.items() if isinstance(part, dict) else enumerate(part):
            yield from _literals(child, literal or key in ("const", "enum"))
    elif literal and isinstance(part, int):
        yield part
