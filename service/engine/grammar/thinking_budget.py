"""A thinking budget: once the reasoning has so many tokens, the only tokens allowed are those that close it.

The budget reaches the sampler as a grammar does, in a bitmask for each token. A bitmask depends only on the tokens
before it, so speculative decoding and preemption change no answer.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from latentserve.model.chat import harmony
from latentserve.model.chat.chat_format import ChatFormat
from latentserve.model.chat.parser import AnswerFormat
from latentserve.service.engine.grammar.matcher import Bitmask, Matcher


@dataclass(frozen=True)
class ThinkingBudget:
    """A limit on the tokens between the markers of an answer's reasoning."""

    max_tokens: int
    answer_format: AnswerFormat
    closing_ids: list[int]
    reopening_id: int | None  # a token that may not follow them, as it would begin more reasoning
    token_text: Callable[[int], str]  # as the answer's parser gets it
    vocab_size: int

    @classmethod
    def of(cls, max_tokens: int, chat_format: ChatFormat, answer: AnswerFormat, vocab_size: int) -> "ThinkingBudget":
        assert answer.reasoning
        tokenizer = chat_format.tokenizer
        hidden_ids = tokenizer.special_ids.difference(chat_format.marker_tokens.values())

        def token_text(token_id: int) -> str:
            return "" if token_id in hidden_ids else tokenizer.token_bytes(token_id).decode(errors="replace")

        closer = answer.reasoning.before_closer + answer.reasoning.closer + answer.reasoning.after_closer
        reopening_id = None
        if answer.harmony:  # the next message's channel is the model's choice, as that message may be a call
            closer += harmony.CHANNEL
            reopening_id = tokenizer.encode_continuation("analysis")[0]
        return cls(max_tokens, answer, tokenizer.encode_continuation(closer), reopening_id, token_text, vocab_size)


class BudgetMatcher:
    """One sequence's place in its thinking budget, and in its grammar if it has one. It stands in for a `Matcher`."""

    def __init__(self, budget: ThinkingBudget, grammar: Matcher | None) -> None:
        self.budget = budget
        self.grammar = grammar
        self._parser = harmony.parser_for(budget.answer_format)
        self._num_reasoning_tokens = 0
        self._num_closing_tokens = 0  # that the latest tokens were forced to be

    @property
    def complete(self) -> bool:
        return bool(self.grammar and self.grammar.complete)

    def bitmask(self) -> Bitmask:
        """Return the tokens that may come next."""
        bits = np.zeros(-(-self.budget.vocab_size // 32), np.uint32)
        if (closing_id := self._closing_id()) is not None:
            bits[closing_id // 32] = 1 << closing_id % 32
            return bits.view(np.int32)
        reopening_id = self.budget.reopening_id
        if reopening_id is not None and self._num_closing_tokens == len(self.budget.closing_ids):
            bits[reopening_id // 32] = 1 << reopening_id % 32
        allowed = ~bits.view(np.int32)
        return allowed & self.grammar.bitmask() if self.grammar else allowed

    def permits(self, token_id: int) -> bool:
        word, bit = divmod(token_id, 32)
        return bool(self.bitmask()[word] >> bit & 1)

    def forced(self) -> int | None:
        """Return the token that the budget or the grammar forces next, or None."""
        closing_id = self._closing_id()
        return self.grammar.forced() if closing_id is None and self.grammar else closing_id

    def fork(self) -> "BudgetMatcher":
        fork = copy.copy(self)
        fork.grammar = self.grammar.fork() if self.grammar else None
        if self._parser.may_reason:  # otherwise it reads no more, and can be shared
            answer_format = self.budget.answer_format
            fork._parser = copy.deepcopy(self._parser, memo={id(answer_format): answer_format})
        return fork

    def accept_draft(self, token_id: int) -> bool:
        """Advance by a draft token, raising nothing. Returns whether the answer may go on after it."""
        self._count(token_id)
        return not self.grammar or self.grammar.accept_draft(token_id)

    def accept(self, token_id: int) -> None:
        """Advance by a sampled token."""
        self._count(token_id)
        if self.grammar:
            self.grammar.accept(token_id)

    def check(self) -> None:
        if self.grammar:
            self.grammar.check()

    def _closing_id(self) -> int | None:
        """Return the next of the closing tokens, if it is due. They wait while a grammar is within a character."""
        closing_ids = self.budget.closing_ids
        is_spent = self._parser.is_reasoning and self._num_reasoning_tokens >= self.budget.max_tokens
        has_begun = 0 < self._num_closing_tokens < len(closing_ids)
        if not (is_spent or has_begun):
            return None
        token_id = closing_ids[self._num_closing_tokens if has_begun else 0]
        return token_id if not self.grammar or self.grammar.permits(token_id) else None

    def _count(self, token_id: int) -> None:
        self._num_closing_tokens = self._num_closing_tokens + 1 if token_id == self._closing_id() else 0
        if self._parser.may_reason:
            self._num_reasoning_tokens += self._parser.is_reasoning
            self._parser.read(self.budget.token_text(token_id))


AnyMatcher: TypeAlias = Matcher | BudgetMatcher
