"""Structured output: llguidance says which tokens can continue a JSON value that fits a schema."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from latentserve.model.tokenizer import Tokenizer
from latentserve.service.engine.request import AnswerError, RequestError
from latentserve.service.engine.sampling import Row

MAX_SCHEMA_BYTES = 65_536

# Free whitespace lets a small model fill its whole answer with it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# Forcing works out all the text that a schema dictates, however long, and may spell it with a special token.
GRAMMAR = '%llguidance {"no_forcing": true}\nstart: %json '
LARGEST_EXACT = 2**53  # llguidance holds a number as a double


class Matcher:
    def __init__(self, inner: LLMatcher, field: str) -> None:
        self.inner, self.field = inner, field

    @property
    def complete(self) -> bool:
        return self.inner.is_stopped()

    def restrict(self, logits: Row) -> None:
        allowed = np.unpackbits(np.frombuffer(self.inner.compute_bitmask(), np.uint8), bitorder="little")
        self._check()
        logits[allowed[: len(logits)] == 0] = -np.inf

    def accept(self, token: int) -> None:
        self.inner.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self.inner.is_error():
            reason = self.inner.get_error().splitlines()[0]
            reason = "no JSON value fits it" if reason.startswith("NoExtension") else reason
            raise AnswerError(f"The schema in {self.field} cannot be followed: {reason}", self.field)


@dataclass(frozen=True)
class Grammar:
    start: LLMatcher
    field: str  # of the request, where the schema stood

    def matcher(self) -> Matcher:
        return Matcher(self.start.deep_copy(), self.field)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        ends = sorted(end_tokens) or None
        self.tokenizer = LLTokenizer(tokenizer.to_json(), n_vocab=max(vocab_size, tokenizer.size), eos_token=ends)

    def compile(self, schema: dict[str, Any], field: str) -> Grammar:
        text = json.dumps({"x-guidance": LAYOUT} | schema)
        if len(text) > MAX_SCHEMA_BYTES:
            raise RequestError(field, f"The schema takes {len(text)} bytes, and the limit is {MAX_SCHEMA_BYTES}.")
        for number in _literals(schema):
            if abs(number) > LARGEST_EXACT:
                raise RequestError(field, f"The schema names {number}, too large to be kept exact. Make it a string.")
        grammar = Grammar(LLMatcher(self.tokenizer, GRAMMAR + text, log_level=0), field)
        try:
            Matcher(grammar.start, field).restrict(np.empty(0, np.float32))
        except AnswerError as error:
            raise RequestError(field, str(error)) from error
        return grammar


def _literals(part: Any, literal: bool = False) -> Iterator[int]:
    """The integers under any `const` or `enum`."""
    if isinstance(part, dict | list):
        for key, child in part.items() if isinstance(part, dict) else enumerate(part):
            yield from _literals(child, literal or key in ("const", "enum"))
    elif literal and isinstance(part, int):
        yield part
