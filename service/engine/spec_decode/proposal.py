"""Draft tokens, their estimated acceptance rates, and the chain of them that one sequence proposes for a step."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from latentserve.service.engine.grammar.matcher import Bitmask
from latentserve.service.engine.grammar.thinking_budget import AnyMatcher

# The acceptance rates that a request starts from: by a match's length, and by the probability that a draft
# model or an MTP head gives its token.
NGRAM_PRIORS: dict[float, float] = {1: 0.15, 2: 0.3, 3: 0.45, 5: 0.6, 8: 0.75, 16: 0.88, 32: 0.95}
DRAFT_MODEL_PRIORS = {0.0: 0.25, 0.25: 0.42, 0.45: 0.6, 0.65: 0.75, 0.85: 0.92}
GRAMMAR_PRIOR = 0.85  # the text is certain, but not how the model cuts it into tokens
PRIOR_WEIGHT = 6  # a prior weighs as much as this many observed draft tokens
MAX_WEIGHT = 40  # a learned rate weighs at most this many, so that it can follow a change


class Category(NamedTuple):
    """Draft tokens that share an acceptance rate."""

    proposer: Literal["ngram", "draft model", "mtp head", "grammar"]
    prior: float


class DraftToken(NamedTuple):
    """A proposed token."""

    id: int
    category: Category

    @classmethod
    def from_ngram(cls, token_id: int, match_length: int) -> "DraftToken":
        return cls(token_id, Category("ngram", _prior_for(NGRAM_PRIORS, match_length)))

    @classmethod
    def from_draft_model(cls, token_id: int, probability: float) -> "DraftToken":
        return cls(token_id, Category("draft model", _prior_for(DRAFT_MODEL_PRIORS, probability)))

    @classmethod
    def from_mtp_head(cls, token_id: int, probability: float) -> "DraftToken":
        return cls(token_id, Category("mtp head", _prior_for(DRAFT_MODEL_PRIORS, probability)))

    @classmethod
    def from_grammar(cls, token_id: int) -> "DraftToken":
        return cls(token_id, Category("grammar", GRAMMAR_PRIOR))


def _prior_for(priors: dict[float, float], value: float) -> float:
    """Return the prior at the largest threshold that a value reaches."""
    thresholds = list(priors)
    return priors[thresholds[bisect_right(thresholds, value) - 1]]


class AcceptanceRates:
    """How often each category of draft token is accepted. Each request learns them from its own answer alone."""

    def __init__(self) -> None:
        self._learned: dict[Category, tuple[float, int]] = {}  # a rate, and its weight

    def of(self, draft: DraftToken) -> float:
        """Return the chance that a draft token is accepted, if those before it are."""
        learned = self._learned.get(draft.category)
        return learned[0] if learned else draft.category.prior

    def learn(self, drafts: Iterable[DraftToken], sampled_ids: Iterable[int]) -> None:
        """Learn from every draft token whose true token is now known, whether or not it was run."""
        for draft, sampled_id in zip(drafts, sampled_ids, strict=False):
            rate, weight = self._learned.get(draft.category, (draft.category.prior, PRIOR_WEIGHT))
            weight = min(weight + 1, MAX_WEIGHT)
            is_right = draft.id == sampled_id
            self._learned[draft.category] = (rate + (is_right - rate) / weight, weight)
            if not is_right:
                return


@dataclass
class Proposal:
    """The draft tokens that one sequence offers for a step. Each is accepted only if those before it are."""

    rates: AcceptanceRates
    max_tokens: int
    min_chance: float  # below this, a draft token cannot repay its row
    matcher: AnyMatcher | None  # the sequence's own, until a draft token needs a fork of it
    drafts: list[DraftToken] = field(default_factory=list)
    # The chance that each draft token and all before it are accepted. Only those that may be run have an entry.
    chances: list[float] = field(default_factory=list)
    grammar_bitmasks: list[Bitmask] = field(default_factory=list)  # what the grammar allows after each draft token
    closed: bool = False  # it takes no more draft tokens

    @property
    def chance(self) -> float:
        """The chance that every draft token so far is accepted."""
        return self.chances[-1] if self.chances else 1

    def extend(self, drafts: Iterable[DraftToken]) -> None:
        """Take a proposer's draft tokens for as long as they may pay, and then whatever the grammar forces."""
        for draft in drafts:
            if not self.add(draft):
                break
        self.add_forced_tokens()

    def add_forced_tokens(self) -> None:
        while not self.closed and self.matcher and (token_id := self.matcher.forced()) is not None:
            self.add(DraftToken.from_grammar(token_id))

    def add(self, draft: DraftToken) -> bool:
        """Add a draft token, or in its place one that the grammar forces. Returns whether its proposer may go on."""
        taken = draft
        if self.matcher:
            if (forced_id := self.matcher.forced()) is not None:
                taken = DraftToken.from_grammar(forced_id)
            elif not self.matcher.permits(draft.id):
                return False
        self.drafts.append(taken)
        chance = self.chance * self.rates.of(taken)
        if chance < self.min_chance or not self._advance_grammar(taken.id):
            self.closed = True
        else:
            self.chances.append(chance)
            self.closed = len(self.chances) == self.max_tokens
        return not self.closed and taken.id == draft.id

    def _advance_grammar(self, token_id: int) -> bool:
        """Return whether the grammar goes on after a token. Its end or failure is left for the sequence to meet."""
        if not self.matcher:
            return True
        if not self.grammar_bitmasks:
            self.matcher = self.matcher.fork()
        if not self.matcher.accept_draft(token_id):
            return False
        self.grammar_bitmasks.append(self.matcher.bitmask())
        return True
