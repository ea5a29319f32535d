"""Structured output (constrained decoding): llguidance says which tokens can continue an answer under a grammar."""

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

# Patterns of llguidance's errors for unsupported features, each with the name of that feature in a JSON schema.
UNENFORCEABLE = {
    r'Unimplemented keys: \["(.*?)"': r"\1",
    r"Unknown (format: \S+)": r"\1",
    "oneOf constraints": "a oneOf whose branches overlap",
    "look-around|backreferences": "a pattern with look-around or a backreference",
}
COST_DECAY = 0.98  # of `token_seconds` at each token. It is slow, so that cheap tokens do not hide the costly ones.
MAX_FORCED_WORDS = 16  # a bitmask with more non-zero words is not searched for a forced token

Bitmask: TypeAlias = NDArray[np.int32]  # a bit for each of the model's tokens, which is set if the token is allowed


@dataclass
class Grammar:
    """A compiled grammar. Each sequence follows it with a `Matcher` of its own."""

    start: "LLMatcher"
    field: str  # the request field that held the schema
    vocab_size: int
    token_bytes: Callable[[int], bytes]
    token_seconds: float = 0.0  # the most that a token has lately cost any of its matchers

    def matcher(self) -> "Matcher":
        return Matcher(self.start.deep_copy(), self)


class Matcher:
    """One sequence's place in a grammar."""

    def __init__(self, inner: "LLMatcher", grammar: Grammar) -> None:
        self.inner = inner
        self.grammar = grammar
        self._bitmask: Bitmask | None = None
        self._bitmask_seconds = 0.0

    @property
    def complete(self) -> bool:
        return self.inner.is_stopped()

    def bitmask(self) -> Bitmask:
        """Return the tokens that may come next. If the grammar fails here, `check` says so."""
        if self._bitmask is None:
            start = time.thread_time()
            num_words = -(-self.grammar.vocab_size // 32)
            self._bitmask = np.frombuffer(self.inner.compute_bitmask(), np.int32)[:num_words]
            self._bitmask_seconds = time.thread_time() - start
        return self._bitmask

    def permits(self, token_id: int) -> bool:
        word, bit = divmod(token_id, 32)
        return bool(self.bitmask()[word] >> bit & 1)

    def forced(self) -> int | None:
        """Return the token that the grammar forces next (jump-forward decoding), or None.

        That is the longest allowed token, if every other is a prefix of it or has a backslash escape.
        """
        words = np.flatnonzero(self.bitmask())
        if not 0 < len(words) <= MAX_FORCED_WORDS:
            return None
        word_indices, bits = np.nonzero(self.bitmask()[words, None] >> np.arange(32) & 1)
        allowed_ids = (32 * words[word_indices] + bits).tolist()
        texts = {token_id: self.grammar.token_bytes(token_id) for token_id in allowed_ids}
        texts = {token_id: text for token_id, text in texts.items() if b"\\" not in text} or texts  # escapes are rare
        longest = max(texts, key=lambda token_id: len(texts[token_id]))
        return longest if all(map(texts[longest].startswith, texts.values())) else None

    def fork(self) -> "Matcher":
        return Matcher(self.inner.deep_copy(), self.grammar)

    def accept_draft(self, token_id: int) -> bool:
        """Advance by a draft token, raising nothing. Returns whether the grammar goes on after it."""
        self._bitmask = None
        return (
            self.inner.consume_token(token_id)
            and not self.complete
            and bool(self.bitmask().any())
            and not self.inner.is_error()
        )

    def accept(self, token_id: int) -> None:
        """Advance by a sampled token, and note what it cost."""
        start = time.thread_time()
        self.inner.consume_token(token_id)
        self._bitmask = None
        seconds = self._bitmask_seconds + time.thread_time() - start
        self.grammar.token_seconds = max(seconds, COST_DECAY * self.grammar.token_seconds)
        self.check()

    def check(self) -> None:
        """Raise `AnswerError` if the grammar has failed."""
        if self.inner.is_error():
            reason = _explain(self.inner.get_error())
            raise AnswerError(f"The schema in {self.grammar.field} cannot be followed: {reason}", self.grammar.field)


def _explain(error: str) -> str:
    """Put one of llguidance's errors in the words of the request's schema."""
    for pattern, keyword in reversed(UNENFORCEABLE.items()):
        if found := re.search(pattern, error):
            return f"{found.expand(keyword)} cannot be enforced token by token. Leave it out, and check it after."
    return "no answer fits it" if error.startswith("NoExtension") else error.splitlines()[0]


class Vocabulary:
    """A tokenizer in the form that llguidance takes. No grammar's text can be spelled with a control token."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: list[int], marks: Collection[int]) -> None:
        texts = [tokenizer.token_bytes(token_id) for token_id in range(size)]
        control_ids = {*tokenizer.special_ids, *end_tokens} - {*marks}
        self.tokenizer = tokenizer
        self.eos_token_id = end_tokens[0]
        self.special_token_ids = [
            token_id for token_id, text in enumerate(texts) if token_id in control_ids or text in (b"", b"\xff")
        ]
        self.tokens = [text or f"<[{token_id}]>".encode() for token_id, text in enumerate(texts)]

    def __call__(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int], marks: Collection[int] = ()
    ) -> None:
        """`marks` are special tokens that count as their text, such as one that opens a tool call."""
        from llguidance import LLTokenizer, TokenizerWrapper

        end_ids = sorted(end_tokens or tokenizer.special_ids)
        if not end_ids:
            raise ValueError("it has no end token")
        vocabulary = Vocabulary(tokenizer, max(vocab_size, tokenizer.size), end_ids, marks)
        self.tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=end_ids)
        self.vocab_size = vocab_size
        self.token_bytes = tokenizer.token_bytes

    def compile(self, source: str, field: str) -> Grammar:
        """Compile a grammar. This has no time or memory limit, so put a client's grammar through a `Trial` first."""
        from llguidance import LLMatcher

        grammar = Grammar(LLMatcher(self.tokenizer, source, log_level=0), field, self.vocab_size, self.token_bytes)
        first = Matcher(grammar.start, grammar)
        first.bitmask()
        try:
            first.check()
        except AnswerError as error:
            raise RequestError(field, str(error)) from error
        return grammar
