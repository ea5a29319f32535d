"""A guess, and the chance that one of its kind is right. Each request learns that from its own answer alone."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

# What each kind starts from. A match is told by its length, and a draft's token by the draft's own probability.
MATCH_PRIORS = {1: 0.15, 2: 0.3, 3: 0.45, 5: 0.6, 8: 0.75, 16: 0.88, 32: 0.95}
DRAFT_PRIORS = {0.0: 0.25, 0.25: 0.42, 0.45: 0.6, 0.65: 0.75, 0.85: 0.92}
FORCED_PRIOR = 0.85  # the text is certain, but not how the model cuts it into tokens
PRIOR_WEIGHT, MEMORY = 6, 40  # in guesses


class Kind(NamedTuple):
    source: str
    prior: float


class Guess(NamedTuple):
    token: int
    kind: Kind


def _band(priors: dict, value: float) -> float:
    edges = list(priors)
    return priors[edges[bisect_right(edges, value) - 1]]


def matched(token: int, length: int) -> Guess:
    return Guess(token, Kind("match", _band(MATCH_PRIORS, length)))


def drafted(token: int, probability: float) -> Guess:
    return Guess(token, Kind("draft", _band(DRAFT_PRIORS, probability)))


def forced(token: int) -> Guess:
    return Guess(token, Kind("grammar", FORCED_PRIOR))


class Odds:
    def __init__(self) -> None:
        self.learned: dict[Kind, tuple[float, int]] = {}  # a chance, and how many guesses it stands for

    def of(self, guess: Guess) -> float:
        """If those before it are right."""
        return self.learned[guess.kind][0] if guess.kind in self.learned else guess.kind.prior

    def learn(self, guesses: Iterable[Guess], tokens: Iterable[int]) -> None:
        """Any guess whose token is now known teaches, whether or not it was run."""
        for guess, token in zip(guesses, tokens, strict=False):
            chance, count = self.learned.get(guess.kind, (guess.kind.prior, PRIOR_WEIGHT))
            count = min(count + 1, MEMORY)
            self.learned[guess.kind] = chance + ((guess.token == token) - chance) / count, count
            if guess.token != token:
                return
