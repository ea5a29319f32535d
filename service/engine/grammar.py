"""Structured output: llguidance says which tokens can continue a JSON value that fits a schema."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from latentserve.model.tokenizer import Tokenizer
from latentserve.service.engine.request import AnswerError, RequestError
from latentserve.service.engine.sampling import Row

MAX_SCHEMA_BYTES = 65_536

# Free whitespace lets a small model fill its whole answer with it.
LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Matcher:
    def __init__(self, inner: LLMatcher) -> None:
        self.inner = inner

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
            raise AnswerError(f"The schema could not be enforced: {self.inner.get_error().splitlines()[0]}")


@dataclass(frozen=True)
class Grammar:
    start: LLMatcher

    def matcher(self) -> Matcher:
        return Matcher(self.start.deep_copy())


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        ends = sorted(end_tokens) or None
        self.tokenizer = LLTokenizer(tokenizer.to_json(), n_vocab=max(vocab_size, tokenizer.size), eos_token=ends)

    def compile(self, schema: dict[str, Any], field: str) -> Grammar:
        text = json.dumps(schema)
        if len(text) > MAX_SCHEMA_BYTES:
            raise RequestError(field, f"The schema takes {len(text)} bytes, and the limit is {MAX_SCHEMA_BYTES}.")
        try:
            start = LLMatcher(self.tokenizer, LLMatcher.grammar_from_json_schema(text, defaults=LAYOUT), log_level=0)
            Matcher(start).restrict(np.empty(0, np.float32))
        except (ValueError, AnswerError) as error:
            raise RequestError(field, f"The schema in {field} cannot be used. {error}") from error
        return Grammar(start)
