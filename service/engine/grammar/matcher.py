"""Structured output: llguidance says which tokens can continue an answer under a grammar."""

import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from latentserve.model.chat.tokenizer import Tokenizer
from latentserve.service.engine.errors import AnswerError, RequestError

if TYPE_CHECKING:  # the engine runs on a host without llguidance, until a grammar is compiled
    from llguidance import LLMatcher

# llguidance's words for what it lacks, and the part of a schema that they mean.
UNENFORCEABLE = {
    r'Unimplemented keys: \["(.*?)"': r"\1",
    r"Unknown (format: \S+)": r"\1",
    "oneOf constraints": "a oneOf whose branches overlap",
    "look-around|backreferences": "a pattern with look-around or a backreference",
}
COST_KEPT = 0.98  # by each mask, so that cheap ones between the costly do not hide them
MOST_FORCED = 16  # tokens that are beginnings of one

Allowed: TypeAlias = NDArray[np.int32]  # a bit for each of the model's tokens


@dataclass
class Grammar:
    start: "LLMatcher"
    field: str  # of the request, where the schema stood
    vocab_size: int
    token_bytes: Callable[[int], bytes]
    token_seconds: float = 0.0  # the most that a token has lately cost any of its matchers

    def matcher(self) -> "Matcher":
        return Matcher(self.start.deep_copy(), self)


class Matcher:
    def __init__(self, inner: "LLMatcher", grammar: Grammar) -> None:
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
        """The longest allowed token, if every other is a beginning of it, or starts an escape."""
        words = np.flatnonzero(self.allowed())
        if not 0 < len(words) <= MOST_FORCED:
            return None
        found, bits = np.nonzero(self.allowed()[words, None] >> np.arange(32) & 1)
        texts = {token: self.grammar.token_bytes(token) for token in (32 * words[found] + bits).tolist()}
        texts = {token: text for token, text in texts.items() if b"\\" not in text} or texts  # escapes are rare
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
            error = self.inner.get_error()
            reason = error.splitlines()[0]
            for said, keyword in UNENFORCEABLE.items():
                if found := re.search(said, error):
                    reason = (
                        f"{found.expand(keyword)} cannot be enforced token by token. Leave it out, and check it after."
                    )
            reason = "no answer fits it" if reason.startswith("NoExtension") else reason
            raise AnswerError(f"The schema in {self.grammar.field} cannot be followed: {reason}", self.grammar.field)


class Vocabulary:
    """A tokenizer as llguidance takes one. No grammar's text can be spelled with a control token."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: list[int], marks: Collection[int]) -> None:
        texts, controls = (
            list(map(tokenizer.token_bytes, range(size))),
            {*tokenizer.special_ids, *end_tokens} - {*marks},
        )
        self.tokenizer, self.eos_token_id = tokenizer, end_tokens[0]
        self.special_token_ids = [id for id, text in enumerate(texts) if id in controls or text in (b"", b"\xff")]
        self.tokens = [text or f"<[{id}]>".encode() for id, text in enumerate(texts)]

    def __call__(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


class GrammarCompiler:
    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int], marks: Collection[int] = ()
    ) -> None:
        """`marks` are special tokens that count as their text, such as one that opens a tool call."""
        from llguidance import LLTokenizer, TokenizerWrapper

        size, ends = max(vocab_size, tokenizer.size), sorted(end_tokens or tokenizer.special_ids)
        if not ends:
            raise ValueError("it has no end token")
        self.tokenizer = LLTokenizer(TokenizerWrapper(Vocabulary(tokenizer, size, ends, marks)), eos_token=ends)
        self.vocab_size, self.token_bytes = vocab_size, tokenizer.token_bytes

    def compile(self, source: str, field: str) -> Grammar:
        """Nothing bounds or interrupts this, so put a stranger's grammar through a `Trial` first."""
        from llguidance import LLMatcher

        grammar = Grammar(LLMatcher(self.tokenizer, source, log_level=0), field, self.vocab_size, self.token_bytes)
        first = Matcher(grammar.start, grammar)
        first.allowed()
        try:
            first.check()
        except AnswerError as error:
            raise RequestError(field, str(error)) from error
        return grammar
